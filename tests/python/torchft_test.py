"""torchft trains over our backend, with its lighthouse, through a kill and a rejoin."""

import json
import os
import signal
import subprocess
import sys
import tempfile
import time
import unittest
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torchft
from torchft._torchft import LighthouseServer
from torchft.checkpointing.pg_transport import PGTransport

from collectives.torchft import ProcessGroupCollectives

PATIENCE = timedelta(seconds=60)


def replica(name: str, lighthouse: str, log: str) -> None:
    """Trains until it is killed, and writes a line for each step."""
    torch.set_num_threads(1)
    torch.manual_seed(os.getpid())  # so only torchft makes the weights alike
    model = torch.nn.Linear(8, 1)
    adam = torch.optim.Adam(model.parameters(), lr=0.02)

    def load(state: dict[str, Any]) -> None:
        model.load_state_dict(state["model"])
        adam.load_state_dict(state["optimizer"])

    store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    group = ProcessGroupCollectives(PATIENCE)
    manager = torchft.Manager(
        pg=group,
        load_state_dict=load,
        state_dict=lambda: {"model": model.state_dict(), "optimizer": adam.state_dict()},
        min_replica_size=1,
        rank=0,
        world_size=1,
        store_addr="127.0.0.1",
        store_port=store.port,
        lighthouse_addr=lighthouse,
        replica_id=name,
        hostname="127.0.0.1",
        checkpoint_transport=PGTransport(group, PATIENCE, torch.device("cpu")),
    )
    optimizer = torchft.Optimizer(manager, adam)
    with Path(log).open("w", buffering=1) as file:
        while True:
            optimizer.zero_grad()
            inputs = torch.randn(64, 8)
            loss = (model(inputs) - inputs.sum(1, keepdim=True)).square().mean()
            if Path(f"{log}.die").exists():
                manager.wait_quorum()  # so the others count on this replica for the step
                os.kill(os.getpid(), signal.SIGKILL)
            loss.backward()
            for work in [manager.allreduce(parameter.grad) for parameter in model.parameters()]:
                work.wait()
            error = manager.errored()
            optimizer.step()
            line = {
                "step": manager.current_step(),
                "replicas": manager.num_participants(),
                "loss": loss.item(),
            }
            print(json.dumps(line | {"weights": model.weight.tolist(), "error": str(error or "")}), file=file)
            time.sleep(0.01)


class Torchft(unittest.TestCase):
    def start(self, name: str) -> subprocess.Popen[bytes]:
        (self.folder / name).touch()
        process = subprocess.Popen(
            [sys.executable, __file__, "replica", name, self.lighthouse.address(), self.folder / name]
        )
        self.addCleanup(process.wait)
        self.addCleanup(process.kill)
        return process

    def steps_of(self, name: str) -> list[dict[str, Any]]:
        return [json.loads(line) for line in (self.folder / name).read_text().split("\n")[:-1]]

    def await_steps(self, name: str, replicas: int, count: int = 30) -> None:
        deadline = time.monotonic() + 2 * PATIENCE.total_seconds()
        while [step["replicas"] for step in self.steps_of(name)[-count:]] != [replicas] * count:
            self.assertLess(time.monotonic(), deadline, f"{name} took no {count} steps among {replicas}")
            time.sleep(0.05)

    def test_a_replica_is_killed_and_another_joins(self) -> None:
        os.environ.update(COLLECTIVES_SOCKET_IFNAME="lo", COLLECTIVES_TOKEN="the secret of this test")
        self.folder = Path(self.enterContext(tempfile.TemporaryDirectory()))
        self.lighthouse = LighthouseServer("127.0.0.1:0", 1, join_timeout_ms=1000, heartbeat_timeout_ms=2000)
        self.addCleanup(self.lighthouse.shutdown)
        survivors, victim = [self.start("a"), self.start("b")], self.start("victim")
        self.await_steps("a", 3)
        (self.folder / "victim.die").touch()
        self.assertEqual(victim.wait(PATIENCE.total_seconds()), -signal.SIGKILL)
        self.await_steps("a", 2)
        self.start("newcomer")
        self.await_steps("newcomer", 3, 100)
        self.assertEqual([process.poll() for process in survivors], [None, None])

        a, b, newcomer = (
            {step["step"]: step for step in self.steps_of(name)} for name in ("a", "b", "newcomer")
        )
        self.assertRegex(
            "".join(step["error"] for step in self.steps_of("a")), rf"peer lost .*pid {victim.pid}"
        )
        shared = sorted(a.keys() & b.keys() & newcomer.keys())
        self.assertGreater(len(shared), 90)
        for number in shared:
            self.assertEqual([b[number]["weights"], newcomer[number]["weights"]], [a[number]["weights"]] * 2)
        self.assertLess(newcomer[shared[-1]]["loss"], 0.05)


if __name__ == "__main__":
    if sys.argv[1:2] == ["replica"]:
        replica(*sys.argv[2:])
    unittest.main()
