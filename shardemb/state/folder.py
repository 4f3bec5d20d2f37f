"""A checkpoint's folder, which holds a whole checkpoint at every moment of a save.

Each save writes into a subfolder of its own, and then replaces the index in one rename.
"""

from __future__ import annotations

import contextlib
import os
import re
import secrets
import shutil
from pathlib import Path

INDEX = ".metadata"  # torch.distributed.checkpoint's name for it
HEADER = "shardemb/header"  # the first key in the index
_FINISHED = "finished"  # in a subfolder, once the index has named it
_SUBFOLDER = re.compile(r"shardemb-[0-9a-f]{16}")


def local_path(path: str | os.PathLike[str]) -> Path:
    if "://" in os.fspath(path) or not os.fspath(path):
        raise ValueError(f"a checkpoint's path must name a folder that all ranks see, not {path!r}")
    return Path(path)


def begin(path: Path) -> str:
    """Make a subfolder for a new checkpoint, and return its name."""
    require_index_if_finished(path)
    index = _index_text(path)
    if index and HEADER not in index:
        raise FileExistsError(f"{path / INDEX} is not shardemb's, so it is left alone")
    path.mkdir(parents=True, exist_ok=True)
    tidy(path)
    name = f"shardemb-{secrets.token_hex(8)}"
    (path / name).mkdir()
    return name


def commit(path: Path, name: str) -> None:
    """Make the subfolder's index the checkpoint's, once all that it names is on the disk."""
    for written in (path / name / INDEX, path / name, path):
        sync(written)
    os.replace(path / name / INDEX, path / INDEX)
    sync(path)
    with contextlib.suppress(OSError):  # the save has succeeded, whatever becomes of this
        (path / name / _FINISHED).touch()


def require_index_if_finished(path: Path) -> None:
    """A copy that left the hidden index behind must not pass for a folder with nothing saved."""
    if not (path / INDEX).exists() and any(path.glob(f"shardemb-*/{_FINISHED}")):
        raise ValueError(f"{path} holds a checkpoint's data, but {path / INDEX} is missing")


def tidy(path: Path) -> None:
    """Remove the subfolders of earlier and unfinished saves, and nothing else."""
    index = _index_text(path)
    for entry in path.iterdir():
        if _SUBFOLDER.fullmatch(entry.name) and entry.name not in index:
            shutil.rmtree(entry, ignore_errors=True)


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _index_text(path: Path) -> str:
    # Searched as text: it may be damaged, or a stranger's pickle.
    return (path / INDEX).read_text("latin-1") if (path / INDEX).exists() else ""
