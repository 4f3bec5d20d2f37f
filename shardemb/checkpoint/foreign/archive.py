"""What `torch.save` wrote: a zip archive of a pickle and of each storage's bytes."""

from __future__ import annotations

import bisect
import contextlib
import functools
import io
import pickle
import struct
import zipfile
from collections.abc import Iterator
from typing import Any

import torch

from shardemb.checkpoint.foreign.stored import BAND_BYTES, Raw, Stored, Window, in_one_chunk
from shardemb.checkpoint.url import Location
from shardemb.runtime import private
from shardemb.runtime.errors import is_out_of_memory

_LOCAL_HEADER = struct.Struct("<26xHH")  # it ends with the lengths of a name and of extra fields


class Archive:
    """`size` bytes of a file, from `start` on. `value` is what was saved, with empty tensors."""

    def __init__(self, path: Location, start: int, size: int) -> None:
        self._path, self._start, self._size = path, start, size
        self._verified: set[str] = set()
        with self._opened() as file:
            self._zip = zipfile.ZipFile(self._file())
            self._members = sorted(self._zip.infolist(), key=lambda member: member.header_offset)
            for member in self._members:
                if member.filename.split("/")[1:2] != ["data"]:
                    self._verify(member)
            try:
                self.value = private.load_without_values(file)
            except pickle.UnpicklingError:
                if not (
                    names := torch.serialization.get_unsafe_globals_in_checkpoint(self._file())
                ):
                    raise
            else:
                return
        is_sharded = any(name.startswith("torch.distributed") for name in names)
        raise ValueError(
            f"{path} holds one rank's part of sharded tensors: have all ranks write them with "
            "torch.distributed.checkpoint.save"
            if is_sharded
            else f"{path} holds {', '.join(sorted(names))}, which only code could rebuild: save "
            "the state dict alone, or allow those with torch.serialization.add_safe_globals"
        )

    def stored(self, tensor: torch.Tensor, name: str) -> Stored:
        """One of the tensors in `value`."""
        if private.offset_in_file(tensor) is None or tensor.is_conj() or tensor.is_neg():
            raise TypeError(f"{name!r} in {self._path} is not a plain, dense tensor with values")
        return in_one_chunk(tensor.shape, tensor.dtype, functools.partial(self._locate, tensor))

    def _locate(self, tensor: torch.Tensor) -> Raw:
        """Torch works the place out from the storages' sizes, so it is held against the archive."""
        start: Any = private.offset_in_file(tensor)
        number = bisect.bisect(self._members, start, key=lambda member: member.header_offset)
        member = self._members[number - 1]
        with self._opened() as file:
            file.seek(member.header_offset)
            skipped = _LOCAL_HEADER.size + sum(_LOCAL_HEADER.unpack(file.read(_LOCAL_HEADER.size)))
            found = member.header_offset + skipped, member.file_size, member.compress_type
            if found != (start, tensor.untyped_storage().nbytes(), zipfile.ZIP_STORED):
                raise ValueError("its tensors don't lie where torch.save puts them")

        def verify() -> None:
            with self._opened():
                self._verify(member)

        first = self._start + start + int(tensor.storage_offset()) * tensor.itemsize
        return Raw(self._path, first, tensor.stride(), verify)

    def _verify(self, member: zipfile.ZipInfo) -> None:
        """Torch doesn't test the checksums, and can be told to leave them 0."""
        if member.CRC and member.filename not in self._verified:
            with self._zip.open(member) as stream:
                while stream.read(BAND_BYTES // 8):
                    pass
            self._verified.add(member.filename)

    def _file(self) -> Any:
        return io.BufferedReader(Window(self._path, self._start, self._size))

    @contextlib.contextmanager
    def _opened(self) -> Iterator[Any]:
        """An error in the block, unless it is the disk's or the memory's, means damage."""
        try:
            yield self._file()
        except Exception as error:
            if is_out_of_memory(error) or (isinstance(error, OSError) and error.errno):
                raise
            where = f" after byte {self._start:,}" if self._start else ""
            raise ValueError(
                f"{self._path} is damaged or truncated{where}, or is not as torch.save writes by "
                f"default, as with another pickle_protocol or serialization_format: {error}"
            ) from error
