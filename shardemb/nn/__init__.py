"""The modules, and the functions that convert a model to them."""

from shardemb.nn import traced_weight  # noqa: F401  (it registers rules of the sharded tensor)
