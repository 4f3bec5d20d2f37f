"""A file or a folder in an object store, through fsspec, with some of the methods of a `Path`.

A store's errors become OSErrors, and no message has the credentials of a URL or of the store.
"""

from __future__ import annotations

import contextlib
import errno
import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from urllib.parse import unquote

_USER = re.compile(r"(?<=://)[^/]*@|(?<=://)[^/@:]*:[^@]*@")  # a password may have a slash
_MANGLED = re.compile(r"[a-z][a-z0-9]+:/")
_QUERY = re.compile(r"\?.*")
_SECRET_OPTION = re.compile("key|secret|token|password|credential|connection_string", re.I)


class Url:
    def __init__(self, store: Any, path: str, shown: str, secrets: list[str]) -> None:
        self._store, self._path, self._shown, self._secrets = store, path, shown, secrets

    def __truediv__(self, name: str) -> Url:
        return Url(self._store, f"{self._path}/{name}", f"{self._shown}/{name}", self._secrets)

    def __str__(self) -> str:
        return self._shown

    @property
    def parent(self) -> Url:
        path, shown = (text.rpartition("/")[0] for text in (self._path, self._shown))
        return Url(self._store, path, shown, self._secrets)

    def absolute(self) -> Url:
        return self

    def stat(self) -> Any:
        # Not `isfile`, which takes a store that can't be reached for one that lacks the file.
        with self._errors():
            self._store.invalidate_cache()
            found = self._store.info(self._path)
        return SimpleNamespace(st_size=found["size"], kind=found["type"])

    def is_file(self) -> bool:
        return self._kind() == "file"

    def is_dir(self) -> bool:
        return self._kind() == "directory"

    def _kind(self) -> str | None:
        try:
            return str(self.stat().kind)
        except FileNotFoundError:
            return None

    def read_bytes(self, start: int | None = None, end: int | None = None) -> bytes:
        with self._errors():
            return bytes(self._store.cat_file(self._path, start=start, end=end))

    def write_bytes(self, data: bytes) -> None:
        """An object store shows the old contents or the new, and never a part."""
        with self._errors():
            self._store.pipe_file(self._path, data)

    def unlink(self) -> None:
        with self._errors():
            self._store.rm_file(self._path)

    def mkdir(self) -> None:
        """Object stores have no folders, and would take this for a request to make a bucket."""
        if not self._store.async_impl:
            with self._errors():
                self._store.makedirs(self._path, exist_ok=True)

    def names(self) -> list[str]:
        """Of what a folder holds."""
        try:
            with self._errors():
                self._store.invalidate_cache()
                found = self._store.ls(self._path, detail=False)
        except FileNotFoundError:
            return []
        return [name.rstrip("/").rpartition("/")[2] for name in found]

    def rmdir(self) -> None:
        if not self._store.async_impl:
            with self._errors():
                self._store.rmdir(self._path)

    @contextlib.contextmanager
    def open(self, mode: str) -> Iterator[Any]:
        """To write. The file appears when the block ends, and not at all after an error."""
        with self._errors():
            file = self._store.open(self._path, mode)

        def write(data: bytes) -> None:
            with self._errors():
                file.write(data)

        try:
            yield SimpleNamespace(write=write, tell=file.tell)
            with self._errors():
                file.close()
        except BaseException:
            with contextlib.suppress(Exception):
                file.discard()
                file.closed = True
            raise

    @contextlib.contextmanager
    def _errors(self) -> Iterator[None]:
        try:
            yield
        except FileNotFoundError:
            raise FileNotFoundError(errno.ENOENT, f"{self} or its bucket doesn't exist") from None
        except MemoryError:
            raise
        except Exception as error:
            number = errno.EACCES if isinstance(error, PermissionError) else errno.EIO
            cause = _without(self._secrets, f"{type(error).__name__}: {error}")
            raise OSError(number, f"the store has failed at {self} ({cause})") from None


Location = Path | Url


def located(path: str | os.PathLike[str] | Url) -> Location:
    """Raises ImportError if a store's package is missing, and ValueError for an unknown store."""
    if isinstance(path, Url):
        return path
    if "://" not in (text := os.fspath(path)):
        if mangled := _MANGLED.match(text):
            raise ValueError(
                f"a path that starts with {mangled[0]!r} is a URL from which pathlib has taken a "
                "slash: give it as a string"
            )
        return Path(path)
    import fsspec  # type: ignore[import-untyped]
    from fsspec.implementations.cached import CachingFileSystem  # type: ignore[import-untyped]
    from fsspec.implementations.local import LocalFileSystem  # type: ignore[import-untyped]

    shown, secrets = _QUERY.sub("", _USER.sub("", text)).rstrip("/"), _secrets_in(text)
    try:
        store, inside = fsspec.url_to_fs(text)
    except Exception as error:
        kind = next((k for k in (ImportError, ValueError) if isinstance(error, k)), OSError)
        raise kind(f"can't use {shown}: {_without(secrets, str(error))}") from None
    if isinstance(store, LocalFileSystem):
        return Path(inside)
    if isinstance(store, CachingFileSystem):
        raise ValueError(f"can't use {shown}: a cache would give earlier files, so leave it out")
    return Url(store, inside.rstrip("/"), shown, secrets + _secrets_among(store.storage_options))


def _secrets_in(url: str) -> list[str]:
    users = [user[:-1] for user in _USER.findall(url)]
    passwords = [*users, *(user.split(":", 1)[-1] for user in users)]
    values = [pair.split("=", 1)[-1] for query in _QUERY.findall(url) for pair in query.split("&")]
    return [form for secret in (*passwords, *values) for form in (secret, unquote(secret))]


def _secrets_among(options: Mapping[str, Any]) -> list[str]:
    found = []
    for name, value in options.items():
        if isinstance(value, Mapping):
            found += _secrets_among(value)
        elif isinstance(value, str) and _SECRET_OPTION.search(str(name)):
            found.append(value)
    return found


def _without(secrets: list[str], text: str) -> str:
    for secret in sorted(filter(None, secrets), key=len, reverse=True):
        text = text.replace(secret, "***")
    return _USER.sub("", text)
