"""vLLM's platform for this CPU, with our backend, communicator and worker."""

import os
from typing import Any

from vllm.platforms import cpu_platform_plugin
from vllm.utils.import_utils import resolve_obj_by_qualname

import collectives.torch  # noqa: F401 - registers the backend
from collectives.vllm import SWITCH

_REFUSED = {
    "enable_elastic_ep": "all workers end when one does",
    "enable_fault_tolerance": "all workers end when one does",
    "enable_expert_parallel": "vLLM's CPU kernels crash on an expert of another rank. "
    "Without the option, each rank holds a slice of every expert.",
}


def _stock_platform() -> Any:
    """vLLM has a class of its own for some of AMD's CPUs."""
    if (value := os.environ.get(SWITCH)) != "1":
        raise ValueError(f'{SWITCH} is "{value}", but must be 1, 0 or empty')
    if (name := cpu_platform_plugin()) is None:
        raise RuntimeError(
            f"{SWITCH}=1 needs a vLLM that was built for CPUs, and this one was not. Unset it."
        )
    return resolve_obj_by_qualname(name)


_StockPlatform: Any = _stock_platform()


class Platform(_StockPlatform):
    dist_backend = "collectives"

    @classmethod
    def get_device_communicator_cls(cls) -> str:
        return "collectives.vllm.communicator.Communicator"

    @classmethod
    def check_and_update_config(cls, vllm_config: Any) -> None:
        parallel = vllm_config.parallel_config
        for option, reason in _REFUSED.items():
            if getattr(parallel, option):
                raise ValueError(f"{option} does not work with {SWITCH}=1, because {reason}")
        if parallel.worker_cls == "auto":
            parallel.worker_cls = "collectives.vllm.worker.Worker"
        # This is part of the key of vLLM's cache of compiled graphs. Ours call an operator that stock vLLM
        # lacks, and stock's call a communicator that we do not set up.
        if isinstance(vllm_config.additional_config, dict):
            vllm_config.additional_config = vllm_config.additional_config | {"communicator": "collectives"}
        super().check_and_update_config(vllm_config)
