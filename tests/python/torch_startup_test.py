"""Launchers, stores, imports, and the two Gloos in one process."""

import os
import random
import re
import subprocess
import sys
import tempfile
import unittest
from collections.abc import Sequence
from datetime import timedelta
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist

from collectives import _loader
from torch_jobs import PATIENCE, join, reserved_port, run_ranks, same

PROGRAM = str(Path(__file__).with_name("torch_program.py"))


def run_python(*arguments: str, launcher: Sequence[str] = (), **environment: str) -> str:
    result = subprocess.run(
        [*launcher, sys.executable, *arguments],
        env=os.environ | environment,
        capture_output=True,
        text=True,
        timeout=PATIENCE.total_seconds(),
        check=False,
    )
    if result.returncode != 0:
        raise AssertionError(f"it ended with {result.returncode}\n{result.stdout}{result.stderr}")
    return result.stdout


def check_sum() -> None:
    tensor = torch.ones(1)
    dist.all_reduce(tensor)
    same(tensor, [dist.get_world_size()])


class Starting(unittest.TestCase):
    def test_torchrun(self) -> None:
        options = "--nproc-per-node 2 --rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0 --local-addr 127.0.0.1"
        output = run_python("-m", "torch.distributed.run", *options.split(), PROGRAM, "launched")
        self.assertEqual(sorted(output.splitlines()), ["rank 0 got {2}", "rank 1 got {2}"])

    def test_collectives_run(self) -> None:
        output = run_python(
            PROGRAM, "launched", launcher=[os.environ["COLLECTIVES_PROGRAM"], "run", "-n", "2", "--"]
        )
        self.assertEqual(sorted(output.splitlines()), ["rank 0 got {2}", "rank 1 got {2}"])

    def test_the_store_of_a_job_without_a_tcp_store_answers_as_that_would(self) -> None:
        def answers(store: Any) -> list[object]:
            choices = random.Random(0)
            store.set_timeout(timedelta(milliseconds=1))
            seen = []
            for _ in range(300):
                key, old, new = choices.choice("abc"), choices.choice(["", "1", "2"]), choices.choice("12")
                name, *arguments = choices.choice(
                    [
                        ("set", key, new),
                        ("add", key, -1),
                        ("compare_set", key, old, new),
                        ("compare_set", key, old, new),
                        ("delete_key", key),
                        ("check", [key, "a"]),
                        ("get", key),
                    ]
                )
                seen.append(
                    getattr(store, str(name))(*arguments) if name != "get" or store.check([key]) else None
                )
            self.assertRaises(dist.DistStoreError, store.get, "absent")
            return seen

        def body(rank: int, _: Path) -> None:
            os.environ.update(
                RANK=str(rank),
                WORLD_SIZE="2",
                MASTER_ADDR="127.0.0.1",
                MASTER_PORT=str(port),
                COLLECTIVES_TOKEN="the secret of this test",
            )
            dist.init_process_group("collectives", "collectives://", PATIENCE)
            ours = dist.PrefixStore(str(rank), dist.distributed_c10d._get_default_store().clone())
            self.assertEqual(answers(ours), answers(dist.HashStore()))
            dist.barrier()

        with reserved_port() as port:
            run_ranks(2, body)

    def test_tcp(self) -> None:
        with reserved_port() as port:
            address = f"tcp://127.0.0.1:{port}"

            def body(rank: int, _: Path) -> None:
                dist.init_process_group("collectives", address, PATIENCE, 2, rank)
                check_sum()
                dist.barrier()
                dist.destroy_process_group()

            run_ranks(2, body)

    def test_again_in_the_same_store(self) -> None:
        def body(rank: int, folder: Path) -> None:
            store = dist.FileStore(str(folder / "store"))
            for _ in range(3):
                dist.init_process_group("collectives", store=store, world_size=2, rank=rank)
                check_sum()
                dist.destroy_process_group()

        run_ranks(2, body)

    def test_one_rank(self) -> None:
        def body(rank: int, folder: Path) -> None:
            join(rank, 1, folder)
            check_sum()

        run_ranks(1, body)

    def test_a_rank_that_never_comes_is_named(self) -> None:
        def body(rank: int, folder: Path) -> None:
            with self.assertRaisesRegex(dist.DistBackendError, "rank 1"):
                dist.init_process_group(
                    "collectives", f"file://{folder}/store", timedelta(seconds=1), 2, rank
                )

        run_ranks(1, body)


class Exiting(unittest.TestCase):
    def test_only_a_status_of_zero_waits_for_sends(self) -> None:
        with tempfile.TemporaryDirectory() as folder:
            self.assertEqual(run_python(PROGRAM, "exits", f"{folder}/store"), "[1, 2, 1, 0, 0]\n")


class Loading(unittest.TestCase):
    def test_a_program_that_does_not_name_the_backend_does_not_load_it(self) -> None:
        self.assertEqual(run_python(PROGRAM, "unused"), "['collectives', 'collectives._autoload'] gloo\n")

    def test_another_pytorch_is_refused(self) -> None:
        text = f"built for PyTorch {re.escape(torch.__version__)}, but this is PyTorch 1.2.3.*pip install"
        with mock.patch.object(torch, "__version__", "1.2.3"), self.assertRaisesRegex(ImportError, text):
            _loader.load()

    def test_the_sources_may_lie_apart_from_the_build(self) -> None:
        # As after `pip install -e`.
        with mock.patch.object(_loader, "__file__", "/elsewhere/_loader.py"):
            _loader.load()

    def side_by_side(self, *modules: str, **environment: str) -> None:
        """The loader's own log shows which library each of Gloo's symbols was bound to."""
        with tempfile.TemporaryDirectory() as folder:
            environment |= {"LD_DEBUG": "bindings", "LD_DEBUG_OUTPUT": f"{folder}/log"}
            output = run_python(PROGRAM, "side_by_side", f"{folder}/store", *modules, **environment)
            log = "".join(path.read_text() for path in Path(folder).glob("log.*"))
        self.assertEqual(output.splitlines(), ["gloo [2, 2, 2, 2]"] * 2 + ["called back"])
        # The ranks write to one log, so a line may hold parts of several records.
        record = r"binding file \S*/(\w+)\S* \[\d+\] to \S*/(\w+)\S* \[\d+\]: \w+ symbol `\w*4gloo"
        lines = (line for line in log.splitlines() if "4gloo" in line)
        bindings = {pair for line in lines for pair in re.findall(record, line)}
        # A private copy of our Gloo is named by its descriptor. The file is then loaded, but never called.
        ours = {user for user, _ in bindings if user.isdigit()} or {"libgloo"}
        self.assertEqual(ours != {"libgloo"}, "TORCH_USE_RTLD_GLOBAL" in environment)
        for library in (*ours, "libtorch_cpu"):
            self.assertEqual({provider for user, provider in bindings if user == library}, {library})

    def test_both_gloos_with_ours_first(self) -> None:
        self.side_by_side("collectives.torch", "torch")

    def test_both_gloos_with_pytorch_first(self) -> None:
        self.side_by_side("torch", "collectives.torch")

    def test_both_gloos_with_libtorch_in_the_global_scope(self) -> None:
        self.side_by_side("torch", "collectives.torch", TORCH_USE_RTLD_GLOBAL="1")


if __name__ == "__main__":
    unittest.main()
