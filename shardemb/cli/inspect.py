"""List what a checkpoint, an export or a delta holds."""

from __future__ import annotations

import argparse
import math
import sys
from collections.abc import Iterator, Mapping

import xxhash

from shardemb.checkpoint import chunks, folder, safetensors_file
from shardemb.checkpoint.url import Location, located
from shardemb.layout.units import counted, format_bytes
from shardemb.serving import notes
from shardemb.table.storage import Form, key_of

_READ_AT_ONCE = 32 << 20


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("path", help="a checkpoint's folder, an export or a delta; or its URL")
    parser.add_argument(
        "--verify", action="store_true", help="read it all, and check every checksum"
    )


def run(arguments: argparse.Namespace) -> int:
    encoding = sys.stdout.encoding or "utf-8"
    try:
        path = located(arguments.path)
        for line in (_file if path.is_file() else _checkpoint)(path, arguments.verify):
            print(line.encode(encoding, "backslashreplace").decode(encoding), flush=True)
    except (ImportError, OSError, ValueError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    return 0


def _checkpoint(path: Location, verifies: bool) -> Iterator[str]:
    with folder.reading(path) as index:
        if index is None:
            raise FileNotFoundError(f"{path} is neither a file nor a folder with a checkpoint")
        reader = chunks.Reader(path, index)
        header = reader.read_header()
        forms = {
            key: Form(entry.dtype, entry.shape)
            for key, entry in reader.entries.items()
            if entry.shape is not None and entry.dtype and key not in header["aliases"]
        }
        items = {item for entry in reader.entries.values() for item in entry.items}
        size, files = format_bytes(sum(i.length for i in items)), len({i.file for i in items})
        yield f"A checkpoint of format {header['version']}: {size} in {counted(files, 'file')}"
        tables = {key: _rows(key, forms, key in header.get("steps", ())) for key in header["seeds"]}
        yield from _tables(tables, forms)
        dense = (key for key in header["keys"] if key in forms and key not in tables)
        yield _dense([forms[key] for key in dense])
        for number, optimizer in enumerate(header["optimizers"]):
            prefix = f"shardemb/optimizers/{number}/"
            size = format_bytes(sum(f.nbytes for k, f in forms.items() if k.startswith(prefix)))
            held = counted(len(optimizer["state"]), "Parameter")
            yield f"Optimizer {number}: {optimizer['name']}, with {size} of state for {held}"
        yield f"Extra: {reader.read_object(chunks.EXTRA)!r}"
        if verifies:
            reader.verify_all()
            yield f"All {len(items):,} checksums are right"


def _file(path: Location, verifies: bool) -> Iterator[str]:
    header = safetensors_file.read_header(path)
    forms = header.forms
    if "shardemb" not in header.metadata:
        yield "A safetensors file that is another program's, or an export of format 1"
        yield from _tables(
            {key: f"{list(form.shape)}" for key, form in forms.items()}, forms, False
        )
        if verifies:
            raise ValueError(f"{path} has no checksums")
        return
    own = notes.notes_in(path, header)
    kind, version = header.metadata["shardemb"].split()
    size, quantized = format_bytes(path.stat().st_size), f", in {own.quantize}" * bool(own.quantize)
    yield f"{'A' if own.base else 'An'} {kind} of format {version}: {size}{quantized}"
    yield from [f"Follows: {own.base}"] * bool(own.base)
    yield f"State: {own.state}"
    if own.base is None:
        keyed = {key for key in own.tables if key_of(key, "last_steps") in forms}
        yield from _tables({key: _rows(key, forms, key in keyed) for key in own.tables}, forms)
    else:
        rows = {key: forms[f"{key}/rows"] for key in own.tables}
        keyed = {key for key in own.tables if f"{key}/removed" in forms}
        yield from _tables({key: _changes(key, forms) for key in own.tables}, rows)
    of_keyed = {key.removesuffix("weight") for key in keyed}
    yield _dense(
        [
            form
            for key, form in forms.items()
            if key.rpartition("/")[0] not in own.tables and key not in own.tables
            if key[: key.rfind(".") + 1] not in of_keyed
        ]
    )
    if verifies:
        digests = {key: _digest(path, header.starts[key], form) for key, form in forms.items()}
        if own.checksum != own.checksum_with(digests):
            raise ValueError(f"{path} is damaged: its checksum is wrong")
        yield "The checksum is right"


def _digest(path: Location, start: int, form: Form) -> str:
    digest, end = xxhash.xxh3_128(), start + form.nbytes
    for at in range(start, end, _READ_AT_ONCE):
        digest.update(safetensors_file.read_range(path, at, min(at + _READ_AT_ONCE, end)))
    return notes.labelled(form, digest.hexdigest())


def _rows(key: str, forms: Mapping[str, Form], is_keyed: bool) -> str:
    rows, width = forms[key].shape
    waiting = forms[key_of(key, "waiting_keys")].shape[0] if is_keyed else 0
    found = f"{counted(rows, 'key' if is_keyed else 'row')} x {width}"
    return found + f", and {waiting:,} waiting" * bool(waiting)


def _changes(key: str, forms: Mapping[str, Form]) -> str:
    count, removed = forms[f"{key}/ids"].shape[0], forms.get(f"{key}/removed")
    if removed is None:
        return f"{counted(count, 'row')} changed"
    return f"{counted(count, 'key')} changed or new, {removed.shape[0]:,} removed"


def _tables(about: Mapping[str, str], forms: Mapping[str, Form], tables: bool = True) -> list[str]:
    lines = [("table" if tables else "tensor", "holds", "dtype", "size")]
    for key, text in about.items():
        name = key.removesuffix(".weight") if tables else key
        dtype, size = str(forms[key].dtype).removeprefix("torch."), format_bytes(forms[key].nbytes)
        lines.append((name if name.isprintable() else repr(name), text, dtype, size))
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return ["", *("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines), ""]


def _dense(forms: list[Form]) -> str:
    values, size = sum(math.prod(f.shape) for f in forms), sum(form.nbytes for form in forms)
    return (
        f"Dense: {counted(len(forms), 'tensor')}, {counted(values, 'value')}, {format_bytes(size)}"
    )
