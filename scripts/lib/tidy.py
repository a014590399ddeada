"""Runs clang-tidy on the translation units that hold the named files, unless they passed as they are."""

import argparse
import hashlib
import json
import re
import shlex
import shutil
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
TIDY = "clang-tidy-19"
CLANG = "clang++-19"
KEEP_SECONDS = 30 * 24 * 3600


@dataclass(frozen=True)
class Unit:
    source: Path
    flags: list[str]
    key: str
    """Changes with anything that can change clang-tidy's verdict."""
    files: frozenset[Path]
    """The named files that it is or includes."""


def read_flags(build: Path) -> dict[Path, list[str]]:
    flags = {}
    for entry in json.loads((build / "compile_commands.json").read_text()):
        words = shlex.split(entry["command"])
        flags[Path(entry["file"])] = [word for word in words[1 : words.index("-o")] if word != "-Werror"]
    return flags


def sources_of(unit: Path) -> list[Path]:
    """A unity build's unit only includes the real sources."""
    if unit.suffix == ".cc":
        return [unit]
    return [Path(name) for name in re.findall(r'^#include "(.*)"', unit.read_text(), re.MULTILINE)]


def borrow_flags(source: Path, known: dict[Path, list[str]]) -> list[str]:
    """For a file that CMake does not build, such as the comparison's MPI program: its nearest neighbour's."""
    neighbour = next(other for folder in source.parents for other in known if folder in other.parents)
    flags = list(known[neighbour])
    if wrapper := shutil.which("mpicxx.openmpi"):
        folders = subprocess.check_output([wrapper, "--showme:incdirs"], text=True).split()
        flags += [f"-isystem{folder}" for folder in folders]
    return flags


def describe(source: Path, flags: list[str], named: set[Path], build: Path, version: bytes) -> Unit:
    flags = [*flags, "-Wno-unknown-warning-option"]
    # GCC 12's stable_sort uses a function that it deprecates. The build reports our own uses.
    flags.append("-Wno-deprecated-declarations")
    # Unlike plain -E, this keeps the comments and the macros, which checks and NOLINT depend on.
    command = [CLANG, *flags, "-E", "-frewrite-includes", str(source)]
    text = subprocess.run(command, cwd=build, capture_output=True, check=False).stdout
    configs = [path.read_bytes() for folder in source.parents if (path := folder / ".clang-tidy").exists()]
    everything = b"\0".join([version, *configs, shlex.join(command).encode(), text])
    key = hashlib.sha256(everything.replace(bytes(ROOT), b"")).hexdigest()
    return Unit(source, flags, key, frozenset(file for file in named if b'"%s"' % file in text))


def choose(units: list[Unit]) -> list[Unit]:
    """Enough units to cover every named file, the fullest first."""
    chosen = []
    covered: set[Path] = set()
    for unit in sorted(units, key=lambda unit: -len(unit.files)):
        if not unit.files <= covered:
            chosen.append(unit)
            covered |= unit.files
    return chosen


def check(unit: Unit, build: Path, cache: Path) -> bool:
    stamp = cache / unit.key
    if not stamp.exists():
        start = time.monotonic()
        command = [TIDY, "--quiet", str(unit.source), "--", *unit.flags]
        result = subprocess.run(command, cwd=build, capture_output=True, text=True, check=False)
        sys.stderr.write(f"{time.monotonic() - start:5.1f} s  {unit.source.relative_to(ROOT)}\n")
        if result.returncode != 0:
            print(result.stdout or result.stderr, end="", flush=True)
            return False
    stamp.touch()
    return True


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--build", type=Path, required=True, help="the folder of compile_commands.json")
    parser.add_argument("--cache", type=Path, required=True, help="where passes are remembered")
    parser.add_argument("--jobs", type=int, default=1)
    parser.add_argument("files", type=Path, nargs="+")
    args = parser.parse_args()

    named = {path.resolve() for path in args.files}
    flags = read_flags(args.build)
    built = {source: flags[unit] for unit in flags for source in sources_of(unit)}
    if not any(path.suffix == ".h" for path in named):
        flags = {unit: flags[unit] for unit in flags if named.intersection(sources_of(unit))}
    flags |= {path: borrow_flags(path, built) for path in named - built.keys() if path.suffix == ".cc"}
    version = subprocess.check_output([CLANG, "--version"])
    args.cache.mkdir(parents=True, exist_ok=True)

    with ThreadPoolExecutor(args.jobs) as pool:
        units = pool.map(lambda source: describe(source, flags[source], named, args.build, version), flags)
        passed = list(pool.map(lambda unit: check(unit, args.build, args.cache), choose(list(units))))

    for stamp in args.cache.iterdir():
        if stamp.stat().st_mtime < time.time() - KEEP_SECONDS:
            stamp.unlink(missing_ok=True)
    print(f"clang-tidy: {sum(passed)} of {len(passed)} units pass", file=sys.stderr)
    return 0 if all(passed) else 1


if __name__ == "__main__":
    sys.exit(main())
