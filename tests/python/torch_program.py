"""Whole programs, for what a forked rank cannot show: launchers, imports and the interpreter's exit."""

import importlib
import os
import sys
import time
from typing import Any


def total(group: Any = None) -> int:
    """Large enough to travel over Gloo, where that is the transport."""
    import torch

    tensor = torch.ones(1 << 20)
    torch.distributed.all_reduce(tensor, group=group)
    (value,) = tensor.unique().tolist()
    return int(value)


def launched() -> None:
    """It imports nothing of ours."""
    dist = importlib.import_module("torch.distributed")
    assert dist.is_backend_available("collectives")
    assert "collectives.torch" not in sys.modules
    totals = []
    for backend in (
        ("gloo", "collectives") if "COLLECTIVES_LAUNCHER_STORE" in os.environ else ("collectives",)
    ):
        rank = int(os.environ["RANK"])
        address = f"tcp://127.0.0.1:{os.environ['MASTER_PORT']}?rank={rank}&world_size=2"
        dist.init_process_group(backend, address if backend == "gloo" else None)
        totals += [
            total(),
            total(dist.new_group(backend="collectives")),
            total(dist.new_group(backend="gloo")),
        ]
        dist.barrier()
        dist.destroy_process_group()
    sys.stdout.write(f"rank {rank} got {set(totals)}\n")


def unused() -> None:
    torch = importlib.import_module("torch")
    torch.distributed.init_process_group(
        "cpu:gloo", store=torch.distributed.HashStore(), rank=0, world_size=1
    )
    print(
        sorted(name for name in sys.modules if name.startswith("collectives")),
        torch.distributed.group.WORLD.name(),
    )


def side_by_side(store: str, *modules: str) -> None:
    """Uses both Gloos, the first module's first, and then exits with operations in flight."""
    for name in modules:
        importlib.import_module(name)
    torch = sys.modules["torch"]
    dist = torch.distributed
    torch.set_num_threads(1)
    os.environ["COLLECTIVES_CPU_BACKEND"] = "gloo"
    child = os.fork()
    backends = ["gloo" if name == "torch" else "collectives" for name in modules]
    dist.init_process_group(backends[0], f"file://{store}", world_size=2, rank=0 if child else 1)
    groups = dict(zip(backends, [dist.group.WORLD, dist.new_group(backend=backends[1])], strict=True))
    ours = groups["collectives"]
    totals = [total(group) for _ in range(2) for group in groups.values()]
    sys.stdout.write(f"{ours._get_backend(torch.device('cpu')).transport} {totals}\n")
    sys.stdout.flush()
    if child:
        # A forked helper runs the exit handlers and destructors, which must leave the parent's groups alone.
        if (helper := os.fork()) == 0:
            groups["collectives"].shutdown()
            sys.modules["atexit"]._run_exitfuncs()
            os._exit(0)
        assert os.waitpid(helper, 0)[1] == 0
    assert total(ours) == 2
    dist.irecv(torch.ones(1), group=ours, group_src=1 if child else 0)
    if child:
        dist.barrier(ours, async_op=True).get_future().then(lambda _: print("called back"))
        assert os.waitpid(child, 0)[1] == 0
        dist.barrier(ours, async_op=True)


def exits(store: str) -> None:
    """Each child exits with a send in flight. Only those with status 0 are received."""
    importlib.import_module("collectives.torch")
    torch = sys.modules["torch"]
    dist = torch.distributed
    torch.set_num_threads(1)

    failing: list[str | int | None] = [1, 2, "giving up"]
    ways = [*failing, 0, None]
    children = []
    for index, code in enumerate(ways):
        if (child := os.fork()) == 0:
            dist.init_process_group("collectives", f"file://{store}", world_size=len(ways) + 1, rank=index)
            groups = [dist.new_group([rank, len(ways)]) for rank in range(len(ways))]
            dist.isend(torch.ones(1 << 20), len(ways), groups[index])
            sys.exit(code)
        children.append(child)
    dist.init_process_group("collectives", f"file://{store}", world_size=len(ways) + 1, rank=len(ways))
    groups = [dist.new_group([rank, len(ways)]) for rank in range(len(ways))]
    statuses = []
    for index, child in enumerate(children):
        if index == len(failing):
            time.sleep(0.5)  # beyond the time that the failing ones got
        if index >= len(failing):
            dist.recv(torch.empty(1 << 20), index, groups[index])
        statuses.append(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
    sys.stdout.write(f"{statuses}\n")


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
