"""Runs PyTorch's own distributed_test on gloo, and then on our backend on one host and across hosts.

Every test that gloo passes must pass, but for those in ABOUT_GLOO. The suite names its backends in its
source, so that is loaded with our name in place of gloo's.
"""

import argparse
import importlib.util
import multiprocessing
import os
import re
import sys
import tempfile
import types
import unittest
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

SUITE = "torch.testing._internal.distributed.distributed_test"
RANKS = 3
_NAMES_THE_ABSENT = r'does not match "timeout in group .* waiting for world ranks? 1'
# These compare gloo's name or wording. One is excused only if it fails with this in its message.
ABOUT_GLOO = {
    "test_barrier_timeout_full_group": _NAMES_THE_ABSENT,
    "test_ddp_logging_data_cpu": "'custom' != 'collectives'",
    "test_monitored_barrier_gloo": _NAMES_THE_ABSENT,
    "test_monitored_barrier_gloo_rank_0_timeout": _NAMES_THE_ABSENT,
    "test_monitored_barrier_gloo_subgroup": _NAMES_THE_ABSENT,
}
# How each test ended: "passed", "skipped", or the text of its failure.
Outcomes = dict[str, str]


def load_suite(backend: str) -> Any:
    common = importlib.import_module("torch.testing._internal.common_distributed")
    for backends in common.DistTestCases.backend_feature.values():
        if "gloo" in backends:
            backends.add(backend)
    spec = importlib.util.find_spec(SUITE)
    assert spec is not None and spec.origin is not None
    source = Path(spec.origin).read_text()
    if backend != "gloo":
        importlib.import_module("collectives.torch")
        source = source.replace('"gloo"', f'"{backend}"').replace(
            "Backend.GLOO", f"Backend.{backend.upper()}"
        )
    module = sys.modules[SUITE] = types.ModuleType(SUITE)
    module.__file__ = spec.origin
    exec(compile(source, spec.origin, "exec"), vars(module))
    return module


def run_suite(backend: str, across_hosts: bool, pattern: str, log: Path) -> Outcomes:
    """It imports PyTorch once, and forks the ranks of each test."""
    with log.open("a") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    os.environ.update(BACKEND=backend, WORLD_SIZE=str(RANKS), OMP_NUM_THREADS="1", MASTER_ADDR="127.0.0.1")
    os.environ.update(GLOO_SOCKET_IFNAME="lo", COLLECTIVES_SOCKET_IFNAME="lo")
    suite = load_suite(backend)

    class Tests(suite.TestDistBackend, suite.DistributedTest._DistTestBase):  # type: ignore[misc, name-defined]
        def setUp(self) -> None:
            super().setUp()
            self._start_processes(multiprocessing.get_context("fork").Process)

        @classmethod
        def _run(cls, rank: int, *arguments: Any, **options: Any) -> None:
            if across_hosts:
                os.environ["COLLECTIVES_HOST_ID"] = str(rank // 2)
            super()._run(rank, *arguments, **options)

    outcomes = {}
    for name in filter(re.compile(pattern).search, unittest.defaultTestLoader.getTestCaseNames(Tests)):
        result = unittest.TestResult()
        unittest.TestSuite([Tests(name)]).run(result)
        problems = "".join(text for _, text in result.errors + result.failures)
        outcomes[name] = problems or ("skipped" if result.skipped else "passed")
    return outcomes


def count_faults(title: str, gloo: Outcomes, ours: Outcomes) -> int:
    wanted = [name for name, outcome in gloo.items() if outcome == "passed"]
    passed = [name for name in wanted if ours[name] == "passed"]
    excused = [name for name in wanted if name in ABOUT_GLOO and re.search(ABOUT_GLOO[name], ours[name])]
    faults = [name for name in wanted if name not in passed + excused]
    print(f"{title}: {len(passed)} of the {len(wanted)} tests that gloo passes")
    for name in excused:
        print(f"  compares gloo's name or wording: {name}")
    for name in faults:
        print(f"  FAILED: {name}\n{ours[name]}")
    sys.stdout.flush()
    return len(faults) if wanted else 1


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pattern", nargs="?", default="", help="run only the tests whose names it matches")
    parser.add_argument("--log", type=Path, default=Path(os.devnull), help="where the ranks' output goes")
    arguments = parser.parse_args()

    def run(backend: str, across_hosts: bool) -> Outcomes:
        with tempfile.TemporaryDirectory() as os.environ["TMPDIR"], ProcessPoolExecutor(1) as pool:
            return pool.submit(run_suite, backend, across_hosts, arguments.pattern, arguments.log).result()

    gloo = run("gloo", False)
    for name, outcome in gloo.items():
        if outcome not in ("passed", "skipped"):
            print(f"gloo fails {name}: {outcome.strip().splitlines()[-1]}")
    faults = count_faults("On one host", gloo, run("collectives", False))
    faults += count_faults("Across hosts", gloo, run("collectives", True))
    return 1 if faults else 0


if __name__ == "__main__":
    sys.exit(main())
