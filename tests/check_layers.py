"""Checks that a folder includes only lower ones, and that the upper ones use the groups' public API.

Usage: check_layers.py ROOT
"""

import re
import sys
from collections.abc import Iterator
from pathlib import Path

# From the lowest up. Each may include those before it.
CORE = [
    "base",
    "call",
    "cuda",
    "net",
    "bootstrap",
    "control",
    "channels",
    "algorithms",
    "backends",
    "groups",
    "experts",
    "launch",
    "testing",
]

# Each of these may include the helpers and the folders listed with it.
UPPER = {
    "src/c_api": ["c_api"],
    "src/compute": ["compute"],
    "src/pipeline": ["pipeline"],
    # The planner is part of the pipeline's library.
    "src/planner": ["pipeline", "planner"],
    "src/checkpoint": ["checkpoint"],
    "apps/generate/jinja": ["jinja", "models/files"],
    "apps/generate/models": ["jinja", "models"],
    "apps/generate/command": ["models", "command"],
    "apps/blob_encoder/bn254": ["bn254"],
    "apps/blob_encoder/devices": ["bn254", "devices"],
    "apps/blob_encoder/codec": ["bn254", "devices", "codec"],
    "apps/blob_encoder/command": ["bn254", "devices", "codec", "command"],
}
HELPERS = ["base", "call", "cuda", "algorithms/reduce"]

SOURCES = {".cc", ".h", ".cu", ".cuh"}
# Highway's kernels name themselves in a macro.
INCLUDE = re.compile(r'^\s*#\s*(?:include|define HWY_TARGET_INCLUDE)\s*["<]([^">]+)[">]', re.MULTILINE)


def allowed_folders() -> dict[str, list[str]]:
    allowed = {f"src/{name}": CORE[: index + 1] for index, name in enumerate(CORE)}
    allowed |= {folder: HELPERS + own for folder, own in UPPER.items()}
    return allowed | {"include": [], "python": [], "examples": []}


def problems(root: Path) -> Iterator[str]:
    allowed = allowed_folders()
    internal = {folder.name for folder in [*root.glob("src/*/"), *root.glob("apps/*/*/")] if folder.is_dir()}
    tops = sorted({folder.split("/")[0] for folder in allowed})
    for file in sorted(file for top in tops for file in (root / top).rglob("*") if file.suffix in SOURCES):
        name = file.relative_to(root).as_posix()
        folder = next((folder for folder in allowed if name.startswith(folder + "/")), None)
        if folder is None:
            yield f"{name} is in no layer; add its folder to {Path(__file__).name}"
            continue
        text = file.read_text()
        for header in INCLUDE.findall(text):
            is_internal = header.split("/")[0] in internal and any(
                (base / header).is_file() for base in [root / "src", *root.glob("apps/*")]
            )
            is_allowed = any(header.startswith(other + "/") for other in allowed[folder])
            if ".." in header.split("/") or (is_internal and not is_allowed):
                yield f"{name} includes {header}, which {folder} may not"
        if folder != "include" and "groups" not in allowed[folder] and re.search(r"\bAccess\b", text):
            yield f"{name} uses detail::Access"


def name_clashes(root: Path) -> Iterator[str]:
    """Two classes of one name share their inline functions once linked, and no compiler says so."""
    first: dict[str, Path] = {}
    for file in sorted(
        file for top in ["apps", "bench", "src", "tests"] for file in (root / top).rglob("*.h")
    ):
        text = file.read_text()
        if re.findall(r"^namespace ([\w:]+)", text, re.MULTILINE) == ["collectives::detail"]:
            for name in re.findall(r"^(?:class|struct) (\w+)(?: [^;\n]*)? \{", text, re.MULTILINE):
                if first.setdefault(name, file) != file:
                    yield f"{first[name]} and {file} both define {name}"


if __name__ == "__main__":
    checkout = Path(sys.argv[1])
    sys.exit("\n".join([*problems(checkout), *name_clashes(checkout)]) or 0)
