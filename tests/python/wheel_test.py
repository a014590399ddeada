"""Tests the installed wheel in a root that has only Python, PyTorch, libc and libstdc++.

scripts/test-python runs this, with the Python that it installed the wheel for.
"""

import functools
import importlib.util
import os
import re
import subprocess
import sys
import sysconfig
import unittest
from pathlib import Path

BUILD = Path(os.environ["COLLECTIVES_WHEEL_BUILD"])
JOB = Path(__file__).with_name("wheel_job.py").resolve()
COMMAND = Path(sysconfig.get_path("scripts"), "collectives")
PACKAGE = Path(sysconfig.get_path("platlib"), "collectives")
MODULE = "_c10d" + sysconfig.get_config_var("EXT_SUFFIX")


def output(*command: str | Path) -> str:
    return subprocess.check_output(command, text=True)


@functools.cache
def bare_files() -> set[str]:
    runtime = output("dpkg-query", "--listfiles", "libc6", "libstdc++6", "libgcc-s1").split()
    files = {name for name in runtime if ".so" in name and "/gconv/" not in name}
    torch = importlib.util.find_spec("torch")
    assert torch is not None and torch.origin is not None
    folders = {sys.prefix, sysconfig.get_path("stdlib"), str(Path(torch.origin).parents[1])}
    if Path(sys.base_prefix, "conda-meta").exists():
        return files | folders | {sys.base_prefix}
    # Any other Python takes libraries from the system.
    extensions = Path(sysconfig.get_config_var("DESTSHARED")).glob("*.so")
    files |= set(re.findall(r"=> (/\S+)", output("ldd", sys.executable, *extensions)))
    interpreter = Path(sys.executable)
    while interpreter.is_relative_to(sys.prefix):
        interpreter = interpreter.parent / interpreter.readlink()
    return files | folders | {str(interpreter)}


def run_bare(*command: str | Path, setup: tuple[str | Path, ...] = ()) -> subprocess.CompletedProcess[str]:
    """The root has a network of its own, with only loopback. `setup` is more arguments for bubblewrap."""
    root = ["--proc", "/proc", "--dev", "/dev", "--tmpfs", "/tmp", "--clearenv", "--setenv", "HOME", "/tmp"]
    for path in sorted({*bare_files(), str(JOB)}):
        root += ["--ro-bind", path, path]
    return subprocess.run(
        ["bwrap", "--unshare-net", "--unshare-pid", "--die-with-parent", *root, *setup, *command],
        capture_output=True,
        text=True,
        timeout=120,
        check=False,
    )


class BareRoot(unittest.TestCase):
    def succeeds(self, *command: str | Path, setup: tuple[str | Path, ...] = ()) -> str:
        result = run_bare(*command, setup=setup)
        self.assertEqual(result.returncode, 0, result.stdout + result.stderr)
        return result.stdout

    def test_a_job_runs_across_hosts(self) -> None:
        lines = self.succeeds(COMMAND, "run", "-n", "3", "--", sys.executable, JOB).splitlines()
        self.assertEqual(sorted(lines), [f"rank {rank} got [6.0] over tcp" for rank in range(3)])

    def test_the_module_does_not_load_without_the_wheels_libraries(self) -> None:
        unbundled = ("--ro-bind", BUILD / "python/collectives" / MODULE, PACKAGE / MODULE)
        result = run_bare(sys.executable, "-c", "import collectives.torch", setup=unbundled)
        self.assertRegex(result.stderr, r"cannot load its extension module: lib(fmt|hwy|isal)\S* cannot open")

    def test_the_doctor_explains_the_backends_that_need_more(self) -> None:
        report = self.succeeds(COMMAND, "run", "-n", "2", "--", COMMAND, "doctor")
        for backend in ("shm", "tcp"):
            self.assertRegex(report, f"{backend} +ok, all ranks reach each other")
        self.assertRegex(report, "gloo +unusable: .*libgloo")
        self.assertRegex(report, "fabric +unusable: .*libfabric")

    def test_the_other_subcommands_say_where_to_get_them(self) -> None:
        for words in (["generate", "--model", "gpt2"], ["analyze", "trace.json"], ["plan", "--help"]):
            result = run_bare(COMMAND, *words)
            self.assertEqual(result.returncode, 1)
            self.assertRegex(result.stderr, f"has no `{words[0]}`.*docs/install.md")


class Contents(unittest.TestCase):
    def test_our_libraries_and_the_others_keep_apart(self) -> None:
        """The dynamic linker's log shows which library each symbol was bound to."""
        log = subprocess.run(
            [sys.executable, "-c", "import hashlib, collectives.torch, ssl"],
            env=os.environ | {"LD_DEBUG": "bindings"},
            capture_output=True,
            text=True,
            check=True,
        ).stderr
        bindings = set(re.findall(r"binding file (\S+) \[\d+\] to (\S+) ", log))
        ours = {pair for pair in bindings if pair[0].startswith(str(PACKAGE))}
        self.assertEqual({pair for pair in bindings - ours if pair[1].startswith(str(PACKAGE))}, set())
        used = {Path(provider).name.partition(".so")[0] for _, provider in ours}
        for name in ("crypto", "fmt", "hwy", "isal", "ssl"):
            self.assertIn(f"libcollectives-{name}", used)
            self.assertNotIn(f"lib{name}", used)

    def test_others_code_comes_with_its_licence(self) -> None:
        licenses = [path.name for path in (PACKAGE / "licenses").iterdir()]
        bundled = re.findall(r"libcollectives-(\w+)", " ".join(map(str, (PACKAGE / "lib").iterdir())))
        # OpenSSL's two libraries are one package.
        for name in {*bundled, "boost", "cli11", "nlohmann", "Apache-2.0"} - {"crypto"}:
            self.assertTrue(any(name in file for file in licenses), f"none of {licenses} is for {name}")
        self.assertNotIn("MISSING.txt", licenses)


if __name__ == "__main__":
    unittest.main()
