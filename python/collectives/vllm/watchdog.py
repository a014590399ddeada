"""Ends this worker when any other has ended.

vLLM watches only the workers of its own host. Without this, one that waits for work outlives a head that has
died, and the head waits minutes for the reply of a worker on another host.
"""

import contextlib
import logging
import os
import signal
import threading
from typing import Any

import torch
import torch.distributed as dist

from collectives import _c10d
from collectives.vllm import causes

# vLLM sets up only the loggers below its own.
_logger = logging.getLogger("vllm.collectives")
# vLLM shuts a host's workers down together. One that has not been told after this long is on another host.
_GRACE_SECONDS = 1.0
_JOIN_SECONDS = 300.0


class Watchdog:
    """All ranks make one together. Each keeps a receive posted, which the death of any rank fails.

    A rank that shuts down sends its number round the ring of those receives instead.
    """

    def __init__(self) -> None:
        self._rank, self._size = dist.get_rank(), dist.get_world_size()
        # A world of its own has its own connections. On the model's, the thread behind a posted receive woke
        # for every message, which made a small allreduce between hosts 9 times slower.
        store = dist.PrefixStore("watchdog", dist.distributed_c10d._get_default_store())
        everyone = list(range(self._size))
        backend: Any = _c10d.join(store, self._rank, self._size, everyone, "watchdog", _JOIN_SECONDS)
        self._backend = backend
        causes.promise(self._rank)
        self._leaver = torch.zeros(1, dtype=torch.int64)
        self._stopping = threading.Event()
        self._may_send = threading.Lock()
        # Unlike a wait for the work, a wait for its future has no timeout.
        received = self._backend.recv([self._leaver], (self._rank - 1) % self._size, 0).get_future()
        self._thread = threading.Thread(target=self._watch, args=(received,), name="collectives", daemon=True)
        self._thread.start()

    def stop(self) -> None:
        self._stopping.set()
        self._announce(self._rank)
        self._thread.join(_GRACE_SECONDS)

    def _announce(self, leaver: int) -> None:
        if self._may_send.acquire(blocking=False):
            with contextlib.suppress(dist.DistBackendError):  # which fails the receive too
                self._backend.send([torch.tensor([leaver])], (self._rank + 1) % self._size, 0).wait()

    def _watch(self, received: Any) -> None:
        try:
            received.wait()
        except RuntimeError as error:
            causes.record(str(error))
            _logger.error("This worker ends, because another has: %s", error)
            # vLLM fails its requests only once all workers are gone, and an orderly exit takes seconds.
            os._exit(1)
        leaver = int(self._leaver)
        causes.record(f"world rank {leaver} has shut down")
        self._announce(leaver)
        if not self._stopping.wait(_GRACE_SECONDS):
            _logger.info("This worker shuts down, because world rank %d has", leaver)
            os.kill(os.getpid(), signal.SIGTERM)
