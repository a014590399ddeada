"""Installs the peers and builds the contenders."""

import os
import shlex
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]


class ComparisonError(Exception):
    """A failure whose message is all that the user needs."""


def say(message: str) -> None:
    print(f"==> {message}", file=sys.stderr, flush=True)


def call_script(function: str, *arguments: str) -> str | None:
    """Calls a function of the shell scripts' library. Returns what it prints, or None if it fails."""
    command = ["bash", "-c", 'source "$0" && "$@"', str(ROOT / "scripts/lib/common.sh"), function, *arguments]
    result = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=False)
    return result.stdout.strip() if result.returncode == 0 else None


@dataclass(frozen=True)
class Mpi:
    wrapper: Path
    launcher: Path

    @staticmethod
    def at(prefix: Path) -> "Mpi":
        mpi = Mpi(prefix.absolute() / "bin/mpicc", prefix.absolute() / "bin/mpiexec")
        if not (mpi.wrapper.exists() and mpi.launcher.exists()):
            raise ComparisonError(f"{prefix} must hold bin/mpicc and bin/mpiexec")
        return mpi

    def version(self) -> str:
        lines = subprocess.check_output([self.launcher, "--version"], text=True).splitlines()
        line = next((line for line in lines if "Version" in line), lines[0])
        return next(word for word in line.split() if word[0].isdigit())

    def cmake_settings(self, name: str) -> list[str]:
        """The wrapper's flags without its compiler, so that all contenders are compiled by the same one."""
        environment = os.environ | {"I_MPI_ROOT": str(self.wrapper.parents[1])}
        flags = shlex.split(subprocess.check_output([self.wrapper, "-show"], text=True, env=environment))
        include = [flag[2:] for flag in flags if flag.startswith("-I")]
        folders = [flag[2:] for flag in flags if flag.startswith("-L")]
        link = [flag for flag in flags if flag.startswith(("-L", "-l"))]
        # A conda environment's libraries find their own dependencies at run time.
        link += ["-Wl,--allow-shlib-undefined", *(f"-Wl,-rpath,{folder}" for folder in folders)]
        return [f"-DCOMPARE_{name}_INCLUDE={';'.join(include)}", f"-DCOMPARE_{name}_LINK={';'.join(link)}"]


def find_mpi(name: str, prefix: Path | None) -> Mpi | None:
    """`name` is "openmpi", "mpich" or "intelmpi"."""
    if prefix:
        return Mpi.at(prefix)
    if name == "intelmpi":
        if folder := call_script("python_environment", name, "impi-rt", "impi-devel"):
            return Mpi.at(Path(folder))
        say("Cannot get Intel MPI from PyPI, and --intelmpi is not given; leaving it out")
        return None
    if folder := call_script("conda_environment", name, f"{name}=5"):
        return Mpi.at(Path(folder))
    say(f"Cannot get {name} 5 from conda-forge (that takes micromamba), and --{name} is not given")
    if name == "mpich":
        say("Leaving MPICH out")
        return None
    say("Using the system's Open MPI, which may be older")
    call_script("install_packages", "libopenmpi-dev", "openmpi-bin")
    wrapper = shutil.which("mpicc.openmpi")
    launcher = shutil.which("mpiexec.openmpi")
    if not (wrapper and launcher):
        raise ComparisonError("there is no Open MPI; give its folder with --openmpi")
    return Mpi(Path(wrapper), Path(launcher))


def build(programs: set[str], mpis: dict[str, Mpi]) -> None:
    settings = [setting for name, mpi in mpis.items() for setting in mpi.cmake_settings(name)]
    targets = ["bin/collectives", *(f"compare_{program}" for program in sorted(programs))]
    if call_script("build_programs", *settings, *targets) is None:
        raise ComparisonError("the build failed")


def draw(results: Path) -> bool:
    """Draws with this Python's matplotlib if it has one, and otherwise with one of a cached environment."""
    python = sys.executable
    if subprocess.run([python, "-c", "import matplotlib"], capture_output=True, check=False).returncode != 0:
        folder = call_script("python_environment", "plot", "matplotlib")
        if folder is None:
            return False
        python = f"{folder}/bin/python"
    command = [python, "-m", "comparison.plot", str(results)]
    return (
        subprocess.run(command, env=os.environ | {"PYTHONPATH": str(ROOT / "bench")}, check=False).returncode
        == 0
    )
