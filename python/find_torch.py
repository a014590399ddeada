"""Tells CMake where this interpreter's PyTorch is, as a list, without taking the seconds to import it."""

import importlib.util
import runpy
import sys
import sysconfig
from pathlib import Path

spec = importlib.util.find_spec("torch")
if spec is None or spec.origin is None:
    sys.exit(1)
package = Path(spec.origin).parent
# In a conda environment the libraries are links, and most headers lie beside their targets.
libraries = (package / "lib" / "libtorch_cpu.so").resolve().parent
headers = dict.fromkeys([package / "include", libraries.parent / "include", sysconfig.get_path("include")])
version = runpy.run_path(str(package / "version.py"))["__version__"]
print(version, sysconfig.get_config_var("EXT_SUFFIX"), package / "lib", *headers, sep=";", end="")
