"""What `cross_entropy`, `topk` and `rank` share: all ranks' queries meet all rows, block by block.

    [headers] → [queries] → for each tile of rows and of queries: product, kernel → [results]

The ranks that hold the table are its owners. Each gets every query, and answers with a few numbers
per query. With a replica, a rank is its own and only owner, and only the headers travel.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F

from shardemb._C import wire
from shardemb.layout import grid as grids
from shardemb.layout.table import sum_dtype
from shardemb.lookup.calls import TableCall
from shardemb.lookup.engine import Engine
from shardemb.retrieval.by_key import ByKey
from shardemb.retrieval.queries import Arguments, Queries
from shardemb.retrieval.tiles import Tile, spans_by_rank, tiles
from shardemb.runtime import memory, streams
from shardemb.runtime.group import FREE_WORDS, digest
from shardemb.uneven.tensors import exchange_tensors

# The most queries and scores in a block. It should stay in the cache from a product to the kernel
# that follows. On a GPU it must also be large enough to hide the 30 µs that launching both takes.
# The third limit is on a tile's values, since a tile may be copied, to cast or pad it.
BLOCK_LIMITS = {"cpu": (512, 1 << 19, 1 << 20), "cuda": (1024, 1 << 23, 1 << 22)}
LEAST_NORM = 1e-12  # as in `F.normalize`


class Header(NamedTuple):
    """What each rank tells the others. It travels as a lookup's header, so either can meet both."""

    queries: int = 0  # without those whose target is ignored
    excluded: int = 0
    k: int = 0
    has_bias: int = 0
    trains_query: int = 0
    trains_bias: int = 0


_WORDS = Header(*FREE_WORDS[: len(Header._fields)])


class Block(NamedTuple):
    """Scores, of which the columns past the tile's rows mean nothing."""

    scores: torch.Tensor
    queries: slice  # among those that this rank serves
    requester: int  # of the first query, and if there is a bias of all
    place: slice  # of the tile, among all rows that this rank scores


class ScoringCall(TableCall):
    """Making one raises on every rank if any rank's arguments are wrong."""

    def __init__(
        self, engine: Engine, number: int, autocast: torch.dtype | None, **arguments: Any
    ) -> None:
        super().__init__(engine, number, autocast)
        table, group, self.device = self.table, self.table.group, self.table.local.device
        given = Arguments(self.method, **arguments)
        self.name = f"{given.method} of {table.name!r} in {self.dtype}, from {engine.label()}"
        # The owners apply these to all ranks' queries, so ranks that differ in them must raise.
        self.normalizes = given.normalize is True
        if given.softcap is not None or self.normalizes:
            cap = float(given.softcap) if isinstance(given.softcap, int) else given.softcap
            self.name += f", with softcap={cap} and normalize={self.normalizes}"
        if streams.is_capturing(self.device):
            raise RuntimeError(
                f"{given.method} reads its sizes from the GPU, which a CUDA graph can't capture: "
                "call it outside the graph"
            )
        group.begin(lambda: self.name)
        self.everyone = self._agree(given, autocast is not None)
        self.header = self.everyone[group.rank]
        self.is_alone = group.size == 1 or grids.is_replicated(table.grid)
        self.requesters = [self.header] if self.is_alone else self.everyone
        self.by_key = ByKey(table) if table.place.is_keyed else None
        self.matrix: Any = self.by_key or table
        self.spans = spans_by_rank(self.matrix)
        self.is_owner = group.rank in self.spans
        self.served = [header.queries * self.is_owner for header in self.requesters]
        self.has_bias = any(header.has_bias for header in self.requesters)
        self._shape_blocks()

    def _agree(self, given: Arguments, autocast: bool) -> list[Header]:
        """Every rank's header. This is the one read from the device."""
        group, tag = self.table.group, digest(self.name) >> 2
        words, error, own = [0] * wire.HEADER_WORDS, None, None
        try:
            own = self.own = Queries(self.table, given, autocast)
        except Exception as caught:
            error, words[wire.FLAGS] = caught, wire.FAILED
        else:
            excluded = 0 if own.excluded is None else own.excluded.numel()
            trains = (t is not None and t.requires_grad for t in (given.query, given.bias))
            header = Header(own.count, excluded, int(given.k), own.bias is not None, *trains)
            for word, value in zip(_WORDS, header, strict=True):
                words[word] = int(value)
        words[wire.TAG] = tag
        mine = torch.tensor(words, device=self.device)
        if own is not None and (faulty := own.is_faulty()) is not None:
            mine[wire.FLAGS] = faulty * wire.FAILED
        if own is not None and own.ignored is not None:
            mine[_WORDS.queries] -= own.ignored.sum()
        if group.size > 1:
            mine = group.exchange_headers(mine.repeat(group.size), self.name)
        everyone = mine.view(group.size, -1).tolist()
        if any(words[wire.FLAGS] & wire.FAILED or words[wire.TAG] != tag for words in everyone):
            group.raise_on_all(error if own is None else own.fault(), self.name)
        return [Header(*(words[word] for word in _WORDS)) for words in everyone]

    def _shape_blocks(self) -> None:
        """A query's blocks have one shape on all ranks, so equal rows get equal scores."""
        most_queries, most_scores, most_values = BLOCK_LIMITS[self.device.type]
        counts = [header.queries for header in self.requesters]
        # A product adds one bias to all its queries, and each rank has its own.
        counts = counts if self.has_bias else [sum(counts)]
        self.query_tiles: list[tuple[slice, int]] = []
        self._most_queries, at = 1, 0
        for requester, count in enumerate(counts):
            for size in grids.even_split(count, -(-count // most_queries)) if count else ():
                self.query_tiles += [(slice(at, at + size), requester)] * self.is_owner
                self._most_queries, at = max(self._most_queries, size), at + size
        limit = max(1, min(most_scores // self._most_queries, most_values // self.table.dim))
        longest = max([1, *(len(span.rows) for spans in self.spans.values() for span in spans)])
        even = -(-longest // -(-longest // limit))
        # An odd multiple of 16. Lines that lie a power of two apart compete for the same sets of
        # the cache, which makes the product for the table's gradient three times as slow.
        self.height = -(-even // 16) * 16 | 16

    def spread(self, own: torch.Tensor, lengths: Sequence[int] | None = None) -> torch.Tensor:
        """Collective. All ranks' tensors, joined, on each owner. By default a line per query."""
        if self.is_alone:
            return own
        ranks = range(len(self.everyone))
        lengths = lengths or [header.queries for header in self.everyone]
        send = [[own] * (rank in self.spans) for rank in ranks]
        shapes = [[(length, *own.shape[1:])] * self.is_owner for length in lengths]
        received = exchange_tensors(self.table.group, send, shapes, own.dtype, self.device)
        return torch.cat([own[:0], *itertools.chain(*received)])

    def collect(self, answers: torch.Tensor) -> torch.Tensor:
        """Collective. From a line per served query: `[owners, this rank's queries, ...]`."""
        if self.is_alone:
            return answers[None]
        send = [[part] * self.is_owner for part in answers.split(self.served)]
        shape = self.header.queries, *answers.shape[1:]
        shapes = [[shape] * (rank in self.spans) for rank in range(len(send))]
        received = exchange_tensors(self.table.group, send, shapes, answers.dtype, self.device)
        return torch.stack(list(itertools.chain(*received)))

    def spread_bias(self, bias: torch.Tensor | None) -> list[torch.Tensor | None]:
        """Collective. For each requester, a copy of its bias for the rows that this rank scores."""
        if not self.has_bias or self.is_alone:
            return [None if bias is None else bias.to(self.dtype, copy=True)]
        send = [[] if bias is None else self.parts_for(r, bias) for r in range(len(self.everyone))]
        mine = [(len(span.rows),) for span in self.spans.get(self.table.group.rank, [])]
        shapes = [mine * header.has_bias for header in self.everyone]
        received = exchange_tensors(self.table.group, send, shapes, self.dtype, self.device)
        return [torch.cat(parts) if parts else None for parts in received]

    def parts_for(self, rank: int, by_row: torch.Tensor) -> list[torch.Tensor]:
        """Views of a `[rows]` tensor, one for each span that a rank scores."""
        return [by_row[rows.start : rows.stop] for rows, _ in self.spans.get(rank, [])]

    def new_block(self) -> torch.Tensor:
        return memory.empty((self._most_queries, self.height), self.dtype, self.device)

    def padded(self, lines: torch.Tensor) -> torch.Tensor:
        """Some rows, or their bias, as a product takes them."""
        if missing := self.height - len(lines):
            lines = F.pad(lines, (0, 0) * (lines.dim() - 1) + (0, missing))
        return lines.to(self.dtype)

    def product(
        self,
        block: torch.Tensor,
        queries: torch.Tensor,
        rows: torch.Tensor,
        bias: torch.Tensor | None,
    ) -> torch.Tensor:
        """`F.linear` of padded rows, into the start of `block`."""
        if bias is None:
            return torch.mm(queries, rows.T, out=block[: len(queries)])
        return torch.addmm(self.padded(bias), queries, rows.T, out=block[: len(queries)])

    def blocks(
        self,
        queries: torch.Tensor,
        biases: Sequence[torch.Tensor | None],
        gradient: torch.Tensor | None = None,
    ) -> Iterator[tuple[Tile, Iterator[Block]]]:
        """Collective. Each tile, cast, with its blocks. A block overwrites the one before."""
        block, at = self.new_block(), 0

        def blocks_of(rows: torch.Tensor, place: slice) -> Iterator[Block]:
            for own, requester in self.query_tiles:
                bias = biases[requester]
                bias = None if bias is None else bias[place]
                yield Block(self.product(block, queries[own], rows, bias), own, requester, place)

        for rows, own, part, _ in tiles(self.matrix, self.spans, self.height, gradient):
            units, norms = self.normalized(own) if self.normalizes else (own, None)
            values, at = self.padded(units), at + len(rows)
            tile = Tile(rows, values[: len(rows)], part, None if norms is None else (units, norms))
            yield tile, blocks_of(values, slice(at - len(rows), at))

    @staticmethod
    def normalized(rows: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """As `F.normalize` gives them, but in float32 or better, and their norms."""
        rows = rows.to(sum_dtype(rows.dtype))
        norms = torch.linalg.vector_norm(rows, dim=1, keepdim=True)
        return rows / norms.clamp(min=LEAST_NORM), norms
