"""Prints the entry points of pyproject.toml in the format of a package's entry_points.txt."""

import tomllib
from pathlib import Path

project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]
for group, entries in project.get("entry-points", {}).items():
    print(f"[{group}]")
    for name, target in entries.items():
        print(f"{name} = {target}")
