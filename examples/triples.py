"""Knowledge graphs: read from a folder of triples files, or generated."""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import torch
from textfile import InputError, read_rows

_STEMS = {"train": ["train"], "valid": ["valid", "validation", "val", "dev"], "test": ["test"]}
_SUFFIXES = ("", ".txt", ".tsv", ".csv")
_HEADINGS = (
    {"head", "subject", "source"},
    {"relation", "predicate", "rel"},
    {"tail", "object", "target"},
)


class Graph(NamedTuple):
    """Each split has a row of ids for each triple: head, relation, tail."""

    entities: int
    relations: int
    train: torch.Tensor
    valid: torch.Tensor
    test: torch.Tensor


def read_graph(folder: Path) -> Graph:
    """`folder` holds train and test files, and perhaps valid. Ids follow the order of names."""
    splits = [list(_read_triples(path)) if path else [] for path in _find_files(folder)]
    entities = _numbered({name for split in splits for h, _, t in split for name in (h, t)})
    relations = _numbered({r for split in splits for _, r, _ in split})
    ids = [[(entities[h], relations[r], entities[t]) for h, r, t in split] for split in splits]
    tensors = [torch.tensor(split, dtype=torch.int64).view(-1, 3) for split in ids]
    return Graph(len(entities), len(relations), *tensors)


def generate_graph(entities: int = 120, relations: int = 12, triples: int = 3000) -> Graph:
    """The triples that a hidden, narrow DistMult scores highest."""
    generator = torch.Generator().manual_seed(0)
    entity, relation = torch.randn(entities + relations, 6, generator=generator).split(entities)
    entity = entity / entity.norm(dim=1, keepdim=True)
    scores = torch.einsum("hd,rd,td->hrt", entity, relation, entity)
    best = (scores >= scores.flatten().topk(triples).values[-1]).nonzero()
    best = best[torch.randperm(len(best), generator=generator)]
    return Graph(entities, relations, *best.tensor_split([triples * 8 // 10, triples * 9 // 10]))


def _numbered(names: set[str]) -> dict[str, int]:
    return {name: number for number, name in enumerate(sorted(names))}


def _find_files(folder: Path) -> Iterator[Path | None]:
    try:
        paths = sorted(folder.iterdir())
    except OSError as error:
        raise InputError(f"{folder}: {error.strerror}") from None
    for split, stems in _STEMS.items():
        names = {stem + suffix for stem in stems for suffix in _SUFFIXES}
        found = [path for path in paths if path.name.lower().removesuffix(".gz") in names]
        if len(found) > 1:
            raise InputError(f"{folder} has both {found[0].name} and {found[1].name}: keep one")
        if not found and split != "valid":
            raise InputError(f"{folder} has no {split}.txt, {split}.tsv or {split}.csv")
        yield found[0] if found else None


def _read_triples(path: Path) -> Iterator[tuple[str, ...]]:
    order, width, count = [0, 1, 2], 3, 0
    for index, (number, cells) in enumerate(read_rows(path, width)):
        if index == 0:
            named = [[i for i, c in enumerate(cells) if c.lower() in names] for names in _HEADINGS]
            if all(named):
                order, width = [columns[0] for columns in named], len(cells)
                continue
        if len(cells) < width or any(cells[width:]) or not all(cells[i] for i in order):
            raise InputError(
                f"{path}, line {number}: expected head, relation and tail, but found {cells!s:.80}"
            )
        count += 1
        yield tuple(cells[i] for i in order)
    if not count:
        raise InputError(f"{path} has no triples")
