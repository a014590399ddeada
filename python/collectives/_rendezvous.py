"""The init_method "collectives://", in which the library reads the launcher's variables itself.

It stands in for "env://" under `collectives run`, whose port holds our store and not PyTorch's, and in a
newcomer, which learns its rank only when it is admitted.
"""

import importlib
import os
from collections.abc import Iterator
from datetime import timedelta
from typing import Any
from urllib.parse import parse_qsl, urlparse

import torch.distributed as dist

from collectives import _c10d
from collectives._autoload import NAME, is_launched_by_us

_Meeting = Iterator[tuple[dist.Store, int, int]]


def _join(url: str, timeout: timedelta = dist.default_pg_timeout, **_: Any) -> _Meeting:
    world = _c10d.World(timeout.total_seconds())
    # It would make a newcomer of any later world of this process, and of its children.
    os.environ.pop("COLLECTIVES_JOIN", None)
    given = dict(parse_qsl(urlparse(url).query))
    for name, actual in (("rank", world.rank), ("world_size", world.size)):
        if int(given.get(name, actual)) != actual and not world.is_newcomer:
            raise ValueError(f"{name} is {given[name]}, but the launcher has made it {actual}")
    store = world.make_store()
    meeting = (store, world.rank, world.size)
    del world  # the store hands it to the default group, with which it is to end
    yield meeting


def install() -> None:
    handlers = importlib.import_module("torch.distributed.rendezvous")._rendezvous_handlers
    from_environment = handlers["env"]

    def choose(url: str, **options: Any) -> Any:
        return (_join if is_launched_by_us() else from_environment)(url, **options)

    handlers.update({"env": choose, NAME: _join})
