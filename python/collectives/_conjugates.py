"""Lets conjugated views through the functions of torch.distributed.

Those pass every complex tensor to torch.view_as_real(), which refuses such a view. They are not wrapped,
because P2POp and torch.compile know them by identity. Their module gets another view_as_real() instead.
"""

import sys
from functools import partial
from types import FrameType, ModuleType
from typing import Any

import torch
import torch.distributed as dist

from collectives._groups import backend_of


def _group_of_call(frame: FrameType | None) -> Any:
    # A comprehension may have a frame of its own.
    while frame is not None and frame.f_globals is vars(dist.distributed_c10d):
        if "group" in frame.f_locals:
            return frame.f_locals["group"]
        frame = frame.f_back
    return dist.GroupMember.NON_GROUP_MEMBER


def _view_as_real(tensor: torch.Tensor) -> torch.Tensor:
    if tensor.is_conj() and tensor.is_cpu and backend_of(_group_of_call(sys._getframe(1))):
        view: torch.Tensor = torch.ops.collectives.real_view_of_conjugate(tensor)
        return view
    return torch.view_as_real(tensor)


def install() -> None:
    stand_in = ModuleType("torch")
    # Every call looks up Tensor, which so skips __getattr__.
    vars(stand_in).update(
        view_as_real=_view_as_real, Tensor=torch.Tensor, __getattr__=partial(getattr, torch)
    )
    vars(dist.distributed_c10d)["torch"] = stand_in
