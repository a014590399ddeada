"""Runs clang-tidy on the files whose input has changed since they last passed."""

import argparse
import hashlib
import json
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
    headers: frozenset[Path]
    """The named headers that it includes."""


def read_flags(build: Path) -> dict[Path, list[str]]:
    flags = {}
    for entry in json.loads((build / "compile_commands.json").read_text()):
        words = shlex.split(entry["command"])
        flags[Path(entry["file"])] = [word for word in words[1 : words.index("-o")] if word != "-Werror"]
    return flags


def borrow_flags(source: Path, known: dict[Path, list[str]]) -> list[str]:
    """For a file that CMake does not build, such as the comparison's MPI program: its nearest neighbour's."""
    neighbour = next(other for folder in source.parents for other in known if folder in other.parents)
    flags = list(known[neighbour])
    if wrapper := shutil.which("mpicxx.openmpi"):
        folders = subprocess.check_output([wrapper, "--showme:incdirs"], text=True).split()
        flags += [f"-isystem{folder}" for folder in folders]
    return flags


def describe(source: Path, flags: list[str], headers: set[Path], build: Path, version: bytes) -> Unit:
    flags = [*flags, "-Wno-unknown-warning-option"]
    # Unlike plain -E, this keeps the comments and the macros, which checks and NOLINT depend on.
    command = [CLANG, *flags, "-E", "-frewrite-includes", str(source)]
    text = subprocess.run(command, cwd=build, capture_output=True, check=False).stdout
    configs = [path.read_bytes() for folder in source.parents if (path := folder / ".clang-tidy").exists()]
    everything = b"\0".join([version, *configs, shlex.join(command).encode(), text])
    key = hashlib.sha256(everything.replace(bytes(ROOT), b"")).hexdigest()
    return Unit(source, flags, key, frozenset(header for header in headers if b'"%s"' % header in text))


def choose(units: list[Unit], sources: set[Path]) -> list[Unit]:
    """The named sources, and for each named header that they leave out, one source that includes it."""
    chosen = [unit for unit in units if unit.source in sources]
    covered = {header for unit in chosen for header in unit.headers}
    for unit in units:
        if not unit.headers <= covered:
            chosen.append(unit)
            covered |= unit.headers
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

    sources = {path.resolve() for path in args.files if path.suffix == ".cc"}
    headers = {path.resolve() for path in args.files if path.suffix == ".h"}
    known = read_flags(args.build)
    flags = {source: known.get(source) or borrow_flags(source, known) for source in sorted(sources)}
    if headers:
        flags |= {source: known[source] for source in known if source.suffix == ".cc"}
    version = subprocess.check_output([CLANG, "--version"])
    args.cache.mkdir(parents=True, exist_ok=True)

    with ThreadPoolExecutor(args.jobs) as pool:
        units = pool.map(lambda source: describe(source, flags[source], headers, args.build, version), flags)
        passed = list(
            pool.map(lambda unit: check(unit, args.build, args.cache), choose(list(units), sources))
        )

    for stamp in args.cache.iterdir():
        if stamp.stat().st_mtime < time.time() - KEEP_SECONDS:
            stamp.unlink(missing_ok=True)
    print(f"clang-tidy: {sum(passed)} of {len(passed)} files pass", file=sys.stderr)
    return 0 if all(passed) else 1


if __name__ == "__main__":
    sys.exit(main())
