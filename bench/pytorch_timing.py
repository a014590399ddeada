"""Times all_reduce and a DDP step from Python, on this backend and on PyTorch's gloo, turn by turn."""

import argparse
import importlib
import json
import multiprocessing
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

import collectives.torch  # noqa: F401
from comparison.machine import describe_hardware, physical_cores

RANKS = 2
KIB, MIB = 1 << 10, 1 << 20
# Bytes, and how many times as fast as gloo the backend is meant to be.
TARGETS = {8: 20, KIB: 20, 16 * KIB: 20, 256 * KIB: None, 4 * MIB: 2.5, 64 * MIB: 2.5}
# How many microseconds more than a backend that does nothing the smallest call is meant to take.
MOST_OVERHEAD = 1.5
SAMPLE_SECONDS = 0.15
Step = Callable[[], object]
Row = dict[str, Any]


def seconds_per_call(step: Step, calls: int) -> float:
    """The slower rank's."""
    dist.barrier()
    start = time.perf_counter()
    for _ in range(calls):
        step()
    elapsed = torch.tensor([time.perf_counter() - start], dtype=torch.float64)
    dist.all_reduce(elapsed, dist.ReduceOp.MAX)
    return float(elapsed) / calls


def calls_per_sample(step: Step) -> int:
    seconds_per_call(step, 2)  # DDP rebuilds its buckets in the second step
    calls = 1
    while (seconds := seconds_per_call(step, calls)) * calls < SAMPLE_SECONDS / 8:
        calls *= 4
    return max(2, round(SAMPLE_SECONDS / seconds))


def all_reduce_step(size: int, group: Any) -> Step:
    tensor = torch.full((size // 4,), dist.get_rank() + 1.0)
    dist.all_reduce(tensor, group=group)
    if not bool((tensor == RANKS * (RANKS + 1) / 2).all()):
        raise RuntimeError(f"all_reduce of {size} bytes gave a wrong result")
    return partial(dist.all_reduce, tensor.zero_(), group=group)


def ddp_step(width: int, group: Any) -> Step:
    torch.manual_seed(0)
    layers = nn.Sequential(*(nn.Sequential(nn.Linear(width, width), nn.GELU()) for _ in range(8)))
    model = nn.parallel.DistributedDataParallel(layers, process_group=group)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    batch = torch.randn(32, width)

    def step() -> None:
        optimizer.zero_grad()
        model(batch).square().mean().backward()
        optimizer.step()

    return step


def null_step() -> Step:
    null = importlib.import_module("null_backend").Backend
    dist.Backend.register_backend("null", lambda _, rank, size, __: null(rank, size), devices=["cpu"])
    return partial(dist.all_reduce, torch.zeros(2), group=dist.new_group(backend="null"))


def measure(rounds: int) -> list[Row]:
    groups = {name: dist.new_group(backend=name) for name in ("collectives", "gloo")}
    cases: list[tuple[str, float | None, Callable[[Any], Step]]] = []
    for size, target in TARGETS.items():
        label = f"{size // MIB} MiB" if size >= MIB else f"{size // KIB} KiB" if size >= KIB else f"{size} B"
        cases.append((f"all_reduce, {label}", target, partial(all_reduce_step, size)))
    cases += [(f"DDP step, 8 layers of {width}", None, partial(ddp_step, width)) for width in (128, 1024)]

    rows: list[Row] = []
    for name, at_least, make in cases:
        steps = {backend: make(group) for backend, group in groups.items()}
        if not rows:
            steps["null"] = null_step()
        calls = {backend: calls_per_sample(step) for backend, step in steps.items()}
        samples: dict[str, list[float]] = {backend: [] for backend in steps}
        for number in range(rounds):
            for backend in sorted(steps, reverse=number % 2 == 1):
                samples[backend].append(1e6 * seconds_per_call(steps[backend], calls[backend]))
        rows.append({"name": name, "at_least": at_least, "microseconds": samples})
    return rows


def format_table(rows: list[Row]) -> str:
    lines = ["| Median, 2 ranks | collectives (µs) | gloo (µs) | Times as fast | Target |"]
    lines.append("| --- | ---: | ---: | ---: | --- |")
    for row in rows:
        ours, gloo = (statistics.median(row["microseconds"][name]) for name in ("collectives", "gloo"))
        wanted = row["at_least"]
        target = f"{wanted}{'' if gloo / ours >= wanted else ': MISSED'}" if wanted else ""
        lines.append(f"| {row['name']} | {ours:,.1f} | {gloo:,.1f} | {gloo / ours:.2f} | {target} |")
    ours, null = (rows[0]["microseconds"][name] for name in ("collectives", "null"))
    overhead = statistics.median(one - other for one, other in zip(ours, null, strict=True))
    lines.append(
        f"\n{rows[0]['name']}: a backend that does nothing takes {statistics.median(null):.1f} µs, and ours "
        f"{overhead:.2f} more (target {MOST_OVERHEAD}{'' if overhead <= MOST_OVERHEAD else ': MISSED'})"
    )
    return "\n".join(lines)


def run_rank(rank: int, store: str, arguments: argparse.Namespace) -> None:
    if arguments.pin:
        os.sched_setaffinity(0, {physical_cores()[rank]})
    dist.init_process_group("collectives", f"file://{store}", world_size=RANKS, rank=rank)
    rows = measure(arguments.rounds)
    dist.destroy_process_group()
    if rank == 0:
        print(format_table(rows), flush=True)
        if arguments.json:
            results = {"version": 1, "torch": torch.__version__, "hardware": describe_hardware()}
            results |= {"pinned": arguments.pin, "rows": rows}
            arguments.json.write_text(json.dumps(results, indent=1) + "\n")


def main() -> int:
    parser = argparse.ArgumentParser(prog="bench/pytorch", description=__doc__)
    parser.add_argument("--rounds", type=int, default=9, help="samples of each figure (default: 9)")
    parser.add_argument("--pin", action="store_true", help="keep each rank on one core; torchrun does not")
    parser.add_argument("--json", type=Path, help="where to write every sample")
    arguments = parser.parse_args()
    if arguments.rounds < 1:
        parser.error(f"--rounds is {arguments.rounds}, but must be at least 1")
    if len(physical_cores()) < RANKS:
        parser.error(f"this takes {RANKS} cores")

    os.environ.update(GLOO_SOCKET_IFNAME="lo", COLLECTIVES_SOCKET_IFNAME="lo")
    torch.set_num_threads(1)  # as under torchrun
    with tempfile.TemporaryDirectory() as folder:
        fork = multiprocessing.get_context("fork")
        ranks = [
            fork.Process(target=run_rank, args=(rank, f"{folder}/store", arguments)) for rank in range(RANKS)
        ]
        for process in ranks:
            process.start()
        for process in ranks:
            process.join()
    return 1 if any(process.exitcode for process in ranks) else 0


if __name__ == "__main__":
    sys.exit(main())
