"""Gives each callback of a collective's future a place in the group's order, where its calls go.

A backend is not told when a callback is attached, least of all to a future that `then` returned. So the
methods that attach one are replaced. For any other future they do just what PyTorch's do.
"""

import contextlib
import functools
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from collectives import _c10d, _error_reports

_Future: Any = torch._C.Future
_get_future: Any = dist.Work.get_future
_then = _Future.then
_wait = _Future.wait
_add_done_callback = _Future.add_done_callback
_collect_all = torch._C._collect_all


class _Source(NamedTuple):
    """The last call that a future waits for, and the futures that `collect_all` made it from, if any."""

    origin: _c10d.Origin
    parts: tuple[Any, ...] = ()


# Where each unfinished future comes from.
# A WeakKeyDictionary would run Python code when a future goes, and Ctrl-C is lost if it comes there.
_sources: dict[weakref.ref[Any], _Source] = {}


def _remember(future: Any, source: _Source) -> None:
    _sources[weakref.ref(future, _sources.pop)] = source


def _open_gate(gate: Any, future: Any, parts: tuple[Any, ...]) -> None:
    # The thread that completed the last part may not have got to the collected future yet. If the gate were
    # left for that thread to open, the callback would lose its place.
    if parts and all(part.done() for part in parts):
        with contextlib.suppress(Exception):
            _wait(future)
    _add_done_callback(future, gate.set_result)


def _attach(method: Callable[[Any, Any], Any], future: Any, callback: Any) -> Any:
    source = _sources.get(weakref.ref(future))
    if source is None or future.done() or not callable(callback):
        return method(future, callback)
    # The callback waits on a future of ours, so that the group chooses when it runs, and on which thread.
    gate = _Future([])
    child = method(gate, lambda _: callback(future))
    if child is not None:
        _remember(child, _Source(source.origin))
    note_ready = source.origin.add_callback(functools.partial(_open_gate, gate, future, source.parts))
    _add_done_callback(future, note_ready)
    return child


# pybind11 tells by this function's name that it is no subclass's override.
def get_future(self: Any) -> Any:
    future = _get_future(self)
    if not future.done() and (origin := _c10d.origin_of(self)):
        _remember(future, _Source(origin))
    _error_reports.track(future, self)
    return future


def then(self: Any, callback: Any) -> Any:
    child = _attach(_then, self, _error_reports.link(self, callback))
    _error_reports.inherit(child, [self])
    return child


def add_done_callback(self: Any, callback: Any) -> None:
    _attach(_add_done_callback, self, _error_reports.listener(self, callback))


def collect_all(futures: Any) -> Any:
    # This comes first: a future that finishes after _collect_all() may leave `combined` pending for a while.
    pending = [future for future in futures if isinstance(future, _Future) and not future.done()]
    combined = _collect_all(futures)
    sources = [source for future in pending if (source := _sources.get(weakref.ref(future)))]
    if len(sources) == len(pending) and len({source.origin.group for source in sources}) == 1:
        last = max((source.origin for source in sources), key=lambda origin: origin.number)
        parts = [part for one, source in zip(pending, sources, strict=True) for part in source.parts or [one]]
        _remember(combined, _Source(last, tuple(parts)))
    _error_reports.inherit(combined, futures)
    return combined


def install() -> None:
    work: Any = dist.Work
    work.get_future = get_future
    _Future.then = then
    _Future.add_done_callback = add_done_callback
    vars(torch._C)["_collect_all"] = collect_all
