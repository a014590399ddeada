"""Importing this gives vLLM its shared-memory collectives, on a CPU for which its build leaves them out."""

import sys

import torch
from vllm.platforms import current_platform

current_platform.import_kernels()
IS_BUILT_IN = hasattr(torch.ops._C, "init_shm_manager")
if not IS_BUILT_IN:
    torch.ops.load_library(f"{sys.prefix}/lib/libvllm_shm.so")


class Extension:
    """With this as --worker-extension-cls, each worker imports the module before it forms its groups."""
