"""How the ranks of a background save agree, without a collective: through files in its subfolder.

Each rank has a report, which is empty while it writes, and whose time it keeps renewing to show
that it lives. It then puts its result or its error there. Rank 0's comes last, and is the outcome.
The others remove theirs once they have read that, after which rank 0 may remove the subfolder.
"""

from __future__ import annotations

import contextlib
import json
import os
import threading
import time
from collections.abc import Iterator
from typing import Any

from shardemb.checkpoint.url import Location, Url
from shardemb.runtime.errors import shared_type, type_named

SILENT_SECONDS = 120.0  # after which a rank counts as dead; NFS may show a file a minute late
_LONGEST_PAUSE = 0.2


class Reports:
    def __init__(self, subfolder: Any, rank: int) -> None:
        self._subfolder, self._own = subfolder, subfolder / f"report_{rank}"
        self._write("")

    def _write(self, text: str) -> None:
        self._own.write_text(text)

    def _renew(self) -> None:
        os.utime(self._own)

    def _remove(self) -> None:
        self._own.unlink()

    def _read(self, rank: int) -> tuple[str, object]:
        """A rank's report, and what changes whenever that is renewed."""
        with (self._subfolder / f"report_{rank}").open() as file:
            return file.read(), os.fstat(file.fileno()).st_mtime_ns

    @contextlib.contextmanager
    def alive(self) -> Iterator[None]:
        """Renews this rank's report during the block, and removes it at the end."""
        ended = threading.Event()

        def renew() -> None:
            while not ended.wait(SILENT_SECONDS / 100):
                with contextlib.suppress(OSError):
                    self._renew()

        with contextlib.suppress(RuntimeError):  # an interpreter that is ending may start no thread
            threading.Thread(target=renew, daemon=True).start()
        try:
            yield
        finally:
            ended.set()
            with contextlib.suppress(OSError):
                self._remove()

    def tell(self, result: Any = None, error: Exception | None = None) -> None:
        """If even that can't be written, the report goes, which the others take for a failure."""
        failure = error and [shared_type(error).__name__, str(error)]
        try:
            self._write(json.dumps({"result": result, "error": failure}))
        except OSError:
            with contextlib.suppress(OSError):
                self._remove()

    def hear(self, rank: int) -> Any:
        """Waits for a rank's result, or raises its error."""
        for text in self._watch(rank):
            with contextlib.suppress(json.JSONDecodeError):  # it is empty, or half written
                report = json.loads(text)
                break
        else:
            raise OSError(f"rank {rank} has died, or can't write to {self._subfolder}")
        if report["error"]:
            kind, message = report["error"]
            raise type_named(kind)(message)
        return report["result"]

    def wait_until_gone(self, rank: int) -> None:
        for _ in self._watch(rank):
            pass

    def _watch(self, rank: int) -> Iterator[str]:
        """A rank's report, again and again, for as long as it is there and is renewed."""
        pause, stamp, seen_at = 0.002, None, time.monotonic()
        while time.monotonic() - seen_at < SILENT_SECONDS:
            try:
                text, latest = self._read(rank)
            except FileNotFoundError:
                return
            if latest != stamp:
                stamp, seen_at = latest, time.monotonic()
            yield text
            time.sleep(pause := min(2 * pause, _LONGEST_PAUSE))


class _StoreReports(Reports):
    """An object has no time that could be renewed, so a report gains a space instead."""

    def __init__(self, subfolder: Url, rank: int) -> None:
        self._lock = threading.RLock()
        super().__init__(subfolder, rank)

    def _write(self, text: str) -> None:
        with self._lock:
            self._own.write_bytes(text.encode())
            self._text: str | None = text

    def _renew(self) -> None:
        with self._lock:
            if self._text is not None:
                self._write(self._text + " ")

    def _remove(self) -> None:
        with self._lock:
            self._text = None
            self._own.unlink()

    def _read(self, rank: int) -> tuple[str, object]:
        text = (self._subfolder / f"report_{rank}").read_bytes().decode()
        return text, len(text)


def reports_in(subfolder: Location, rank: int) -> Reports:
    if isinstance(subfolder, Url):
        return _StoreReports(subfolder, rank)
    return Reports(subfolder, rank)
