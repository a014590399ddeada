"""Tests what `pip install` says when something is missing, which a mount namespace hides.

scripts/test-python --all runs this, with a Python that has pip and PyTorch.
"""

import os
import subprocess
import sys
import sysconfig
import tempfile
import unittest
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]


def folders(*packages: str) -> list[str]:
    """Those in which the packages tell CMake about themselves."""
    files = subprocess.check_output(["dpkg-query", "--listfiles", *packages], text=True).split()
    return [str(Path(file).parent) for file in files if file.lower().endswith("config.cmake")]


class Refusals(unittest.TestCase):
    def refusal(self, *hidden: str, python: str = sys.executable, **environment: str) -> str:
        """What pip says, on one line. It must fail before it has compiled anything."""
        command = ["bwrap", "--dev-bind", "/", "/"]
        for path in hidden:
            command += ["--tmpfs", path] if Path(path).is_dir() else ["--ro-bind", "/dev/null", path]
        with tempfile.TemporaryDirectory() as build:
            result = subprocess.run(
                [*command, python, "-m", "pip", "install", ROOT],
                env=os.environ | environment | {"SKBUILD_BUILD_DIR": build},
                capture_output=True,
                text=True,
                timeout=60,
                check=False,
            )
            self.assertNotEqual(result.returncode, 0)
            self.assertFalse(Path(build, "build.ninja").exists())
        return " ".join((result.stdout + result.stderr).split())

    def test_one_line_names_all_that_is_missing_and_no_more(self) -> None:
        hidden = folders("libfmt-dev", "libhwy-dev")
        text = self.refusal(*hidden, "/usr/include/isa-l", "/usr/bin/patchelf", sysconfig.get_path("include"))
        self.assertIn("sudo apt-get install patchelf libfmt-dev libhwy-dev libisal-dev python3-dev Or", text)
        self.assertIn("conda install -c conda-forge patchelf fmt libhwy isa-l python &&", text)

    def test_without_a_compiler(self) -> None:
        text = self.refusal(CXX="absent++")
        self.assertRegex(text, r"found no absent\+\+\..* sudo apt-get install g\+\+ .*libssl-dev")

    def test_with_an_old_compiler(self) -> None:
        self.assertRegex(self.refusal(CXX="clang++-14"), "needs GCC 12 or Clang 16, or later, .* is Clang 14")

    def test_without_pytorch(self) -> None:
        with tempfile.TemporaryDirectory() as folder:
            subprocess.run([sys.executable, "-m", "venv", folder], check=True)
            text = self.refusal(python=f"{folder}/bin/python", VIRTUAL_ENV=folder, CONDA_PREFIX=folder)
        self.assertIn("Install PyTorch first", text)


if __name__ == "__main__":
    unittest.main()
