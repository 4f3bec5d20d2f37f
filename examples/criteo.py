"""Streams Criteo's click logs: a label, 13 numbers and 26 hexadecimal categories a row."""

import itertools
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

import torch
from clicks import NUMBERS, Clicks, Field
from launch import World
from textfile import InputError, read_rows

import shardemb

CATEGORIES = [f"C{n}" for n in range(1, 27)]
COLUMNS = ["label", *(f"I{n}" for n in range(1, NUMBERS + 1)), *CATEGORIES]
HOLD_OUT_EVERY = 10

_MISSING = {"", "NA", "N/A", "n/a", "NaN", "nan", "NULL", "null", "None", r"\N"}
_NUMBER = r"[-+]?(?:\d{1,30}(?:\.\d*)?|\.\d+)(?:[eE][-+]?\d\d?)?"
_FORMS = [
    (r"[01](?:\.0+)?", "0 or 1"),
    *[(f"(?:{_NUMBER})?", "a number")] * NUMBERS,
    *[(r"[0-9a-fA-F]*", "hexadecimal")] * len(CATEGORIES),
]
_ROW = re.compile("\0".join(pattern for pattern, _ in _FORMS))


class CriteoClicks:
    """One pass over some files. Every tenth row of each is held out.

    Every rank checks every row, so that all stop at a broken one without having to tell each other.
    """

    def __init__(
        self, paths: Sequence[Path], max_rows: int, batch_size: int, static_shapes: bool = False
    ) -> None:
        self.fields = [Field(name, max_rows) for name in CATEGORIES]
        self._paths, self._rows = paths, max_rows
        self._batch_size, self._static_shapes = batch_size, static_shapes
        # A wrong file should show now, not after hours of training on those before it.
        for path in paths:
            if next(read_criteo(path), None) is None:
                raise InputError(f"{path} has no rows")

    def batches(self, world: World, start: int = 0, held_out: bool = False) -> Iterator[Clicks]:
        chosen = (
            row
            for path in self._paths
            for count, row in enumerate(read_criteo(path), 1)
            if (count % HOLD_OUT_EVERY == 0) == held_out
        )
        rows = itertools.islice(chosen, start * self._batch_size, None)
        while batch := list(itertools.islice(rows, self._batch_size)):
            if len(batch) == self._batch_size or not self._static_shapes:
                yield self._convert(batch[world.share(len(batch))], len(batch))

    def _convert(self, rows: list[list[str]], total: int) -> Clicks:
        labels = torch.tensor([float(row[0]) for row in rows])
        counts = [float(cell or 0) for row in rows for cell in row[1 : 1 + NUMBERS]]
        numbers = torch.tensor(counts, dtype=torch.float64).view(-1, NUMBERS)
        numbers = (numbers.sign() * numbers.abs().log1p()).float()
        # An empty cell is a category of its own, so each bag has one id.
        cells = (row[column] for column in range(1 + NUMBERS, len(COLUMNS)) for row in rows)
        hashed = [(int(cell, 16) + 1) % self._rows if cell else 0 for cell in cells]
        ids = torch.tensor(hashed, dtype=torch.int64)
        return Clicks(numbers, shardemb.Batch(CATEGORIES, ids, torch.ones_like(ids)), labels, total)


def read_criteo(path: Path) -> Iterator[list[str]]:
    """Each row's cells, checked, in the order of `COLUMNS`. A missing value is ""."""
    order, width = range(len(COLUMNS)), len(COLUMNS)
    for index, (number, cells) in enumerate(read_rows(path, len(COLUMNS))):
        if index == 0:
            names = [cell.lower() for cell in cells]
            if all(name.lower() in names for name in COLUMNS):
                order, width = [names.index(name.lower()) for name in COLUMNS], len(cells)
                continue
            if len(cells) == width and all(_is_heading(cell) for cell in cells[: 1 + NUMBERS]):
                continue
        if len(cells) < width or any(cells[width:]):
            raise InputError(f"{path}, line {number}: expected {width} columns, found {len(cells)}")
        row = ["" if cells[column] in _MISSING else cells[column] for column in order]
        if not _ROW.fullmatch("\0".join(row)):
            for name, cell, (pattern, form) in zip(COLUMNS, row, _FORMS, strict=True):
                if not re.fullmatch(pattern, cell):
                    raise InputError(f"{path}, line {number}: {name} is {cell[:40]!r}, not {form}")
        yield row


def _is_heading(cell: str) -> bool:
    return cell not in _MISSING and not re.fullmatch(_NUMBER, cell)
