"""A checkpoint's folder, which holds a whole checkpoint at every moment, whoever else uses it.

Each save writes into a subfolder of its own, and then replaces the index in one rename. While a
job writes or reads a subfolder, its rank 0 holds a shared lock there. A subfolder is removed only
if nobody holds that lock and the index doesn't name it. A lock ends with its process, and no save
waits for another. store.py adds what differs in an object store.
"""

from __future__ import annotations

import contextlib
import fcntl
import functools
import io
import os
import re
import secrets
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

from shardemb.checkpoint.url import Location, located

INDEX = ".metadata"  # torch.distributed.checkpoint's name for it
HEADER = "shardemb/header"  # the first key in the index
FINISHED = "finished"  # in a subfolder, once the index has named it
SUBFOLDER = "shardemb-[0-9a-f]{16}"


def location(path: str | os.PathLike[str]) -> Location:
    if path == "":
        raise ValueError("a checkpoint's path must name a folder that all ranks see, not ''")
    return located(path)


def data_file(subfolder: str, rank: int, part: int = 0) -> str:
    return f"{subfolder}/__{rank}_{part}.distcp"


def new_subfolder() -> str:
    return f"shardemb-{secrets.token_hex(8)}"


def is_ours(path: Location, index: bytes) -> bool:
    """Also if the index is damaged, so that it doesn't pass for another program's."""
    return HEADER.encode() in index or has_finished_saves(path)


def refuse_foreign(path: Location, index: bytes | None) -> None:
    if index and HEADER.encode() not in index:
        raise FileExistsError(f"{path / INDEX} is not shardemb's, so it is left alone")


@functools.singledispatch
@contextlib.contextmanager
def writing(path: Any) -> Iterator[str]:
    """The name of a new subfolder, which is removed at the end unless it has been committed."""
    refuse_foreign(path, read_index(path))
    path.mkdir(parents=True, exist_ok=True)
    _tidy(path)
    try:
        while True:  # until it is locked, another job may take the subfolder for an abandoned one
            subfolder = new_subfolder()
            (path / subfolder).mkdir()
            with _lock(path, subfolder, os.O_RDWR | os.O_CREAT, fcntl.LOCK_SH) as held:
                if held:
                    yield subfolder
                    return
    finally:
        with contextlib.suppress(OSError):
            _tidy(path)


@functools.singledispatch
def commit(path: Any, subfolder: str, index: bytes) -> None:
    """Make `index` the checkpoint's. All that it names must be on the disk already."""
    (path / subfolder / INDEX).write_bytes(index)
    for written in (path / subfolder / INDEX, path / subfolder, path):
        sync(written)
    os.replace(path / subfolder / INDEX, path / INDEX)
    sync(path)
    with contextlib.suppress(OSError):  # the save has succeeded, whatever becomes of this
        (path / subfolder / FINISHED).touch()


@functools.singledispatch
@contextlib.contextmanager
def reading(path: Any) -> Iterator[bytes | None]:
    """The index, if there is one. Until the end, no save removes the files that it names."""
    while True:
        index = read_index(path)
        named = re.search(f"({SUBFOLDER})/".encode(), index or b"")
        if named is None:
            yield index
            return
        with _lock(path, named[1].decode(), os.O_RDONLY, fcntl.LOCK_SH) as held:
            # If the files are gone, either a save has just replaced them, or they are lost.
            if held or read_index(path) == index:
                yield index
                return


def sync(path: Location) -> None:
    """A store has a file for good once that is closed."""
    if not isinstance(path, Path):
        return
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def start_sync(file: BinaryIO, start: int) -> None:
    """Have the disk take what has been written from `start` on, while the next part is made."""
    if not isinstance(file, io.IOBase):  # it is a store's
        return
    file.flush()
    if hasattr(os, "posix_fadvise"):  # Linux first writes the pages that it is told to drop
        os.posix_fadvise(file.fileno(), start, file.tell() - start, os.POSIX_FADV_DONTNEED)


def is_committed(path: Location, subfolder: str) -> bool:
    return (path / subfolder / FINISHED).is_file()


@functools.singledispatch
def has_finished_saves(path: Any) -> bool:
    return any(path.glob(f"shardemb-*/{FINISHED}"))


def read_index(path: Location) -> bytes | None:
    # A copy that left the hidden index behind must not pass for an empty folder. Another job may
    # commit its first save at any moment, so the index is looked for again.
    if not (path / INDEX).is_file():
        if not has_finished_saves(path):
            return None
        if not (path / INDEX).is_file():
            raise ValueError(f"{path} holds a checkpoint's data, but {path / INDEX} is missing")
    return (path / INDEX).read_bytes()


def _tidy(path: Path) -> None:
    """Remove the subfolders of replaced and abandoned saves, and nothing else."""
    exclusive = fcntl.LOCK_EX | fcntl.LOCK_NB
    for name in filter(re.compile(SUBFOLDER).fullmatch, os.listdir(path)):
        with contextlib.suppress(OSError):
            with _lock(path, name, os.O_RDWR | os.O_CREAT, exclusive) as held:
                # The index is read only now, when nobody can still commit this subfolder.
                if held and name.encode() not in (read_index(path) or b""):
                    shutil.rmtree(path / name, ignore_errors=True)
            (path / name).rmdir()  # NFS keeps it for as long as the locked file is open


@contextlib.contextmanager
def _lock(path: Path, subfolder: str, flags: int, operation: int) -> Iterator[bool]:
    """Lock rank 0's file, which every subfolder has. False if it is taken, or has been removed."""
    file = path / data_file(subfolder, 0)
    with contextlib.ExitStack() as stack:
        try:
            descriptor = os.open(file, flags, 0o666)
            stack.callback(os.close, descriptor)
            held = _flock(descriptor, operation) and file.exists()
            stack.callback(_flock, descriptor, fcntl.LOCK_UN)  # a forked child may keep it open
        except FileNotFoundError:
            held = False
        yield held


def _flock(descriptor: int, operation: int) -> bool:
    try:
        fcntl.flock(descriptor, operation)
    except OSError as error:
        # A file system that has no locks must still serve one job at a time.
        return not isinstance(error, BlockingIOError)
    return True
