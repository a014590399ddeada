"""PyTorch's own clients train to the same losses on this backend as on gloo."""

import unittest
from collections.abc import Callable
from typing import Any

import torch
import torch._dynamo  # the optimizers import it, which would take each rank seconds
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import powerSGD_hook
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.pipelining import PipelineStage, Schedule1F1B
from torch.nn.functional import mse_loss
from torch.nn.parallel import DistributedDataParallel

from torch_jobs import on_ranks, transport

STEPS = 6


def make_model(seed: int = 0) -> Any:
    torch.manual_seed(seed)
    return nn.Sequential(*(nn.Sequential(nn.Linear(17, 17), nn.Tanh()) for _ in range(4)))


def make_batch(seed: int) -> tuple[torch.Tensor, torch.Tensor]:
    inputs = torch.randn(8, 17, generator=torch.Generator().manual_seed(seed))
    return inputs, inputs.roll(1, 1).tanh()


def train(model: Any) -> list[float]:
    inputs, targets = make_batch(dist.get_rank())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
    losses = []
    for _ in range(STEPS):
        optimizer.zero_grad()
        loss = mse_loss(model(inputs), targets)
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


def data_parallel(group: Any, **options: Any) -> Any:
    # The ranks start from different weights, which DDP must replace with rank 0's.
    return DistributedDataParallel(make_model(dist.get_rank()), process_group=group, **options)


def fully_sharded(group: Any) -> list[float]:
    model, mesh = make_model(), DeviceMesh.from_group(group, "cpu")
    for module in (*model, model):
        fully_shard(module, mesh=mesh)
    return train(model)


def pipelined(group: Any) -> list[float]:
    rank = dist.get_rank()
    part = make_model()[2 * rank : 2 * rank + 2]
    schedule = Schedule1F1B(PipelineStage(part, rank, 2, torch.device("cpu"), group=group), 4, mse_loss)
    inputs, targets = make_batch(0)
    optimizer = torch.optim.SGD(part.parameters(), lr=0.5)
    losses = []
    for _ in range(STEPS):
        optimizer.zero_grad()
        parts: list[torch.Tensor] = []
        if rank == 0:
            schedule.step(inputs)
        else:
            schedule.step(target=targets, losses=parts)
        optimizer.step()
        losses.append(sum(loss.item() for loss in parts))
    dist.broadcast_object_list(losses, 1, group)
    return losses


class Training(unittest.TestCase):
    def compare(self, losses_on: Callable[[Any], list[float]]) -> None:
        self.assertEqual(transport(), "shm")
        ours, theirs = losses_on(dist.group.WORLD), losses_on(dist.new_group(backend="gloo"))
        self.assertLess(ours[-1], ours[0])
        torch.testing.assert_close(ours, theirs, rtol=1e-6, atol=0)

    @on_ranks(3)
    def test_ddp(self, rank: int) -> None:
        self.compare(lambda group: train(data_parallel(group, bucket_cap_mb=0.001)))

    @on_ranks(2)
    def test_ddp_that_looks_for_unused_parameters(self, rank: int) -> None:
        def losses(group: Any) -> list[float]:
            model = make_model()
            model.register_parameter("unused", nn.Parameter(torch.ones(3)))
            return train(DistributedDataParallel(model, process_group=group, find_unused_parameters=True))

        self.compare(losses)

    @on_ranks(2)
    def test_ddp_with_a_hook_that_chains_calls(self, rank: int) -> None:
        def losses(group: Any) -> list[float]:
            model = data_parallel(group)
            state = powerSGD_hook.PowerSGDState(group, start_powerSGD_iter=2)
            model.register_comm_hook(state, powerSGD_hook.powerSGD_hook)
            return train(model)

        self.compare(losses)

    @on_ranks(2)
    def test_fsdp2(self, rank: int) -> None:
        self.compare(fully_sharded)

    @on_ranks(2)
    def test_pipelining(self, rank: int) -> None:
        self.compare(pipelined)


if __name__ == "__main__":
    unittest.main()
