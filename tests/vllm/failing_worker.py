"""A worker whose rank 1 runs out of memory once the job's folder has a file named "fail"."""

import tempfile
from pathlib import Path
from typing import Any

from collectives.vllm import worker


class Worker(worker.Worker):
    def load_model(self, *arguments: Any, **options: Any) -> None:
        super().load_model(*arguments, **options)
        self.get_model().register_forward_pre_hook(self._fail_if_told)

    def _fail_if_told(self, *_: object) -> None:
        if self.rank == 1 and Path(tempfile.gettempdir(), "fail").exists():
            raise MemoryError("no room")
