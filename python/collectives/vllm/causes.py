"""Carries the cause of a failure from a worker to the process that answers requests.

vLLM tells that process only that the engine is dead. Its workers inherit the path of a file from it, and
leave the cause there.
"""

import contextlib
import functools
import json
import os
import socket
import tempfile
import time
from pathlib import Path
from typing import Any

_PATH = "_COLLECTIVES_VLLM_CAUSES"
_PATIENCE_SECONDS = 1.0
# Removed when the process that made it exits.
_folders: list[tempfile.TemporaryDirectory[str]] = []


@functools.cache
def add_to(error_class: type[Exception]) -> None:
    """From now on the class's errors end with the first cause that a descendant of this process records."""
    if _PATH not in os.environ:
        _folders.append(tempfile.TemporaryDirectory(prefix="collectives-vllm-", ignore_cleanup_errors=True))
        os.environ[_PATH] = f"{_folders[0].name}/causes"
    original = error_class.__init__

    @functools.wraps(original)
    def with_cause(error: Exception, *arguments: object, **options: object) -> None:
        original(error, *arguments, **options)
        if cause := _first():
            error.args = (f"{error.args[0]} The cause: {cause}", *error.args[1:])

    error_class.__init__ = with_cause  # type: ignore[assignment]


def forget() -> None:
    """A process may start another engine after one has ended."""
    with contextlib.suppress(KeyError, OSError):
        Path(os.environ[_PATH]).unlink()


def promise(rank: int) -> None:
    """Says that this process is a worker, which records a cause before it ends unless it is killed."""
    _append({"rank": rank, "pid": os.getpid()})


def record(cause: str) -> None:
    _append({"cause": cause})


def _append(entry: dict[str, object]) -> None:
    # A short line is appended in one write, so the lines of several workers do not mix.
    with contextlib.suppress(KeyError, OSError), Path(os.environ[_PATH]).open("a") as file:
        file.write(json.dumps(entry) + "\n")


def _entries_with(key: str) -> list[Any]:
    with contextlib.suppress(KeyError, OSError):
        whole_lines = Path(os.environ[_PATH]).read_text().split("\n")[:-1]
        return [entry for entry in map(json.loads, whole_lines) if key in entry]
    return []


def _has_ended(pid: int) -> bool:
    """A process that is being torn down, or that its parent has not yet waited for, has no command line."""
    try:
        return not Path(f"/proc/{pid}/cmdline").read_bytes()
    except OSError:
        return True


def _first() -> str:
    """Waits for a promised cause, because another host's engine can report its death sooner."""
    deadline = time.monotonic() + _PATIENCE_SECONDS
    workers = _entries_with("pid")
    while True:
        # This comes first, so that what a worker recorded just before it ended is seen below.
        all_ended = all(_has_ended(worker["pid"]) for worker in workers)
        if recorded := _entries_with("cause"):
            return str(recorded[0]["cause"])
        if all_ended:
            return _describe_killed(workers) if workers else ""
        if time.monotonic() > deadline:
            record("")  # so that the next error does not wait again
            return ""
        time.sleep(0.01)


def _describe_killed(workers: list[Any]) -> str:
    """For when no worker of this host is left to tell. It is worded like the library's errors."""
    host = socket.gethostname()
    names = ", ".join(f"world rank {one['rank']} (pid {one['pid']} on {host})" for one in workers)
    return f"{names} died\n(code=peer_lost, culprits={sorted(one['rank'] for one in workers)})"
