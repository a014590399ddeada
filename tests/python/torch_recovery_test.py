"""Errors' codes and culprits, shrinking, newcomers and checkpoints."""

import os
import pickle
import random
import re
import signal
import subprocess
import sys
import threading
import time
import unittest
from collections import OrderedDict
from collections.abc import Callable
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import DistBackendError
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook

from collectives import _c10d
from collectives.torch import Checkpointer, cause_of, grow, is_newcomer, repair, shrink
from torch_jobs import PATIENCE, join, meet, on_ranks, reserved_port, run_ranks, same

EXAMPLE = str(Path(__file__).parents[2] / "examples" / "ddp_recovery.py")


def die() -> None:
    os.kill(os.getpid(), signal.SIGKILL)


def gathered(value: Any, group: Any = None) -> list[Any]:
    values = [None] * dist.get_world_size(group)
    dist.all_gather_object(values, value, group)
    return values


def failure_of(call: Callable[[], object]) -> tuple[str, list[int]]:
    try:
        call()
    except DistBackendError as error:
        copy = pickle.loads(pickle.dumps(error))
        return copy.code, copy.culprits
    raise AssertionError("nothing was raised")


def lose(rank: int) -> None:
    meet("losing")
    if dist.get_rank() == rank:
        die()
    assert failure_of(dist.barrier) == ("peer_lost", [rank])


class Errors(unittest.TestCase):
    @on_ranks(3, killed=2)
    def test_every_way_out_has_the_code_and_the_culprits(self, rank: int) -> None:
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 2))
        loss = model(torch.ones(2)).sum()
        meet("built")
        if rank == 2:
            die()
        calls: list[Callable[[], object]] = [
            loss.backward,
            dist.barrier,
            lambda: dist.barrier(async_op=True).wait(),
            lambda: dist.barrier(async_op=True).get_future().wait(),
            lambda: dist.recv(torch.ones(1), 2),
        ]
        for call in calls:
            self.assertEqual(failure_of(call), ("peer_lost", [2]))

    @on_ranks(2, killed=1)
    def test_the_cause_is_found_behind_a_comm_hook(self, rank: int) -> None:
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 2))
        model.register_comm_hook(None, fp16_compress_hook)
        loss = model(torch.ones(2)).sum()
        lose(1)
        with self.assertRaises(RuntimeError) as caught:
            loss.backward()
        cause = cause_of(caught.exception)
        self.assertEqual((cause.code, cause.culprits), ("peer_lost", [1]))
        self.assertIsNone(cause_of(RuntimeError("of another kind")))

    @on_ranks(3)
    def test_other_codes(self, rank: int) -> None:
        self.assertEqual(
            failure_of(lambda: dist.broadcast(torch.ones(1), group_src=5)), ("invalid_argument", [])
        )
        self.assertEqual(
            failure_of(lambda: dist.all_reduce(torch.ones(1 + (rank == 1)))), ("contract_violation", [1])
        )
        self.assertFalse(hasattr(DistBackendError("from another backend"), "code"))

    @on_ranks(3, backend="gloo", killed=2)
    def test_culprits_are_global_ranks_under_another_default_backend(self, rank: int) -> None:
        meet("connected")
        pair = dist.new_group([1, 2], backend="collectives")
        meet("formed")
        if rank == 2:
            die()
        if rank == 1:
            self.assertEqual(failure_of(lambda: dist.barrier(pair)), ("peer_lost", [2]))


class Shrinking(unittest.TestCase):
    def test_ddp_goes_on_after_shrink_group_has_left_out_the_stores_rank(self) -> None:
        def body(rank: int, _: Path) -> None:
            dist.init_process_group("collectives", f"tcp://127.0.0.1:{port}", PATIENCE, 3, rank)
            if rank == 0:
                for peer in (1, 2):
                    dist.recv(torch.ones(1), peer)
                die()
            dist.send(torch.ones(1), 0)
            dist.shrink_group(failure_of(dist.barrier)[1])
            model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1, bias=False))
            model(torch.tensor([float(rank)])).backward()
            same(model.module.weight.grad, [[1.5]])

        with reserved_port() as port:
            run_ranks(3, body, killed=0)

    @on_ranks(4, killed=0)
    def test_shrink_group_numbers_the_ranks_anew(self, rank: int) -> None:
        lose(0)
        dist.shrink_group([0], shrink_flags=dist.distributed_c10d.SHRINK_ABORT)
        self.assertEqual((dist.get_rank(), gathered(rank)), (rank - 1, [1, 2, 3]))
        pair = dist.new_group([0, 2])
        if rank != 2:
            self.assertEqual(gathered(rank, pair), [1, 3])
        self.assertEqual(
            failure_of(lambda: dist.all_reduce(torch.ones(1 + (rank == 3)))), ("contract_violation", [2])
        )
        self.assertRaisesRegex(RuntimeError, r"call collectives.torch.shrink\(\) before", grow)
        shrink()
        self.assertFalse(grow())
        self.assertEqual(gathered(rank), [1, 2, 3])

    @on_ranks(3)
    def test_shrink_group_leaves_out_a_healthy_rank_of_a_subgroup(self, rank: int) -> None:
        group = dist.new_group()
        if rank != 1:
            self.assertEqual(gathered(rank, dist.shrink_group([1], group)), [0, 2])
        self.assertEqual(gathered(rank), [0, 1, 2])

    @on_ranks(4, killed=1)
    def test_shrink_releases_a_rank_that_waits_for_a_survivor(self, rank: int) -> None:
        pair = dist.new_group([0, 3])
        checkpoints = Checkpointer()
        checkpoints.save(7, {"rank": torch.tensor(rank)})
        if rank == 3:
            meet("losing")
            self.assertEqual(failure_of(lambda: dist.barrier(pair)), ("peer_lost", [1]))
        else:
            lose(1)
        shrink()
        self.assertEqual(gathered(rank), [0, 2, 3])
        self.assertEqual(gathered(rank, dist.new_group(backend="collectives")), [0, 2, 3])
        restored = checkpoints.restore()
        assert restored is not None
        self.assertEqual(restored, (7, {"rank": rank}, {1: {"rank": 1}} if rank == 0 else {}))


def run_job(size: int, newcomers: int, body: Callable[[int, Path], None], killed: int | None = None) -> None:
    """`body` gets the process's number. Those past `size` are newcomers, and have yet to join."""

    def main(number: int, folder: Path) -> None:
        os.environ["COLLECTIVES_TOKEN"] = "the secret of this test"
        if number < size:
            os.environ.update(
                RANK=str(number), WORLD_SIZE=str(size), MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port)
            )
            dist.init_process_group("collectives", "collectives://", PATIENCE)
        else:
            os.environ["COLLECTIVES_JOIN"] = f"127.0.0.1:{port}"
        body(number, folder)
        if dist.is_initialized():
            dist.destroy_process_group()

    with reserved_port() as port:
        run_ranks(size + newcomers, main, killed)


class Newcomers(unittest.TestCase):
    def test_repair_gives_a_spare_the_place_and_the_state(self) -> None:
        def body(number: int, _: Path) -> None:
            checkpoints = Checkpointer()
            if number < 3:
                checkpoints.save(1, number, background=True)
                checkpoints.wait()
                lose(1)
                repair()
            else:
                dist.init_process_group("collectives")
            self.assertEqual(gathered((number, is_newcomer())), [(0, False), (3, True), (2, False)])
            self.assertEqual(checkpoints.restore(), (1, dist.get_rank(), {}))
            # The newcomer has the survivors' store, and PyTorch's numbering of groups.
            self.assertEqual(gathered(number, dist.new_group(backend="gloo")), [0, 3, 2])
            with self.assertRaisesRegex(
                DistBackendError, "World rank 3 is rank 1 of the default group"
            ) as caught:
                dist.all_reduce(torch.ones(1 + is_newcomer()))
            self.assertEqual(caught.exception.culprits, [1])

        run_job(3, 1, body, killed=1)

    def test_another_rank_is_lost_while_the_new_group_forms(self) -> None:
        def body(number: int, _: Path) -> None:
            if number == 2:
                vars(_c10d)["World"].form_default_group = lambda *_: die()
            if number == 1:
                return
            if number < 3:
                self.assertEqual(failure_of(dist.barrier), ("peer_lost", [1]))
                repair()
            else:
                dist.init_process_group("collectives")
            self.assertEqual(gathered(is_newcomer(), dist.new_group()), [False, True, True])

        run_job(3, 2, body, killed=2)

    def test_grow(self) -> None:
        def body(number: int, folder: Path) -> None:
            checkpoints, others = Checkpointer(), Checkpointer()
            if number < 2:
                checkpoints.save(1, number)
                others.save(1, number)
                default = dist.group.WORLD
                self.assertFalse(grow())
                self.assertIs(dist.group.WORLD, default)
                dist.barrier()
                (folder / "come").touch()
                while not grow():
                    time.sleep(0.01)
            else:
                while not (folder / "come").exists():
                    time.sleep(0.01)
                dist.init_process_group("collectives")
            self.assertEqual(gathered(number), [0, 1, 2])
            self.assertEqual(checkpoints.restore(), (1, number if number < 2 else None, {}))
            others.save(2, number)
            self.assertEqual(others.restore(), (2, number, {}))
            dist.barrier()

        run_job(2, 1, body)

    def test_a_newcomer_with_a_store_of_its_own_is_told_to_pass_none(self) -> None:
        run_job(0, 1, lambda _, folder: self.assertRaisesRegex(ValueError, "no store", join, 0, 1, folder))

    def test_when_nobody_comes_the_survivors_may_shrink(self) -> None:
        def body(rank: int, folder: Path) -> None:
            dist.init_process_group("collectives", f"file://{folder}/store", timedelta(seconds=3), 3, rank)
            lose(2)
            self.assertEqual(failure_of(repair)[0], "timeout")
            shrink()
            self.assertEqual(gathered(rank), [0, 1])

        run_ranks(3, body, killed=2)

    def test_the_example_ends_with_an_undisturbed_runs_loss(self) -> None:
        def run(*arguments: str) -> str:
            launcher = [os.environ["COLLECTIVES_PROGRAM"], "run", "-n", "3", "--max-replacements", "2", "--"]
            command = [*launcher, sys.executable, EXAMPLE, *arguments]
            result = subprocess.run(command, capture_output=True, text=True, timeout=300, check=False)
            self.assertEqual(result.returncode, 0, result.stdout + result.stderr)
            return result.stdout

        undisturbed, disturbed = run(), run("--kill", "1@7", "0@13")
        self.assertRegex(undisturbed, r"^the last loss is \d\.\d+\n$")
        self.assertEqual(disturbed.splitlines()[-1:], undisturbed.splitlines())
        self.assertEqual(re.findall(r"from step (\d+)", disturbed), ["5", "10"])
        self.assertEqual(re.findall(r"rank 2 has lost (.*)", disturbed), ["[1]", "[0]"])


def random_tensor(choices: random.Random) -> torch.Tensor:
    dtype = choices.choice([torch.float32, torch.bfloat16, torch.int64, torch.bool, torch.complex64])
    tensor = (100 * torch.randn([choices.randint(0, 4) for _ in range(choices.randint(0, 3))])).to(dtype)
    forms: list[Callable[[], torch.Tensor]] = [
        lambda: tensor,
        lambda: tensor.permute(list(reversed(range(tensor.dim())))),
        lambda: tensor.expand(2, *tensor.shape),
        lambda: tensor.flatten()[1::2],
        tensor.conj,
        tensor.to_sparse,
    ]
    return choices.choice(forms)()


class Checkpoints(unittest.TestCase):
    @on_ranks(2)
    def test_any_state_comes_back_as_it_was_saved(self, rank: int) -> None:
        checkpoints = Checkpointer()
        self.assertIsNone(checkpoints.restore())
        for seed in range(20):
            choices = random.Random(2 * seed + rank)
            torch.manual_seed(2 * seed + rank)
            tensors = [random_tensor(choices) for _ in range(choices.randint(0, 8))]
            weight = torch.nn.Parameter(torch.randn(3))
            state = OrderedDict(tensors=tensors, again=tensors[:1], nested={1: (weight, None, "text")})
            checkpoints.save(seed, state, background=seed % 2 == 0)
            before = weight.detach().clone()
            weight.detach().zero_()
            checkpoints.wait()
            restored = checkpoints.restore()
            assert restored is not None
            self.assertEqual((restored.version, type(restored.state)), (seed, OrderedDict))
            same(restored.state["tensors"], tensors)
            self.assertEqual(
                list(map(id, restored.state["again"])), list(map(id, restored.state["tensors"][:1]))
            )
            self.assertIsInstance(restored.state["nested"][1][0], torch.nn.Parameter)
            same(restored.state["nested"][1][0].detach(), before)
            self.assertEqual(restored.state["nested"][1][1:], (None, "text"))

    @on_ranks(2)
    def test_an_interrupted_save_never_stores_later_values(self, rank: int) -> None:
        checkpoints, tensor = Checkpointer(), torch.zeros(4)
        checkpoints.save(0, tensor)
        if rank == 0:
            threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGINT)).start()
            self.assertRaises(KeyboardInterrupt, checkpoints.save, 1, tensor)
            tensor += 7
        meet("interrupted")
        checkpoints.save(1, tensor) if rank == 1 else checkpoints.wait()
        restored = checkpoints.restore()
        assert restored is not None
        same((restored.version, restored.state), (1, torch.zeros(4)))

    @on_ranks(2)
    def test_more_losses_than_the_group_can_bear_are_refused(self, rank: int) -> None:
        self.assertEqual(failure_of(lambda: Checkpointer(ranks=2).save(0, rank))[0], "invalid_argument")


@unittest.skipUnless(hasattr(dist, "_reconfigure"), "this PyTorch has no reconfigure()")
class Reconfiguring(unittest.TestCase):
    def test_ranks_leave_and_join_in_any_order(self) -> None:
        def body(rank: int, folder: Path) -> None:
            store = dist.FileStore(str(folder / "store"))
            dist.init_process_group(
                "collectives", store=store, rank=rank, world_size=4, enable_reconfigure=True
            )
            self.assertTrue(dist._supports_reconfigure())
            self.assertRaisesRegex(DistBackendError, r"call reconfigure\(\) first", dist.barrier)
            store.set(f"handle {rank}", dist._get_reconfigure_handle())
            handles = [store.get(f"handle {one}").decode() for one in range(4)]
            for wrong, text in (
                ([handles[rank]] * 2, "twice"),
                (["x"], "no handle"),
                ([handles[rank - 1]], "not among"),
            ):
                self.assertRaisesRegex(DistBackendError, text, dist._reconfigure, 0, wrong)
            if rank < 3:
                dist._reconfigure(1, [handles[2], handles[0], handles[1]]).wait()
                self.assertEqual((dist.get_rank(), gathered(rank)), ((rank + 1) % 3, [2, 0, 1]))
                lose(2)
            dist._reconfigure(2, {handles[3], handles[2], handles[0]}).wait()
            self.assertEqual(gathered(rank), [0, 2, 3])
            dist.destroy_process_group()

        run_ranks(4, body, killed=1)


if __name__ == "__main__":
    unittest.main()
