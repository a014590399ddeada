"""Carries the cause of a failure from a worker to the process that answers requests.

vLLM tells that process only that the engine is dead. Its workers inherit the path of a file from it, and
leave the cause there.
"""

import contextlib
import functools
import json
import os
import tempfile
import time
from pathlib import Path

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
            error.args = (f"{error.args[0]} A worker reported: {cause}", *error.args[1:])

    error_class.__init__ = with_cause  # type: ignore[assignment]


def forget() -> None:
    """A process may start another engine after one has ended."""
    with contextlib.suppress(KeyError, OSError):
        Path(os.environ[_PATH]).unlink()


def promise() -> None:
    """Says that a cause will be recorded if a worker ends. The file is empty until then."""
    with contextlib.suppress(KeyError, OSError):
        Path(os.environ[_PATH]).touch()


def record(cause: str) -> None:
    # A short line is appended in one write, so the lines of several workers do not mix.
    with contextlib.suppress(KeyError, OSError), Path(os.environ[_PATH]).open("a") as file:
        file.write(json.dumps(cause) + "\n")


def _first() -> str:
    """Waits for a promised cause, because another host's engine can report its death sooner."""
    deadline = time.monotonic() + _PATIENCE_SECONDS
    with contextlib.suppress(KeyError, OSError, ValueError):
        while not (text := Path(os.environ[_PATH]).read_text()) and time.monotonic() < deadline:
            time.sleep(0.01)
        if text:
            return str(json.loads(text.splitlines()[0]))
        record("")  # so that the next error does not wait again
    return ""
