"""The parts of the vLLM plugin that need no vLLM. scripts/test-vllm tests it in the real one."""

import multiprocessing
import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
import unittest
from collections.abc import Callable
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist

from collectives._groups import default_backend
from collectives.vllm import causes
from collectives.vllm.watchdog import Watchdog, reporting_failure
from torch_jobs import join, meet, on_ranks, same

LOAD_AS_VLLM_DOES = """
import sys
from importlib.metadata import entry_points
groups = ["vllm.platform_plugins"] + ["vllm.general_plugins"] * (sys.argv[1] == "off")
points = [entry_points(group=group)["collectives"] for group in groups]
before = set(sys.modules)
print([point.load()() for point in points], sorted(set(sys.modules) - before))
"""


class Switch(unittest.TestCase):
    def load(self, value: str | None, state: str) -> str:
        environment = {name: one for name, one in os.environ.items() if name != "COLLECTIVES_VLLM"}
        environment |= {} if value is None else {"COLLECTIVES_VLLM": value}
        command = [sys.executable, "-c", LOAD_AS_VLLM_DOES, state]
        return subprocess.check_output(command, env=environment, text=True).strip()

    def test_off_it_offers_and_imports_nothing(self) -> None:
        for value in (None, "", "0"):
            self.assertEqual(self.load(value, "off"), "[None, None] ['collectives', 'collectives.vllm']")

    def test_on_it_names_the_platform(self) -> None:
        self.assertIn("['collectives.vllm.platform.Platform']", self.load("1", "on"))


class DirectSum(unittest.TestCase):
    @on_ranks(2)
    def test_both_ways_in(self, rank: int) -> None:
        backend = default_backend()
        for dtype in (torch.bfloat16, torch.float32):
            tensor = (torch.arange(6).reshape(2, 3) + rank).to(dtype)
            column = tensor[:, 1]
            self.assertIs(backend.sum_in_place(column), column)
            same(tensor, [[rank, 3, 2 + rank], [3 + rank, 9, 5 + rank]])
            torch.ops.collectives.sum_(tensor, dist.group.WORLD.group_name)
            same(tensor, [[1, 6, 5], [7, 18, 11]])

        references = sys.getrefcount(tensor), tensor._use_count()
        backend.sum_in_place(tensor)
        self.assertEqual((sys.getrefcount(tensor), tensor._use_count()), references)

    @on_ranks(2)
    def test_bad_arguments(self, rank: int) -> None:
        backend = default_backend()
        with self.assertRaisesRegex(TypeError, "torch.Tensor is needed, not list"):
            backend.sum_in_place([1.0])
        with self.assertRaisesRegex(dist.DistBackendError, "takes CPU tensors"):
            backend.sum_in_place(torch.zeros(1, device="meta"))
        with self.assertRaisesRegex(dist.DistBackendError, "disagree on the count"):
            backend.sum_in_place(torch.zeros(1 + rank))


class Watching(unittest.TestCase):
    def run_workers(self, leave: Callable[[Watchdog], None]) -> tuple[list[int | None], str]:
        """Rank 1 of 3 leaves while the others idle. Gives their exit codes, and the server's error."""

        class EngineDeadError(Exception):
            pass

        def work(rank: int) -> None:
            join(rank, 3, Path(folder))
            watchdog = Watchdog()
            meet("watching")
            if rank == 1:
                leave(watchdog)
            else:
                time.sleep(30)

        with mock.patch.dict(os.environ), tempfile.TemporaryDirectory() as folder:
            causes.add_to(EngineDeadError)
            self.assertEqual(str(EngineDeadError("Dead.")), "Dead.")
            workers = [
                multiprocessing.get_context("fork").Process(target=work, args=(rank,)) for rank in range(3)
            ]
            for worker in workers:
                worker.start()
            for worker in workers:
                worker.join()
            error = str(EngineDeadError("Dead."))
            causes.forget()
            self.assertEqual(str(EngineDeadError("Dead.")), "Dead.")
        return [worker.exitcode for worker in workers], error

    def test_a_death_ends_idle_workers_and_reaches_the_server(self) -> None:
        codes, error = self.run_workers(lambda _: os.kill(os.getpid(), signal.SIGKILL))
        self.assertEqual(codes, [1, -signal.SIGKILL, 1])
        self.assertRegex(error, r"^Dead\. The cause: .*world rank 1 \(pid \d+ on .*\) died")

    def test_a_shutdown_is_passed_on_as_one(self) -> None:
        codes, error = self.run_workers(Watchdog.stop)
        self.assertEqual(codes, [-signal.SIGTERM, 0, -signal.SIGTERM])
        self.assertEqual(error, "Dead. The cause: world rank 1 has shut down")

    def test_a_workers_own_error_ends_all_and_reaches_another_hosts_server(self) -> None:
        def run_out_of_memory(watchdog: Watchdog) -> None:
            os.environ.clear()  # which loses the way to the server, as on another host
            with self.assertRaises(MemoryError), reporting_failure(watchdog):
                raise MemoryError("no room for " + "é" * 1000)
            time.sleep(30)

        codes, error = self.run_workers(run_out_of_memory)
        self.assertEqual(codes, [-signal.SIGTERM] * 3)
        self.assertRegex(error, r"^Dead\. The cause: world rank 1 raised MemoryError: no room for é+$")

    @on_ranks(2, environment=lambda rank: {"COLLECTIVES_HOST_ID": str(rank)})
    def test_traffic_between_hosts_does_not_wake_the_watchdog(self, rank: int) -> None:
        def wakeups() -> int:
            lines = [line for thread in its_threads for line in (thread / "status").read_text().splitlines()]
            return sum(int(line.split()[1]) for line in lines if line.startswith("voluntary_ctxt_switches"))

        others = set(Path("/proc/self/task").iterdir())
        watchdog, calls = Watchdog(), 1000
        dist.barrier()
        its_threads = set(Path("/proc/self/task").iterdir()) - others
        before, start = wakeups(), time.monotonic()
        for _ in range(calls):
            default_backend().sum_in_place(torch.zeros(8))
        # Idle threads wake some 50 times a second.
        self.assertLess(wakeups() - before, calls / 10 + 200 * (time.monotonic() - start))
        dist.barrier()
        watchdog.stop()

    def test_the_server_names_its_hosts_only_worker(self) -> None:
        class EngineDeadError(Exception):
            pass

        with mock.patch.dict(os.environ):
            causes.add_to(EngineDeadError)
            worker = multiprocessing.get_context("fork").Process(target=causes.promise, args=(3,))
            worker.start()
            worker.join()
            self.assertIn(f"world rank 3 (pid {worker.pid} on ", str(EngineDeadError("Dead.")))

    def test_the_server_waits_for_a_promised_cause_once(self) -> None:
        class EngineDeadError(Exception):
            pass

        with mock.patch.dict(os.environ):
            causes.add_to(EngineDeadError)
            causes.promise(0)
            threading.Timer(0.05, causes.record, ["late"]).start()
            self.assertEqual(str(EngineDeadError("Dead.")), "Dead. The cause: late")

            causes.forget()
            causes.promise(0)
            self.assertEqual(str(EngineDeadError("Dead.")), "Dead.")
            with mock.patch("time.sleep", side_effect=AssertionError("it waits again")):
                self.assertEqual(str(EngineDeadError("Dead.")), "Dead.")


if __name__ == "__main__":
    unittest.main()
