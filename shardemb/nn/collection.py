"""Many tables behind one lookup."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

import torch
import torch.distributed as dist

from shardemb.layout.sharding import Sharding
from shardemb.layout.table import Table
from shardemb.lookup import calls
from shardemb.lookup.forward import Lookup
from shardemb.lookup.prefetch import Prefetched
from shardemb.lookup.ragged import ragged_in
from shardemb.lookup.request import Request
from shardemb.lookup.route import as_names
from shardemb.lookup.sources import features_in
from shardemb.nn.batch import keys_of, sources_of
from shardemb.nn.construct import Config, Device, build_tables
from shardemb.nn.holder import TableHolder, refuse_old_keys
from shardemb.nn.result import Lookups
from shardemb.nn.retrieval import CollectionRetrieval
from shardemb.nn.table_view import readers_of, values_behind
from shardemb.runtime.group import Group
from shardemb.table.sharded_table import LocalShard, ShardedTable
from shardemb.table.storage import MappedStorage


class EmbeddingCollection(CollectionRetrieval):
    """Tables of any sizes, dtypes and layouts, looked up in one call with one set of collectives.

    Building it and calling it are collective.

    Args:
        tables: `Table`s and `KeyedTable`s, with distinct names. A feature that several of them
            name is looked up in each, and its results are named `feature@table`.
        sharding: "auto", "row", "column", "table", "replicate", a `Grid`, a `Plan`, or a dict of
            the first six by table name or glob.
        group: The process group; by default all ranks.
        device: Of the shards; by default torch's default device.
        seed: Of the initial values; by default drawn from rank 0's generator.
        grad_reduction: Whether the ranks' gradients are averaged ("mean") or added up ("sum").
        comm_dtype: The dtype in which rows and gradients travel; by default the table's.
        static_shapes: A promise that this rank's batches keep the sizes of its first, which spares
            an exchange and a read from the device.
        output_dtype: Of the looked-up rows, and of the products in `scores`, `cross_entropy`,
            `topk` and `rank`. The tables, their sums and their gradients keep their own.

    Raises:
        TypeError, ValueError: On every rank, if an argument is wrong or differs between ranks.
        MemoryError: On every rank, if one can't hold its shards. On a GPU it is also a
            `torch.OutOfMemoryError`.

    Example:
        tables = EmbeddingCollection([Table("user", 1000, 16), Table("item", 500, 16)], "row")
        out = tables({"user": torch.tensor([3, 7]), "item": torch.tensor([[1, 2], [0, 4]])})
        out.values.shape  # [2, 32]
    """

    def __init__(
        self,
        tables: Iterable[Table],
        sharding: Sharding = "auto",
        *,
        group: dist.ProcessGroup | None = None,
        device: Device = None,
        seed: int | None = None,
        grad_reduction: str = "mean",
        comm_dtype: torch.dtype | None = None,
        static_shapes: bool = False,
        output_dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()

        def validate() -> Config:
            if comm_dtype not in (None, torch.float32, torch.bfloat16, torch.float16):
                raise TypeError(
                    f"comm_dtype must be bfloat16, float16 or float32, not {comm_dtype}"
                )
            specs = _checked(list(tables))
            options = {"comm_dtype": comm_dtype, "static_shapes": bool(static_shapes)}
            return Config(specs, sharding, [device] * len(specs), options)

        specs, sharded = build_tables(
            validate, Group(group), seed, grad_reduction, device, output_dtype
        )
        for spec, table in zip(specs, sharded, strict=True):
            self.add_module(self._escaped(spec.name), CollectionTable(table))
        self._adopt(specs, sharded, comm_dtype, bool(static_shapes))
        self.reset_parameters()

    @property
    def features(self) -> list[str]:
        """The names of all features, in table order and then feature order."""
        return [feature.name for feature in features_in(self._specs)]

    def forward(self, batch: Any, features: Iterable[str] | None = None) -> Lookups:
        """Collective. Look a batch up. Rows travel in the background, until they are first read.

        Args:
            batch: A `Batch`, a dict by feature, a `KeyedJaggedTensor`, or what `prefetch` returned.
            features: Look up only these, and ignore the batch's other keys. All ranks must name
                the same. A prefetched batch keeps those that `prefetch` was given.

        Raises:
            IndexError, KeyError, TypeError, ValueError: On every rank, if any rank's batch is bad
                or the ranks are in different lookups. Nothing has changed then.

        Example:
            tables(batch, features=["user"])["user"]  # [bags, dim]
        """
        if torch.compiler.is_compiling():
            names = None if features is None else as_names(features)
            if isinstance(batch, Prefetched):
                outputs, call = self._traced.look_up_prefetched(batch, names)
                return Lookups(outputs, call, None, batch.inverse, batch.ragged)
            outputs, call, given = self._traced.look_up(names, sources_of, batch, keys_of(batch))
            return Lookups(outputs, call, None, given.inverse, ragged_in(given, outputs.unpooled))
        if isinstance(batch, Prefetched):
            request = batch.sent.request_for(self._routes(), features, self.training)
            ragged = batch.ragged
        else:
            request = Request(self._routes(), features, sources_of, batch, 0, self.training)
            is_read = request.sources and request.error is None and request.outputs.unpooled
            ragged = ragged_in(request.sources, request.outputs.unpooled) if is_read else {}  # type: ignore[arg-type]
        lookup = Lookup(self._engine, request)
        inverse = request.sources.inverse if request.sources else None
        return Lookups(request.outputs, calls.run(lookup), lookup, inverse, ragged)

    def prefetch(self, batch: Any, features: Iterable[str] | None = None) -> Prefetched:
        """Collective. Check a batch, copy it to the tables' device, and start sending its ids.

        It takes and raises what a lookup does. All ranks must use their prefetched batches in the
        same order.

        Example:
            coming = tables.prefetch(next_batch)
            ...  # the present step
            out = tables(coming)
        """
        if not torch.compiler.is_compiling():
            return Prefetched(self._engine, self._routes(), features, sources_of, batch)
        if features is not None:
            raise ValueError("in compiled code, give features to the lookup and not to prefetch")
        return batch  # nothing can outlive a graph in flight, so the lookup does it all

    def weight(self, table: str) -> torch.nn.Parameter:
        """A table's Parameter, with the whole table's shape and this rank's values.

        Raises KeyError for an unknown name, as do the other methods that take one.

        Example:
            nn.init.xavier_uniform_(tables.weight("item"))
        """
        return self._tables[self._number(table)].parameter  # type: ignore[return-value]

    def _escaped(self, table: str) -> str:
        """A name that a child can have. Distinct tables get distinct ones."""
        is_taken = hasattr(type(self), table) or table == "training" or table.startswith("_")
        if "." not in table and not is_taken:
            return table
        return "_table_" + re.sub("[^A-Za-z0-9]", lambda found: f"_{ord(found[0]):x}_", table)

    def _holders(self) -> dict[str, torch.nn.Module]:
        held = (child for child in self.children() if isinstance(child, CollectionTable))
        return {f"{child._table.name}.weight": child for child in held}

    def _link(self) -> None:
        self._readers = [readers_of(table) for table in self._tables if not table.place.is_list]
        super()._link()

    def follow_tables(self) -> None:
        super().follow_tables()
        for readers in self._readers:
            readers.follow_table()

    def _load_from_state_dict(self, state: Any, prefix: str, *rest: Any) -> None:  # type: ignore[override]
        refuse_old_keys(state, prefix)
        # `full_state_dict` has each table's own name.
        names = {f"{prefix}{s.name}.": f"{prefix}{self._escaped(s.name)}." for s in self._specs}
        # One table's own name may be another's escaped one, so all are renamed at once.
        if any(own + "weight" in state for own in names.keys() - names.values()):
            fields = {field for table in self._tables for field in table.fields}
            keys = [(own + field, new + field) for own, new in names.items() for field in fields]
            state.update({new: state.pop(own) for own, new in keys if own in state})
        super()._load_from_state_dict(state, prefix, *rest)

    def local_shards(self, table: str) -> list[LocalShard]:
        """This rank's rectangles of a table: `rows`, `columns`, and a view of their `values`."""
        return self._tables[self._number(table)].local_shards()

    def full_weight(self, table: str) -> torch.Tensor:
        """Collective and differentiable: a copy of a whole table, `[rows, dim]`."""
        return self._call("full_weight", self._matrix(table))[0]

    def scores(self, table: str, query: torch.Tensor) -> torch.Tensor:
        """Collective and differentiable: `query @ weight.T`, without gathering the table.

        `query` is `[..., dim]`, and the result `[..., rows]`.
        """
        return self._retrieve("scores", self._matrix(table), query)[0]

    def num_keys(self, table: str) -> int:
        """Collective. How many keys a `KeyedTable` has stored, on all ranks together.

        Example:
            tables.num_keys("user")
        """
        return self._mapped(table, "num_keys").count_ids()

    def keys(self, table: str) -> torch.Tensor:
        """Collective. The keys that a `KeyedTable` has stored, ascending, as int64 on the CPU.

        Example:
            tables.keys("user")
        """
        return self._mapped(table, "keys").all_ids()

    def upsert(
        self, table: str, keys: torch.Tensor | None = None, rows: torch.Tensor | None = None
    ) -> None:
        """Collective. Store keys of a `KeyedTable` at once, with these rows and fresh state.

        Args:
            table: Its name.
            keys: This rank's own, `[n]`, or none. Of a key that is given twice, the last row of
                the highest rank wins. The `padding_key` is passed over.
            rows: `[n, dim]`, of any floating-point dtype and on any device.

        Raises:
            TypeError, ValueError: On every rank, if the table is not keyed, or any rank's tensors
                have a bad dtype or shape.
            MemoryError: On every rank, if the table can't grow. Nothing has changed then.

        Example:
            tables.upsert("item", new_items, encoder(descriptions))
        """
        self._mapped(table, "upsert").upsert(keys, values_behind(rows))

    def evict(
        self,
        table: str,
        *,
        idle_steps: int | None = None,
        keep: int | None = None,
        keys: torch.Tensor | None = None,
    ) -> int:
        """Collective. Remove keys of a `KeyedTable`, with their state. Returns how many went.

        Args:
            table: Its name.
            idle_steps: Remove the keys that none of the table's last so many steps touched. The
                counts of keys that are not yet stored expire likewise.
            keep: Keep only so many stored keys: the most recently touched, and then the lowest.
            keys: Remove these, and their counts. Each rank brings its own, or none.

        Raises:
            TypeError, ValueError: On every rank, if the table is not keyed, if no rank gives any of
                the three, or if a number is negative or differs between ranks.

        Example:
            tables.evict("user", idle_steps=10_000)
        """
        return self._mapped(table, "evict").evict(idle_steps, keep, keys)

    def _mapped(self, name: str, call: str) -> MappedStorage:
        """Collective. Begin a call on a table's keys."""
        table = self._tables[self._number(name)]
        if not isinstance(table, MappedStorage):
            raise TypeError(f"table {name!r} is not a KeyedTable")
        self._engine.finish_lookup()
        self._engine.group.enter(f"{call} of {name!r}")
        self._usable_routes()
        return table


class CollectionTable(TableHolder):
    """One of a collection's tables. It is a module, so that its Parameter is `name.weight`."""

    def __init__(self, table: ShardedTable) -> None:
        super().__init__()
        self._keep(table)

    def extra_repr(self) -> str:
        table = self._table
        rows = "keys" if table.place.is_list else table.rows
        return f"{rows}, {table.dim}, sharding={str(table.place)!r}"


def _checked(tables: Sequence[Table]) -> Sequence[Table]:
    if not tables:
        raise ValueError("a collection needs at least one table")
    for table in tables:
        if not isinstance(table, Table):
            raise TypeError(f"a collection takes shardemb.Table objects, not {table!r}")
    features = [feature.name for feature in features_in(tables)]
    for what, names in (("tables", [table.name for table in tables]), ("features", features)):
        name, count = Counter(names).most_common(1)[0]
        if count > 1:
            raise ValueError(f"{count} {what} are named {name!r}")
    return tables
