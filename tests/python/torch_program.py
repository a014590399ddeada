"""Whole programs, for what a forked rank cannot show: launchers, imports and the interpreter's exit."""

import importlib
import os
import sys
from typing import Any


def total(group: Any = None) -> int:
    """Large enough to travel over Gloo, where that is the transport."""
    import torch

    tensor = torch.ones(1 << 20)
    torch.distributed.all_reduce(tensor, group=group)
    (value,) = tensor.unique().tolist()
    return int(value)


def launched() -> None:
    importlib.import_module("collectives.torch")
    dist = importlib.import_module("torch.distributed")
    dist.init_process_group("collectives")
    sys.stdout.write(f"rank {dist.get_rank()} got {total()}\n")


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


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
