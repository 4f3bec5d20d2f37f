"""The unsharded model's state as one safetensors file. See docs/serving.md."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import nn

from shardemb.checkpoint import progress as bars
from shardemb.checkpoint.contents import Contents
from shardemb.checkpoint.drift import checksums_of, refuse_drift
from shardemb.checkpoint.names import finish_lookups, group_of, is_spread, table_keys, whole_of
from shardemb.checkpoint.safetensors_file import DTYPE_NAMES, Header, Writer, replacing
from shardemb.checkpoint.url import located
from shardemb.serving import notes
from shardemb.serving import quantize as forms
from shardemb.table.history import KEPT_EXPORTS, Base
from shardemb.table.sharded_table import ShardedTable, name_states
from shardemb.table.storage import Changes, Form, Named, key_of


def export(
    path: str | os.PathLike[str],
    model: nn.Module,
    *,
    quantize: str | None = None,
    since: str | os.PathLike[str] | None = None,
    progress: bool = False,
) -> None:
    """Collective. Rank 0 writes one safetensors file, with the keys of `full_state_dict`.

    Tables pass through it in bands, so no rank holds one. A file that is there already stays whole
    until the new one replaces it.

    Args:
        path: The file, which only rank 0 must see, or any URL that fsspec knows.
        model: Any module.
        quantize: "float16", "bfloat16", "int8" or "int4", for the tables alone.
        since: An earlier export or delta, with the same `quantize`. The file is then a delta, with
            only the rows that have changed since. That needs `track_changes`.
        progress: Show a bar on rank 0.

    Raises:
        OSError: On every rank, if the file can't be written.
        TypeError, ValueError: On every rank, if `quantize` is unknown or doesn't suit a table, or
            if some of the state is not a dense tensor, or ranks differ in a dense Parameter,
            or if the changes `since` that file are not known.

    Example:
        shardemb.export("model.safetensors", model, quantize="int8")
    """
    group = group_of(model)
    group.enter("export")
    finish_lookups(model)
    job = _Export(model, quantize)
    with torch.inference_mode(False), torch.no_grad(), contextlib.ExitStack() as opened:
        checksums = group.together(lambda: job.inspect(path, since), job.facts)
        refuse_drift(job.contents, checksums)
        job.name_states()
        job.measure_tables(None if since is None else job.find_bases(since))
        job.on_rank_0(lambda: job.open(opened, progress))
        for key, value in job.contents.values.items():
            job.write(key, value)
        job.on_rank_0(job.finish)
        job.on_rank_0(opened.close)
    for table in job.contents.tables.values():
        table.history.note_export()


class _Export:
    def __init__(self, model: nn.Module, quantize: str | None) -> None:
        self.model, self.group, self.quantize = model, group_of(model), quantize
        self.facts: dict[str, object] = {"quantize": quantize}
        self.forms: dict[str, Form] = {}
        self.bands: dict[str, Callable[[], Iterator[Named]]] = {}

    def inspect(self, path: str | os.PathLike[str], since: object) -> dict[str, int]:
        if not os.path.basename(path):
            raise ValueError("export's path must name a file, and not a folder")
        if self.group.rank == 0:
            self.path = located(path)
        self.facts["whether it is a delta"] = since is not None
        self.contents = Contents(self.model)
        self.facts |= self.contents.facts()
        # An output layer that shares a table is no table, and keeps the values as they are.
        self.kinds = dict.fromkeys(table_keys(self.model), self.quantize)
        forms.check(self.quantize, "", 0)
        for key, value in self.contents.values.items():
            if isinstance(value, ShardedTable):
                forms.check(self.kinds.get(key), value.name, value.dim)
            elif (
                torch.is_tensor(value)
                and value.layout == torch.strided
                and value.dtype in DTYPE_NAMES
            ):
                self.forms[key] = Form(value.dtype, value.shape)
            else:
                raise TypeError(
                    f"safetensors holds only dense tensors of plain dtypes, and not {key!r}"
                )
        return checksums_of(self.contents)

    def name_states(self) -> None:
        """Collective."""
        self.notes = notes.Notes(states_of(self.contents), self.quantize)
        self.tables = {key: self.contents.values[key] for key in self.notes.tables}

    def find_bases(self, since: str | os.PathLike[str]) -> dict[str, Base]:
        """Collective. The state that each table has in that file."""

        def read() -> tuple[notes.Notes, Header, str]:
            return *notes.read_notes(path := located(since)), str(path)

        found = self.group.together(lambda: read() if self.group.rank == 0 else None)[0]
        assert found is not None
        earlier, header, where = found
        self.notes, bases = self.notes._replace(base=earlier.state), {}
        if earlier.tables.keys() != self.tables.keys():
            raise ValueError(f"{where} is of another model: it has the tables {[*earlier.tables]}")
        if earlier.quantize != self.quantize:
            kinds = f"quantize={earlier.quantize!r}, not {self.quantize!r}"
            raise ValueError(f"a delta must be like its base, and {where} has {kinds}")
        for key, table in self.tables.items():
            if not table.history.is_tracked:
                raise ValueError(
                    f"the changes of {key!r} are not known: call shardemb.track_changes(model) "
                    "before training"
                )
            if (base := table.history.bases.get(earlier.tables[key])) is None:
                raise ValueError(
                    f"the changes of {key!r} since {where} are not known, so export it whole. A "
                    f"base is one of the model's last {KEPT_EXPORTS} exports since track_changes, "
                    "or an export of exactly the state that it was loaded with, or had then."
                )
            dtype = header.forms[f"{key}/rows" if earlier.base else key].dtype
            if dtype != self._form_of(key)[0]:
                raise ValueError(f"{key!r} has been cast since {where}, so export it whole")
            bases[key] = base
        return bases

    def _form_of(self, key: str) -> tuple[torch.dtype, int]:
        table = self.tables[key]
        return forms.form_of(self.kinds.get(key), table.local.dtype, table.dim)

    def measure_tables(self, bases: Mapping[str, Base] | None) -> None:
        """Collective. The forms of their entries."""
        for key, table in self.tables.items():
            own = table.changes_since(bases[key]) if bases else Changes(table.forms(), table.bands)
            rows, (dtype, width) = "weight/rows" if bases else "weight", self._form_of(key)
            own.forms[rows] = Form(dtype, (own.forms[rows].shape[0], width))
            self.forms |= {key_of(key, field): form for field, form in own.forms.items()}
            self.bands[key] = own.bands

    def on_rank_0(self, work: Callable[[], object]) -> None:
        """Collective, so that all ranks raise its error."""

        def attempt() -> None:
            try:
                work()
            except OSError as error:
                raise type(error)(f"can't export to {self.path}: {error}") from error

        self.group.together(lambda: attempt() if self.group.rank == 0 else None)

    def open(self, opened: contextlib.ExitStack, progress: bool) -> None:
        total = sum(form.nbytes for form in self.forms.values())
        self.advance = opened.enter_context(bars.bar("Exporting", total, progress))
        file = opened.enter_context(replacing(self.path))
        self.writer = Writer(file, self.forms, self.notes.metadata())

    def write(self, key: str, value: Any) -> None:
        """Collective for a table or a DTensor."""
        if isinstance(value, ShardedTable):
            for band in self.bands[key]():
                self._append(key, band)
        else:
            self._append(key, {"weight": whole_of(value) if is_spread(value) else value})

    def _append(self, key: str, bands: Named) -> None:
        def append() -> None:
            for field, band in bands.items():
                if field in ("weight", "weight/rows") and (kind := self.kinds.get(key)):
                    band = forms.quantized(band, kind, self.tables[key].name)
                self.writer.append(key_of(key, field), band)
                self.advance(band.nbytes)

        self.on_rank_0(append)

    def finish(self) -> None:
        digests = {
            key: notes.labelled(self.forms[key], digest.hexdigest())
            for key, digest in self.writer.digests.items()
        }
        own = self.notes._replace(
            dense=notes.combined({k: digests[k] for k in self.contents.dense})
        )
        self.writer.write_header(own._replace(checksum=own.checksum_with(digests)).metadata())


def states_of(contents: Contents) -> dict[str, str]:
    """Collective. The name of each table's state, under each of its keys."""
    name_states(contents.group, list(contents.tables.values()))
    tables = ((k, v) for k, v in contents.values.items() if isinstance(v, ShardedTable))
    return {key: str(table.history.name) for key, table in tables}
