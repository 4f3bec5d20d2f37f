"""Optimizers that touch only the rows looked up since `zero_grad()`, and a way to join them."""

from shardemb.optim.combined import Combined
from shardemb.optim.optimizers import FTRL, SGD, Adagrad, RowwiseAdagrad, RowwiseAdam, SparseAdam
from shardemb.optim.rows import RowOptimizer

__all__ = [
    "FTRL",
    "SGD",
    "Adagrad",
    "Combined",
    "RowOptimizer",
    "RowwiseAdagrad",
    "RowwiseAdam",
    "SparseAdam",
]
