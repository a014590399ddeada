"""The backend "collectives" of torch.distributed, for CPU tensors, and the recovery from lost ranks.

PyTorch imports this by itself when a program first names the backend.
"""

import atexit
import functools
import os
import sys
from datetime import timedelta
from typing import Any, NoReturn

from collectives import _loader

_loader.load()

import torch.distributed as dist  # noqa: E402 - the loader explains a missing or a wrong PyTorch

from collectives import (  # noqa: E402
    _autoload,
    _c10d,
    _callbacks,
    _conjugates,
    _error_reports,
    _errors,
    _flight_recorder,
)
from collectives._checkpoint import Checkpointer, Restored  # noqa: E402
from collectives._errors import cause_of  # noqa: E402
from collectives._groups import backend_of  # noqa: E402
from collectives._recovery import grow, is_newcomer, mend_shrink_group, repair, shrink  # noqa: E402

__all__ = ["Checkpointer", "Restored", "cause_of", "grow", "is_newcomer", "repair", "shrink"]


def _create(request: Any, _options: object) -> _c10d.Backend:
    ranks = list(request.global_ranks_in_group)
    name = request.group_id if ranks else "world"
    seconds = request.timeout.total_seconds()
    if getattr(request, "enable_reconfigure", False):
        return _c10d.reconfigurable(request.store, request.group_rank, request.group_size, seconds)
    if ranks and (default := backend_of(dist.group.WORLD)):
        return default.subgroup(ranks, name, seconds)
    if os.environ.get("COLLECTIVES_JOIN"):
        raise ValueError(
            "COLLECTIVES_JOIN makes this process a newcomer, which learns its rank from the job. "
            "Pass init_process_group() no store and no init_method."
        )
    return _c10d.join(request.store, request.group_rank, request.group_size, ranks, name, seconds)


def _extend_sequence_numbers() -> None:
    """PyTorch 2.13 turns down every backend that is not its own, without asking it."""
    groups: Any = dist.ProcessGroup
    if not hasattr(groups, "_set_sequence_number_for_group"):
        return  # the versions that lack this one ask
    get, reset = groups._get_sequence_number_for_group, groups._set_sequence_number_for_group

    def get_number(group: Any) -> Any:
        backend = backend_of(group)
        return backend.sequence if backend and len(group._device_types) == 1 else get(group)

    groups._get_sequence_number_for_group = get_number
    groups._set_sequence_number_for_group = lambda group: None if backend_of(group) else reset(group)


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
            limit = timedelta(seconds=timeout) if isinstance(timeout, int | float) else timeout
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


dist.Backend.register_backend(_autoload.NAME, _create, extended_api=True, devices=["cpu"])
_extend_monitored_barrier()
_extend_sequence_numbers()
_callbacks.install()
_conjugates.install()
_error_reports.install()
_errors.install()
_flight_recorder.install()
_autoload.install()
mend_shrink_group()
_prepare_for_exit()
