"""The GPU check's pytest plugin. It lists the tests of a backend, or runs an `Order` of them."""

import faulthandler
import json
import os
import re
import signal
import time
from collections.abc import Generator
from pathlib import Path

import gpu_selection
import pytest
from gpu_jobs import Order
from gpu_progress import Progress

# After one of these, every later call in the process may fail too.
BROKEN_CONTEXT = re.compile("CUDA error|illegal memory access|misaligned address")


def pytest_addoption(parser: pytest.Parser) -> None:
    add = parser.getgroup("gpu check").addoption
    add("--list", nargs=2, metavar=("BACKEND", "FILE"), help="write the backend's tests as JSON")
    add("--order", type=Path, help="run the tests that this JSON file names")


def pytest_configure(config: pytest.Config) -> None:
    if config.option.list:
        config.pluginmanager.register(Listing(*config.option.list))
    elif config.option.order:
        config.pluginmanager.register(Running(Order(*json.loads(config.option.order.read_text()))))


class Listing:
    def __init__(self, backend: str, file: str) -> None:
        self.backend, self.file = backend, Path(file)
        self.unusable: list[tuple[str, str, str]] = []

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if report.failed:
            print(f"FAILED to collect {report.nodeid}\n{report.longreprtext}", flush=True)
            self.unusable.append((report.nodeid, "failed", "it can't be collected"))
        elif report.skipped:
            self.unusable.append((report.nodeid, "skipped", _reason_to_skip(report)))

    @pytest.hookimpl(trylast=True)
    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> None:
        tests = filter(None, (gpu_selection.place(item, self.backend) for item in items))
        self.file.write_text(json.dumps({"tests": list(tests), "unusable": self.unusable}))
        items.clear()  # or pytest would print them all

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        if self.file.exists():  # it says what is wrong, if anything
            session.exitstatus = pytest.ExitCode.OK


class Running:
    """Results go to the progress file, so any exit status but 0 means that the process broke."""

    def __init__(self, order: Order) -> None:
        self.order, self.progress = order, Progress(Path(order.progress), order.version)
        self.reports: list[pytest.TestReport] = []
        self.kernels: list[str] = []
        # pytest redirects the standard error while a test runs.
        self.errors = os.dup(2)
        # A test that is stopped shows where it was, even if that is inside a collective.
        faulthandler.register(signal.SIGTERM, self.errors, all_threads=False, chain=True)
        self.watch()

    def watch(self) -> None:
        """The watchdog is a thread in C, so it also ends a process that hangs outside Python."""
        faulthandler.dump_traceback_later(self.order.limit, exit=True, file=self.errors)

    def record(self, test: str, event: str, **details: object) -> None:
        order = self.order
        job = order.prefix + test
        self.progress.record(order.stage, job, event, transport=order.transport, **details)

    @pytest.hookimpl(trylast=True)
    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> None:
        found = {item.nodeid: item for item in items}
        for test in set(self.order.tests) - set(found):
            self.record(test, "failed", reason="it was listed, but not found again")
        items[:] = [found[test] for test in self.order.tests if test in found]

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if report.failed:
            print(f"FAILED to collect {report.nodeid}\n{report.longreprtext}", flush=True)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_protocol(self, item: pytest.Item) -> Generator[None, object, object]:
        if time.monotonic() > self.order.last_start:
            pytest.exit("the turn is over")
        self.watch()
        self.record(item.nodeid, "started")
        self.reports, self.kernels = [], []
        result = yield
        self.record_result(item)
        return result

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_call(self) -> Generator[None, object, object]:
        if not self.order.profile:
            return (yield)
        import torch
        from torch.profiler import ProfilerActivity, profile

        gpu = torch.cuda.is_available()
        with profile(activities=[ProfilerActivity.CUDA if gpu else ProfilerActivity.CPU]) as seen:
            result = yield
            if gpu:
                torch.cuda.synchronize()
        # `seen.events()` would take longer than the tests.
        names = {event.name() for event in seen.profiler.kineto_results.events()}
        self.kernels = sorted(name for name in names if "shardemb::" in name)
        return result

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        self.reports.append(report)
        if report.failed:
            print(f"\nFAILED {report.nodeid}\n{report.longreprtext}", flush=True)

    def record_result(self, item: pytest.Item) -> None:
        if failures := [report.longreprtext for report in self.reports if report.failed]:
            self.record(item.nodeid, "failed", reason="see its traceback")
            if BROKEN_CONTEXT.search("".join(failures)):
                pytest.exit("the other tests get a new process")
        elif skips := [report for report in self.reports if report.skipped]:
            self.record(item.nodeid, "skipped", reason=_reason_to_skip(skips[0]))
        else:
            seconds = round(sum(report.duration for report in self.reports), 3)
            event = "unconfirmed" if self.order.confirm else "passed"
            self.record(item.nodeid, event, seconds=seconds, kernels=self.kernels)

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        self.watch()  # for a process that can't exit
        if session.exitstatus != pytest.ExitCode.INTERNAL_ERROR:
            session.exitstatus = pytest.ExitCode.OK


def _reason_to_skip(report: pytest.TestReport | pytest.CollectReport) -> str:
    if hasattr(report, "wasxfail"):
        return f"it is expected to fail: {report.wasxfail}"
    return report.longrepr[2].removeprefix("Skipped: ")
