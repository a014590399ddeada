"""Sparse tensors, beside gloo."""

import random
import unittest

import torch
import torch.distributed as dist
from torch import nn

from torch_jobs import on_ranks, same


def random_sparse(seed: int, rank: int) -> torch.Tensor:
    """The seed gives the shape, and each rank has its own entries: perhaps none, perhaps some twice."""
    shared, own = random.Random(seed), random.Random(f"{seed} {rank}")
    shape = [shared.randint(1, 5) for _ in range(shared.randint(1, 3))]
    sparse_dim = shared.randint(1, len(shape))
    dtype = shared.choice([torch.float32, torch.float64, torch.int64, torch.bfloat16])
    entries = own.choice([0, 1, 7])
    indices = [[own.randrange(size) for _ in range(entries)] for size in shape[:sparse_dim]]
    torch.manual_seed(own.randrange(1 << 30))
    values = torch.randint(-9, 9, [entries, *shape[sparse_dim:]]).to(dtype)
    return torch.sparse_coo_tensor(
        torch.tensor(indices, dtype=torch.int64), values, shape, check_invariants=True
    )


class Sparse(unittest.TestCase):
    @on_ranks(3, environment=lambda rank: {"COLLECTIVES_HOST_ID": str(rank // 2)})
    def test_sums_are_gloos(self, rank: int) -> None:
        gloo = dist.new_group(backend="gloo")
        for seed in range(60):
            ours, theirs = random_sparse(seed, rank), random_sparse(seed, rank)
            if seed % 2 == 0:
                dist.all_reduce(ours)
            else:
                same(dist.all_reduce(ours, async_op=True).get_future().wait(), [ours])
            dist.all_reduce(theirs, group=gloo)
            self.assertTrue(ours.is_coalesced())
            same(ours, theirs)
            same(ours.to_dense(), sum(random_sparse(seed, one).to_dense() for one in range(3)))

    @on_ranks(2)
    def test_an_average_and_a_list(self, rank: int) -> None:
        tensor = torch.tensor([2.0 * rank, 0, 4]).to_sparse()
        dist.all_reduce(tensor, dist.ReduceOp.AVG)
        same(tensor.to_dense(), [1, 0, 4])
        both = [tensor, torch.tensor([0.0, 1, 0]).to_sparse()]
        dist.group.WORLD.allreduce(both).wait()
        same(torch.stack(both).to_dense(), [[2, 2, 8]] * 2)

    @on_ranks(3)
    def test_a_rank_with_another_shape_is_named(self, rank: int) -> None:
        text = r"(?s)ranks 0, 2: all_reduce\(sparse Float \[2, 3\].*rank 1 .*\[3, 2\]"
        with self.assertRaisesRegex(dist.DistBackendError, text) as caught:
            dist.all_reduce(torch.zeros((3, 2) if rank == 1 else (2, 3)).to_sparse())
        self.assertEqual(caught.exception.culprits, [1])

    @on_ranks(2)
    def test_ddp_with_sparse_gradients_trains_as_with_gloo(self, rank: int) -> None:
        def weights_after_training(backend: str) -> list[torch.Tensor]:
            torch.manual_seed(0)
            layers = nn.Sequential(nn.EmbeddingBag(50, 4, sparse=True), nn.Linear(4, 1))
            model = nn.parallel.DistributedDataParallel(layers, process_group=dist.new_group(backend=backend))
            optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
            torch.manual_seed(1 + rank)
            for _ in range(5):
                optimizer.zero_grad()
                model(torch.randint(50, (8, 3))).square().mean().backward()
                self.assertTrue(layers[0].weight.grad.is_sparse)
                optimizer.step()
            return list(model.parameters())

        same(weights_after_training("collectives"), weights_after_training("gloo"))


if __name__ == "__main__":
    unittest.main()
