"""Keeps a plain copy's lookups and `apply_delta` apart, so that no thread reads half a row.

There is one lock for the whole process, since a module that held one could be neither scripted nor
pickled. A delta holds it only while it writes its rows.
"""

from __future__ import annotations

import contextlib
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from shardemb.serving import portable

T = TypeVar("T")
_gate = threading.Lock()
_readers: set[int] = set()


def read(look_up: Callable[..., T], *arguments: Any) -> T:
    """Any number of threads may be in this at once."""
    if not portable.is_eager() or (thread := threading.get_ident()) in _readers:
        return look_up(*arguments)
    try:
        with _gate:
            _readers.add(thread)
        return look_up(*arguments)
    finally:
        _readers.discard(thread)


@contextlib.contextmanager
def writing() -> Iterator[None]:
    if threading.get_ident() in _readers:
        raise RuntimeError("a delta can't be applied from within a lookup, as by a table's hook")
    with _gate:
        while _readers:
            time.sleep(1e-4)
        yield
