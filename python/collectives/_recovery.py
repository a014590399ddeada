"""Gives torch.distributed a new default group, after ranks were lost or have come."""

import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import torch.distributed as dist

from collectives import _c10d
from collectives._groups import backend_of, default_backend


class _Job(NamedTuple):
    world: _c10d.World
    # Those of init_process_group() that stay the same.
    arguments: dict[str, Any]


# The job, while forming its default group has failed and another call of repair() or shrink() must go on.
_without_group: list[_Job] = []


def _current_job() -> _Job:
    if _without_group and not dist.is_initialized():
        return _without_group[0]
    backend = default_backend()
    default: Any = dist.group.WORLD
    arguments = {"backend": dist.get_backend(), "timeout": backend.options._timeout}
    return _Job(backend.world, arguments | {"device_id": default.bound_device_id})


def _discard_groups() -> None:
    if not dist.is_initialized():
        return
    ours = [backend for group in dist.distributed_c10d._world.pg_map if (backend := backend_of(group))]
    dist.distributed_c10d._abort_process_group()
    # A model may still hold one, and would keep its threads and connections.
    for backend in ours:
        backend.shutdown()


def _form_default_group(job: _Job) -> None:
    _without_group[:] = [job]
    # Each call would put another "[rank0]: " before the lines of a traceback.
    hook = sys.excepthook
    # In a newcomer, init_process_group() has put this prefix before the keys.
    store = dist.PrefixStore("default_pg", job.world.make_store())
    store.set_timeout(job.arguments["timeout"])
    dist.init_process_group(store=store, rank=job.world.rank, world_size=job.world.size, **job.arguments)
    sys.excepthook = hook
    _without_group.clear()


def _recover(succeed: Callable[[_c10d.World], _c10d.World]) -> None:
    while True:
        job = _current_job()
        job = job._replace(world=succeed(job.world))
        _discard_groups()
        try:
            return _form_default_group(job)
        except dist.DistBackendError as error:
            if getattr(error, "code", None) not in ("peer_lost", "timeout"):
                raise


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
    job = _current_job()
    if job.world.size != dist.get_world_size():
        raise RuntimeError("after shrink_group(), call collectives.torch.shrink() before grow()")
    world = job.world.grow()
    if world is None:
        return False
    dist.destroy_process_group()
    _form_default_group(job._replace(world=world))
    return True


def is_newcomer() -> bool:
    """Whether the default group is the one with which this process joined a running job."""
    return default_backend().world.is_newcomer
