"""What `import torch` loads, through the entry point `torch.backends`.

It runs in every program on the machine that uses PyTorch. So the backend, with its extension module and its
changes to PyTorch, is loaded only once a program names it, or needs our launcher's store.
"""

import importlib
import os
from typing import Any

NAME = "collectives"


def is_launched_by_us() -> bool:
    """Whether MASTER_PORT is held by `collectives run`, or this process is to join a running job."""
    port = os.environ.get("COLLECTIVES_LAUNCHER_STORE")
    return bool(os.environ.get("COLLECTIVES_JOIN") or (port and port == os.environ.get("MASTER_PORT")))


def install() -> None:
    dist: Any = importlib.import_module("torch.distributed")
    if not dist.is_available():
        return
    # init_process_group() and new_group() pass the backend's name through this before they use it.
    original = dist.Backend.__new__

    def parse_name(cls: Any, name: Any) -> Any:
        if (isinstance(name, str) and NAME in name.lower()) or is_launched_by_us():
            importlib.import_module("collectives.torch")
        return original(cls, name)

    dist.Backend.__new__ = staticmethod(parse_name)
    if NAME not in dist.Backend.backend_list:
        dist.Backend.backend_list.append(NAME)  # for is_backend_available()
