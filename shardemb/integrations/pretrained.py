"""`from_pretrained` for sharded tables: transformers loads the model, with its tables left on meta.

Its own code thus resolves names, renames and ties keys, and fills the buffers that are not saved.
Each rank then reads its shards from the same files.
"""

from __future__ import annotations

import inspect
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import nn
from transformers import AutoConfig, PreTrainedModel
from transformers.core_model_loading import (
    Concatenate,
    WeightConverter,
    WeightRenaming,
    dot_natural_key,
    rename_source_key,
)

from shardemb.checkpoint.contents import Contents
from shardemb.checkpoint.foreign.formats import file_entries
from shardemb.checkpoint.foreign.stored import Stored, are_equal, joined, verify_share
from shardemb.integrations import common
from shardemb.layout.sharding import Sharding
from shardemb.nn.convert import parallelize
from shardemb.nn.convertible import awaiting_values, find, named_linears
from shardemb.runtime.group import Group
from shardemb.table.blocks import Block, spread_of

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
    parallelize(model, common.with_head_by_row(model, sharding, loading.ignore), **ours)
    if device is not None:
        model.to(device)
    with torch.no_grad():
        group.together(lambda: loading.fill(model))
    loading.initialize_missing(model)
    return result


class _Lazy:
    """A stored tensor as transformers' loader takes one: `tensor[...].to(device, dtype)`."""

    def __init__(self, stored: Stored, is_table: bool) -> None:
        self._stored, self._is_table = stored, is_table

    def __getitem__(self, _: Any) -> _Lazy:
        return self

    def to(self, device: Any = None, dtype: torch.dtype | None = None) -> torch.Tensor:
        shape, own, _ = self._stored
        values = torch.empty(shape, dtype=dtype or own, device="meta" if self._is_table else device)
        if not self._is_table:
            self._stored.read([Block((0,) * len(shape), values, False)])
        return values


class _Loading:
    def __init__(self, sharding: Sharding, ignore: Any) -> None:
        self.sharding, self.ignore = sharding, ignore
        self.tables: dict[str, Stored] = {}  # by the model's keys
        self.missing: list[str] = []  # the modules of the tables that the files lack
        self.used: list[Stored] = []

    def build(self, kind: Any, name: str | os.PathLike[str], options: dict[str, Any]) -> Any:
        if refused := [option for option in _REFUSED if options.get(option) is not None]:
            raise ValueError(f"shardemb's from_pretrained doesn't take {refused[0]}")
        if not hasattr(kind, "from_pretrained") or not hasattr(kind, "__mro__"):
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
        parts = _parts_of(model, config, stored, own | tied)
        for target, source in list(ties.items()):
            if target in parts and source in parts:
                if are_equal(parts[target][1], parts[source][1]):
                    for key in parts.pop(target)[0]:
                        del stored[key]
                else:  # transformers leaves such a pair untied too
                    del ties[target]
        self.keys = own | {key for pair in ties.items() if own.intersection(pair) for key in pair}
        parts = {key: own for key, own in parts.items() if key in self.keys}
        self.tables, self.used = (
            {key: whole for key, (_, whole) in parts.items()},
            [*stored.values()],
        )
        on_meta = {key for keys, _ in parts.values() for key in keys}
        state = {key: _Lazy(entry, key in on_meta) for key, entry in stored.items()}
        return type(model)._load_pretrained_model(model, state, None, config)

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
        loaded = {id(model.get_parameter(key)) for key in self.tables}
        for path, module in self.modules.items():
            if module.weight.is_meta:
                awaiting_values.add(module)
                self.missing += [path] * (id(module.weight) not in loaded)
        for weight in {id(own.weight): own.weight for own in self.modules.values()}.values():
            if weight.is_meta:
                _leave_meta(weight)
        return report

    def fill(self, model: nn.Module) -> None:
        values = Contents(model).values
        for key, stored in self.tables.items():
            stored.read(spread_of(values[key].parameter).blocks)

    def initialize_missing(self, model: Any) -> None:
        """Collective. As the model does it, which may be in a module above the table's."""
        for path in self.missing:
            names = path.split(".")
            vars(model.get_submodule(path).weight).pop("_is_hf_initialized", None)
            for end in range(len(names) + 1):
                model.get_submodule(".".join(names[:end]))._is_hf_initialized = False
        if self.missing:
            model.initialize_weights()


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


def _leave_meta(weight: torch.Tensor) -> None:
    """It gets one value for all its elements, since transformers goes on to ask for its device."""
    zeros = torch.zeros((), dtype=weight.dtype).expand(weight.shape)
    vars(other := nn.Parameter(zeros, weight.requires_grad)).update(vars(weight))
    torch.utils.swap_tensors(weight, other)


def _parts_of(
    model: Any, config: Any, stored: Mapping[str, Stored], wanted: set[str]
) -> dict[str, tuple[list[str], Stored]]:
    """For each `wanted` key of the model that the files have: the stored keys, and their whole."""
    renamings = [own for own in config.weight_mapping if isinstance(own, WeightRenaming)]
    converters = [own for own in config.weight_mapping if isinstance(own, WeightConverter)]
    by_pattern = {pattern: own for own in converters for pattern in own.source_patterns}
    state, prefix, found = model.state_dict(), model.base_model_prefix, dict[str, list[Any]]()
    for key in sorted(stored, key=dot_natural_key):
        name, pattern = rename_source_key(key, renamings, converters, prefix, state)
        if name not in state and key in state:
            name, pattern = key, None
        if name in wanted:
            found.setdefault(name, []).append((key, pattern))
    parts = {}
    for name, sources in found.items():
        if (converter := by_pattern.get(sources[0][1])) is None:
            parts[name] = [key for key, _ in sources], stored[sources[0][0]]
            continue
        if [type(operation) for operation in converter.operations] != [Concatenate]:
            raise ValueError(
                f"the files keep the table {name!r} in a form that needs {converter.operations}, "
                f"which can't be done in parts: give ignore=[{name.removesuffix('.weight')!r}]"
            )
        converter.force_cpu = False  # or the joined table would be moved off the meta device
        sources.sort(key=lambda source: converter.source_patterns.index(source[1]))
        keys = [key for key, _ in sources]
        parts[name] = keys, joined([stored[key] for key in keys], converter.operations[0].dim, name)
    return parts
