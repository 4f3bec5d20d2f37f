"""`from_pretrained` for sharded tables: transformers loads the model, with its tables left on meta.

Its own code thus resolves names, renames and ties keys, and fills the buffers that are not saved.
Each rank then reads its shards from the same files.
"""

from __future__ import annotations

import inspect
import os
from pathlib import Path
from typing import Any

import torch
from torch import nn
from transformers import AutoConfig, PreTrainedModel

from shardemb.checkpoint.foreign.formats import file_entries
from shardemb.checkpoint.foreign.stored import Stored, are_equal, verify_share
from shardemb.integrations import common
from shardemb.integrations.stored_parts import parts_of
from shardemb.layout.sharding import Sharding
from shardemb.nn.convert import parallelize
from shardemb.nn.convertible import awaiting_values, find, named_linears
from shardemb.nn.tied_init import initialize_weights
from shardemb.runtime.group import Group
from shardemb.table.blocks import Block, spread_of
from shardemb.table.sharded_table import table_of

_OUR_OPTIONS = inspect.signature(parallelize).parameters.keys() - {"model", "sharding"}
_HUB_OPTIONS = "revision", "token", "cache_dir", "subfolder", "local_files_only", "code_revision"
# They place or rewrite the weights in ways of their own.
_REFUSED = (
    *("device_map", "quantization_config", "gguf_file", "state_dict", "distributed_config"),
    *("tp_plan", "tp_size", "device_mesh"),
)
_HOOKS = (
    "_load_pretrained_model",
    "_finalize_model_loading",
    "_move_missing_keys_from_meta_to_device",
)


def from_pretrained(
    model_class: Any,
    name_or_folder: str | os.PathLike[str],
    sharding: Sharding = "auto",
    **options: Any,
) -> Any:
    """Collective. `model_class.from_pretrained`, with sharded tables. No rank holds a whole one.

    Args:
        model_class: One of transformers' models, or an auto class such as `AutoModelForCausalLM`.
        name_or_folder: A name on the Hub, or a folder that all ranks see.
        sharding: As for `parallelize`. "auto" cuts a table by row if the output layer shares it.
        **options: Those of `parallelize`, and transformers' own. `device` is the whole model's.

    Raises:
        OSError, TypeError, ValueError: On every rank, for a missing or damaged file, a quantized
            model, a `device_map`, or a table that the files keep in another form than parts.

    Example:
        model = from_pretrained(AutoModelForCausalLM, "distilbert/distilgpt2", "row")
    """
    common.require_attributes(PreTrainedModel, _HOOKS, common.TRANSFORMERS)
    ours = {name: options.pop(name) for name in _OUR_OPTIONS & options.keys()}
    group, loading = Group(ours.get("group")), _Loading(sharding, ours.get("ignore", ()))
    if (device := ours.get("device")) is not None:
        group.use_device(torch.device(device))
    group.enter("from_pretrained")
    result = group.locally(lambda: loading.build(model_class, name_or_folder, options))
    model = result[0] if isinstance(result, tuple) else result
    group.together(lambda: verify_share(loading.used, group))
    # An adapter's file may have brought a table of its own since.
    awaiting_values.update(own for own, weight in loading.left.items() if own.weight is weight)
    parallelize(model, common.with_head_by_row(model, sharding, loading.ignore), **ours)
    if device is not None:
        model.to(device)
    with torch.no_grad():
        group.together(loading.fill)
    loading.initialize_missing(model)
    return result


class _Lazy:
    """A stored tensor as transformers' loader takes one: `tensor[...].to(device, dtype)`."""

    def __init__(self, stored: Stored, is_left: bool) -> None:
        self._stored, self._is_left = stored, is_left  # on the meta device

    def __getitem__(self, _: Any) -> _Lazy:
        return self

    def to(self, device: Any = None, dtype: torch.dtype | None = None) -> torch.Tensor:
        shape, own, _ = self._stored
        values = torch.empty(shape, dtype=dtype or own, device="meta" if self._is_left else device)
        if not self._is_left:
            self._stored.read([Block((0,) * len(shape), values, False)])
        return values


class _Loading:
    def __init__(self, sharding: Sharding, ignore: Any) -> None:
        self.sharding, self.ignore = sharding, ignore
        self.modules: dict[str, Any] = {}  # those that will be converted, by their paths
        self.keys: set[str] = set()  # of their weights, and of those tied to them
        self.left: dict[nn.Module, Any] = {}  # the weights that stayed on meta
        self.tables: dict[str, Stored] = {}  # by the model's keys
        # By their modules and Parameters, since an adapter may change the keys afterwards.
        self.fills: list[tuple[Any, Stored]] = []
        self.missing: set[nn.Module] = set()  # the files lack their tables
        self.used: list[Stored] = []

    def build(self, kind: Any, name: str | os.PathLike[str], options: dict[str, Any]) -> Any:
        if refused := [option for option in _REFUSED if options.get(option) is not None]:
            raise ValueError(f"shardemb's from_pretrained doesn't take {refused[0]}")
        if not hasattr(kind, "_model_mapping") and PreTrainedModel not in getattr(
            kind, "__mro__", ()
        ):
            raise TypeError(f"from_pretrained needs a model class of transformers, not {kind!r}")
        if not issubclass(kind, PreTrainedModel) and options.get("trust_remote_code"):
            hub = {key: options[key] for key in _HUB_OPTIONS if key in options}
            config = AutoConfig.from_pretrained(name, trust_remote_code=True, **hub)
            with torch.device("meta"):
                kind = type(kind.from_config(config, trust_remote_code=True))
        if issubclass(kind, PreTrainedModel):
            return self.loader(kind).from_pretrained(name, **options)
        auto: Any = type(
            kind.__name__, (kind,), {"_model_mapping": _Loaders(kind._model_mapping, self)}
        )
        return auto.from_pretrained(name, **options | {"trust_remote_code": False})

    def loader(self, kind: Any) -> Any:
        """A subclass whose `from_pretrained` comes here for the weights, and builds a `kind`."""
        members = {
            "__module__": kind.__module__,
            "__new__": lambda _, *args, **options: kind(*args, **options),
            "_load_pretrained_model": staticmethod(self._load),
            "_finalize_model_loading": staticmethod(self._finalize),
            "config_class": kind.config_class,
        }
        return type(kind.__name__, (kind,), members)

    def _load(self, model: Any, _: None, files: list[str], config: Any) -> Any:
        if config.hf_quantizer is not None:
            raise ValueError("shardemb's from_pretrained doesn't take a quantized model")
        found = {key: entry for file in files for key, entry in file_entries(Path(file)).items()}
        stored = {key: entry for key, entry in found.items() if isinstance(entry, Stored)}
        self.modules = find(model, self.ignore) | named_linears(model, self.sharding)
        own, ties = {f"{path}.weight" for path in self.modules}, model.all_tied_weights_keys
        tied = {key for pair in ties.items() if own.intersection(pair) for key in pair}
        parts = parts_of(model, config.weight_mapping, stored, own | tied)
        for target, source in list(ties.items()):
            if {target, source} <= parts.keys() & tied:
                if are_equal(parts[target].whole, parts[source].whole):
                    for key in parts.pop(target).keys:
                        del stored[key]
                else:  # transformers leaves such a pair untied too
                    del ties[target]
        self.keys = own | {key for pair in ties.items() if own.intersection(pair) for key in pair}
        self.tables = {key: own.whole for key, own in parts.items() if key in self.keys}
        self.used, left = [*stored.values()], {key for own in parts.values() for key in own.keys}
        state = {key: _Lazy(entry, key in left) for key, entry in stored.items()}
        report, offloaded = type(model)._load_pretrained_model(model, state, None, config)
        for key in parts.keys() - self.keys - report.missing_and_mismatched():
            tensor = model.get_parameter_or_buffer(key)
            _leave_meta(tensor, _Lazy(parts[key].whole, False).to(None, tensor.dtype))
        return report, offloaded

    def _finalize(self, model: Any, config: Any, report: Any) -> Any:
        """A table that the files lack, or have in another shape, stays on the meta device too."""
        allocate = model._move_missing_keys_from_meta_to_device
        vars(model)[_HOOKS[2]] = lambda keys, *rest: allocate(keys - self.keys, *rest)
        try:
            report = type(model)._finalize_model_loading(model, config, report)
        finally:
            del vars(model)[_HOOKS[2]]
        for key, *_ in report.mismatched_keys:
            self.tables.pop(key, None)
        self.fills = [(model.get_parameter(key), stored) for key, stored in self.tables.items()]
        left = [module for module in self.modules.values() if module.weight.is_meta]
        self.left = {module: module.weight for module in left}
        self.missing = {own for own in left if all(own.weight is not p for p, _ in self.fills)}
        for weight in {id(module.weight): module.weight for module in left}.values():
            # One value for all its elements, since transformers goes on to ask for its device.
            _leave_meta(weight, torch.zeros((), dtype=weight.dtype).expand(weight.shape))
        return report

    def fill(self) -> None:
        for weight, stored in self.fills:
            if table_of(weight):
                stored.read(spread_of(weight).blocks)

    def initialize_missing(self, model: Any) -> None:
        """Collective. As the model does it, which may be in a module above the table's."""
        for module in self.missing:
            vars(module.weight).pop("_is_hf_initialized", None)
        for above in model.modules() if self.missing else ():
            if not self.missing.isdisjoint(above.modules()):
                above._is_hf_initialized = False
        if self.missing:
            initialize_weights(model)


class _Loaders:
    """An auto class's mapping from configs to models, with our subclass for each."""

    def __init__(self, mapping: Any, loading: _Loading) -> None:
        self._mapping, self._loading = mapping, loading

    def __contains__(self, config: type) -> bool:
        return config in self._mapping

    def __iter__(self) -> Any:
        return iter(self._mapping)

    def __getitem__(self, config: type) -> Any:
        found = self._mapping[config]
        is_several = isinstance(found, (list, tuple))
        return list(map(self._loading.loader, found)) if is_several else self._loading.loader(found)


def _leave_meta(tensor: torch.Tensor, values: torch.Tensor) -> None:
    """In place, so that its ties and its attributes stay."""
    if isinstance(tensor, nn.Parameter):
        values = nn.Parameter(values, values.is_floating_point())  # as transformers makes them
    vars(values).update(vars(tensor))
    torch.utils.swap_tensors(tensor, values)
