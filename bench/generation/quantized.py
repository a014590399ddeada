"""The suites on GGUF files: one rank beside llama.cpp, and tensor parallelism."""

import statistics
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from comparison.machine import Host
from generation.llama_cpp import LlamaCpp
from generation.programs import Json, Ours, decode_speed
from generation.ratios import Comparison

KINDS = ("Q8_0", "Q4_K_M")
# Every Debian system has it.
TEXT = Path("/usr/share/common-licenses/GPL-3")
TEXT_CHUNKS = 8

Samples = Iterator[tuple[str, float]]


@dataclass(frozen=True)
class GgufCase:
    name: str
    ours: Ours
    peer: LlamaCpp
    # A random model has no perplexity to speak of, and only a large one stays out of the caches.
    is_large: bool

    def measure_perplexity(self, cores: list[int]) -> Samples:
        file = self.ours.model
        yield f"{self.name}, perplexity: ours", self.ours.perplexity(cores, TEXT, TEXT_CHUNKS)
        yield f"{self.name}, perplexity: llama.cpp", self.peer.perplexity(file, cores, TEXT, TEXT_CHUNKS)

    def measure_threads(self, cores: list[int]) -> Samples:
        yield f"{self.name}, prompt: ours", self.ours.prompt(cores)["prompt"]["tokens_per_second"]
        for phase, speed in self.peer.speeds(self.ours.model, cores, self.ours.decode_tokens).items():
            yield f"{self.name}, {phase}: llama.cpp", speed
        report = self.ours.decode(cores, threads=len(cores))
        yield f"{self.name}, decode: ours", decode_speed(report)
        yield from self._memory("1 rank", report)
        if self.is_large:
            read = decode_speed(report) * report["stages"][0]["weight_bytes"]
            yield f"{self.name}, GB/s: weights read by decode", read / 1e9
            yield f"{self.name}, GB/s: memory read by 2 threads", self.ours.read_bandwidth(cores) / 1e9

    def measure_ranks(self, cores: list[int], hosts: list[Host]) -> Samples:
        # Two cores of a virtual machine can differ by a quarter, so the one rank runs on each.
        first = self.ours.decode(cores[:1])
        both = self.ours.decode(cores, "--tensor-parallel", "2")
        alone = statistics.harmonic_mean(map(decode_speed, (first, self.ours.decode(cores[1:]))))
        yield f"{self.name}, one host: 1 rank", alone
        yield f"{self.name}, one host: 2 tensor-parallel ranks", decode_speed(both)
        yield from self._memory("2 ranks", both)
        across = self.ours.decode_on_hosts(hosts, cores, "--tensor-parallel", "2")
        yield f"{self.name}, two hosts: 2 tensor-parallel ranks", decode_speed(across)
        half = first["stages"][0]["layers"] // 2
        rpc = self.peer.rpc_speed(self.ours.model, hosts, cores, half, self.ours.decode_tokens)
        yield f"{self.name}, two hosts: llama.cpp's RPC", rpc

    def _memory(self, ranks: str, report: Json) -> Samples:
        """In MB, of the rank that needs most. Its cache, of a few MB, is counted against it."""
        peaks = [rank["peak_memory_bytes"] for rank in report["stages"][0]["ranks"]]
        yield f"{self.name}, MB, {ranks}: peak", max(peaks) / 1e6
        yield (
            f"{self.name}, MB, {ranks}: share of the file",
            self.ours.model.stat().st_size / len(peaks) / 1e6,
        )

    def comparisons(self) -> list[Comparison]:
        def of(figure: str, ours: str, beside: str, **bounds: float) -> Comparison:
            return Comparison(f"{self.name}, {figure}: {ours}", f"{self.name}, {figure}: {beside}", **bounds)

        return [
            of("decode", "ours", "llama.cpp", at_least=1.3),
            of("GB/s", "weights read by decode", "memory read", at_least=0.85),
            of("prompt", "ours", "llama.cpp", at_least=1.3),
            of("perplexity", "ours", "llama.cpp", at_most=1.01),
            of("one host", "2 tensor-parallel ranks", "1 rank", at_least=1.7),
            of("two hosts", "2 tensor-parallel ranks", "llama.cpp", at_least=1.5),
            of("MB, 1 rank", "peak", "share", at_most=1.15),
            of("MB, 2 ranks", "peak", "share", at_most=1.15),
        ]
