"""Importing this registers the backend "collectives" with torch.distributed, for CPU tensors.

import collectives.torch
torch.distributed.init_process_group("collectives")
"""

import atexit
import functools
import sys
from datetime import timedelta
from typing import Any, NoReturn

from collectives import _loader

_loader.load()

import torch.distributed as dist  # noqa: E402 - the loader explains a missing or a wrong PyTorch

from collectives import _c10d, _callbacks, _conjugates, _error_reports  # noqa: E402
from collectives._groups import backend_of  # noqa: E402

__all__: list[str] = []


def _create(request: Any, _options: object) -> _c10d.Backend:
    ranks = list(request.global_ranks_in_group)
    name = request.group_id if ranks else "world"
    seconds = request.timeout.total_seconds()
    if ranks and (default := backend_of(dist.group.WORLD)):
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
        if backend_of(chosen) is None:
            original(group, timeout, wait_all_ranks)
        else:
            limit = timeout if isinstance(timeout, timedelta) else timedelta(seconds=timeout or 0)
            chosen.monitored_barrier(limit, wait_all_ranks=wait_all_ranks)

    for module in (dist, dist.distributed_c10d):
        vars(module)["monitored_barrier"] = monitored_barrier


def _prepare_for_exit() -> None:
    """The handlers of atexit are not told the exit status, so sys.exit() is made to leave it for ours."""
    original = sys.exit
    status: object = None

    @functools.wraps(original)
    def exit_with(code: str | int | None = None, /) -> NoReturn:
        nonlocal status
        status = code
        original(code)

    vars(sys)["exit"] = exit_with
    # Python sets last_value when an exception other than SystemExit ends the program.
    atexit.register(lambda: _c10d.prepare_for_exit(hasattr(sys, "last_value") or status not in (None, 0)))


dist.Backend.register_backend("collectives", _create, extended_api=True, devices=["cpu"])
_extend_monitored_barrier()
_callbacks.install()
_conjugates.install()
_error_reports.install()
_prepare_for_exit()
