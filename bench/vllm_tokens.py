"""Times `vllm serve` on GPT-2 with 2 ranks, with the plugin and without it. The servers take turns."""

import argparse
import statistics
import sys
import time
from contextlib import ExitStack
from pathlib import Path

from comparison.machine import network, physical_cores
from vllm_servers import GPT2, Server, download, engine_options, serve

RANKS = 2
# How many times as fast as stock vLLM the plugin is meant to be, by the number of hosts.
TARGETS = {1: 1.0, 2: 1.3}
PROMPT_TOKENS, NEW_TOKENS = 16, 32
# An idle vLLM process polls for up to a second, which would slow the next server.
PAUSE_SECONDS = 1.2


def tokens_per_second(server: Server, batch: int) -> float:
    prompts = [[100 * sequence + token for token in range(PROMPT_TOKENS)] for sequence in range(batch)]
    time.sleep(PAUSE_SECONDS)
    start = time.perf_counter()
    made = server.complete(prompts, NEW_TOKENS).usage.completion_tokens
    seconds = time.perf_counter() - start
    if made != batch * NEW_TOKENS:
        raise RuntimeError(f"the server made {made} tokens, not {batch * NEW_TOKENS}")
    return batch * NEW_TOKENS / seconds


def start_servers(stack: ExitStack, arguments: argparse.Namespace) -> dict[str, Server]:
    common = engine_options(arguments.split, arguments.dtype, arguments.compile)
    contenders = {"plugin": ("1", common), "stock": ("0", common)}
    # This is built only for a CPU on which vLLM has no shared memory of its own.
    if arguments.hosts == 1 and Path(sys.prefix, "lib/libvllm_shm.so").exists():
        contenders["stock with shared memory"] = (
            "0",
            common | {"worker_extension_cls": "vllm_shm.Extension"},
        )
    cores = list(map(str, physical_cores()[:RANKS]))
    bindings = ["|".join(cores)] if arguments.hosts == 1 else cores
    free = stack.enter_context(network(arguments.hosts * len(contenders), arguments.gigabits))
    servers = {}
    for index, (name, (switch, options)) in enumerate(contenders.items()):
        environments = [{"COLLECTIVES_VLLM": switch, "VLLM_CPU_OMP_THREADS_BIND": one} for one in bindings]
        hosts = free[index * arguments.hosts :][: arguments.hosts]
        servers[name] = stack.enter_context(serve(download(GPT2), options, environments, hosts))
    for server in servers.values():
        server.wait_until_ready()
    shared = servers.get("stock with shared memory", servers["stock"])
    if arguments.hosts == 1 and "SHM communicator disabled" in shared.job.log():
        raise RuntimeError("vLLM's communicator does not use its shared memory")
    return servers


def report(servers: dict[str, Server], batch: int, arguments: argparse.Namespace) -> None:
    for server in servers.values():
        tokens_per_second(server, batch)
    samples: dict[str, list[float]] = {name: [] for name in servers}
    for number in range(arguments.rounds):
        for name in sorted(servers, reverse=number % 2 == 1):
            samples[name].append(tokens_per_second(servers[name], batch))
    ours, target = samples.pop("plugin"), TARGETS[arguments.hosts]
    for name, theirs in samples.items():
        ratios = [a / b for a, b in zip(ours, theirs, strict=True)]
        ratio = statistics.median(ratios)
        print(
            f"| {batch} | {statistics.median(ours):.1f} | {name} | {statistics.median(theirs):.1f} | "
            f"{ratio:.2f} ({min(ratios):.2f} to {max(ratios):.2f}) | "
            f"{target}{'' if ratio >= target else ': MISSED'} |",
            flush=True,
        )


def main() -> int:
    parser = argparse.ArgumentParser(prog="bench/vllm tokens", description=__doc__)
    parser.add_argument("--hosts", type=int, choices=TARGETS, default=1, help="(default: 1)")
    parser.add_argument("--split", choices=("tensor", "pipeline"), default="tensor", help="(default: tensor)")
    parser.add_argument(
        "--dtype", choices=("float32", "bfloat16"), default="bfloat16", help="(default: bfloat16)"
    )
    parser.add_argument(
        "--compile", action="store_true", help="let vLLM compile the model, which takes minutes"
    )
    parser.add_argument("--gigabits", type=int, help="the rate of the hosts' links (default: no limit)")
    parser.add_argument(
        "--batch", type=int, nargs="+", default=[1, 8], help="sequences at once (default: 1 8)"
    )
    parser.add_argument("--rounds", type=int, default=9, help="samples of each figure (default: 9)")
    arguments = parser.parse_args()
    if min(arguments.rounds, *arguments.batch) < 1:
        parser.error("--rounds and --batch must be at least 1")
    if len(physical_cores()) < RANKS:
        parser.error(f"this takes {RANKS} cores")

    with ExitStack() as stack:
        servers = start_servers(stack, arguments)
        print("| Sequences | Plugin (tokens/s) | Beside | Its tokens/s | Median ratio (range) | Target |")
        print("| ---: | ---: | --- | ---: | ---: | --- |")
        for batch in arguments.batch:
            report(servers, batch, arguments)
    return 0


if __name__ == "__main__":
    sys.exit(main())
