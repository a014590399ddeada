"""Ctrl-C, and Python's other signal handlers, while a call waits."""

import os
import signal
import sys
import threading
import time
import unittest
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import DistBackendError

from torch_jobs import join, meet, on_ranks, run_ranks, still_works

# What rank 0 waits in, and what rank 1 does to end that wait.
WAITS: list[tuple[Callable[[Any], object], Callable[[Any], object]]] = [
    (still_works, still_works),
    (lambda group: dist.barrier(group, async_op=True).wait(), dist.barrier),
    (lambda group: dist.barrier(group, async_op=True).get_future().then(lambda _: 0).wait(), dist.barrier),
    (lambda group: dist.recv(torch.ones(1), 1, group), lambda group: dist.send(torch.ones(1), 0, group)),
    (lambda group: dist.recv(torch.ones(1), None, group), lambda group: dist.send(torch.ones(1), 0, group)),
]


def send_signal(number: int, delay: float = 0.2) -> None:
    threading.Timer(delay, os.kill, (os.getpid(), number)).start()


def press_ctrl_c(delay: float = 0.2) -> None:
    send_signal(signal.SIGINT, delay)


class Handlers(unittest.TestCase):
    @on_ranks(2)
    def test_one_runs_during_every_kind_of_wait_which_then_goes_on(self, rank: int) -> None:
        group = dist.new_group()
        # Rank 1 comes only once the handler has run, and has used another group.
        signal.signal(signal.SIGTERM, lambda *_: still_works())
        for wait, release in WAITS:
            if rank == 0:
                send_signal(signal.SIGTERM)
                wait(group)
            else:
                still_works()
                release(group)

    @on_ranks(2)
    def test_one_may_destroy_the_group_and_exit(self, rank: int) -> None:
        def leave(*_: object) -> None:
            self.assertRaisesRegex(DistBackendError, "a signal handler cannot use", dist.barrier, group)
            dist.destroy_process_group(group)
            sys.exit(3)

        signal.signal(signal.SIGTERM, leave)
        for index, (wait, _) in enumerate(WAITS):
            group = dist.new_group()
            if rank == 0:
                send_signal(signal.SIGTERM)
                self.assertRaisesRegex(SystemExit, "3", wait, group)
            meet(f"left {index}")
        still_works()


class CtrlC(unittest.TestCase):
    @on_ranks(2)
    def test_it_interrupts_every_kind_of_wait(self, rank: int) -> None:
        def wait_for_future(group: Any) -> None:
            try:
                dist.barrier(group, async_op=True).get_future().wait()
            finally:
                time.sleep(0)  # PyTorch's futures leave it to the next statement to raise the interrupt

        waits: list[Callable[[Any], object]] = [
            still_works,
            lambda group: dist.barrier(group, async_op=True).wait(),
            lambda group: dist.recv(torch.ones(1), 1, group),
            wait_for_future,
        ]
        for index, wait in enumerate(waits):
            # As notebooks do before every cell.
            signal.signal(signal.SIGINT, signal.default_int_handler)
            group = dist.new_group()
            if rank == 0:
                with self.assertRaises(KeyboardInterrupt):
                    press_ctrl_c()
                    wait(group)
            meet(f"interrupted {index}")
            dist.destroy_process_group(group)
        still_works()

    @on_ranks(2)
    def test_a_press_that_was_caught_harms_no_later_call(self, rank: int) -> None:
        if rank == 0:
            with self.assertRaises(KeyboardInterrupt):
                signal.raise_signal(signal.SIGINT)
        time.sleep(0.5 * rank)
        still_works()

    @on_ranks(2)
    def test_a_handler_of_the_users_takes_two_presses_to_abort(self, rank: int) -> None:
        presses: list[int] = []
        signal.signal(signal.SIGINT, lambda number, _: presses.append(number))
        group = dist.new_group()
        if rank == 0:
            press_ctrl_c(0.1)
        time.sleep(0.6 * rank)
        still_works(group)
        if rank == 0:
            self.assertEqual(presses, [signal.SIGINT])
            done = threading.Event()

            def keep_pressing() -> None:
                while not done.wait(0.1):
                    os.kill(os.getpid(), signal.SIGINT)

            threading.Thread(target=keep_pressing, daemon=True).start()
            with self.assertRaisesRegex(DistBackendError, "abort"):
                still_works(group)
            done.set()
        meet("aborted")

    def test_it_interrupts_start_up(self) -> None:
        def body(rank: int, folder: Path) -> None:
            with self.assertRaises(KeyboardInterrupt):
                press_ctrl_c()
                join(rank, 2, folder)

        run_ranks(1, body)


if __name__ == "__main__":
    unittest.main()
