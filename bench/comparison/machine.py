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
def two_hosts() -> Iterator[list[Host]]:
    """Two new network namespaces, joined to each other by a veth pair and to nothing else."""
    hosts = [Host(f"10.0.0.{index + 1}", f"collectives-compare-{os.getpid()}-{index}") for index in range(2)]
    with ExitStack() as cleanup:
        for host in hosts:
            ip(f"netns add {host.namespace}")
            cleanup.callback(ip, f"netns delete {host.namespace}")
        near, far = (f"name {INTERFACE} netns {host.namespace}" for host in hosts)
        ip(f"link add {near} type veth peer {far}")
        for host in hosts:
            ip(f"-n {host.namespace} address add {host.address}/24 dev {INTERFACE}")
            ip(f"-n {host.namespace} link set {INTERFACE} up")
            ip(f"-n {host.namespace} link set lo up")
        yield hosts
