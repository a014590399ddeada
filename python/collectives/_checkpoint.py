"""Checkpoints of a state_dict, in the memory of the default group's ranks."""

import io
import pickle
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from collectives import _c10d
from collectives._groups import default_backend


class Restored(NamedTuple):
    version: int
    # What this rank saved, or the rank whose place it has. None in a newcomer from grow().
    state: Any
    # After shrinking: the states of the lost ranks whose heir this rank is, by the rank that they had.
    inherited: dict[int, Any]


def _bytes_of(tensor: torch.Tensor) -> torch.Tensor:
    """A view, if the tensor is contiguous and on the CPU."""
    plain = tensor.detach().cpu().resolve_conj().resolve_neg().contiguous()
    return plain.as_strided([plain.numel()], [1]).view(torch.uint8)


class _Splitter(pickle.Pickler):
    """Pickles all but the contents of dense tensors, which the library copies from where they lie."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.buffers: list[torch.Tensor] = []
        # It holds the tensors, so that no id is used twice.
        self._seen: dict[int, tuple[int, torch.Tensor]] = {}

    def persistent_id(self, item: Any) -> Any:
        if type(item) is not torch.Tensor or item.layout != torch.strided:
            return None
        if item.is_quantized or item.is_nested or item.is_meta:
            return None
        if id(item) not in self._seen:
            self.buffers.append(_bytes_of(item))
            self._seen[id(item)] = (len(self.buffers), item)
        return self._seen[id(item)][0], item.dtype, tuple(item.shape), item.requires_grad


class _Joiner(pickle.Unpickler):
    def __init__(self, saved: _c10d.SavedState) -> None:
        outline = bytearray(saved.sizes[0])
        saved.copy_to(0, torch.frombuffer(outline, dtype=torch.uint8))
        super().__init__(io.BytesIO(outline))
        self._saved = saved
        self._tensors: dict[int, torch.Tensor] = {}

    def persistent_load(self, key: Any) -> torch.Tensor:
        index, dtype, shape, requires_grad = key
        if index not in self._tensors:
            self._tensors[index] = torch.empty(shape, dtype=dtype, device="cpu", requires_grad=requires_grad)
            self._saved.copy_to(index, _bytes_of(self._tensors[index]))
        return self._tensors[index]


class Checkpointer:
    """Keeps the last version of every rank's state, erasure-coded across the ranks of the default group.

    It bears the loss of any `ranks` ranks, or else of any `hosts` hosts: by default of one, if the job is
    large enough. Keep it across repair(), shrink() and grow(). A newcomer
    makes its own.
    """

    def __init__(self, ranks: int | None = None, hosts: int | None = None) -> None:
        self._checkpoints = _c10d.Checkpointer(ranks, hosts)

    def save(self, version: int, state: Any, *, background: bool = False) -> None:
        """A collective. `version` is a number that all ranks agree on, and `state` anything that pickles.

        In the `background` it returns once the state is copied. The next save() or wait() raises its error.
        """
        outline = io.BytesIO()
        splitter = _Splitter(outline)
        splitter.dump((dist.get_rank(), state))
        buffers = [torch.frombuffer(outline.getbuffer(), dtype=torch.uint8), *splitter.buffers]
        self._checkpoints.save(default_backend(), version, buffers, background)

    def wait(self) -> None:
        """Waits for the save that is under way, if any."""
        self._checkpoints.wait(default_backend())

    def restore(self) -> Restored | None:
        """A collective. It gives the newest version that all ranks have, with its tensors on the CPU."""
        states = self._checkpoints.restore(default_backend())
        if not states:
            return None
        own, *inherited = states
        state = _Joiner(own).load()[1] if own.sizes else None
        return Restored(own.version, state, dict(_Joiner(saved).load() for saved in inherited))
