"""Gives each callback of a collective's future a place in the group's order, where its calls go.

A backend is not told when a callback is attached, least of all to a future that `then` returned. So the
methods that attach one are replaced. For any other future they do just what PyTorch's do.
"""

import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from collectives import _c10d

_Future: Any = torch._C.Future
_get_future: Any = dist.Work.get_future
_then = _Future.then
_add_done_callback = _Future.add_done_callback
_collect_all = torch._C._collect_all

# The call that each unfinished future comes from.
# A WeakKeyDictionary would run Python code when a future goes, and Ctrl-C is lost if it comes there.
_origins: dict[weakref.ref[Any], _c10d.Origin] = {}


def _remember(future: Any, origin: _c10d.Origin) -> None:
    _origins[weakref.ref(future, _origins.pop)] = origin


def _attach(method: Callable[[Any, Any], Any], future: Any, callback: Any) -> Any:
    origin = _origins.get(weakref.ref(future))
    if origin is None or future.done() or not callable(callback):
        return method(future, callback)
    # The callback waits on a future of ours, so that the group chooses when it runs, and on which thread.
    gate = _Future([])
    child = method(gate, lambda _: callback(future))
    if child is not None:
        _remember(child, origin)
    note_ready = origin.add_callback(functools.partial(_add_done_callback, future, gate.set_result))
    _add_done_callback(future, note_ready)
    return child


# pybind11 tells by this function's name that it is no subclass's override.
def get_future(self: Any) -> Any:
    future = _get_future(self)
    if not future.done() and (origin := _c10d.origin_of(self)):
        _remember(future, origin)
    return future


def then(self: Any, callback: Any) -> Any:
    return _attach(_then, self, callback)


def add_done_callback(self: Any, callback: Any) -> None:
    _attach(_add_done_callback, self, callback)


def collect_all(futures: Any) -> Any:
    combined = _collect_all(futures)
    found = [_origins.get(weakref.ref(future)) for future in futures if not future.done()]
    origins = [origin for origin in found if origin is not None]
    if len(origins) == len(found) and len({origin.group for origin in origins}) == 1:
        _remember(combined, max(origins, key=lambda origin: origin.number))
    return combined


def install() -> None:
    work: Any = dist.Work
    work.get_future = get_future
    _Future.then = then
    _Future.add_done_callback = add_done_callback
    vars(torch._C)["_collect_all"] = collect_all
