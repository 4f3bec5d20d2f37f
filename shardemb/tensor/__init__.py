"""The tensor that is a table's Parameter, its gradient and its optimizer state."""

from shardemb.tensor import attributes, sparse  # noqa: F401  (with their imports, all its rules)
