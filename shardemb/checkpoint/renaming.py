"""`load`'s `rename`: from the keys in a checkpoint to the model's."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeAlias

from shardemb.checkpoint.contents import state_key
from shardemb.runtime.dcp_index import Entry
from shardemb.table.sharded_table import ShardedTable
from shardemb.table.storage import key_of

Rename: TypeAlias = Mapping[str, str | None] | Callable[[str], str | None] | None

_LEFT_OUT = "shardemb/left out/"


def renamed(keys: Iterable[str], rename: Rename) -> dict[str, str]:
    """The new name of each key that is not left out. Of a dict, the longest prefix counts."""
    if isinstance(rename, Mapping):
        if not all(
            isinstance(old, str) and isinstance(new, str | None) for old, new in rename.items()
        ):
            raise TypeError(f"rename must map strings to strings or to None, unlike {rename}")
    elif rename is not None and not callable(rename):
        raise TypeError(f"rename must be a dict or a function, not {type(rename).__name__}")

    def new_name(key: str) -> Any:
        if not isinstance(rename, Mapping):
            return key if rename is None else rename(key)
        if (prefix := max(filter(key.startswith, rename), key=len, default=None)) is None:
            return key
        new = rename[prefix]
        return None if new is None else (new + key[len(prefix) :]).removeprefix(".")

    names = {key: name for key in keys if (name := new_name(key)) is not None}
    for key, name in names.items():
        if not isinstance(name, str):
            raise TypeError(f"rename must give a string or None, but for {key!r} it gives {name!r}")
    return names


def by_new_name(names: Mapping[str, str]) -> dict[str, str]:
    """The inverse of those names."""
    old: dict[str, str] = {}
    for key, name in names.items():
        if old.setdefault(name, key) != key:
            raise ValueError(f"both {old[name]!r} and {key!r} would be loaded as {name!r}")
    return old


def rename_own(header: dict[str, Any], entries: dict[str, Entry], rename: Rename) -> None:
    """Change the header and the entries of one of our checkpoints to the new names."""
    kept = renamed(header["keys"], rename)
    by_new_name(kept)
    # What is left out keeps a name, since a table's seed may be under a key of a tie that is.
    names = {key: kept.get(key, _LEFT_OUT + key) for key in header["keys"]}
    moved, blocks = dict(names), {}
    fields = {field for kind in ShardedTable.classes.values() for field in kind.fields}
    for key in header.get("steps", ()):
        moved |= {key_of(key, field): key_of(names[key], field) for field in fields}
    for prefix, own in header.get("key_blocks", {}).items():
        blocks[moved[prefix + "keys"].removesuffix("keys")] = own
    for number, saved in enumerate(header["optimizers"]):
        for key, state in saved["state"].items():
            moved |= {
                state_key(number, key, n): state_key(number, names.get(key, key), n) for n in state
            }
        saved["groups"] = [[kept[key] for key in keys if key in kept] for keys in saved["groups"]]
        saved["state"] = {kept[key]: state for key, state in saved["state"].items() if key in kept}
    for part in header.keys() & {"seeds", "updates", "states", "steps"}:
        header[part] = {names[key]: value for key, value in header[part].items()}
    modules = {key.rpartition(".")[0]: name.rpartition(".")[0] for key, name in kept.items()}
    versions = header.get("modules", {})
    header |= {
        "keys": list(kept.values()),
        "key_blocks": blocks,
        "aliases": {names[alias]: names[key] for alias, key in header["aliases"].items()},
        "modules": {new: versions[old] for old, new in modules.items() if old in versions},
    }
    before = dict(entries)
    entries.clear()
    entries.update({moved.get(key, key): entry for key, entry in before.items()})
