"""Optimizers that touch only the rows looked up since `zero_grad()`."""

from shardemb.optim.optimizers import SGD, Adagrad, RowwiseAdagrad, SparseAdam

__all__ = ["SGD", "Adagrad", "RowwiseAdagrad", "SparseAdam"]
