"""Notes whether a future has raised its operation's error to the program. If none has, the error is printed.

An error passes to the futures of `then` and `collect_all`, so these share the reports of their parents. A
report also waits for such a future, so that signal handlers run meanwhile, as in the waits of a work.
"""

import functools
import threading
import weakref
from collections.abc import Callable, Iterable
from typing import Any

import torch

from collectives import _c10d

_add_done_callback: Any = torch._C.Future.add_done_callback

# Not a WeakKeyDictionary, which would run Python code when a future goes: Ctrl-C is lost if it comes there.
_reports: dict[weakref.ref[Any], set[_c10d.ErrorReport]] = {}


def _reports_of(future: Any) -> set[_c10d.ErrorReport]:
    return _reports.get(weakref.ref(future), set())


def track(future: Any, work: Any) -> None:
    if report := _c10d.error_report_of(work):
        _reports[weakref.ref(future, _reports.pop)] = {report}


def inherit(child: Any, parents: Iterable[Any]) -> None:
    if reports := {report for parent in parents for report in _reports_of(parent)}:
        _reports[weakref.ref(child, _reports.pop)] = reports


def listener(future: Any, callback: Any) -> Any:
    """Wraps a callback for `add_done_callback`. PyTorch would give it a new object, which has no reports."""
    return (lambda _: callback(future)) if _reports_of(future) and callable(callback) else callback


def link(future: Any, callback: Any) -> Any:
    """Wraps a callback for `then`. An error that it lets out goes to the next future, still unseen."""
    reports = _reports_of(future)
    if not reports or not callable(callback):
        return callback

    def call(_: Any) -> Any:
        unseen = [report for report in reports if not report.raised]
        try:
            return callback(future)
        except BaseException:
            for report in unseen:
                report.raised = False
            raise

    return call


def _noting_errors(method: Callable[[Any], Any]) -> Callable[[Any], Any]:
    @functools.wraps(method)
    def read(self: Any) -> Any:
        reports = _reports_of(self)  # after the wait, a call would be where Ctrl-C is raised
        try:
            return method(self)
        except BaseException:
            for report in reports:
                report.raised = True
            raise

    return read


def _running_signal_handlers(wait: Callable[[Any], Any]) -> Callable[[Any], Any]:
    @functools.wraps(wait)
    def interruptible(self: Any) -> Any:
        reports = _reports_of(self)
        if reports and not self.done() and threading.current_thread() is threading.main_thread():
            next(iter(reports)).wait(functools.partial(_add_done_callback, self))
        return wait(self)

    return interruptible


def install() -> None:
    future: Any = torch._C.Future
    future.wait = _noting_errors(_running_signal_handlers(future.wait))
    future.value = _noting_errors(future.value)
