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

from comparison import machine
from comparison.machine import INTERFACE, Host
from comparison.suites import GLOO, GLOO_BACKEND, Case, Contender, Layout, Probe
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


def on_cores(cores: list[int]) -> list[str]:
    return ["taskset", "--cpu-list", ",".join(map(str, cores))]


def inside(host: Host) -> list[str]:
    return ["ip", "netns", "exec", host.namespace] if host.namespace else []


@dataclass
class Runner:
    build: Path
    mpis: dict[str, Mpi]
    cores: list[int]
    batch_seconds: float
    cleanup: ExitStack = field(default_factory=ExitStack)
    """Removes the networks."""
    networks: dict[tuple[int, int | None], list[Host]] = field(default_factory=dict)

    def hosts(self, layout: Layout) -> list[Host]:
        if layout.hosts == 1:
            return [LOOPBACK]
        key = (layout.hosts, layout.gigabits)
        if key not in self.networks:
            self.networks[key] = self.cleanup.enter_context(machine.network(*key))
        return self.networks[key]

    def time(self, contender: Contender, layout: Layout, cases: list[Case]) -> list[dict[str, Any]]:
        crowded = layout.ranks > len(self.cores)
        # A batch must span several of the scheduler's time slices wherever threads compete for a core.
        competing = crowded or contender in (GLOO, GLOO_BACKEND)
        arguments = [
            str(self.batch_seconds * (15 if layout.busy else 5 if competing else 1)),
            "-" if crowded else ",".join(map(str, self.cores)),
            INTERFACE if 1 < layout.hosts < layout.ranks else "-",
            *map(str, cases),
        ]
        lines = self._run(contender, layout, arguments)
        if len(lines) != len(cases):
            raise ComparisonError(f"{contender.label} printed {len(lines)} results for {len(cases)} cases")
        return lines

    def probe(self, probe: Probe) -> dict[str, float]:
        return self._run(Contender(probe.arguments[0], "probe"), probe.layout, list(probe.arguments))[0]

    def _mpi_launcher(self, program: str, layout: Layout) -> list[str]:
        hosts = self.hosts(layout)
        command = [*on_cores(self.cores), *inside(hosts[0]), str(self.mpis[program].launcher)]
        command += ["-n", str(layout.ranks)]
        if program == "mpich":
            return [*command, "-launcher", "fork", "-hosts", LOOPBACK.address]
        if program == "intelmpi":
            command += ["-genv", "I_MPI_FABRICS", "shm", "-iface", "lo"]
            return [*command, "-bootstrap", "fork", "-hosts", LOOPBACK.address]
        # One host needs no TCP, and Open MPI complains where it finds no interface for it.
        settings = {"btl": "^tcp", "mpi_yield_when_idle": f"{layout.ranks > len(self.cores):d}"}
        if layout.hosts > 1:
            settings |= {"pml": "ob1", "btl": "self,tcp", "btl_tcp_if_include": INTERFACE}
            command += ["--host", ",".join(host.address for host in hosts), "--mca", "plm_rsh_agent"]
            command.append(str(Path(__file__).with_name("enter-host")))
        command += ["--allow-run-as-root", "--oversubscribe", "--bind-to", "none"]
        return command + [word for setting in settings.items() for word in ("--mca", *setting)]

    def _own_launcher(self, layout: Layout, index: int) -> list[str]:
        hosts = self.hosts(layout)
        each = layout.ranks // layout.hosts
        crowded = layout.ranks > len(self.cores)
        command = on_cores(self.cores if crowded else self.cores[index * each :][:each]) + inside(
            hosts[index]
        )
        command += ["env", f"COMPARE_ADDRESS={hosts[index].address}"]
        if layout.hosts > 1:
            command.append(f"COLLECTIVES_HOST_ID={hosts[index].namespace}")
        command += [str(self.build / "bin/collectives"), "run", "-n", str(each)]
        if layout.hosts > 1:
            # No port is taken in a namespace that the comparison has made.
            command += ["--nnodes", str(layout.hosts), "--node-rank", str(index)]
            command += ["--master-addr", hosts[0].address, "--master-port", "29500"]
        return [*command, *(["--no-bind"] if crowded else []), "--"]

    def _run(self, contender: Contender, layout: Layout, arguments: list[str]) -> list[dict[str, Any]]:
        launchers = (
            [self._mpi_launcher(contender.program, layout)]
            if contender.program in self.mpis
            else [self._own_launcher(layout, index) for index in range(layout.hosts)]
        )
        with ExitStack() as cleanup:
            store = cleanup.enter_context(tempfile.TemporaryDirectory(prefix="compare-"))
            program = ["env", *contender.variables, f"COMPARE_STORE={store}"]
            if layout.ranks == 2 <= len(self.cores) and not layout.busy:
                program.append(f"COMPARE_METER={store}/distance")
            program += [str(self.build / "bench" / f"compare_{contender.program}"), *arguments]
            ours = ("COLLECTIVES_", "COMPARE_")
            environment = {name: value for name, value in os.environ.items() if not name.startswith(ours)} | {
                "COLLECTIVES_TOKEN": secrets.token_hex(16),
                "COMPARE_NETWORK": (self.hosts(layout)[0].namespace or "").rpartition("-")[0],
            }
            cleanup.enter_context(machine.busy_processes(self.cores if layout.busy else []))
            processes = []
            for launcher in launchers:
                process = subprocess.Popen(
                    launcher + program,
                    env=environment,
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
            raise ComparisonError(f"{contender.label} failed with {layout}")
        return [json.loads(line) for line in output.splitlines() if line.startswith("{")]
