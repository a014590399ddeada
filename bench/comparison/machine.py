"""The cores and the network that the ranks run on."""

import os
import platform
import subprocess
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

from comparison.tools import ComparisonError

INTERFACE = "compare0"


def physical_cores() -> list[int]:
    """One logical CPU of each core that this process may use."""
    cores: dict[str, int] = {}
    for cpu in sorted(os.sched_getaffinity(0)):
        siblings = Path(f"/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list")
        cores.setdefault(siblings.read_text() if siblings.exists() else str(cpu), cpu)
    return list(cores.values())


def describe_hardware() -> dict[str, str]:
    lines = (line.partition(":") for line in Path("/proc/cpuinfo").read_text().splitlines())
    cpu = {name.strip(): value.strip() for name, _, value in lines}
    features = cpu.get("flags", cpu.get("Features", "")).split()
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return {
        "cpu": cpu.get("model name", platform.machine()),
        "cores": str(len(physical_cores())),
        "simd": next((name for name in ("avx512f", "avx2", "sve", "asimd") if name in features), "baseline"),
        "memory": f"{memory / 2**30:.0f} GiB",
        "kernel": platform.release(),
    }


@dataclass(frozen=True)
class Host:
    address: str
    namespace: str | None = None


def ip(arguments: str) -> None:
    try:
        subprocess.run(["ip", *arguments.split()], capture_output=True, text=True, check=True)
    except FileNotFoundError:
        raise ComparisonError("the ip command, from iproute2, is not installed") from None
    except subprocess.CalledProcessError as error:
        raise ComparisonError(f"`ip {arguments}` failed: {error.stderr.strip()}") from None


@contextmanager
def network(count: int, gigabits: int | None) -> Iterator[list[Host]]:
    """New network namespaces, joined by a bridge to each other and to nothing else."""
    switch = f"collectives-compare-{os.getpid()}-{count}-{gigabits}"
    hosts = [Host(f"10.0.0.{index + 1}", f"{switch}-10.0.0.{index + 1}") for index in range(count)]
    with ExitStack() as cleanup:
        for namespace in (switch, *(host.namespace for host in hosts)):
            ip(f"netns add {namespace}")
            cleanup.callback(ip, f"netns delete {namespace}")
        ip(f"-n {switch} link add name switch up type bridge")
        # A real switch runs no firewall on its hosts' cores.
        ip(f"netns exec {switch} sysctl --ignore net.bridge.bridge-nf-call-iptables=0")
        for index, host in enumerate(hosts):
            port = f"port{index}"
            peer = f"{INTERFACE} netns {host.namespace}"
            ip(f"-n {switch} link add {port} up master switch type veth peer {peer}")
            ip(f"-n {host.namespace} address add {host.address}/24 dev {INTERFACE}")
            ip(f"-n {host.namespace} link set {INTERFACE} up")
            ip(f"-n {host.namespace} link set lo up")
            # The bucket holds one of TCP's 64 KiB packets whole, so that the kernel need not cut them up.
            shape = f"root tbf rate {gigabits}gbit burst 128kb latency 10ms"
            for namespace, device in ((host.namespace, INTERFACE), (switch, port)) if gigabits else ():
                ip(f"netns exec {namespace} tc qdisc add dev {device} {shape}")
        yield hosts


@contextmanager
def busy_processes(cores: list[int]) -> Iterator[None]:
    with ExitStack() as cleanup:
        for core in cores:
            process = subprocess.Popen(
                ["taskset", "--cpu-list", str(core), "sh", "-c", "while :; do :; done"]
            )
            cleanup.callback(process.wait)
            cleanup.callback(process.kill)
        yield
