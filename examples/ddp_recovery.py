"""DDP training that outlives lost ranks, without restarting the others.

    collectives run -n 3 --max-replacements 2 -- python examples/ddp_recovery.py --kill 1@7 0@13

It ends with the same loss as a run without --kill.
"""

import argparse
import os
import signal
from datetime import timedelta

import torch
import torch.distributed as dist
from torch import nn

import collectives.torch

STEPS = 20
SAVE_EVERY = 5


def batch_for(step: int) -> tuple[torch.Tensor, torch.Tensor]:
    """It depends only on the step and the rank, so a step that is done again sees the same data."""
    inputs = torch.randn(32, 16, generator=torch.Generator().manual_seed(1000 * step + dist.get_rank()))
    return inputs, inputs.sin().sum(1, keepdim=True)


def train(checkpoints: collectives.torch.Checkpointer, kills: list[str]) -> float:
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(16, 64), nn.Tanh(), nn.Linear(64, 1))
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    first_step = 0
    if restored := checkpoints.restore():
        first_step = restored.version
        model.load_state_dict(restored.state["model"])
        optimizer.load_state_dict(restored.state["optimizer"])
        if dist.get_rank() == 0:
            print(f"going on from step {first_step}", flush=True)
    replica = nn.parallel.DistributedDataParallel(model)

    for step in range(first_step, STEPS):
        if step % SAVE_EVERY == 0:
            checkpoints.save(step, {"model": model.state_dict(), "optimizer": optimizer.state_dict()})
        if f"{dist.get_rank()}@{step}" in kills:
            os.kill(os.getpid(), signal.SIGKILL)
        optimizer.zero_grad()
        inputs, targets = batch_for(step)
        loss = nn.functional.mse_loss(replica(inputs), targets)
        loss.backward()
        optimizer.step()

    mean = loss.detach()
    dist.all_reduce(mean, dist.ReduceOp.AVG)
    return float(mean)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--kill", nargs="*", default=[], metavar="RANK@STEP", help="where first ranks die")
    arguments = parser.parse_args()

    # A newcomer waits here until repair() admits it, and repair() waits this long for a newcomer.
    dist.init_process_group("collectives", timeout=timedelta(minutes=2))
    kills = [] if collectives.torch.is_newcomer() else arguments.kill
    checkpoints = collectives.torch.Checkpointer()
    while True:
        try:
            loss = train(checkpoints, kills)
            break
        except RuntimeError as error:
            cause = collectives.torch.cause_of(error)
            if cause is None or cause.code not in ("peer_lost", "timeout"):
                raise
            print(f"rank {dist.get_rank()} has lost {cause.culprits}\n", end="", flush=True)
            collectives.torch.repair()
    if dist.get_rank() == 0:
        print(f"the last loss is {loss!r}", flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
