"""Sharded embedding tables for PyTorch that train exactly as unsharded ones do."""

import importlib

import shardemb.runtime  # noqa: F401  (before all else, since it finds the extension)
from shardemb import keyed, optim, retrieval  # noqa: F401  (the features register themselves)
from shardemb.checkpoint.full_state import full_state_dict, load_full_state_dict
from shardemb.checkpoint.load import load
from shardemb.checkpoint.reshard import reshard
from shardemb.checkpoint.save import async_save, save
from shardemb.layout.grid import Grid
from shardemb.layout.plan import Plan
from shardemb.layout.table import KeyedTable, Table
from shardemb.nn.batch import Batch
from shardemb.nn.collection import EmbeddingCollection
from shardemb.nn.convert import dense_parameters, parallelize, table_parameters
from shardemb.nn.data_parallel import data_parallel
from shardemb.nn.embedding import Embedding, EmbeddingBag
from shardemb.nn.loader import prefetch
from shardemb.optim.clip import clip_grad_norm_
from shardemb.optim.scaler import GradScaler
from shardemb.planner.make_plan import make_plan, plan_of
from shardemb.serving.delta import apply_delta, track_changes
from shardemb.serving.export import export
from shardemb.serving.unshard import unshard
from shardemb.uneven.all_to_all import all_to_all
from shardemb.uneven.batches import lockstep, split_batch
from shardemb.uneven.gather import all_gather, reduce_scatter
from shardemb.uneven.pack import pack, unpack
from shardemb.uneven.pack_layout import PackLayout

__version__ = "0.2.0"

__all__ = [
    "Batch",
    "Embedding",
    "EmbeddingBag",
    "EmbeddingCollection",
    "GradScaler",
    "Grid",
    "KeyedTable",
    "PackLayout",
    "Plan",
    "Table",
    "all_gather",
    "all_to_all",
    "apply_delta",
    "async_save",
    "clip_grad_norm_",
    "data_parallel",
    "dense_parameters",
    "export",
    "full_state_dict",
    "load",
    "load_full_state_dict",
    "lockstep",
    "make_plan",
    "optim",
    "pack",
    "parallelize",
    "plan_of",
    "prefetch",
    "reduce_scatter",
    "reshard",
    "save",
    "split_batch",
    "table_parameters",
    "track_changes",
    "unpack",
    "unshard",
]


def __getattr__(name: str) -> object:
    """`migrate` is loaded only by the programs that use it."""
    if name == "migrate":
        return importlib.import_module("shardemb.migrate")
    raise AttributeError(f"module 'shardemb' has no attribute {name!r}")
