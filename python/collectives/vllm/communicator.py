"""What a group of vLLM's workers communicates through."""

from typing import Any

import torch
import torch.distributed as dist
from vllm.distributed import parallel_state
from vllm.distributed.device_communicators.all2all import AgRsAll2AllManager
from vllm.distributed.device_communicators.base_device_communicator import DeviceCommunicatorBase
from vllm.distributed.device_communicators.cpu_communicator import CpuCommunicator

from collectives._groups import backend_of


class Communicator(CpuCommunicator):
    """The calls that are not here are vLLM's, which reach our backend through torch.distributed."""

    def __init__(
        self,
        cpu_group: Any,
        device: Any = None,
        device_group: Any = None,
        unique_name: str = "",
        use_all2all: bool = False,
    ) -> None:
        backend = backend_of(device_group)
        if backend is None:
            raise RuntimeError(f'vLLM made its group "{unique_name}" on another backend than collectives')
        self._sum_in_place = backend.sum_in_place
        self._group_name = device_group.group_name

        # vLLM sends a pipeline's tensors and metadata over the coordinator's cpu_group, which it always makes
        # on gloo. The coordinator is still being constructed, so only the registry leads to it.
        coordinator = parallel_state._groups[unique_name]()
        coordinator.cpu_group = coordinator.make_sibling_device_group()
        self._gloo_group = cpu_group

        # CpuCommunicator's constructor would set up vLLM's own shared memory.
        DeviceCommunicatorBase.__init__(
            self, coordinator.cpu_group, device, device_group, unique_name, use_all2all=use_all2all
        )
        self.dist_module = dist
        self.supports_tensor_dict = False
        if self.use_all2all:
            self.all2all_manager = AgRsAll2AllManager(self.cpu_group)

    def all_reduce(self, input_: torch.Tensor) -> torch.Tensor:
        if torch.compiler.is_dynamo_compiling():
            torch.ops.collectives.sum_(input_, self._group_name)
            return input_
        return self._sum_in_place(input_)

    def all_gatherv(
        self, input_: torch.Tensor | list[torch.Tensor], dim: int = 0, sizes: list[int] | None = None
    ) -> torch.Tensor | list[torch.Tensor]:
        """Takes tokens to the experts. `sizes` are the ranks' lengths along `dim`, if those differ."""
        if isinstance(input_, list):
            return [self._gather_rows(tensor, dim, sizes) for tensor in input_]
        return self._gather_rows(input_, dim, sizes)

    def reduce_scatterv(
        self, input_: torch.Tensor, dim: int = -1, sizes: list[int] | None = None
    ) -> torch.Tensor:
        """Brings the experts' results back."""
        rows = input_.movedim(dim, 0)
        shares = rows.split(sizes or [len(rows) // self.world_size] * self.world_size)
        mine = rows.new_empty(shares[self.rank_in_group].shape)
        dist.reduce_scatter(mine, list(shares), group=self.device_group)
        return mine.movedim(0, dim).contiguous()

    def destroy(self) -> None:
        if self._gloo_group is not None:
            dist.destroy_process_group(self._gloo_group)
            self._gloo_group = None

    def _gather_rows(self, tensor: torch.Tensor, dim: int, sizes: list[int] | None) -> torch.Tensor:
        mine = tensor.movedim(dim, 0)
        sizes = sizes or [len(mine)] * self.world_size
        rows = mine.new_empty((sum(sizes), *mine.shape[1:]))
        # The backend sees that these views lie end to end, and writes straight into them.
        dist.all_gather(list(rows.split(sizes)), mine, group=self.device_group)
        return rows.movedim(0, dim).contiguous()
