"""Which of another program's keys holds which part of the model and of its optimizers."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Collection, Sequence

from shardemb.checkpoint.contents import Contents
from shardemb.checkpoint.renaming import Rename, by_new_name, renamed
from shardemb.table.storage import key_of

# TorchRec's key of a table. With managed collisions, the collection is in a further module.
_TABLE = re.compile(
    r"(|.*?\.)(?:_embedding_module\.)?(?:embedding_bags|embeddings)\.([^.]+)\.weight"
)
_COLLISIONS = "{}_managed_collision_collection._managed_collision_modules.{}."
_FUSED_STATE = re.compile(r"(?:(.*)\.)?([^.]+)\.(momentum1|momentum2|exp_avg_sq|iter)")
# As TorchRec's KeyedOptimizer and torch's `get_state_dict` have it.
_NAMED_STATE = re.compile(r"(?:.*?\.)??state\.(.+)\.([^.]+)")
_NUMBERED_STATE = re.compile(r"(^|\.)state\.\d+\.[^.]+$")
_OPTIONS = re.compile(r"(.*\.)?param_groups(\..*)?")
_MOST_SHOWN = 8


class Matching:
    """Its dicts go by the model's keys, and have stored keys."""

    def __init__(self, stored: Collection[str], rename: Rename, contents: Contents) -> None:
        kept, ours = renamed(stored, rename), contents.values
        self._stored, self._kept = stored, kept
        self.sources = by_new_name({key: _our_key(name, contents) for key, name in kept.items()})
        rest = {key: name for name, key in self.sources.items() if name not in ours}
        self.sources = {name: key for name, key in self.sources.items() if name in ours}
        # For a keyed table: its further fields, or the buffers of a managed-collision module.
        self.beside: dict[str, dict[str, str]] = {}
        for key in (key for key, table in contents.tables.items() if table.place.is_list):
            fields = {key_of(key, field): field for field in contents.tables[key].fields}
            own = {fields[name]: old for old, name in rest.items() if name in fields}
            if found := _TABLE.fullmatch(self.sources.get(key, "")):
                prefix = _COLLISIONS.format(*found.groups())
                own |= {old.removeprefix(prefix): old for old in stored if old.startswith(prefix)}
            self.beside[key] = own
            rest = {old: name for old, name in rest.items() if old not in own.values()}
        self.states: dict[str, dict[str, str]] = {}  # by field
        self._owners = self._by_ending()
        self.unknown = [name for key, name in rest.items() if not self._take_state(key)]

    def _by_ending(self) -> dict[str, dict[str, str | None]]:
        """Stored keys by each of their dotted endings, with the model's key, if they have one."""
        known = {key: name for name, key in self.sources.items()}
        found: dict[str, dict[str, str | None]] = {}
        for key in self._stored:
            for ending in _endings(key):
                found.setdefault(ending, {})[key] = known.get(key)
        return found

    def _take_state(self, key: str) -> bool:
        """Whether it is an optimizer's. That names a Parameter under prefixes of its own."""
        named, fused = _NAMED_STATE.fullmatch(key), _FUSED_STATE.fullmatch(key)
        if named and named[1] in self._owners:
            field, owners = named[2], self._owners[named[1]]
            shortest = min(owner.count(".") for owner in owners)
            owners = {own: name for own, name in owners.items() if own.count(".") == shortest}
        elif fused and (fused[3] != "exp_avg_sq" or f"{fused[2]}.weight" in self._owners):
            weight, field = f"{fused[2]}.weight", fused[3]
            # TorchRec puts the table's own key before its name.
            path = f".{fused[1] or ''}"
            path = path if path.endswith(f".{weight}") else f"{path}.{weight}"
            endings = (ending for ending in _endings(path) if ending.endswith(weight))
            owners = next(filter(None, map(self._owners.get, endings)), {})
        else:
            return bool(_OPTIONS.fullmatch(key))
        # One that is not loaded is a copy of the model, such as its average.
        if len(owners := {own: name for own, name in owners.items() if name}) > 1:
            raise ValueError(
                f"{key!r} may be the state of any of {sorted(owners)}: rename it to None"
            )
        for name in filter(None, owners.values()):
            if (other := self.states.setdefault(name, {}).setdefault(field, key)) != key:
                raise ValueError(
                    f"both {other!r} and {key!r} are state of {name!r}: rename one to None"
                )
        return True

    def advice(self, missing: Sequence[str]) -> str:
        """If most missing keys are stored under another prefix: how to say so."""
        votes: Counter[tuple[str, str]] = Counter()
        taken = set(self.sources.values())
        for name in missing:
            for ending in (e for e in _endings(name) if "." in e or e == name):
                keys = [
                    k for k in self._owners.get(ending, ()) if k in self._kept and k not in taken
                ]
                votes.update((key.removesuffix(ending), name.removesuffix(ending)) for key in keys)
                if keys:
                    break
        if not votes and any(map(_NUMBERED_STATE.search, self.unknown)):
            return (
                "An optimizer's state that numbers its Parameters can't be matched with them: "
                "rename it to None, and give it to the optimizer's load_state_dict."
            )
        if not votes:
            return "Give rename, or strict=False."
        old, new = votes.most_common(1)[0][0]
        if found := re.fullmatch(r"(.*?)(_embedding_module\.)?(embedding_bags|embeddings)\.", old):
            old = found[1]
        return (
            f"Perhaps rename needs {{{old!r}: {new!r}}}; a prefix that it maps to None is left out."
        )


def shown(keys: Sequence[str]) -> str:
    more = f" and {len(keys) - _MOST_SHOWN:,} more" if len(keys) > _MOST_SHOWN else ""
    return f"{sorted(keys)[:_MOST_SHOWN]}{more}"


def _our_key(name: str, contents: Contents) -> str:
    found = None if name in contents.values else _TABLE.fullmatch(name)
    own = f"{found[1]}{found[2]}.weight" if found else name
    return own if own in contents.tables or own in contents.aliases else name


def _endings(key: str) -> list[str]:
    """The longest first."""
    parts = key.split(".")
    return [".".join(parts[at:]) for at in range(len(parts))]
