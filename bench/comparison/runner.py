"""Starts the contenders' jobs and collects what they print."""

import json
import os
import secrets
import subprocess
import tempfile
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from comparison.machine import INTERFACE, Host
from comparison.suites import AUTOMATIC, Case, Contender, Probe
from comparison.tools import ComparisonError, Mpi

LOOPBACK = Host("127.0.0.1")
JOB_SECONDS = 900


@dataclass
class Samples:
    """One case's timings, in seconds, over all rounds."""

    batch_means: list[float] = field(default_factory=list)
    # Each batch again, with a cache line's trip between the cores just before it and just after.
    placed_batches: list[tuple[float, float, float]] = field(default_factory=list)
    single_calls: list[float] = field(default_factory=list)
    interface_bytes: list[float] = field(default_factory=list)

    def add(self, line: dict[str, Any]) -> None:
        self.batch_means += line["batch_means"]
        distances = line["distances"]
        self.placed_batches += zip(line["batch_means"], distances, distances[1:], strict=False)
        self.single_calls += line["single_calls"]
        if line["interface_bytes"] is not None:
            self.interface_bytes.append(line["interface_bytes"])


def stop(process: subprocess.Popen[str]) -> None:
    """Every launcher here ends its ranks on SIGTERM."""
    process.terminate()
    process.communicate()


@dataclass
class Runner:
    build: Path
    mpis: dict[str, Mpi]
    cores: list[int]
    batch_seconds: float
    namespaces: list[Host] = field(default_factory=list)

    def time(self, contender: Contender, ranks: int, hosts: int, cases: list[Case]) -> list[dict[str, Any]]:
        own_cores = ",".join(map(str, self.cores)) if ranks <= len(self.cores) else "-"
        # A batch must span several of the scheduler's time slices wherever threads compete for a core.
        competing = own_cores == "-" or hosts > 1 or "gloo" in (contender.program, contender.backend)
        batch_seconds = self.batch_seconds * (5 if competing else 1)
        arguments = [str(batch_seconds), own_cores, INTERFACE if hosts > 1 else "-", *map(str, cases)]
        lines = self._run(contender, ranks, self.namespaces if hosts > 1 else [LOOPBACK], arguments)
        if len(lines) != len(cases):
            raise ComparisonError(f"{contender.label} printed {len(lines)} results for {len(cases)} cases")
        return lines

    def probe(self, probe: Probe) -> dict[str, float]:
        contender = Contender(probe.arguments[0], "probe", AUTOMATIC.backend)
        return self._run(contender, probe.ranks, [LOOPBACK], list(probe.arguments))[0]

    def _launcher(self, program: str, ranks: int, hosts: list[Host], index: int) -> list[str]:
        crowded = ranks > len(self.cores)
        if program in self.mpis:
            command = [
                str(self.mpis[program].launcher),
                "-n",
                str(ranks),
                "--bind-to",
                "none" if crowded else "core",
            ]
            if program == "mpich":
                return [*command, "-launcher", "fork", "-hosts", LOOPBACK.address]
            # One host needs no TCP, and Open MPI complains where it finds no interface for it.
            command += ["--allow-run-as-root", "--oversubscribe", "--mca", "btl", "^tcp"]
            return [*command, "--mca", "mpi_yield_when_idle", "1" if crowded else "0"]

        command = [str(self.build / "bin/collectives"), "run", "-n", str(ranks // len(hosts))]
        if crowded:
            command.append("--no-bind")
        if namespace := hosts[index].namespace:
            command = ["ip", "netns", "exec", namespace, *command, "--nnodes", str(len(hosts))]
            # No port is taken in a namespace that the comparison has made.
            command += [
                "--node-rank",
                str(index),
                "--master-addr",
                hosts[0].address,
                "--master-port",
                "29500",
            ]
        return [*command, "--"]

    def _run(
        self, contender: Contender, ranks: int, hosts: list[Host], arguments: list[str]
    ) -> list[dict[str, Any]]:
        program = [str(self.build / "bench" / f"compare_{contender.program}"), *arguments]
        on_cores = ["taskset", "--cpu-list", ",".join(map(str, self.cores))]
        with ExitStack() as cleanup:
            shared = {
                "COLLECTIVES_CPU_BACKEND": contender.backend,
                "COMPARE_SHARED": f"{contender.shared_buffers:d}",
                "COLLECTIVES_TOKEN": secrets.token_hex(16),
                "COMPARE_STORE": cleanup.enter_context(tempfile.TemporaryDirectory(prefix="compare-")),
            }
            processes = []
            for index, host in enumerate(hosts):
                own = {"COMPARE_ADDRESS": host.address}
                if host.namespace:
                    own["COLLECTIVES_HOST_ID"] = host.namespace
                process = subprocess.Popen(
                    [*on_cores, *self._launcher(contender.program, ranks, hosts, index), *program],
                    env=os.environ | shared | own,
                    stdin=subprocess.DEVNULL,
                    stdout=subprocess.PIPE,
                    text=True,
                )
                cleanup.callback(stop, process)
                processes.append(process)
            try:
                output = "".join(process.communicate(timeout=JOB_SECONDS)[0] for process in processes)
            except subprocess.TimeoutExpired:
                raise ComparisonError(f"{contender.label} did not finish in {JOB_SECONDS} s") from None
        if any(process.returncode != 0 for process in processes):
            raise ComparisonError(f"{contender.label} failed with {ranks} ranks")
        return [json.loads(line) for line in output.splitlines() if line.startswith("{")]
