"""Lets vLLM's engine stop waiting for a worker on another host.

When a local worker ends, the engine shuts its message queues down. That wakes a reader of shared memory, but
one that reads from a socket goes on waiting for minutes, and the requests wait with it.
"""

import functools
import time
from typing import Any

_POLL_MILLISECONDS = 100


@functools.cache
def make_cancellable(queue_class: Any) -> None:
    original = queue_class.dequeue

    @functools.wraps(original)
    def dequeue(queue: Any, timeout: float | None = None, *arguments: Any, **options: Any) -> Any:
        # The last moments of a timeout are left to vLLM, which raises the error.
        while queue._is_remote_reader and (timeout is None or 1000 * timeout > _POLL_MILLISECONDS):
            start = time.monotonic()
            if queue.remote_socket.poll(_POLL_MILLISECONDS):
                break
            if queue.shutting_down:
                raise RuntimeError("cancelled")
            if timeout is not None:
                timeout -= time.monotonic() - start
        return original(queue, timeout, *arguments, **options)

    queue_class.dequeue = dequeue
