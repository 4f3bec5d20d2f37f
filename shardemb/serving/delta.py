"""Bringing a served model up to date with what has changed. See docs/serving.md."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable, Mapping, MutableMapping
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn

from shardemb.checkpoint.names import distinct_tables, finish_lookups, group_of
from shardemb.checkpoint.safetensors_file import parse_header
from shardemb.checkpoint.url import Location, located
from shardemb.keyed.contents import FIELDS
from shardemb.nn.module import sharded_modules
from shardemb.runtime import wrappers
from shardemb.runtime.signals import signals_deferred
from shardemb.serving import notes, readers
from shardemb.serving.known_state import KnownState
from shardemb.serving.notes import Notes
from shardemb.table.sharded_table import name_states
from shardemb.table.storage import Commit, Named, key_of

Path = str | os.PathLike[str]
Replace = Callable[[str, Tensor], None]


def track_changes(model: nn.Module) -> None:
    """Collective. From now on, note which rows change, so that `export` can take `since`.

    It takes 4 bytes for each row of a table that is not keyed. An earlier export is a base only if
    the tables have not changed since, or have been loaded from a checkpoint of the same state.

    Raises:
        ValueError: On every rank, if the model has no sharded tables.
        MemoryError: On every rank, if the notes don't fit.

    Example:
        shardemb.track_changes(model)
        ...  # train
        shardemb.export("tuesday.delta", model, since="monday.safetensors")
    """
    group, tables = group_of(model), list(distinct_tables(model))
    group.enter("track_changes")
    if not tables:
        raise ValueError("the model has no sharded tables: call shardemb.parallelize first")
    finish_lookups(model)
    name_states(group, tables)
    new = [table for table in tables if not table.history.is_tracked]
    with torch.inference_mode(False):
        commits = group.locally(lambda: [table.plan_tracking() for table in new])
    for commit in commits:
        commit()


def apply_delta(
    target: nn.Module | MutableMapping[str, Tensor], path: Path, *, onto: Path | None = None
) -> None:
    """Local. Bring `target` from the state that the delta was exported against to the delta's own.

    Args:
        target: A copy from `unshard`, or a dict of an export's tensors. It is changed in place,
            except that a dict gets new tensors for a keyed table whose keys change.
        path: The delta, as a file or a URL.
        onto: The export or the delta that `target` last came from. A dict needs it, and so does a
            module that has been loaded by other means.

    Raises:
        ValueError: The delta is out of order, is for another model, or is damaged.
        OSError: It can't be read. After either error, `target` is unchanged.

    Example:
        shardemb.apply_delta(plain, "tuesday.delta")
    """
    if isinstance(target, torch.jit.ScriptModule):
        raise TypeError("a scripted program takes no delta: give it to the copy, and script that")
    module = wrappers.inside(target) if isinstance(target, nn.Module) else None
    state, replace = _tensors_of(target if module is None else module)
    own, delta = _read(where := located(path))
    fields = {key_of(key, field) for key in own.tables for field in _fields_of(key, delta)}
    whole = {key: value for key, value in delta.items() if not _is_part(key, own)}
    if missing := (fields | whole.keys()) ^ state.keys():
        raise ValueError(f"{where} is for another model: only one of them has {sorted(missing)}")
    dense = {key: state[key] for key in whole.keys() - fields}
    tables = {key: state[key] for key in own.tables}
    known = None if module is None else KnownState(module, tables)
    name, is_sure = known.recall() if known else (None, False)
    if onto is not None and not (name and is_sure):
        name, is_sure = notes.read_notes(located(onto))[0].state, known is not None
    if name is None:
        what = "this copy, which has been loaded or written to," if known else "a dict"
        raise ValueError(f"name the file that {what} last came from, with onto=")
    _check_order(name, None if is_sure else dense, own, where)

    with torch.no_grad():
        writes: list[Callable[[], object]] = [
            _plan_table(key, state, delta, replace, onto is not None) for key in own.tables
        ]
        for key, values in whole.items():
            _check_like(key, state[key], values, rows=key in dense)
            values = values.to(state[key].device)
            write = state[key].copy_ if values.shape == state[key].shape else None
            writes.append(functools.partial(write or functools.partial(replace, key), values))
        if known:
            for key in tables:
                known.note_change(key, _rows_that_go(key, state, delta), delta[f"{key}/rows"])
    with signals_deferred():
        with readers.writing(), torch.inference_mode():
            for commit in writes:
                commit()
        if known:
            known.remember(own.state)


def _tensors_of(target: Any) -> tuple[Named, Replace]:
    """By the export's keys, and how to give one of them another length."""
    if isinstance(target, MutableMapping):
        return dict(target), target.__setitem__
    if not isinstance(target, nn.Module) or any(True for _ in sharded_modules(target)):
        raise TypeError(
            "apply_delta takes a copy from shardemb.unshard, or a dict of an export's tensors, "
            f"not a {'sharded ' * isinstance(target, nn.Module)}{type(target).__name__}"
        )
    state = dict(target.state_dict(keep_vars=True))

    def replace(key: str, values: Tensor) -> None:
        state[key].data, state[key].grad = values, None

    return state, replace


def _read(path: Location) -> tuple[Notes, Named]:
    data = path.read_bytes()
    own = notes.notes_in(path, parse_header(path, lambda start, end: data[start:end], len(data)))
    if own.base is None:
        raise ValueError(f"{path} is a whole export, not a delta: give it to load_state_dict")
    try:
        with torch.inference_mode(False):
            tensors = safetensors.torch.load(data)
    except safetensors.SafetensorError as error:
        raise ValueError(f"{path} is damaged: {error}") from None
    if own.checksum != own.checksum_with({k: notes.digest_of(v) for k, v in tensors.items()}):
        raise ValueError(f"{path} is damaged: its checksum is wrong")
    return own, tensors


def _is_part(key: str, own: Notes) -> bool:
    return "/" in key and key.rpartition("/")[0] in own.tables


def _fields_of(key: str, delta: Named) -> tuple[str, ...]:
    return FIELDS if f"{key}/removed" in delta else ("weight",)


def _check_order(state: str, dense: Named | None, own: Notes, path: Location) -> None:
    """`dense` is given where the target may not have the `state` that it is said to have."""
    if state == own.state != own.base:
        raise ValueError(f"{path} has been applied already")
    if state != own.base:
        raise ValueError(f"{path} is out of order: it follows the state {own.base}, not {state}")
    if dense is not None:
        digests = {key: notes.digest_of(value) for key, value in dense.items()}
        if not state.endswith(notes.combined(digests)):
            remedy = "name the file that it last came from, with onto="
            raise ValueError(f"the target has other dense values than {path} follows: {remedy}")


def _rows_that_go(key: str, state: Named, delta: Named) -> Tensor:
    weight = state[key]
    ids = delta[f"{key}/ids"].to(weight.device)
    if f"{key}/removed" not in delta:
        return weight[ids]
    named = torch.cat([ids, delta[f"{key}/removed"].to(ids.device)])
    places, is_stored = _find(state[key_of(key, "keys")], named)
    return weight[places[is_stored]]


def _check_like(key: str, own: Tensor, given: Tensor, rows: bool) -> None:
    """With `rows`, their first sizes must be equal too."""
    first = 0 if rows else 1
    if own.dtype != given.dtype or own.shape[first:] != given.shape[first:]:
        forms = [f"{tensor.dtype} {tuple(tensor.shape)}" for tensor in (own, given)]
        raise ValueError(f"{key!r} is {forms[0]} in the target, but the delta has {forms[1]}")


def _plan_table(
    key: str, state: Named, delta: Mapping[str, Tensor], replace: Replace, checks_order: bool
) -> Commit:
    weight = state[key]
    ids, rows = (delta[f"{key}/{part}"].to(weight.device) for part in ("ids", "rows"))
    _check_like(key, weight, rows, rows=False)
    if f"{key}/removed" not in delta:
        if len(ids) and ids[-1] >= len(weight):
            raise ValueError(f"{key!r} has {len(weight):,} rows, but the delta has row {ids[-1]}")
        return functools.partial(weight.index_copy_, 0, ids, rows)  # type: ignore[return-value]

    keys = state[key_of(key, "keys")]
    if checks_order and not (keys[1:] > keys[:-1]).all():
        raise ValueError(f"the keys of {key!r} don't rise, so the target is from no export")
    given = {key: rows, key_of(key, "last_steps"): delta[f"{key}/last_steps"].to(keys.device)}
    places, is_stored = _find(keys, ids)
    removed, is_removed = _find(keys, delta[f"{key}/removed"].to(keys.device))
    if is_stored.all() and not is_removed.any():
        return lambda: _each(state[name].index_copy_(0, places, new) for name, new in given.items())

    # The rows that stay keep their order, so each merged row is a copy of one old or new row.
    stays = torch.ones_like(keys, dtype=torch.bool)
    stays[removed[is_removed]] = stays[places[is_stored]] = False
    kept = stays.nonzero()[:, 0]
    places = torch.searchsorted(keys[kept], ids) + torch.arange(len(ids), device=ids.device)
    is_old = stays.new_ones(len(kept) + len(ids)).index_fill_(0, places, False)
    sources = torch.zeros_like(is_old, dtype=torch.int64).masked_scatter_(is_old, kept)
    merged = {}
    for name, new in (given | {key_of(key, "keys"): ids}).items():
        with torch.inference_mode(state[name].is_inference()), torch.no_grad():
            old = state[name].index_select(0, sources) if len(keys) else new.clone()
            merged[name] = old.index_copy_(0, places, new)
    return lambda: _each(map(replace, merged, merged.values()))


def _find(keys: Tensor, wanted: Tensor) -> tuple[Tensor, Tensor]:
    """Each wanted key's place among the sorted `keys`, and whether it is there."""
    if not len(keys):
        return wanted, torch.zeros_like(wanted, dtype=torch.bool)
    places = torch.searchsorted(keys, wanted).clamp_(max=len(keys) - 1)
    return places, keys[places] == wanted


def _each(writes: Any) -> None:
    for _ in writes:
        pass
