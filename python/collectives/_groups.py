"""Tells which of PyTorch's groups are ours."""

from typing import Any

import torch
import torch.distributed as dist

from collectives import _c10d


def backend_of(group: Any) -> _c10d.Backend | None:
    """Our backend, if `group` uses it for CPU tensors. None stands for the default group."""
    group = dist.group.WORLD if group is None else group
    cpu = torch.device("cpu")
    if not isinstance(group, dist.ProcessGroup) or cpu not in group._device_types:
        return None
    backend: object = group._get_backend(cpu)
    backend = getattr(backend, "wrapped_pg", backend)  # under TORCH_DISTRIBUTED_DEBUG=DETAIL
    return backend if isinstance(backend, _c10d.Backend) else None


def default_backend() -> _c10d.Backend:
    backend = backend_of(dist.distributed_c10d._get_default_group())
    if backend is None:
        raise RuntimeError(
            f'the default group has the backend "{dist.get_backend()}", but this needs "collectives"'
        )
    return backend
