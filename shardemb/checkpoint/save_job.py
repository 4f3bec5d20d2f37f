"""Writes a save's entries: in step with the other ranks, or alone in the background."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from shardemb.checkpoint import chunks, folder
from shardemb.checkpoint import progress as bars
from shardemb.checkpoint.reports import Reports
from shardemb.checkpoint.url import Location
from shardemb.runtime.dcp_index import Item
from shardemb.runtime.errors import shared_type


class Writing:
    def __init__(
        self,
        path: Location,
        entries: chunks.Entries,
        aliases: Mapping[str, str],
        rank: int,
        locks: contextlib.ExitStack,
    ) -> None:
        self.path, self.entries, self.aliases = path, entries, aliases
        self.rank, self.locks = rank, locks

    def write(self, subfolder: str, progress: bool = False) -> chunks.Written:
        total, is_shown = chunks.written_bytes(self.entries), progress and self.rank == 0
        with naming(self.path), bars.bar("Saving", total, is_shown) as advance:
            return chunks.write(self.path, subfolder, self.entries, self.rank, advance)

    def commit(self, subfolder: str, by_rank: Sequence[chunks.Written]) -> None:
        if self.rank == 0:
            written = [item for items in by_rank for item in items]
            with naming(self.path):
                index = chunks.index_of(self.path, self.entries, self.aliases, written)
                folder.commit(self.path, subfolder, index)

    def run_alone(self, subfolder: str, early: chunks.Written, reports: Reports, size: int) -> None:
        """In the background, where no collective may be made. `early` has been written already."""
        with self.locks, reports.alive():
            try:
                written = early + self._write_or_give_way(subfolder)
                if self.rank == 0:
                    theirs = [_from_json(reports.hear(rank)) for rank in range(1, size)]
                    self.commit(subfolder, [written, *theirs])
                reports.tell(_as_json(written) if self.rank else None)
            except Exception as error:
                reports.tell(error=error)
                if self.rank == 0:
                    raise
            finally:
                for rank in range(1, size) if self.rank == 0 else ():
                    reports.wait_until_gone(rank)
            try:
                if self.rank > 0:
                    reports.hear(0)
            except OSError:
                if not folder.is_committed(self.path, subfolder):
                    raise

    def _write_or_give_way(self, subfolder: str) -> chunks.Written:
        try:
            return self.write(subfolder)
        except Exception as error:
            with contextlib.suppress(OSError):  # a full disk then has room for the report
                if isinstance(self.path, Path):
                    os.truncate(self.path / folder.data_file(subfolder, self.rank), 0)
            raise shared_type(error)(f"rank {self.rank}: {error}") from error


def _as_json(written: chunks.Written) -> list[Any]:
    return [[key, *item[:-1], (item.checksum or b"").hex()] for key, item in written]


def _from_json(listed: list[Any]) -> chunks.Written:
    return [
        (key, Item(tuple(offsets), tuple(sizes), file, start, length, bytes.fromhex(digest)))
        for key, offsets, sizes, file, start, length, digest in listed
    ]


@contextlib.contextmanager
def naming(path: Location) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise type(error)(f"can't save to {path}: {error}") from error
