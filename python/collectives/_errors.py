"""Gives our DistBackendErrors the attributes `code` and `culprits`, which src/errors.h puts in their text."""

import re
from typing import Any

import torch.distributed as dist

_LAST_LINE = re.compile(r"^\(code=(\w+), culprits=\[([\d, ]*)\]\)$", re.MULTILINE)


def _fields_of(error: Exception) -> tuple[str, str]:
    found: list[tuple[str, str]] = _LAST_LINE.findall(str(error))
    if not found:
        raise AttributeError("only the errors of the collectives backend have a code and culprits")
    return found[-1]


def _code(error: Exception) -> str:
    return _fields_of(error)[0]


def _culprits(error: Exception) -> list[int]:
    return [int(rank) for rank in re.findall(r"\d+", _fields_of(error)[1])]


def cause_of(error: BaseException) -> Any:
    """The backend's DistBackendError behind `error`, or None.

    PyTorch makes a plain RuntimeError of one that passes through a future's callback, as in DDP's comm hooks.
    """
    return dist.DistBackendError(str(error)) if _LAST_LINE.search(str(error)) else None


def install() -> None:
    for name, read in (("code", _code), ("culprits", _culprits)):
        setattr(dist.DistBackendError, name, property(read))
