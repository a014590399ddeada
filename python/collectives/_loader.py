"""Loads the extension module, after checking that it fits this process."""

import importlib.util
from pathlib import Path

_REBUILD = "pip install --force-reinstall --no-cache-dir SOURCE, where SOURCE is the checkout or its git URL"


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
    try:
        importlib.import_module("collectives._c10d")
    except ImportError as error:
        raise ImportError(
            f"collectives.torch cannot load its extension module: {error}. It needs a libc and a libstdc++ "
            f"as new as those of the machine that built it. Build it here: {_REBUILD}"
        ) from error
