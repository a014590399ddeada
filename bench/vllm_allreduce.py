"""Times the all_reduce of the plugin's communicator and of vLLM's own, on bfloat16, turn by turn."""

import argparse
import multiprocessing
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from typing import Any

import torch

from comparison.machine import network, physical_cores
from vllm_servers import inside

RANKS = 2
SIZES = [4096 << doublings for doublings in range(11)]
TARGET = 1.3
SAMPLE_SECONDS = 0.05
AllReduce = Callable[[Any], Any]


def contenders(rank: int, folder: str) -> tuple[dict[str, AllReduce], Callable[[], None]]:
    """The methods that vLLM's layers reach in a tensor-parallel group, and what to call at the end."""
    from vllm.distributed import init_distributed_environment, init_model_parallel_group
    from vllm.distributed.device_communicators.cpu_communicator import CpuCommunicator

    import vllm_shm  # noqa: F401
    from collectives.vllm.watchdog import Watchdog

    init_distributed_environment(RANKS, rank, f"file://{folder}/store", rank, "collectives")
    group = init_model_parallel_group([list(range(RANKS))], rank, "collectives", group_name="tp")
    stock = CpuCommunicator(group.cpu_group, group.device, group.device_group, "tp:stock")
    if not stock.supports_tensor_dict:
        raise RuntimeError("vLLM's communicator does not use its shared memory")
    watchdog = Watchdog()  # as in a worker
    return {"plugin": group.device_communicator.all_reduce, "vllm": stock.all_reduce}, watchdog.stop


def microseconds(all_reduce: AllReduce, tensor: Any, calls: int, source: Any | None) -> float:
    """The slower rank's mean. A source is copied to the input before each call, outside the timing."""
    torch.distributed.barrier()
    clock, seconds = time.perf_counter, 0.0
    if source is None:
        seconds -= clock()
        for _ in range(calls):
            all_reduce(tensor)
        seconds += clock()
    else:
        for _ in range(calls):
            tensor.copy_(source)
            start = clock()
            all_reduce(tensor)
            seconds += clock() - start
    slowest = torch.tensor([seconds], dtype=torch.float64)
    torch.distributed.all_reduce(slowest, torch.distributed.ReduceOp.MAX)
    return 1e6 * float(slowest) / calls


def measure(methods: dict[str, AllReduce], size: int, rewritten: bool, rounds: int) -> dict[str, list[float]]:
    pattern = (torch.arange(size // 2) % 61).bfloat16()
    source = pattern + torch.distributed.get_rank()
    for name, all_reduce in methods.items():
        if not torch.equal(all_reduce(source.clone()), 2 * pattern + 1):
            raise RuntimeError(f"{name}'s all_reduce of {size} bytes gave a wrong result")
    tensor = torch.zeros_like(source)
    calls = max(10, round(1e6 * SAMPLE_SECONDS / microseconds(methods["vllm"], tensor, 20, None)))
    samples: dict[str, list[float]] = {name: [] for name in methods}
    for number in range(rounds):
        for name in sorted(methods, reverse=number % 2 == 1):
            samples[name].append(microseconds(methods[name], tensor, calls, source if rewritten else None))
    return samples


def run_rank(rank: int, folder: str, rounds: int) -> None:
    os.sched_setaffinity(0, {physical_cores()[rank]})
    methods, stop = contenders(rank, folder)
    lines = []
    for rewritten in (False, True):
        lines += [
            "",
            f"| Input {'rewritten' if rewritten else 'unchanged'} | Plugin (µs) | vLLM (µs) | Ratio |",
        ]
        lines.append("| --- | ---: | ---: | ---: |")
        ratios = []
        for size in SIZES:
            samples = measure(methods, size, rewritten, rounds)
            # Virtual cores move between rounds, so each ratio is of two neighbouring samples.
            ratios.append(
                statistics.median(b / a for a, b in zip(samples["plugin"], samples["vllm"], strict=True))
            )
            ours, theirs = (statistics.median(samples[name]) for name in ("plugin", "vllm"))
            lines.append(f"| {size >> 10:,} KiB | {ours:,.2f} | {theirs:,.2f} | {ratios[-1]:.2f} |")
        mean, lowest = statistics.geometric_mean(ratios), min(ratios)
        verdict = "met" if mean >= TARGET and lowest >= 1 else "MISSED"
        lines += [
            "",
            f"Geometric mean {mean:.2f}, lowest {lowest:.2f}. {TARGET} and never behind: {verdict}.",
        ]
    if rank == 0:
        built_in = sys.modules["vllm_shm"].IS_BUILT_IN
        print(f"vLLM's shared memory is {'its own build' if built_in else 'built by bench/vllm_shm.cpp'}.")
        print("\n".join(lines), flush=True)
    stop()


def main() -> int:
    parser = argparse.ArgumentParser(prog="bench/vllm allreduce", description=__doc__)
    parser.add_argument("--rounds", type=int, default=21, help="samples of each figure (default: 21)")
    rounds = parser.parse_args().rounds
    if rounds < 1:
        parser.error(f"--rounds is {rounds}, but must be at least 1")
    if len(physical_cores()) < RANKS:
        parser.error(f"this takes {RANKS} cores")

    os.environ.update(COLLECTIVES_VLLM="1", GLOO_SOCKET_IFNAME="lo", OMP_NUM_THREADS="1")
    os.environ.update(VLLM_DIST_IDENT=str(os.getpid()), VLLM_LOGGING_LEVEL="ERROR", VLLM_NO_USAGE_STATS="1")
    with tempfile.TemporaryDirectory() as folder, network(1, gigabits=None) as (host,), inside(host):
        spawn = multiprocessing.get_context("spawn")
        ranks = [spawn.Process(target=run_rank, args=(rank, folder, rounds)) for rank in range(RANKS)]
        for process in ranks:
            process.start()
        for process in ranks:
            process.join()
    return 1 if any(process.exitcode for process in ranks) else 0


if __name__ == "__main__":
    sys.exit(main())
