"""Gives torch.distributed its default group: at the start, and after ranks were lost or have come."""

import os
import sys
import types
from collections.abc import Callable, Iterator
from datetime import timedelta
from typing import Any, NamedTuple
from urllib.parse import parse_qsl, urlparse

import torch
import torch.distributed as dist

from collectives import _c10d
from collectives._groups import backend_of, default_backend

_Succeed = Callable[[_c10d.World], _c10d.World]


class _Meeting(NamedTuple):
    """What init_process_group() takes from a rendezvous. The store brings the default group's backend."""

    store: dist.Store
    rank: int
    world_size: int


def _meet(world: _c10d.World, timeout: timedelta, succeed: _Succeed | None) -> _Meeting:
    """If yet another rank is lost meanwhile, all call `succeed` again."""
    while True:
        try:
            return _Meeting(world.form_default_group(timeout.total_seconds()), world.rank, world.size)
        except dist.DistBackendError as error:
            if succeed is None or error.code not in ("peer_lost", "timeout"):
                raise
        world = succeed(world)


def rendezvous(url: str, timeout: timedelta = dist.default_pg_timeout, **_: Any) -> Iterator[_Meeting]:
    """The init_method "collectives://", in which the library reads the launcher's variables itself.

    It stands in for PyTorch's under `collectives run`, whose port holds our store, and in a newcomer, which
    learns its rank only when it is admitted.
    """
    world = _c10d.World(timeout.total_seconds())
    # It would make a newcomer of any later world of this process, and of its children.
    os.environ.pop("COLLECTIVES_JOIN", None)
    given = dict(parse_qsl(urlparse(url).query))
    for name, actual in (("rank", world.rank), ("world_size", world.size)):
        if int(given.get(name, actual)) != actual and not world.is_newcomer:
            raise ValueError(f"{name} is {given[name]}, but the launcher has made it {actual}")
    return iter([_meet(world, timeout, _c10d.World.repair if world.is_replacement else None)])


def _abort_all_groups() -> None:
    ours = [backend for group in dist.distributed_c10d._world.pg_map if (backend := backend_of(group))]
    dist.distributed_c10d._abort_process_group()
    # A model may still hold one, and would keep its threads and connections.
    for backend in ours:
        backend.shutdown()


def _replace_groups(world: _c10d.World, succeed: _Succeed | None, discard: Callable[[], None]) -> None:
    default: Any = dist.group.WORLD
    backend, device, timeout = dist.get_backend(), default.bound_device_id, default_backend().options._timeout
    store, rank, size = _meet(world, timeout, succeed)
    discard()
    # As init_process_group() does in a newcomer.
    store.set_timeout(timeout)
    store = dist.PrefixStore("default_pg", store)
    # Each call would put another "[rank0]: " before the lines of a traceback.
    hook = sys.excepthook
    dist.init_process_group(
        backend, timeout=timeout, world_size=size, rank=rank, store=store, device_id=device
    )
    sys.excepthook = hook


def _recover(succeed: _Succeed) -> None:
    _replace_groups(succeed(default_backend().world), succeed, _abort_all_groups)


def shrink() -> None:
    """Called by the survivors of a failure, which agree on who is left and keep their order.

    It destroys all process groups, and makes a new default group.
    """
    _recover(_c10d.World.shrink)


def repair() -> None:
    """Like shrink(), but it waits for a newcomer for each lost rank. The size and the survivors' ranks stay.

    If too few come, all get an error with the code "timeout", and may call repair() or shrink() next.
    """
    _recover(_c10d.World.repair)


def grow() -> bool:
    """A collective of the default group. It admits the newcomers that wait, after the present ranks.

    If there are any, it destroys all process groups, makes a new default group, and returns True.
    """
    world = default_backend().world
    if world.size != dist.get_world_size():
        raise RuntimeError("after shrink_group(), call collectives.torch.shrink() before grow()")
    if larger := world.grow():
        _replace_groups(larger, None, dist.destroy_process_group)
    return larger is not None


def is_newcomer() -> bool:
    """Whether the default group is the one with which this process joined a running job."""
    return default_backend().world.is_newcomer


def mend_shrink_group() -> None:
    """PyTorch wraps a shrunk backend for CPUs in a group that it takes for gloo's, which crashes DDP.

    It also connects to the store again, which may have gone with the lost rank, and which we do not need.
    """
    module = vars(dist.distributed_c10d)
    original = module["_create_shrunk_process_group"]

    def create(backend: Any, ranks: list[int], metadata: dict[str, Any], *more: Any, **options: Any) -> Any:
        if not isinstance(backend, _c10d.Backend):
            return original(backend, ranks, metadata, *more, **options)
        same_store = types.SimpleNamespace(clone=lambda: metadata["store"])
        group = original(backend, ranks, metadata | {"store": same_store}, *more, **options)
        group._register_backend(torch.device("cpu"), group.BackendType.CUSTOM, backend)
        group._set_default_backend(group.BackendType.CUSTOM)
        return group

    module["_create_shrunk_process_group"] = create
