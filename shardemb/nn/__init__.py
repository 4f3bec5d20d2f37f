"""The modules, and the functions that convert a model to them."""
