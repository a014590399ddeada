"""Importing this registers the backend "collectives" with torch.distributed, for CPU tensors.

import collectives.torch
torch.distributed.init_process_group("collectives")
"""

import atexit
import functools
from datetime import timedelta
from typing import Any

from collectives import _loader

_loader.load()

import torch  # noqa: E402 - the loader explains a missing or a wrong PyTorch
import torch.distributed as dist  # noqa: E402

from collectives import _c10d  # noqa: E402

__all__: list[str] = []


def _backend_of(group: Any) -> _c10d.Backend | None:
    cpu = torch.device("cpu")
    if not isinstance(group, dist.ProcessGroup) or cpu not in group._device_types:
        return None
    backend: object = group._get_backend(cpu)
    backend = getattr(backend, "wrapped_pg", backend)  # under TORCH_DISTRIBUTED_DEBUG=DETAIL
    return backend if isinstance(backend, _c10d.Backend) else None


def _create(request: Any, _options: object) -> _c10d.Backend:
    ranks = list(request.global_ranks_in_group)
    name = request.group_id if ranks else "world"
    seconds = request.timeout.total_seconds()
    if ranks and (default := _backend_of(dist.group.WORLD)):
        return default.subgroup(ranks, name, seconds)
    return _c10d.join(request.store, request.group_rank, request.group_size, ranks, name, seconds)


def _extend_monitored_barrier() -> None:
    """PyTorch's function turns down every backend that is not called gloo, without asking it."""
    original = dist.monitored_barrier

    @functools.wraps(original)
    def monitored_barrier(
        group: Any = None, timeout: timedelta | float | None = None, wait_all_ranks: bool = False
    ) -> None:
        chosen: Any = dist.group.WORLD if group is None else group
        if _backend_of(chosen) is None:
            original(group, timeout, wait_all_ranks)
        else:
            limit = timeout if isinstance(timeout, timedelta) else timedelta(seconds=timeout or 0)
            chosen.monitored_barrier(limit, wait_all_ranks=wait_all_ranks)

    for module in (dist, dist.distributed_c10d):
        vars(module)["monitored_barrier"] = monitored_barrier


dist.Backend.register_backend("collectives", _create, extended_api=True, devices=["cpu"])
_extend_monitored_barrier()
atexit.register(_c10d.prepare_for_exit)
