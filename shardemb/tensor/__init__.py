"""The tensor that is a table's Parameter, its gradient and its optimizer state."""

from shardemb.tensor import dispatch, functions, sparse  # noqa: F401  (they register its rules)
