"""A process group for torchft, in place of its ProcessGroupGloo.

manager = torchft.Manager(pg=collectives.torchft.ProcessGroupCollectives(), ...)
"""

from typing import Any

import torch
import torch.distributed as dist
from torchft.process_group import ProcessGroupWrapper

import collectives.torch  # noqa: F401
from collectives import _c10d

__all__ = ["ProcessGroupCollectives"]


class ProcessGroupCollectives(ProcessGroupWrapper):  # type: ignore[misc]
    """Each quorum is a world of its own. An error's culprits are places in the quorum."""

    def _create_pg(self, store: dist.Store, rank: int, world_size: int) -> dist.ProcessGroup:
        backend = _c10d.join(store, rank, world_size, [], "quorum", self._timeout.total_seconds())
        group: Any = dist.ProcessGroup(store, rank, world_size)
        group._set_default_backend(group.BackendType.CUSTOM)
        group._register_backend(torch.device("cpu"), group.BackendType.CUSTOM, backend)
        group._set_group_name(f"torchft_quorum_{self._quorum_id}")
        return group

    def getBackendName(self) -> str:  # noqa: N802 - torchft's name
        return "torchft-collectives"
