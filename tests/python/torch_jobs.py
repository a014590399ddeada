"""Runs a test on several ranks. They are forked, so PyTorch is imported only once."""

import contextlib
import functools
import multiprocessing
import os
import signal
import socket
import sys
import tempfile
import time
import traceback
import warnings
from collections.abc import Callable, Iterator, Mapping
from datetime import timedelta
from pathlib import Path
from typing import Any, TypeVar

import torch
import torch.distributed as dist

import collectives.torch  # noqa: F401

os.environ.update(GLOO_SOCKET_IFNAME="lo", COLLECTIVES_SOCKET_IFNAME="lo")
# A thread pool does not survive a fork.
torch.set_num_threads(1)

PATIENCE = timedelta(seconds=120)
Case = TypeVar("Case")


def run_ranks(size: int, body: Callable[[int, Path], None], killed: int | None = None) -> None:
    """Calls `body(rank, shared folder)` in `size` processes. All but `killed` must return."""

    def main(rank: int, folder: Path) -> None:
        # A test that was started in the background inherits an ignored SIGINT.
        signal.signal(signal.SIGINT, signal.default_int_handler)
        warnings.simplefilter("ignore", FutureWarning)  # deprecated forms are tested too
        try:
            body(rank, folder)
        except BaseException:
            (folder / f"failure-{rank}").write_text(f"rank {rank}: {traceback.format_exc()}")
            sys.exit(1)

    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        fork = multiprocessing.get_context("fork")
        processes = [fork.Process(target=main, args=(rank, folder)) for rank in range(size)]
        for process in processes:
            process.start()
        deadline = time.monotonic() + PATIENCE.total_seconds() / 2
        for process in processes:
            process.join(max(deadline - time.monotonic(), 0))
        statuses = [process.exitcode for process in processes]
        for process in processes:
            process.kill()
            process.join()
        if statuses != [-signal.SIGKILL if rank == killed else 0 for rank in range(size)]:
            failures = "".join(path.read_text() for path in sorted(folder.glob("failure-*")))
            raise AssertionError(f"the ranks ended with {statuses}, where None is a hang\n{failures}")


@contextlib.contextmanager
def reserved_port() -> Iterator[int]:
    """A bound socket keeps the port from others, and lets a listener that also reuses addresses have it."""
    with socket.socket() as reservation:
        reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        reservation.bind(("127.0.0.1", 0))
        yield reservation.getsockname()[1]


def join(rank: int, size: int, folder: Path, backend: str = "collectives") -> None:
    dist.init_process_group(backend, f"file://{folder}/store", PATIENCE, size, rank)


def on_ranks(
    size: int,
    backend: str = "collectives",
    killed: int | None = None,
    environment: Callable[[int], Mapping[str, str]] = lambda _: {},
) -> Callable[[Callable[[Case, int], None]], Callable[[Case], None]]:
    """Makes a test of a method that takes its rank, and runs with a default process group."""

    def decorate(method: Callable[[Case, int], None]) -> Callable[[Case], None]:
        @functools.wraps(method)
        def test(case: Case) -> None:
            def body(rank: int, folder: Path) -> None:
                os.environ.update(environment(rank))
                join(rank, size, folder, backend)
                method(case, rank)
                if dist.is_initialized():
                    dist.destroy_process_group()

            run_ranks(size, body, killed)

        return test

    return decorate


def meet(name: str, count: int | None = None) -> None:
    """A barrier through the store, for when the backend must stay out of it."""
    store = dist.distributed_c10d._get_default_store()
    store.add(name, 1)
    while store.add(name, 0) < (count or dist.get_world_size()):
        time.sleep(0.002)


def transport(group: Any = None) -> str:
    backend: Any = (group or dist.group.WORLD)._get_backend(torch.device("cpu"))
    return str(backend.transport)


def same(actual: Any, expected: Any) -> None:
    """`expected` may be plain numbers, in place of a tensor."""
    if isinstance(actual, torch.Tensor) and not isinstance(expected, torch.Tensor):
        expected = torch.tensor(expected, dtype=actual.dtype)
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def still_works(group: Any = None) -> None:
    tensor = torch.ones(1)
    dist.all_reduce(tensor, group=group)
    same(tensor, [dist.get_world_size(group)])


# The first comparison imports hundreds of modules, which each rank would otherwise do again.
same(torch.zeros(1), [0])
