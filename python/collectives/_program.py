"""The `collectives` command. The program stays inside the package, where it finds its libraries."""

import os
import sys
from pathlib import Path


def main() -> None:
    # After `pip install -e`, the package has two folders, and the program is in the one that was built.
    programs = (Path(folder, "bin", "collectives") for folder in sys.modules["collectives"].__path__)
    program = next(path for path in programs if path.exists())
    os.execv(program, sys.argv)
