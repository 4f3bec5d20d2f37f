"""What safetensors' own library can't: write a file in bands, and read a header from a URL."""

from __future__ import annotations

import contextlib
import fcntl
import glob
import json
import os
import secrets
import shutil
import tempfile
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import torch
import xxhash

from shardemb.checkpoint import folder
from shardemb.checkpoint.url import Location, Url
from shardemb.table.storage import Form

DTYPE_NAMES = {
    **{torch.float64: "F64", torch.float32: "F32", torch.float16: "F16", torch.bfloat16: "BF16"},
    **{torch.int64: "I64", torch.int32: "I32", torch.int16: "I16", torch.int8: "I8"},
    **{torch.uint64: "U64", torch.uint32: "U32", torch.uint16: "U16", torch.uint8: "U8"},
    **{torch.float8_e4m3fn: "F8_E4M3", torch.float8_e5m2: "F8_E5M2"},
    **{torch.bool: "BOOL", torch.complex64: "C64"},
}


_DTYPES = {name: dtype for dtype, name in DTYPE_NAMES.items()}
_LONGEST_HEADER = 100_000_000  # as in safetensors


class Writer:
    """Each tensor's bands must come in their order."""

    def __init__(self, file: BinaryIO, forms: Mapping[str, Form], notes: Mapping[str, str]) -> None:
        self._file, self._entries = file, dict[str, object]()
        starts, end = {}, 0
        # The widest types first, so that all are aligned.
        for key, form in sorted(forms.items(), key=lambda item: -item[1].dtype.itemsize):
            starts[key], end = end, end + form.nbytes
            kind = {"dtype": DTYPE_NAMES[form.dtype], "shape": list(form.shape)}
            self._entries[key] = kind | {"data_offsets": [starts[key], end]}
        self.write_header(notes)
        self._next = {key: file.tell() + at for key, at in starts.items()}
        self.digests = {key: xxhash.xxh3_128() for key in forms}

    def write_header(self, notes: Mapping[str, str]) -> None:
        """Later notes must be as long as the first."""
        text = json.dumps({"__metadata__": notes} | self._entries, ensure_ascii=False).encode()
        text += b" " * (-len(text) % 8)
        self._file.seek(0)
        self._file.write(len(text).to_bytes(8, "little") + text)

    def append(self, key: str, band: torch.Tensor) -> None:
        if band.numel():
            self.digests[key].update(data := bytes_of(band))
            self._file.seek(self._next[key])
            self._file.write(data)
            folder.start_sync(self._file, self._next[key])
            self._next[key] += band.nbytes


def bytes_of(tensor: torch.Tensor) -> Any:
    if not tensor.numel():
        return b""
    values = tensor.detach().cpu().resolve_conj().contiguous().view(-1)
    # A view as bytes needs a stride of 1, which a single element may lack.
    return values.as_strided(values.shape, (1,)).view(torch.uint8).numpy().data


class Header(NamedTuple):
    metadata: dict[str, str]
    forms: dict[str, Form]
    starts: dict[str, int]  # in the file


def read_range(path: Location, start: int, end: int) -> bytes:
    if isinstance(path, Url):
        return path.read_bytes(start, end)
    with path.open("rb") as file:
        file.seek(start)
        return file.read(end - start)


def read_header(path: Location) -> Header:
    return parse_header(path, lambda *span: read_range(path, *span), path.stat().st_size)


def parse_header(path: Location, read: Callable[[int, int], bytes], size: int) -> Header:
    """`read` gives a range of the file's bytes, of which there are `size`."""
    try:
        first = 8 + int.from_bytes(read(0, 8) if size else b"", "little")
        if first > min(size, _LONGEST_HEADER):
            raise ValueError(f"the file has {size:,} bytes, and the header would need {first:,}")
        entries = json.loads(read(8, first))
        metadata = dict(entries.pop("__metadata__", None) or {})
        forms = {k: Form(_DTYPES[own["dtype"]], own["shape"]) for k, own in entries.items()}
        starts = {key: first + own["data_offsets"][0] for key, own in entries.items()}
        expected = first
        for key in sorted(forms, key=lambda key: entries[key]["data_offsets"]):
            begin, end = (first + at for at in entries[key]["data_offsets"])
            if (begin, end - begin) != (expected, forms[key].nbytes) or min([0, *forms[key].shape]):
                raise ValueError(f"the place of {key!r} doesn't fit its shape")
            expected = end
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        problem = f"its header can't be read ({type(error).__name__}: {error})"
        raise ValueError(f"{path} is damaged, or is no safetensors file: {problem}") from None
    if size != expected:
        fault = "truncated" if size < expected else "damaged"
        raise ValueError(f"{path} is {fault}: it has {size:,} bytes, not {expected:,}")
    return Header(metadata, forms, starts)


def replacing(path: Location) -> contextlib.AbstractContextManager[BinaryIO]:
    """A new file, which takes the place of `path` once it is whole and stored."""
    if path.is_dir():
        raise IsADirectoryError("it is a folder")
    return _uploading(path) if isinstance(path, Url) else _renaming(path)


@contextlib.contextmanager
def _uploading(path: Url) -> Iterator[BinaryIO]:
    """A store takes a file only from its start to its end, so that is first written here."""
    with tempfile.TemporaryFile() as file:
        yield file
        file.seek(0)
        with path.open("wb") as upload:
            shutil.copyfileobj(file, upload, 8 << 20)


@contextlib.contextmanager
def _renaming(path: Path) -> Iterator[BinaryIO]:
    path.parent.mkdir(parents=True, exist_ok=True)
    for other in path.parent.glob(f"{glob.escape(path.name)}.{'[0-9a-f]' * 8}.partial"):
        # Its writer holds a lock for as long as it lives.
        with contextlib.suppress(OSError), other.open("r+b") as abandoned:
            fcntl.flock(abandoned, fcntl.LOCK_EX | fcntl.LOCK_NB)
            other.unlink()
    partial = path.with_name(f"{path.name}.{secrets.token_hex(4)}.partial")
    try:
        # A file without a name ends with its process. It gets one through /proc.
        os.stat("/proc/self/fd")
        descriptor = os.open(path.parent, os.O_TMPFILE | os.O_WRONLY, 0o666)
        written = Path(f"/proc/self/fd/{descriptor}")
    except (AttributeError, OSError):
        descriptor, written = os.open(partial, os.O_CREAT | os.O_EXCL | os.O_WRONLY, 0o666), partial
    try:
        with open(descriptor, "wb") as file:
            with contextlib.suppress(OSError):  # not every file system has locks
                fcntl.flock(file, fcntl.LOCK_EX)
            if path.exists():
                shutil.copymode(path, written)
            yield file
            file.flush()
            folder.sync(written)
            if written != partial:  # only with a descriptor does Python follow the link
                os.link(written, partial, src_dir_fd=descriptor)
            os.replace(partial, path)
        folder.sync(path.parent)
    finally:
        partial.unlink(missing_ok=True)
