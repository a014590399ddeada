"""vLLM's CPU worker, which also says why it failed, and ends with the other workers."""

from typing import Any

import torch.distributed as dist
from vllm.v1.worker.cpu_worker import CPUWorker

from collectives.vllm import causes
from collectives.vllm.watchdog import Watchdog, reporting_failure


class Worker(CPUWorker):
    _watchdog: Watchdog | None = None

    def init_device(self) -> None:
        causes.forget()
        super().init_device()
        # Under other executors the process is not vLLM's to end.
        if self.parallel_config.distributed_executor_backend == "mp" and dist.get_world_size() > 1:
            self._watchdog = Watchdog()

    def execute_model(self, *arguments: Any, **options: Any) -> Any:
        with reporting_failure(self._watchdog):
            return super().execute_model(*arguments, **options)

    def sample_tokens(self, *arguments: Any, **options: Any) -> Any:
        with reporting_failure(self._watchdog):
            return super().sample_tokens(*arguments, **options)

    def execute_dummy_batch(self, *arguments: Any, **options: Any) -> Any:
        with reporting_failure(self._watchdog):
            return super().execute_dummy_batch(*arguments, **options)

    def shutdown(self) -> None:
        if self._watchdog is not None:
            self._watchdog.stop()
        super().shutdown()
