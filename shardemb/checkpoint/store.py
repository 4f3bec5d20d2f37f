"""A checkpoint's folder in an object store, which has neither locks nor renames.

As on a disk, each save writes a subfolder of its own, and then replaces the index. One job writes
at a time, so every other subfolder is then an old or an abandoned one.
"""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterator

from shardemb.checkpoint import folder
from shardemb.checkpoint.folder import FINISHED, INDEX, SUBFOLDER
from shardemb.checkpoint.url import Url


@folder.writing.register
@contextlib.contextmanager
def _writing(path: Url) -> Iterator[str]:
    """After a failure it leaves all as it is, since a commit that seemed to fail may yet arrive."""
    if path.is_file():  # which a store would keep beside the folder
        raise FileExistsError("it is a file, and a checkpoint is a folder")
    folder.refuse_foreign(path, folder.read_index(path))
    (path / (subfolder := folder.new_subfolder())).mkdir()
    yield subfolder
    with contextlib.suppress(OSError):
        if subfolder.encode() in (folder.read_index(path) or b""):
            _tidy(path, subfolder)


@folder.commit.register
def _commit(path: Url, subfolder: str, index: bytes) -> None:
    (path / INDEX).write_bytes(index)
    with contextlib.suppress(OSError):  # the save has succeeded, whatever becomes of this
        (path / subfolder / FINISHED).write_bytes(b"")


@folder.reading.register
@contextlib.contextmanager
def _reading(path: Url) -> Iterator[bytes | None]:
    yield folder.read_index(path)


@folder.has_finished_saves.register
def _has_finished_saves(path: Url) -> bool:
    return any((path / name / FINISHED).is_file() for name in _subfolders(path))


def _subfolders(path: Url) -> list[str]:
    return list(filter(re.compile(SUBFOLDER).fullmatch, path.names()))


def _tidy(path: Url, kept: str) -> None:
    for name in set(_subfolders(path)) - {kept}:
        for file in (path / name).names():
            (path / name / file).unlink()
        (path / name).rmdir()
