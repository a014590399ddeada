"""Calls that a future's callbacks make take the same place in the order on every rank."""

import itertools
import random
import threading
import time
import unittest
from collections.abc import Iterator
from datetime import timedelta
from functools import partial
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist

from collectives import _callbacks
from torch_jobs import PATIENCE, meet, on_ranks, same


class Program:
    """Sums of one shape, so that two which are paired wrongly raise nothing, but give a wrong result.

    Rank 1 waits for each future before it attaches a callback, which then runs at once. Rank 0 has attached
    all of them before its first call can finish.
    """

    numbers = itertools.count()

    def __init__(self, rank: int, blocking: bool) -> None:
        self.rank = rank
        self.blocking = blocking
        self.name = f"attached {next(self.numbers)}"
        self.tensors: list[torch.Tensor] = []
        self.links: list[Any] = []
        if rank == 1:
            meet(self.name)

    def new_tensor(self) -> torch.Tensor:
        self.tensors.append(torch.tensor([3 ** len(self.tensors)]))
        return self.tensors[-1]

    def call(self) -> Any:
        return dist.all_reduce(self.new_tensor(), async_op=True).get_future()

    def link(self, future: Any, method: str = "then") -> Any:
        tensor = self.new_tensor()

        def call_back(_: Any) -> None:
            if work := dist.all_reduce(tensor, async_op=not self.blocking):
                work.get_future().wait()

        if self.rank == 1:
            future.wait()
        if (child := getattr(future, method)(call_back)) is not None:
            self.links.append(child)
        return child

    def check(self) -> None:
        if self.rank == 0:
            meet(self.name)
        torch.futures.wait_all(self.links)
        dist.barrier()
        same(torch.cat(self.tensors), [2 * 3**index for index in range(len(self.tensors))])


def both_ways(rank: int) -> Iterator[Program]:
    for blocking in (True, False):
        program = Program(rank, blocking)
        yield program
        program.check()


def stall(future: Any) -> None:
    """Holds up the thread that completes the future, with a callback such as C++ code attaches."""
    _callbacks._add_done_callback(future, lambda _: time.sleep(0.2))


class Order(unittest.TestCase):
    @on_ranks(2)
    def test_a_call_between_two_links(self, rank: int) -> None:
        for program in both_ways(rank):
            first = program.link(program.call())
            program.call()
            program.link(first)

    @on_ranks(2)
    def test_calls_before_and_after_a_callback(self, rank: int) -> None:
        for before, after, method in itertools.product([0, 1, 3], [0, 1, 3], ["then", "add_done_callback"]):
            for program in both_ways(rank):
                first, *_ = (program.call() for _ in range(1 + before))
                program.link(first, method)
                for _ in range(after):
                    program.call()

    @on_ranks(2)
    def test_a_link_that_is_attached_after_its_parents_sibling(self, rank: int) -> None:
        for program in both_ways(rank):
            root = program.call()
            first = program.link(root)
            program.link(root)
            program.link(first)

    @on_ranks(2)
    def test_callbacks_that_are_attached_in_reverse(self, rank: int) -> None:
        for program in both_ways(rank):
            for future in reversed([program.call() for _ in range(8)]):
                program.link(future)

    @on_ranks(2)
    def test_a_callback_of_collected_futures(self, rank: int) -> None:
        for program in both_ways(rank):
            both = torch.futures.collect_all([program.call(), program.call()])
            program.call()
            program.link(both)

    @on_ranks(2)
    def test_collected_futures_whose_thread_is_held_up(self, rank: int) -> None:
        for nested in (False, True):
            for program in both_ways(rank):
                first, second, _ = (program.call() for _ in range(3))
                if rank == 0:
                    stall(second)
                both = torch.futures.collect_all([first, second])
                program.link(torch.futures.collect_all([both]) if nested else both)
                program.call()

    @on_ranks(2)
    def test_futures_that_finish_while_they_are_collected(self, rank: int) -> None:
        collect = _callbacks._collect_all

        def collect_and_let_finish(futures: Any) -> Any:
            combined = collect(futures)
            meet("collected")
            while not futures[0].done():
                time.sleep(0.001)
            return combined

        if rank == 1:
            meet("collected")
        tensors = [torch.tensor([3**index]) for index in range(4)]
        first, _ = (dist.all_reduce(tensor, async_op=True).get_future() for tensor in tensors[:2])
        if rank == 0:
            stall(first)
            with mock.patch.object(_callbacks, "_collect_all", collect_and_let_finish):
                collected = torch.futures.collect_all([first])
        else:
            collected = torch.futures.collect_all([first])
            collected.wait()
        link = collected.then(lambda _: dist.all_reduce(tensors[2]))
        dist.all_reduce(tensors[3])
        link.wait()
        same(torch.cat(tensors), [2, 6, 18, 54])

    @on_ranks(2)
    def test_random_programs(self, rank: int) -> None:
        dice = random.Random(0)
        for _ in range(20):
            for program in both_ways(rank):
                futures = [program.call()]
                for _ in range(20):
                    parent = dice.choice(futures)
                    futures.append(program.link(parent) if dice.random() < 0.6 else program.call())

    @on_ranks(2)
    def test_chains_inside_callbacks(self, rank: int) -> None:
        def count_down(left: int, future: Any) -> Any:
            (tensor,) = future.value()
            if left == 0:
                return tensor
            again = dist.all_reduce(tensor, async_op=True).get_future()
            return again.then(partial(count_down, left - 1)).wait()

        futures = [dist.all_reduce(torch.tensor([n]), async_op=True).get_future() for n in range(20)]
        for n, future in enumerate([future.then(partial(count_down, 4)) for future in futures]):
            same(future.wait(), [32 * n])


class Waiting(unittest.TestCase):
    @on_ranks(2)
    def test_a_callback_may_wait_for_a_later_call(self, rank: int) -> None:
        if rank == 1:
            meet("attached")
        *early, last = (dist.all_reduce(torch.tensor([n]), async_op=True).get_future() for n in range(6))
        totals = [future.then(lambda done: done.value()[0] + last.wait()[0]) for future in early]
        if rank == 0:
            meet("attached")
        same(torch.cat(torch.futures.wait_all(totals)), [10, 12, 14, 16, 18])

    @on_ranks(2)
    def test_a_callback_without_calls_does_not_wait_for_later_ones(self, rank: int) -> None:
        if rank == 0:
            first, second = dist.barrier(async_op=True), dist.barrier(async_op=True)
            called = threading.Event()
            first.get_future().then(lambda _: None).then(lambda _: called.set())
            meet("attached")
            first.wait()
            self.assertTrue(called.is_set())
            meet("called")
            second.wait(PATIENCE)
        else:
            for name in ("attached", "called"):
                meet(name)
                dist.barrier()

    @on_ranks(2)
    def test_errors_pass_along_a_chain(self, rank: int) -> None:
        if rank == 1:
            meet("attached")
        future = dist.all_reduce(torch.ones(1 + rank), async_op=True).get_future()
        last = future.then(lambda done: done.value()).then(lambda done: done.value())
        if rank == 0:
            meet("attached")
        with self.assertRaisesRegex(RuntimeError, "disagree on the count"):
            last.wait()


class TwoGroups(unittest.TestCase):
    @on_ranks(2)
    def test_callbacks_that_call_each_others_group(self, rank: int) -> None:
        groups = [dist.new_group(), dist.new_group()]
        tensors = [torch.tensor([1]), torch.tensor([3])]
        both_running = threading.Barrier(2)

        def call_other(index: int, _: Any) -> None:
            if rank == 0:
                both_running.wait()
            dist.all_reduce(tensors[index], group=groups[1 - index])

        if rank == 1:
            meet("attached")
        futures = [dist.barrier(group, async_op=True).get_future() for group in groups * 2]
        links = [futures[index].then(partial(call_other, index)) for index in (0, 1)]
        if rank == 0:
            meet("attached")
        torch.futures.wait_all(links)
        same(torch.cat(tensors), [2, 6])

    def deadlock(self, rank: int, groups: list[Any], timeout: timedelta) -> list[Any]:
        """On rank 0, each group's callback waits for a call that is behind the other's callback."""
        if rank == 1:
            meet("attached")
            for group in groups:
                dist.barrier(group)
            meet("blocked")
            return []
        later: list[Any] = []
        futures = [dist.barrier(group, async_op=True).get_future() for group in groups]
        links = [futures[0].then(lambda _: later[1].wait()), futures[1].then(lambda _: later[0].wait())]
        groups[0].set_timeout(timeout)
        for group in groups:
            later.append(dist.barrier(group, async_op=True).get_future().then(lambda done: done.value()))
        meet("attached")
        for future in futures:
            future.wait()
        meet("blocked")
        return links

    @on_ranks(2)
    def test_the_timeout_ends_a_deadlock(self, rank: int) -> None:
        groups = [dist.new_group(), dist.new_group()]
        links = self.deadlock(rank, groups, timedelta(milliseconds=200))
        if rank == 0:
            for wait in (links[1].wait, partial(dist.barrier, groups[0])):
                with self.assertRaisesRegex(RuntimeError, "callback .* had not returned within the timeout"):
                    wait()
            groups[1].abort()
        else:
            with self.assertRaisesRegex(dist.DistBackendError, r"world rank 0 .*called abort"):
                dist.barrier(groups[0])
        meet("failed")

    @on_ranks(2)
    def test_an_abort_ends_a_deadlock(self, rank: int) -> None:
        groups = [dist.new_group(), dist.new_group()]
        links = self.deadlock(rank, groups, PATIENCE)
        if rank == 0:
            groups[0].abort()
            with self.assertRaisesRegex(RuntimeError, "callback .* when the group was aborted"):
                links[1].wait()
            groups[1].abort()
        meet("failed")


if __name__ == "__main__":
    unittest.main()
