"""Moving a model's state: to and from disk, whole, and between layouts."""

from shardemb.checkpoint import store  # noqa: F401  (it registers itself)
