"""What has become of a keyed table's keys since a named state.

Each key has the step that last touched it anyway. So only the keys that were evicted or set by
other means need a list, which the table's history keeps.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator

import torch

from shardemb.keyed import eviction, moving
from shardemb.keyed.contents import WAITING
from shardemb.keyed.shard import KeyedShard
from shardemb.table.history import Base
from shardemb.table.storage import Changes, Form, Named

_PARTS = {"keys": "weight/ids", "weight": "weight/rows", "last_steps": "weight/last_steps"}


def changes_since(table: KeyedShard, base: Base) -> Changes:
    """Collective."""
    group, history, columns = table.group, table.history, table.stored.used()
    lists = itertools.chain(*group.gather_objects(history.keys_since(base)))
    listed = torch.cat([torch.empty(0, dtype=torch.int64, device="cpu"), *lists]).unique()
    slots = table.stored.find(listed.to(table.local.device))
    is_changed = columns["last_steps"] > base.steps
    is_changed |= history.is_rewritten_since(base)
    is_changed[slots[slots >= 0]] = True
    is_stored = group.all_reduce((slots >= 0).int()).cpu() if len(listed) else listed
    changed = is_changed.nonzero()[:, 0]
    count = eviction.count_keys(table, len(changed))

    # A served table counts no uses, so it gets no waiting keys.
    rest = {"weight/removed": listed[is_stored == 0]}
    rest |= {WAITING + name: listed[:0] for name in table.waiting.columns}
    for name in ("steps", "seed"):
        rest[name] = torch.tensor(getattr(table, name), device="cpu")
    forms = {_PARTS[n]: Form(v.dtype, (count, table.dim)[: v.dim()]) for n, v in columns.items()}
    forms |= {name: Form(values.dtype, values.shape) for name, values in rest.items()}

    def bands() -> Iterator[Named]:
        for band in moving.bands(table, columns, changed):
            yield {_PARTS[name]: values for name, values in band.items()}
        yield rest

    return Changes(forms, bands)
