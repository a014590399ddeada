"""Ends this worker when any other has ended.

vLLM watches only the workers of its own host. Without this, one that waits for work outlives a head that has
died, and the head waits minutes for the reply of a worker on another host.
"""

import contextlib
import logging
import os
import signal
import threading
from collections.abc import Iterator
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
_CAUSE_BYTES = 1024


class Watchdog:
    """All ranks make one together. Each keeps a receive posted, which the death of any rank fails.

    A rank that fails or shuts down sends the cause round the ring of those receives instead.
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
        self._cause = torch.zeros(_CAUSE_BYTES, dtype=torch.uint8)
        self._stopping = threading.Event()
        self._may_send = threading.Lock()
        # Unlike a wait for the work, a wait for its future has no timeout.
        received = self._backend.recv([self._cause], (self._rank - 1) % self._size, 0).get_future()
        self._thread = threading.Thread(target=self._watch, args=(received,), name="collectives", daemon=True)
        self._thread.start()

    def stop(self) -> None:
        self._stopping.set()
        self.announce(f"world rank {self._rank} has shut down")
        self._thread.join(_GRACE_SECONDS)

    def announce(self, cause: str) -> None:
        """Shuts every worker down, this one included."""
        if self._may_send.acquire(blocking=False):
            text = cause.encode(errors="replace")[:_CAUSE_BYTES].ljust(_CAUSE_BYTES, b"\0")
            message = torch.frombuffer(bytearray(text), dtype=torch.uint8)
            with contextlib.suppress(dist.DistBackendError):  # which fails the receive too
                self._backend.send([message], (self._rank + 1) % self._size, 0).wait()

    def _watch(self, received: Any) -> None:
        try:
            received.wait()
        except RuntimeError as error:
            causes.record(str(error))
            _logger.error("This worker ends, because another has: %s", error)
            # vLLM fails its requests only once all workers are gone, and an orderly exit takes seconds.
            os._exit(1)
        cause = bytes(self._cause.tolist()).rstrip(b"\0").decode(errors="ignore")
        causes.record(cause)
        self.announce(cause)
        if not self._stopping.wait(_GRACE_SECONDS):
            _logger.info("This worker shuts down, because %s", cause)
            os.kill(os.getpid(), signal.SIGTERM)


@contextlib.contextmanager
def reporting_failure(watchdog: Watchdog | None) -> Iterator[None]:
    """For a worker's step. vLLM hears errors from one rank only, and lets any other carry on."""
    try:
        yield
    except dist.DistBackendError as error:
        # The other ranks get this too. The reply with it may overtake the watchdog, which moreover sees no
        # timeout or mismatch.
        causes.record(str(error))
        raise
    except Exception as error:
        cause = f"world rank {dist.get_rank()} raised {type(error).__name__}: {error}"
        causes.record(cause)
        if watchdog is not None:
            watchdog.announce(cause)
        raise
