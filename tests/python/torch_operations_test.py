"""What the backend promises beyond giving gloo's results."""

import gc
import itertools
import os
import threading
import unittest
import weakref
from collections.abc import Callable
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from torch.distributed import ReduceOp
from torch.distributed.device_mesh import init_device_mesh

from torch_jobs import meet, on_ranks, same, transport


def reduced(values: Any, dtype: torch.dtype, op: Any) -> torch.Tensor:
    tensor = torch.tensor(values).to(dtype)
    dist.all_reduce(tensor, op)
    return tensor


class Types(unittest.TestCase):
    @on_ranks(2)
    def test_bool_is_logical(self, rank: int) -> None:
        mine = [[0, 0, 1, 1], [0, 1, 0, 1]][rank]
        for ops, expected in [
            ((ReduceOp.SUM, ReduceOp.MAX, ReduceOp.BOR), [0, 1, 1, 1]),
            ((ReduceOp.PRODUCT, ReduceOp.MIN, ReduceOp.BAND), [0, 0, 0, 1]),
            ((ReduceOp.BXOR,), [0, 1, 1, 0]),
        ]:
            for op in ops:
                same(reduced(mine, torch.bool, op).view(torch.uint8), expected)

    @on_ranks(3)
    def test_types_that_the_library_lacks_are_widened(self, rank: int) -> None:
        same(reduced([-5 * rank, 20000], torch.int16, ReduceOp.SUM), [-15, 60000 - 65536])
        same(reduced([-5 * rank, 300], torch.int16, ReduceOp.MIN), [-10, 300])
        same(reduced([30000 * rank], torch.uint16, ReduceOp.MAX).int(), [60000])
        # Rounding after each step would leave 16.
        same(reduced([16 if rank == 0 else 1], torch.float8_e4m3fn, ReduceOp.SUM).float(), [18])
        for dtype in (torch.int16, torch.float8_e5m2, torch.complex128, torch.uint64):
            parts = [torch.zeros(2).to(dtype) for _ in range(3)]
            dist.gather(torch.tensor([rank, 4]).to(dtype), parts if rank == 0 else None)
            if rank == 0:
                self.assertEqual([part.tolist() for part in parts], [[0, 4], [1, 4], [2, 4]])

    @on_ranks(2)
    def test_premultiplied_sum_leaves_inputs_alone(self, rank: int) -> None:
        same(reduced([rank + 1], torch.float32, dist._make_nccl_premul_sum(0.5)), [1.5])
        whole, mine = torch.tensor([2.0, 4.0]), torch.zeros(1)
        dist.reduce_scatter_single(mine, whole, dist._make_nccl_premul_sum(torch.tensor([rank + 1.0])))
        same(mine, [[6], [12]][rank])
        dist.reduce(whole, 0, dist._make_nccl_premul_sum(3.0))
        same(whole, [[12, 24], [2, 4]][rank])

    @on_ranks(2)
    def test_complex_reaches_the_backend_as_it_is(self, rank: int) -> None:
        tensor = torch.tensor([1 + 2j * rank])
        dist.reduce(tensor, 1, ReduceOp.AVG)
        same(tensor, [[1], [1 + 1j]][rank])
        with self.assertRaisesRegex(dist.DistBackendError, "complex tensors take only SUM"):
            dist.reduce(tensor, 1, ReduceOp.PRODUCT)


class Layouts(unittest.TestCase):
    @unittest.skipUnless(hasattr(dist, "gather_single"), "this PyTorch has no gather_single()")
    @on_ranks(3)
    def test_gathering_into_one_tensor(self, rank: int) -> None:
        whole = torch.zeros(3, 2) if rank == 1 else None
        dist.gather_single(torch.full((2,), rank + 1.0), whole, dst=1)
        if rank == 1:
            same(whole, [[1, 1], [2, 2], [3, 3]])

    @on_ranks(2)
    def test_ranks_may_have_different_strides(self, rank: int) -> None:
        values = torch.arange(6.0).view(2, 3)
        tensor = values.clone() if rank == 0 else values.t().contiguous().t()
        dist.all_reduce(tensor)
        same(tensor, 2 * values)
        wide = torch.zeros(2, 6)
        if rank == 0:
            dist.send(values.t(), 1)
        else:
            dist.recv(wide[:, ::2].t(), 0)
            same(wide[:, ::2], values)
            same(wide[:, 1::2], torch.zeros(2, 3))

    @on_ranks(3)
    def test_uneven_lists(self, rank: int) -> None:
        parts = [torch.zeros(size) for size in range(3)]
        dist.all_gather(parts, torch.full((rank,), float(rank)))
        same(torch.cat(parts), [1, 2, 2])
        mine = torch.zeros(rank)
        dist.reduce_scatter(mine, parts)
        same(mine, [3 * rank] * rank)
        dist.all_to_all(parts, [torch.full((rank,), 10.0 * rank + peer) for peer in range(3)])
        same(torch.cat(parts), [10 + rank, 20 + rank, 20 + rank])

    @on_ranks(2)
    def test_inputs_may_overlap_outputs(self, rank: int) -> None:
        for block in (rank, 0, 1 - rank):
            whole = torch.zeros(2, 2)
            whole[block] = rank + 1
            dist.all_gather_single(whole.view(-1), whole[block])
            same(whole, [[1, 1], [2, 2]])
            dist.reduce_scatter_single(whole[block], whole.view(-1))
            same(whole[block], [2 * rank + 2] * 2)
        both = torch.tensor([10 * rank, 10 * rank + 1])
        dist.all_to_all_single(both, both)
        same(both, [rank, 10 + rank])

    @on_ranks(2)
    def test_parameters_and_inference_tensors(self, rank: int) -> None:
        with torch.inference_mode():
            frozen = torch.ones(2, 2).t()
        for tensor in (torch.nn.Parameter(torch.ones(2, 2).t()), frozen):
            dist.all_reduce(tensor, async_op=True).get_future().wait()
            same(tensor.detach().clone(), [[2, 2], [2, 2]])

    @on_ranks(2)
    def test_coalesced_tensors_may_differ_in_type(self, rank: int) -> None:
        tensors = [torch.ones(2), torch.ones(1), torch.ones(9000), torch.ones(3, dtype=torch.int64)]
        with dist._coalescing_manager():
            for tensor in tensors:
                dist.all_reduce(tensor)
        for tensor in tensors:
            same(tensor, torch.full_like(tensor, 2))


def every_operation(rank: int, make: Callable[[list[float]], torch.Tensor]) -> list[torch.Tensor]:
    """Calls each with inputs and outputs from `make`, and returns all those tensors."""
    made: list[torch.Tensor] = []

    def new(count: int = 2) -> torch.Tensor:
        made.append(make([1 + 100 * rank + 7 * len(made) + index for index in range(count)]))
        return made[-1]

    def pair() -> list[torch.Tensor]:
        return [new(), new()]

    dist.all_reduce(new())
    made.append(dist.all_reduce(new(), async_op=True).get_future().wait()[0].flatten())
    if made[-2].is_complex() and not made[-1].is_complex():
        made[-1] = made[-1].view(made[-2].dtype)
    dist.all_reduce_coalesced(pair())
    dist.reduce(new(), 1)
    dist.broadcast(new(), 0)
    dist.all_gather(pair(), new())
    dist.all_gather_single(new(4), new())
    dist.all_gather_coalesced([pair(), pair()], pair())
    dist.gather(new(), pair() if rank == 0 else None)
    dist.scatter(new(), pair() if rank == 0 else None)
    dist.reduce_scatter(new(), pair())
    dist.reduce_scatter_single(new(), new(4))
    dist.all_to_all(pair(), pair())
    dist.all_to_all_single(new(), new())
    with dist._coalescing_manager():
        dist.all_gather_single(new(4), new())
    with dist._coalescing_manager():
        dist.reduce_scatter_single(new(), new(4))
    [dist.send, dist.recv][rank](new(), 1 - rank)
    for work in dist.batch_isend_irecv([dist.P2POp(op, new(), 1 - rank) for op in (dist.isend, dist.irecv)]):
        work.wait()
    return made


class LazyTensors(unittest.TestCase):
    def compare(self, rank: int, factor: complex, disguise: Callable[[torch.Tensor], torch.Tensor]) -> None:
        def plain(values: list[float]) -> torch.Tensor:
            return torch.tensor(values) * factor

        expected = every_operation(rank, plain)
        # All tensors are lazy, then those of one rank, and then every other one.
        for pattern in ([True], [rank == 0], [True, False], [False, True]):
            turns = itertools.cycle(pattern)

            def make(values: list[float], turns: Any = turns) -> torch.Tensor:
                return disguise(plain(values)) if next(turns) else plain(values)

            same(every_operation(rank, make), expected)

    @on_ranks(2)
    def test_negated_views(self, rank: int) -> None:
        self.compare(rank, 1.0, lambda tensor: (tensor * -1j).conj().imag)
        self.compare(rank, 1.0, lambda tensor: torch._neg_view(-tensor))

    @on_ranks(2)
    def test_conjugated_views(self, rank: int) -> None:
        self.compare(rank, 1 + 2j, lambda tensor: tensor.conj_physical().conj())
        self.compare(rank, 1 + 2j, lambda tensor: torch._neg_view(-tensor.conj_physical()).conj())

    @on_ranks(2)
    def test_a_copy_on_write_leaves_its_source_alone(self, rank: int) -> None:
        source = torch.ones(2)
        dist.all_reduce(copy := torch._lazy_clone(source))
        same(torch.stack([source, copy]), [[1, 1], [2, 2]])

    @on_ranks(2)
    def test_a_zero_tensor_is_read_but_never_written(self, rank: int) -> None:
        total = torch.ones(1)
        dist.reduce_scatter(total, [torch._efficientzerotensor(1), torch.ones(1)])
        same(total, [2 * rank])
        with self.assertRaisesRegex(RuntimeError, "immutable"):
            dist.all_reduce(torch._efficientzerotensor(1))

    @on_ranks(2)
    def test_other_backends_still_get_resolved_copies(self, rank: int) -> None:
        gloo = dist.new_group(backend="gloo")
        whole = torch.zeros(2)
        dist.all_gather_single(whole, torch.tensor([1j + rank * 1j]).conj().imag, gloo)
        same(whole, [-1, -2])
        dist.all_gather_single(whole, torch._efficientzerotensor(1), gloo)
        same(whole, [0, 0])
        with self.assertRaisesRegex(RuntimeError, "unresolved conjugated"):
            dist.all_reduce(torch.tensor([1j]).conj(), group=gloo)


class Asynchrony(unittest.TestCase):
    @on_ranks(2)
    def test_calls_run_in_the_order_issued(self, rank: int) -> None:
        tensor = torch.ones(1, dtype=torch.float64)
        for step in range(40):
            dist.all_reduce(tensor, async_op=step % 7 != rank)  # the work is dropped
        dist.barrier()
        same(tensor, [2.0**40])

    @on_ranks(2)
    def test_work_reports_its_state(self, rank: int) -> None:
        tensor = torch.ones(2)
        if rank == 1:
            meet("looked")
        work = dist.all_reduce(tensor, async_op=True)
        if rank == 0:
            self.assertFalse(work.is_completed())
            self.assertFalse(work.get_future().done())
            meet("looked")
        self.assertTrue(work.wait())
        self.assertTrue(work.is_completed())
        self.assertIs(work.get_future().value()[0], tensor)
        same(work.result()[0], [2, 2])

    @on_ranks(2)
    def test_a_callback_may_make_calls_and_wait_for_them(self, rank: int) -> None:
        def again(future: Any) -> Any:
            return dist.all_reduce(future.value()[0], async_op=True).get_future().wait()[0]

        first = [
            dist.all_reduce(torch.ones(size), async_op=True).get_future().then(again) for size in range(20)
        ]
        for size, future in enumerate(first):
            same(future.wait(), [4] * size)

    @on_ranks(2)
    def test_blocking_calls_while_pytorch_keeps_every_work(self, rank: int) -> None:
        mine, whole = torch.ones(1), torch.zeros(2)
        with functional.allow_inflight_collective_as_graph_input_ctx():
            dist.all_reduce(mine)
            dist.broadcast(mine, 0)
            dist.all_gather_single(whole, mine)
            dist.reduce_scatter_single(mine, whole)
            dist.barrier()
            dist.monitored_barrier()
            same(mine, [4])
            dist.all_reduce(mine, async_op=True)
            same(functional.wait_tensor(mine), [8])

    @on_ranks(2)
    def test_tensors_are_held_until_the_end_and_no_longer(self, rank: int) -> None:
        tensor = torch.full((100_000,), 3.0)
        alive = weakref.ref(tensor)
        if rank == 0:
            dist.isend(tensor, 1)
            del tensor
        meet("dropped")
        if rank == 1:
            dist.recv(tensor.zero_(), 0)
            same(tensor, torch.full((100_000,), 3.0))
            del tensor
            gc.collect()
            self.assertIsNone(alive())

    @on_ranks(2)
    def test_a_wait_lets_other_threads_run(self, rank: int) -> None:
        # Rank 1 answers only after a thread of rank 0 has run, while its main thread is waiting.
        for call in (dist.barrier, lambda: dist.barrier(async_op=True).wait()):
            if rank == 0:
                timer = threading.Timer(0.05, dist.send, (torch.ones(1), 1))
                timer.start()
                call()
                timer.join()
            else:
                dist.recv(torch.ones(1), 0)
                call()

    @on_ranks(2)
    def test_functional_collectives(self, rank: int) -> None:
        world = dist.group.WORLD
        same(functional.all_reduce(torch.ones(2), "sum", world) + 0, [2, 2])
        same(functional.all_gather_single(torch.tensor([rank]), 0, world) + 0, [0, 1])
        same(functional.reduce_scatter_single(torch.tensor([2.0, 4.0]), "avg", 0, world) + 0, [2 * rank + 2])


class PointToPoint(unittest.TestCase):
    @on_ranks(4, environment=lambda rank: {"COLLECTIVES_HOST_ID": str(rank // 3)})
    def test_a_receive_from_any_rank_gives_the_global_rank_of_the_sender(self, rank: int) -> None:
        group = dist.new_group([1, 2, 3])
        if rank > 1:
            for tag in (0, 1):
                dist.send(torch.full((2, 2), 10 * tag + rank), 1, group, tag)
        if rank == 1:
            tensors = [torch.zeros(2, 4, dtype=torch.int64)[:, ::2] for _ in range(4)]
            works = [dist.irecv(tensor, group=group, tag=1) for tensor in tensors[:2]]
            senders = [dist.recv(tensor, group=group) for tensor in tensors[2:]]
            later = [work.wait() and dist.get_global_rank(group, work._source_rank()) for work in works]
            self.assertEqual((sorted(senders), sorted(later)), ([2, 3], [2, 3]))
            self.assertEqual([int(one.unique()) for one in tensors], [10 + one for one in later] + senders)
        dist.barrier()

    @on_ranks(2)
    def test_tags_match_in_any_order(self, rank: int) -> None:
        if rank == 0:
            for work in [dist.isend(torch.full((50_000,), tag), 1, tag=tag) for tag in range(3)]:
                work.wait()
        else:
            tensor = torch.zeros(50_000, dtype=torch.int64)
            for tag in (2, 0, 1):
                self.assertEqual(dist.recv(tensor, 0, tag=tag), 0)
                same(tensor, torch.full_like(tensor, tag))

    @on_ranks(3)
    def test_batch_around_a_ring(self, rank: int) -> None:
        got = torch.zeros(300_000)
        batch = [
            dist.P2POp(dist.isend, torch.full_like(got, rank), (rank + 1) % 3),
            dist.P2POp(dist.irecv, got, (rank - 1) % 3),
        ]
        for work in dist.batch_isend_irecv(batch):
            work.get_future().wait()
        same(got, torch.full_like(got, (rank - 1) % 3))

    @on_ranks(2)
    def test_a_transfer_does_not_wait_for_an_earlier_collective(self, rank: int) -> None:
        total, message = torch.ones(1), torch.tensor([rank + 5])
        if rank == 0:
            work = dist.all_reduce(total, async_op=True)
            dist.send(message, 1)
            work.wait()
        else:
            dist.recv(message, 0)
            dist.all_reduce(total)
        same(total, [2])
        same(message, [5])


class Groups(unittest.TestCase):
    @on_ranks(3)
    def test_objects(self, rank: int) -> None:
        everyone = [{"rank": peer, "text": "x" * 100 * peer} for peer in range(3)]
        got: list[Any] = [None] * 3
        dist.all_gather_object(got, everyone[rank])
        self.assertEqual(got, everyone)
        got = [None] * 3
        dist.gather_object(everyone[rank], got if rank == 1 else None, 1)
        dist.broadcast_object_list(got, 1)
        self.assertEqual(got, everyone)
        one: list[Any] = [None]
        dist.scatter_object_list(one, everyone if rank == 2 else None, 2)
        self.assertEqual(one, [everyone[rank]])
        if rank == 2:
            dist.send_object_list(one, 0)
        elif rank == 0:
            dist.recv_object_list(one, 2)
            self.assertEqual(one, [everyone[2]])

    @on_ranks(3)
    def test_subgroups(self, rank: int) -> None:
        for _ in range(2):
            ends = dist.new_group([0, 2])
            if rank != 1:
                alone = dist.new_group([0, 2], use_local_synchronization=True)
                for group in (ends, alone):
                    tensor = torch.tensor([rank])
                    dist.broadcast(tensor, 2, group)
                    same(tensor, [2])
                    dist.destroy_process_group(group)
        # This is how DeviceMesh makes its groups when the default group also has NCCL.
        part = dist.group.WORLD.split_group([[0], [1, 2], [1, 2]][rank])
        tensor = torch.tensor([rank])
        part.allreduce([tensor]).wait()
        same(tensor, [[0], [3], [3]][rank])

    @on_ranks(3)
    def test_members_may_differ_in_their_timeouts(self, rank: int) -> None:
        for seconds in ([100, 101, 102], [100, 100, 101], [100] * 3):
            timeout = timedelta(seconds=seconds[rank])
            group = dist.new_group(timeout=timeout)
            self.assertEqual(group._get_backend(torch.device("cpu")).options._timeout, timeout)
            dist.barrier(group)

    @on_ranks(4, environment=lambda rank: {"COLLECTIVES_HOST_ID": str(rank // 2)})
    def test_device_mesh_over_two_hosts(self, rank: int) -> None:
        mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
        self.assertEqual(transport(), "shm+tcp")
        for axis, name, total in (("dp", "tcp", [2, 4, 2, 4]), ("tp", "shm", [1, 1, 5, 5])):
            self.assertEqual(transport(mesh.get_group(axis)), name)
            tensor = torch.tensor([rank])
            dist.all_reduce(tensor, group=mesh.get_group(axis))
            same(tensor, [total[rank]])

    @on_ranks(2, backend="cpu:collectives,cuda:gloo")
    def test_paired_with_a_backend_for_gpus(self, rank: int) -> None:
        self.assertEqual(transport(), "shm")
        self.assertEqual(transport(dist.new_group()), "shm")
        same(reduced([rank], torch.int32, ReduceOp.SUM), [1])
        dist.monitored_barrier()

    @on_ranks(2)
    def test_a_destroyed_group_leaves_nothing_open(self, rank: int) -> None:
        def use_a_group() -> int:
            group = dist.new_group()
            dist.barrier(group, async_op=True)
            dist.destroy_process_group(group)
            with self.assertRaisesRegex(dist.DistBackendError, "has been destroyed"):
                group.allreduce([torch.ones(1)])
            meet(f"destroyed {dist.get_pg_count()} {group.group_name}")
            return len(list(Path(f"/proc/{os.getpid()}/fd").iterdir()))

        before = use_a_group()
        self.assertLessEqual([use_a_group() for _ in range(5)][-1], before + 2)


if __name__ == "__main__":
    unittest.main()
