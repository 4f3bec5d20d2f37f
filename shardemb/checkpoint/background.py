"""The saves that run beside training, and their errors, none of which may get lost."""

from __future__ import annotations

import functools
import multiprocessing.util
import os
import sys
import threading
import traceback
from collections.abc import Callable
from concurrent.futures import Future

from shardemb.runtime import private
from shardemb.runtime.group import Group


class SaveFuture(Future[None]):
    """It notes whether anyone has asked how it ended."""

    def __init__(self) -> None:
        super().__init__()
        self.is_seen, self.process = False, os.getpid()
        self.set_running_or_notify_cancel()

    def result(self, timeout: float | None = None) -> None:
        self.exception(timeout)
        super().result()

    def exception(self, timeout: float | None = None) -> BaseException | None:
        error = super().exception(timeout)
        self.is_seen = True
        return error


_latest: list[SaveFuture] = []  # at most one


def start(work: Callable[[], None]) -> Future[None]:
    """In a thread that a normal exit waits for."""
    future, left = SaveFuture(), [work]

    def run() -> None:
        try:
            left.pop()()  # so that its snapshot is freed before anyone hears of the end
        except BaseException as error:
            traceback.clear_frames(error.__traceback__)
            future.set_exception(error)
        else:
            future.set_result(None)

    threading.Thread(target=run, name="shardemb.async_save", daemon=False).start()
    _latest[:] = [future]
    _watch_exit(os.getpid())
    return future


def finish(group: Group) -> None:
    """Collective. Wait for the last save, and raise its error if no rank has seen that."""
    error, is_seen = _outcome()
    _latest.clear()
    outcomes = group.gather_objects((error is not None, is_seen))
    failed = [was_seen for has_failed, was_seen in outcomes if has_failed]
    if failed and not any(failed):
        try:
            group.agree(error)
        except Exception as shared:
            cause = str(shared).partition(": ")[2]  # without the rank that passed it on
            message = f"an earlier async_save has failed, so this call has done nothing: {cause}"
            raise type(shared)(message) from error


def _outcome() -> tuple[Exception | None, bool]:
    for future in _latest:
        if future.process == os.getpid():
            error = Future.exception(future)
            return error, future.is_seen  # type: ignore[return-value]
    return None, False


@functools.cache
def _watch_exit(process: int) -> None:
    """Once in each `process`. Unlike `atexit`, it also runs in a fork by multiprocessing."""
    # A store's client needs thread pools, which Python shuts down before it waits for threads.
    private.before_thread_pools_end(_outcome)
    multiprocessing.util.Finalize(None, _raise_at_exit, exitpriority=-100)  # after its children end


def _raise_at_exit() -> None:
    """An exception from here would leave the exit status 0."""
    error, is_seen = _outcome()
    if error is not None and not is_seen:
        print("shardemb.async_save has failed:", file=sys.stderr)
        traceback.print_exception(error)
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(1)
