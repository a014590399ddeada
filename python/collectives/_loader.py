"""Loads the extension module, after checking that it fits this process."""

import ctypes
import importlib.util
import os
import sys
from pathlib import Path

_REBUILD = "pip install --force-reinstall --no-cache-dir SOURCE, where SOURCE is the checkout or its git URL"
# gloo::Context::getTimeout(), which every version of Gloo has.
_GLOO_SYMBOL = "_ZNK4gloo7Context10getTimeoutEv"


def _check_torch() -> None:
    # After `pip install -e`, what was built is in another folder than this file.
    module = importlib.util.find_spec("collectives._c10d")
    if module is None or module.origin is None:
        raise ImportError(f"{Path(__file__).parent} is the source, not a build. Run: {_REBUILD}")
    wanted = Path(module.origin).with_name("torch-version.txt").read_text().strip()
    try:
        torch = importlib.import_module("torch")
    except ModuleNotFoundError as error:
        if error.name != "torch":
            raise
        raise ModuleNotFoundError(
            f"collectives.torch needs PyTorch {wanted}, and none is installed.", name="torch"
        ) from None
    if str(torch.__version__) != wanted:
        raise ImportError(
            f"collectives.torch was built for PyTorch {wanted}, but this is PyTorch {torch.__version__}, "
            f"and PyTorch's C++ interface differs between builds. Build it again: {_REBUILD}"
        )


def load() -> None:
    _check_torch()
    # Our Gloo stays out of the global scope, where libtorch would find it. If libtorch's is in there, as with
    # TORCH_USE_RTLD_GLOBAL, our own libraries must come first. That is not done otherwise, because it would
    # also bypass a preloaded malloc.
    flags = os.RTLD_NOW | os.RTLD_LOCAL
    if hasattr(ctypes.CDLL(None), _GLOO_SYMBOL):
        flags |= os.RTLD_DEEPBIND
    before = sys.getdlopenflags()
    sys.setdlopenflags(flags)
    try:
        importlib.import_module("collectives._c10d")
    except ImportError as error:
        raise ImportError(
            f"collectives.torch cannot load its extension module: {error}. It needs the Gloo, fmt and "
            f"Highway libraries of the machine that built it. Install those, or build it here: {_REBUILD}"
        ) from error
    finally:
        sys.setdlopenflags(before)
