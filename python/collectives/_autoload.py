"""What `import torch` loads, through the entry point `torch.backends`.

It runs in every program on the machine that uses PyTorch. So the backend, with its extension module and its
changes to PyTorch, is loaded only once a program names it, or needs our launcher's store.
"""

import functools
import importlib
import os
from collections.abc import Callable
from typing import Any
from urllib.parse import urlparse

NAME = "collectives"


def _needs_our_rendezvous(url: str) -> bool:
    """Whether this process is to join a running job, or the URL leads to the port of `collectives run`."""
    parts = urlparse(url)
    port = os.environ.get("MASTER_PORT") if parts.scheme == "env" else parts.netloc.rpartition(":")[2]
    is_launchers = bool(port) and port == os.environ.get("COLLECTIVES_LAUNCHER_STORE")
    return is_launchers or bool(os.environ.get("COLLECTIVES_JOIN"))


def _our_rendezvous(url: str, **options: Any) -> Any:
    importlib.import_module("collectives.torch")
    return importlib.import_module("collectives._recovery").rendezvous(url, **options)


def _choose_rendezvous(pytorchs: Callable[..., Any], url: str, **options: Any) -> Any:
    return (_our_rendezvous if _needs_our_rendezvous(url) else pytorchs)(url, **options)


@functools.cache
def install() -> None:
    dist: Any = importlib.import_module("torch.distributed")
    if not dist.is_available():
        return
    # init_process_group() and new_group() pass the backend's name through this before they use it.
    original = dist.Backend.__new__

    def parse_name(cls: Any, name: Any) -> Any:
        if isinstance(name, str) and NAME in name.lower():
            importlib.import_module("collectives.torch")
        return original(cls, name)

    dist.Backend.__new__ = staticmethod(parse_name)
    if NAME not in dist.Backend.backend_list:
        dist.Backend.backend_list.append(NAME)  # for is_backend_available()

    handlers = importlib.import_module("torch.distributed.rendezvous")._rendezvous_handlers
    handlers[NAME] = _our_rendezvous
    for scheme in ("env", "tcp"):
        handlers[scheme] = functools.partial(_choose_rendezvous, handlers[scheme])
