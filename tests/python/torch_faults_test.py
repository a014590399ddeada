"""Misuse, lost ranks and timeouts."""

import itertools
import os
import signal
import sys
import tempfile
import time
import unittest
from collections.abc import Callable
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import DistBackendError, ReduceOp

from collectives.torch import _prepare_for_exit
from torch_jobs import PATIENCE, join, meet, on_ranks, run_ranks, same, still_works

BRIEF = timedelta(seconds=0.2)
# More seconds than a closing group gives to operations that may never end.
BEYOND_THE_GRACE = 2.5


class Misuse(unittest.TestCase):
    @on_ranks(2)
    def test_bad_arguments_are_explained_and_harmless(self, rank: int) -> None:
        two, three = torch.ones(2), torch.ones(3)
        freed = torch.ones(2)
        freed.untyped_storage().resize_(4)
        cases: dict[str, Callable[[], object]] = {
            "sparse tensors go only into all_reduce": lambda: dist.group.WORLD._get_backend(
                two.device
            ).broadcast(two.to_sparse(), 0),
            "sparse tensors take only SUM": lambda: dist.all_reduce(two.to_sparse(), ReduceOp.MAX),
            "2 elements has no memory": lambda: dist.all_reduce(freed),
            "bit_and needs integers or bool": lambda: dist.all_reduce(two, ReduceOp.BAND, async_op=True),
            "bool tensors have no AVG": lambda: dist.all_reduce(two.bool(), ReduceOp.AVG),
            "has 3 elements, but must have 4": lambda: dist.all_gather_single(three, two),
            "must have one type": lambda: dist.all_gather_single(torch.ones(4).int(), two),
            "has 1 entries, but must have 2": lambda: dist.all_gather([two], two),
            "3 rows, which 2 ranks cannot share": lambda: dist.all_to_all_single(three, three),
            r"split into \[3, -1\]": lambda: dist.all_to_all_single(two, two, [1, 1], [3, -1]),
            "the root is 5, but must be from 0 to 1": lambda: dist.broadcast(two, group_src=5),
            "the tag is -1": lambda: dist.isend(two, 1 - rank, tag=-1),
        }
        for text, call in cases.items():
            with self.assertRaisesRegex(DistBackendError, text):
                call()
            still_works()

    @on_ranks(2)
    def test_a_call_refused_on_one_rank_pairs_with_nothing(self, rank: int) -> None:
        one = torch.ones(4, dtype=torch.uint8)
        calls = {
            "sparse": partial(dist.all_reduce, one.to_sparse(), ReduceOp.MAX),
            # These fail later, when they are copied.
            "can't allocate memory": partial(dist.all_reduce, one[:1].expand(2**58)),
            "not implemented": partial(dist.broadcast, one.view(torch.uint4)[::2], 0),
        }
        for (text, call), async_op in itertools.product(calls.items(), [False, True]):
            group = dist.new_group()
            if rank == 0:
                with self.assertRaisesRegex(RuntimeError, text):
                    call(group=group, async_op=async_op).wait()
            with self.assertRaisesRegex(DistBackendError, "contract violation"):
                still_works(group)

    @on_ranks(2)
    def test_a_forked_child_is_refused(self, rank: int) -> None:
        if rank == 1:
            meet("refused")
        one = torch.ones(1)
        works = [dist.barrier(async_op=True), [dist.irecv, dist.isend][rank](one, 1 - rank)]

        def child(_: int, __: Path) -> None:
            signal.alarm(30)  # in a hang, the rank that would end this process is killed first
            calls: list[Callable[[], object]] = [
                dist.barrier,
                lambda: dist.barrier(async_op=True),
                lambda: dist.isend(one, 1),
                dist.new_group,
                *(method for work in works for method in (work.wait, work.get_future)),
            ]
            for call in calls:
                with self.assertRaisesRegex(DistBackendError, "a forked child cannot use"):
                    call()

        if rank == 0:
            run_ranks(1, child)
            meet("refused")
        for work in works:
            work.wait()

    @on_ranks(3)
    def test_a_mismatch_reaches_waits_and_futures(self, rank: int) -> None:
        text = r"(?s)disagree on the count.*ranks 0, 1: all_reduce\(float32 x 4, sum\).*rank 2 .*float32 x 5"
        work = dist.all_reduce(torch.ones(5 if rank == 2 else 4), async_op=True)
        for wait in (work.get_future().wait, work.wait, dist.barrier):
            with self.assertRaisesRegex(DistBackendError, text):
                wait()

    @on_ranks(2)
    def test_a_send_must_fit_its_receive(self, rank: int) -> None:
        with self.assertRaisesRegex(DistBackendError, "contract violation"):
            [dist.send, dist.recv][rank](torch.ones(100_000 + rank), 1 - rank)


class Absence(unittest.TestCase):
    @on_ranks(3, killed=2)
    def test_a_killed_rank_is_named_by_its_global_rank(self, rank: int) -> None:
        pair = dist.new_group([1, 2])
        meet("formed")
        if rank == 2:
            os.kill(os.getpid(), signal.SIGKILL)
        text = r"peer lost .* world rank 2 \(pid \d+"
        if rank == 1:
            with self.assertRaisesRegex(DistBackendError, text):
                still_works(pair)
        for call in (still_works, lambda: dist.recv(torch.ones(1), 2)):
            with self.assertRaisesRegex(DistBackendError, text):
                call()
        still_works(dist.new_group([0, 1]))

    @on_ranks(3, backend="gloo")
    def test_under_another_default_backend_errors_say_what_ranks_mean(self, rank: int) -> None:
        meet("connected")  # gloo fails in a rank that is still connecting when another leaves
        pair = dist.new_group([1, 2], backend="collectives")
        if rank != 0:
            with self.assertRaisesRegex(DistBackendError, r"list of global ranks: \[1, 2\]"):
                dist.all_reduce(torch.ones(rank), group=pair)

    @on_ranks(2)
    def test_timeouts_name_the_absent_rank(self, rank: int) -> None:
        groups = [dist.new_group(timeout=10 * BRIEF), *(dist.new_group() for _ in range(4))]
        groups[1].set_timeout(BRIEF)
        calls: list[Callable[[], object]] = [
            lambda: dist.barrier(groups[0]),
            lambda: dist.recv(torch.ones(1), 1, groups[1]),
            lambda: dist.monitored_barrier(groups[2], BRIEF),
            lambda: dist.monitored_barrier(groups[3], timedelta(0)),
            lambda: groups[4].monitored_barrier(timedelta(0)),
        ]
        for call in calls if rank == 0 else []:
            with self.assertRaisesRegex(DistBackendError, "timeout in group .* waiting for world rank 1"):
                call()
        meet("timed out")

    @on_ranks(2)
    def test_a_new_groups_timeout_covers_its_forming(self, rank: int) -> None:
        meet("formed")
        if rank == 0:
            with self.assertRaisesRegex(DistBackendError, "no progress for 0.2 s .* for world rank 1"):
                dist.new_group(timeout=BRIEF)
        meet("timed out")
        still_works()

    @on_ranks(2)
    def test_a_transfer_may_be_waited_for_beyond_the_groups_timeout(self, rank: int) -> None:
        if rank == 0:
            dist.group.WORLD.set_timeout(BRIEF)
        for sender in (0, 1):
            tensor = torch.full((1 << 20,), rank)
            time.sleep(2 * BRIEF.total_seconds() * rank)
            (dist.isend if rank == sender else dist.irecv)(tensor, 1 - rank).wait(PATIENCE)
            same(tensor.unique(), [sender])

    @on_ranks(2)
    def test_a_wait_that_runs_out_harms_nothing(self, rank: int) -> None:
        total, message = torch.ones(1), torch.tensor([rank])
        if rank == 1:
            meet("waited")
        works = [dist.all_reduce(total, async_op=True), [dist.irecv, dist.isend][rank](message, 1 - rank)]
        if rank == 0:
            for work in works:
                with self.assertRaisesRegex(DistBackendError, "timed out after 20 ms"):
                    work.wait(timedelta(milliseconds=20))
            meet("waited")
        for work in works:
            work.wait()
        same(total, [2])
        same(message, [1])

    @on_ranks(2)
    def test_abort_releases_the_others(self, rank: int) -> None:
        meet("formed")
        if rank == 0:
            dist.distributed_c10d._abort_process_group()
        else:
            with self.assertRaisesRegex(DistBackendError, r"world rank 0 .*called abort\(\)"):
                dist.barrier()

    @on_ranks(2)
    def test_destroying_finishes_collectives_and_gives_up_on_receives(self, rank: int) -> None:
        tensor = torch.ones(1)
        time.sleep(0.1 * rank)
        dist.all_reduce(tensor, async_op=True)
        receive = dist.irecv(torch.ones(1), 1 - rank)
        dist.destroy_process_group()
        same(tensor, [2])
        with self.assertRaises(DistBackendError):
            receive.wait()

    @on_ranks(2)
    def test_destroying_finishes_sends(self, rank: int) -> None:
        tensor = torch.full((1 << 20,), rank)
        if rank == 0:
            dist.isend(tensor, 1)
        else:
            time.sleep(BEYOND_THE_GRACE)
            dist.recv(tensor, 0)
            same(tensor.unique(), [0])

    def test_the_exit_finishes_collectives_and_sends(self) -> None:
        def body(rank: int, folder: Path) -> None:
            join(rank, 2, folder)
            total, message = torch.ones(1), torch.full((1 << 20,), rank)
            time.sleep(BEYOND_THE_GRACE * rank)
            works = [dist.all_reduce(total, async_op=True), [dist.isend, dist.irecv][rank](message, 1 - rank)]
            if rank == 0:
                _prepare_for_exit()
            for work in works:
                work.wait()
            same(total, [2])
            same(message.unique(), [0])

        run_ranks(2, body)

    def test_the_exit_of_a_program_that_has_given_up_waits_for_nobody(self) -> None:
        def body(rank: int, folder: Path) -> None:
            join(rank, 3, folder)
            groups = [dist.new_group([quitter, 2]) for quitter in (0, 1)]
            if rank < 2:
                work = dist.barrier(groups[rank], async_op=True)
                if rank == 0:
                    sys.last_value = RuntimeError("as an uncaught exception leaves it")
                else:
                    self.assertRaises(DistBackendError, work.wait, BRIEF)
                _prepare_for_exit()
            meet("exited")

        run_ranks(3, body)

    @on_ranks(2)
    def test_an_error_that_nobody_takes_is_logged(self, rank: int) -> None:
        with tempfile.TemporaryFile() as log:
            os.dup2(log.fileno(), 2)
            dist.all_reduce(torch.ones(1 + rank), async_op=True)
            dist.destroy_process_group()
            log.seek(0)
            self.assertRegex(log.read().decode(), "nobody waited for has failed.*disagree on the count")

    def log_of_failed_future(self, rank: int, use: Callable[[Any], object], finished: bool) -> str:
        with tempfile.TemporaryFile() as log:
            os.dup2(log.fileno(), 2)
            if rank == 1 and not finished:
                meet("taken")
            future = dist.all_reduce(torch.ones(1 + rank), async_op=True).get_future()
            while finished and not future.done():
                time.sleep(0.001)
            result = use(future)
            if rank == 0 and not finished:
                meet("taken")
            if callable(result):
                self.assertRaisesRegex(RuntimeError, "disagree on the count", result)
            del future, result
            dist.destroy_process_group()
            log.seek(0)
            return log.read().decode()

    def test_a_futures_error_is_logged_unless_it_was_raised(self) -> None:
        def catch(future: Any) -> None:
            self.assertRaises(DistBackendError, future.value)

        uses: dict[str, tuple[Callable[[Any], object], bool]] = {
            "dropped": (lambda future: None, True),
            "ignored by a link": (lambda future: future.then(lambda _: None), True),
            "passed on by a link": (lambda future: future.then(lambda done: done.value()), True),
            "caught by a link": (lambda future: future.then(catch), False),
            "caught by a callback": (lambda future: future.add_done_callback(catch), False),
            "waited for": (lambda future: future.wait, False),
            "waited for through a link": (lambda future: future.then(lambda done: done.value()).wait, False),
            "collected": (lambda future: torch.futures.collect_all([future]).wait, False),
        }

        def body(name: str, finished: bool, rank: int, folder: Path) -> None:
            join(rank, 2, folder)
            use, logged = uses[name]
            log = self.log_of_failed_future(rank, use, finished)
            self.assertEqual("nobody waited for has failed: contract violation" in log, logged, log)

        for name, finished in itertools.product(uses, [False, True]):
            with self.subTest(name, finished=finished):
                run_ranks(2, partial(body, name, finished))


if __name__ == "__main__":
    unittest.main()
