"""Random operations give the same results on this backend and on PyTorch's gloo."""

import os
import random
import unittest
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import ReduceOp

from torch_jobs import on_ranks, same, transport

SEED = int(os.environ.get("COLLECTIVES_TEST_SEED", "1"))
INTEGERS = [torch.int8, torch.uint8, torch.int32, torch.int64]
FLOATS = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
ARITHMETIC = [ReduceOp.SUM, ReduceOp.PRODUCT, ReduceOp.MIN, ReduceOp.MAX]
Tensors = list[torch.Tensor]


class Trial:
    """One call. The seed decides everything, alike on all ranks except for the values."""

    def __init__(self, seed: int, group: Any, strided: bool) -> None:
        self.group, self.strided = group, strided
        self.rank, self.size = dist.get_rank(), dist.get_world_size()
        self.random = random.Random(seed)
        self.values = torch.Generator().manual_seed(seed * 16 + self.rank)
        self.dtype = self.random.choice([*INTEGERS, *FLOATS, torch.bool, torch.complex64])
        if self.dtype in INTEGERS:
            self.op = self.random.choice([*ARITHMETIC, ReduceOp.BAND, ReduceOp.BOR, ReduceOp.BXOR])
        elif self.dtype == torch.complex64:
            self.op = ReduceOp.SUM
        else:
            # Only halving is exact whichever way it is done.
            averages = self.size == 2 and self.dtype in FLOATS
            self.op = self.random.choice([*ARITHMETIC, *[ReduceOp.AVG] * averages])
        self.rows = self.random.choice([1, 2, 7, 100, 3000, 20_000])
        self.root = self.random.randrange(self.size)
        self.is_async = self.random.random() < 0.5
        self.tensors: Tensors = []

    def new(self, rows: int | None = None) -> torch.Tensor:
        """Small whole numbers, so that every order of reducing them is exact."""
        shape = (self.rows if rows is None else rows, 3)
        tensor = torch.randint(0, 2 if self.dtype == torch.bool else 5, shape, generator=self.values)
        tensor = (tensor * (1 - 2j) if self.dtype.is_complex else tensor).to(self.dtype)
        if self.strided and torch.rand(1, generator=torch.default_generator) < 0.3:
            tensor = torch.stack([tensor, tensor], 2)[:, :, 0]
        self.tensors.append(tensor)
        return tensor

    def each(self) -> Tensors:
        return [self.new() for _ in range(self.size)]

    def call(self, function: Callable[..., Any], *arguments: Any) -> None:
        work = function(*arguments, group=self.group, async_op=self.is_async)
        if self.is_async:
            work.wait()

    def coalesced(self, function: Callable[..., Any], arguments: list[tuple[Any, ...]]) -> None:
        with dist._coalescing_manager(self.group, async_ops=self.is_async) as manager:
            for one in arguments:
                function(*one, group=self.group)
        manager.wait()

    def avoid_complex(self) -> None:
        """For the operations in which gloo does not take them."""
        if self.dtype.is_complex:
            self.dtype = torch.float32

    def try_broadcast(self) -> None:
        self.call(dist.broadcast, self.new(), self.root)

    def try_all_reduce(self) -> None:
        self.call(dist.all_reduce, self.new(), self.op)

    def try_all_reduce_coalesced(self) -> None:
        self.call(dist.all_reduce_coalesced, [self.new(1), self.new(2), self.new(), self.new(5)], self.op)

    def try_reduce(self) -> None:
        self.avoid_complex()
        self.call(dist.reduce, self.new(), self.root, self.op)
        if self.rank != self.root:
            self.tensors.clear()  # gloo leaves partial results there

    def try_all_gather(self) -> None:
        self.call(dist.all_gather, self.each(), self.new())

    def try_all_gather_single(self) -> None:
        self.call(dist.all_gather_single, self.new(self.rows * self.size), self.new())

    def try_all_gather_coalesced(self) -> None:
        outputs = [[self.new(2), self.new()] for _ in range(self.size)]
        self.call(dist.all_gather_coalesced, outputs, [self.new(2), self.new()])

    def try_all_gather_single_coalesced(self) -> None:
        pairs = [(self.new(rows * self.size), self.new(rows)) for rows in (2, self.rows)]
        self.coalesced(dist.all_gather_single, list(pairs))

    def try_gather(self) -> None:
        self.avoid_complex()
        self.call(dist.gather, self.new(), self.each() if self.rank == self.root else None, self.root)

    def try_scatter(self) -> None:
        self.call(dist.scatter, self.new(), self.each() if self.rank == self.root else None, self.root)

    def try_reduce_scatter(self) -> None:
        self.avoid_complex()
        output = self.new()
        self.call(dist.reduce_scatter, output, self.each(), self.op)
        self.tensors = [output]  # gloo reduces in the inputs

    def try_reduce_scatter_single(self) -> None:
        self.avoid_complex()
        self.call(dist.reduce_scatter_single, self.new(), self.new(self.rows * self.size), self.op)

    def try_reduce_scatter_single_coalesced(self) -> None:
        self.avoid_complex()
        triples = [(self.new(rows), self.new(rows * self.size), self.op) for rows in (2, self.rows)]
        self.coalesced(dist.reduce_scatter_single, list(triples))

    def try_all_to_all(self) -> None:
        self.call(dist.all_to_all, self.each(), self.each())

    def try_all_to_all_single(self) -> None:
        self.call(dist.all_to_all_single, self.new(self.rows * self.size), self.new(self.rows * self.size))

    def try_all_to_all_single_with_splits(self) -> None:
        rows = [[self.random.choice([0, 1, self.rows]) for _ in range(self.size)] for _ in range(self.size)]
        sent, received = rows[self.rank], [row[self.rank] for row in rows]
        self.call(dist.all_to_all_single, self.new(sum(received)), self.new(sum(sent)), received, sent)

    def try_batch_isend_irecv(self) -> None:
        shift, tag = self.random.randrange(1, self.size), self.random.randrange(100)
        send = dist.P2POp(dist.isend, self.new(), (self.rank + shift) % self.size, self.group, tag)
        receive = dist.P2POp(dist.irecv, self.new(), (self.rank - shift) % self.size, self.group, tag)
        for work in dist.batch_isend_irecv([send, receive]):
            work.wait()

    def try_several_tensors_on_each_rank(self) -> None:
        self.avoid_complex()
        options = dist.BroadcastOptions()
        options.rootRank, options.rootTensor = self.root, 1
        self.group.broadcast([self.new(), self.new()], options).wait()
        self.group.allreduce([self.new(), self.new()], ReduceOp.MAX).wait()
        self.group.allgather([self.each() + self.each() for _ in range(2)], [self.new(), self.new()]).wait()


def compare(rounds: int) -> None:
    gloo = dist.new_group(backend="gloo")
    names = [name for name in vars(Trial) if name.startswith("try_")]
    torch.manual_seed(SEED + dist.get_rank())
    for step, name in enumerate(names * rounds):
        seed = SEED * 100_000 + dist.get_world_size() * 10_000 + step
        # gloo refuses some tensors with gaps and misreads others, so it gets the same values without.
        ours, theirs = Trial(seed, dist.group.WORLD, strided=True), Trial(seed, gloo, strided=False)
        try:
            for trial in (ours, theirs):
                getattr(trial, name)()
            same(ours.tensors, theirs.tensors)
        except Exception as error:
            error.add_note(f"{name}, seed {seed}: {ours.dtype}, {ours.op}, {ours.rows} rows")
            raise


class Differential(unittest.TestCase):
    @on_ranks(2)
    def test_two_ranks(self, rank: int) -> None:
        compare(rounds=20)

    @on_ranks(3)
    def test_three_ranks(self, rank: int) -> None:
        compare(rounds=6)

    @on_ranks(2, environment=lambda _: {"COLLECTIVES_CPU_BACKEND": "gloo"})
    def test_over_our_own_gloo(self, rank: int) -> None:
        self.assertEqual(transport(), "gloo")
        compare(rounds=6)


if __name__ == "__main__":
    unittest.main()
