"""What the sharded modules have in common."""

from __future__ import annotations

import abc
import dataclasses
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import nn

from shardemb.compile.module import TracedModule
from shardemb.layout.table import Table
from shardemb.lookup import calls
from shardemb.lookup.calls import TableCall, autocast_dtype
from shardemb.lookup.engine import engine_of
from shardemb.lookup.fusion import Fusion
from shardemb.lookup.route import Routes
from shardemb.lookup.sources import Feature, features_in
from shardemb.runtime import guards, private
from shardemb.runtime.transforms import refuse_transformed
from shardemb.table.sharded_table import ShardedTable
from shardemb.table.storage import MappedStorage


@dataclasses.dataclass(frozen=True)
class Statistics:
    """A module's lookups since it was built, resharded or last reset, and what it holds now.

    Each list has one number for each rank.
    """

    bytes_sent: list[int]  # to other ranks
    ids_served: list[int]
    ids_by_table: dict[str, list[int]]
    keys_by_table: dict[str, list[int]]
    memory_by_table: dict[str, list[int]]  # the bytes of a keyed table's rows, state and maps
    transport: str = "collectives"  # or "shared memory"
    # For each offloaded table: the distinct rows of each batch that had to be fetched.
    cache_misses_by_table: dict[str, list[int]] = dataclasses.field(default_factory=dict)
    # For each keyed table: those of `ids_by_table` that were not stored.
    unknown_by_table: dict[str, list[int]] = dataclasses.field(default_factory=dict)


class HeldTable(NamedTuple):
    """One of a module's tables."""

    key: str  # in the unsharded module's state dict, such as "weight"
    table: ShardedTable
    spec: Table  # with this module's options, and the table's present dtype


class _Registries(dict[ShardedTable, dict[str, Any]]):
    """The dict that holds each table's Parameter. `torch.export` would copy a plain dict's."""


class ShardedModule(nn.Module):
    """Looks some tables up, by routes that are built again when a table changes."""

    _fusion: Fusion | None = None
    _is_cast = True  # its lookups give the tables' `output_dtype`

    def _adopt(
        self,
        specs: Sequence[Table],
        tables: Sequence[ShardedTable],
        comm_dtype: torch.dtype | None = None,
        static: bool = False,
    ) -> None:
        self._specs, self._tables = list(specs), list(tables)
        self._comm_dtype, self._static = comm_dtype, static
        self._link()

    @abc.abstractmethod
    def _holders(self) -> dict[str, nn.Module]:
        """For each table, by its key in the unsharded module: the module whose `weight` it is."""

    def _link(self) -> None:
        self._built: Routes | None = None
        tables = self._tables
        if self._fusion is not None and tables[0].engine() is not self._fusion:
            self._fusion.add(tables[0])
        self._engine = engine_of(tables)
        registries = map(private.parameters_by_name, self._holders().values())
        self._registries = _Registries(zip(tables, registries, strict=True))
        for spec, table in zip(self._specs, tables, strict=True):
            table.watchers.append(weakref.WeakMethod(self._table_changed))
            if spec.max_norm is not None and not table.renormed:
                table.renormed = True
                self._engine.forget_shards()
        self._traced = TracedModule(self)
        self.follow_tables()

    def _table_changed(self, table: ShardedTable) -> None:
        self._registries[table]["weight"] = table.parameter
        self._built = None
        self._traced.forget_anchors()

    def follow_tables(self) -> None:
        """Call this once all tables have been changed, so that compiled code needn't be again."""
        self._traced.refresh()

    def reset_parameters(self) -> None:
        """Draw the initial values again. They depend on the seed, and not on the layout."""
        self._engine.send_waiting()
        for spec, table in zip(self._specs, self._tables, strict=True):
            table.initialize(spec.init_std, spec.padding_idx)

    def check(self) -> None:
        """Collective. Raise now for any fault that a GPU has found in an earlier batch.

        Static and prefetched lookups on a GPU otherwise raise two lookups late. This waits for the
        device.
        """
        self._engine.finish_lookup()
        self._engine.group.enter("check")
        self._routes()
        self.finish_lookups()

    def statistics(self, *, reset: bool = False) -> Statistics:
        """Collective. The bytes that each rank has sent, and the ids that it has looked up.

        Each list has one number per rank. With `reset`, the counts then start again from zero.

        Example:
            module.statistics().ids_by_table["item"]  # a number for each rank
        """
        routes, group, tables = self._usable_routes(), self._engine.group, self._engine.tables
        group.enter("statistics")
        mine = list(map(sum, _loads(routes, tables).values())) if routes else [0] * len(tables)
        unknown = _loads(routes, tables, unknown=True) if routes and routes.shards.mapped else {}
        held = {
            table.name: (*table.held(), sum(unknown.get(table, ())))
            for table in tables
            if isinstance(table, MappedStorage)
        }
        own_bytes = sum(table.bytes_sent for table in tables)
        own_bytes += routes.counts.bytes_sent() if routes else 0
        misses = {
            table.name: table.cache_counts.read()[0] if table.cache_counts else 0
            for table in tables
            if table.is_offloaded()
        }
        everyone = group.gather_objects((own_bytes, mine, held, misses))
        sent, served, holdings, missed = zip(*everyone, strict=True)
        if reset:
            self.reset_statistics()
        by_table = {t.name: [ids[n] for ids in served] for n, t in enumerate(self._engine.tables)}
        keys, memory, not_stored = (
            {name: [own[name][n] for own in holdings] for name in held} for n in range(3)
        )
        transport = group.transport.name(tables[0].local.device)
        fetched = {name: [own[name] for own in missed] for name in misses}
        totals = list(sent), list(map(sum, served))
        return Statistics(*totals, by_table, keys, memory, transport, fetched, not_stored)

    def local_loads(self) -> tuple[int, dict[ShardedTable, list[int]]]:
        """This rank's samples so far, and the ids that each of its shards was sent.

        A table's list is in the order of `table.rectangles`. The counts start again when those of
        `statistics()` do. This is not a collective.
        """
        tables, routes = self._tables, self._built
        if routes is None:
            return 0, {table: [0] * len(table.rectangles) for table in tables}
        return routes.counts.samples, _loads(routes, tables)

    def held_tables(self) -> list[HeldTable]:
        """The module's tables in order, for checkpoints and resharding."""
        return list(map(HeldTable, self._holders(), self._tables, self._current_specs()))

    def finish_lookups(self) -> None:
        """Collective. Wait for lookups in flight and raise their errors, before tables change."""
        self._engine.finish_lookup()
        if self._built is not None:
            self._built.check()
        if self._fusion is not None:
            self._fusion.check()

    def reset_statistics(self) -> None:
        """Start this rank's counts for `statistics()` again from zero."""
        if self._built is not None:
            self._built.counts.reset()
        for table in self._engine.tables:
            table.bytes_sent = 0
            if table.cache_counts is not None:
                table.cache_counts.reset()

    def _routes(self) -> Routes:
        guards.refuse_transforms()
        shards, routes = self._engine.shards(), self._built
        self._check_parameters()
        if routes is None or routes.shards is not shards:
            counts = None if self._fusion is None else self._fusion.counts()
            options = self._features(), self._comm_dtype, self._static, counts
            with torch.inference_mode(False):
                routes = self._built = Routes(shards, self._engine.label(), *options)
        return routes

    def _usable_routes(self) -> Routes | None:
        """None for tables on the CPU under an NCCL-only group, which is how Lightning leaves them.

        Nothing can be looked up there, but their keys can still be counted and evicted.
        """
        like = self._engine.tables[0].local
        return None if like.is_cpu and not self._engine.group.moves(like.device) else self._routes()

    def _check_parameters(self) -> None:
        """`functional_call` replaces them without telling a module."""
        for table, registry in self._registries.items():
            if registry.get("weight") is not table.parameter:
                raise RuntimeError(guards.REPLACED)

    def _features(self) -> list[Feature]:
        specs = [
            dataclasses.replace(spec, dtype=table.rows_dtype()) if self._is_cast else spec
            for spec, table in zip(self._current_specs(), self._tables, strict=True)
        ]
        return features_in(specs, [table.number for table in self._tables])

    def _current_specs(self) -> list[Table]:
        """A cast may have changed a table's dtype, and a plan may have offloaded it."""
        return [
            dataclasses.replace(
                spec, dtype=table.local.dtype, offload=spec.offload or (table.offload and "cpu")
            )
            for spec, table in zip(self._specs, self._tables, strict=True)
        ]

    def _call(self, name: str, number: int, **arguments: Any) -> Sequence[torch.Tensor]:
        """Make one of the `TableCall`s on the engine's table of that number."""
        if torch.compiler.is_compiling():
            return self._traced.call_table(name, number, arguments)
        refuse_transformed(name, arguments)
        like, table = self._routes().shards.locals[number], self._engine.tables[number]
        autocast = table.output_dtype or autocast_dtype(like.device, like.dtype)
        return calls.run(TableCall.make(name, self._engine, number, autocast, arguments))

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Any:
        try:
            return super()._apply(fn, recurse)
        finally:
            # With the flags of `torch.__future__`, torch swaps or replaces the Parameters.
            for table, registry in self._registries.items():
                if registry["weight"]._traced_as is None:
                    table.bind(registry["weight"])
            self.follow_tables()

    def __getstate__(self) -> dict[str, Any]:
        linked = "_built", "_traced", "_engine", "_registries", "_readers"
        return super().__getstate__() | dict.fromkeys(linked)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._link()

    def __prepare_scriptable__(self) -> Any:
        raise RuntimeError(guards.TRACED)

    def _replicate_for_data_parallel(self) -> Any:
        raise RuntimeError(guards.DATA_PARALLEL)


def _loads(
    routes: Routes, tables: Sequence[ShardedTable], unknown: bool = False
) -> dict[ShardedTable, list[int]]:
    first, shards = unknown * len(routes.shards.local), routes.shards.of_table
    served = routes.counts.ids_served.tolist()[first:]
    return {table: [served[shard] for shard in shards[table.number]] for table in tables}


def sharded_modules(model: nn.Module) -> Iterator[ShardedModule]:
    return (module for module in model.modules() if isinstance(module, ShardedModule))


def has_static_shapes(model: nn.Module) -> bool:
    return any(module._static for module in sharded_modules(model))
