"""Runs check_skips.py on the reports of a real ctest, and the scripts' `skip`."""

import os
import subprocess
import sys
import tempfile
import unittest
from pathlib import Path

HERE = Path(__file__).resolve().parent
EXPECTED = """skip = [
  { tests = 'Gpu/', says = 'no GPU' },
  { tests = 'Heap', says = 'sanitizer', preset = 'asan' },
  { tests = 'Data', says = 'no data', unless = 'DATA_FOLDER' },
  { tests = 'python', says = 'test_one.*no GPU' },
]"""
PYTHON_TESTS = """import unittest
class Tests(unittest.TestCase):
    def test_one(self): self.skipTest("no GPU")
    def test_two(self): self.skipTest("no GPU")
    def test_three(self): print("loud " * 1000, flush=True)
unittest.main()
"""


def skipping(name: str, reason: str) -> str:
    return f"""add_test({name} sh -c "echo {reason}; exit 77")
               set_tests_properties({name} PROPERTIES SKIP_RETURN_CODE 77)\n"""


def python(arguments: str) -> str:
    return f'add_test(python "{sys.executable}" tests.py {arguments})\n'


class Reports(unittest.TestCase):
    def check(self, tests: str, unexpected: str = "", preset: str = "release", **variables: str) -> None:
        """The check must pass, or else fail and print `unexpected`."""
        with tempfile.TemporaryDirectory() as name:
            folder = Path(name)
            (folder / "CTestTestfile.cmake").write_text(tests)
            (folder / "tests.py").write_text(PYTHON_TESTS)
            (folder / "list").write_text(EXPECTED)
            subprocess.run(["ctest", "--quiet", "--output-junit", "report"], cwd=folder, check=True)
            command = [
                sys.executable,
                f"{HERE}/check_skips.py",
                "report",
                "--expected=list",
                "--preset",
                preset,
            ]
            result = subprocess.run(
                command, cwd=folder, env=os.environ | variables, capture_output=True, text=True, check=False
            )
        self.assertEqual(result.returncode, 1 if unexpected else 0, result)
        self.assertIn(unexpected or " 0 unexpected", result.stdout + result.stderr)

    def test_name_and_reason_must_both_fit(self) -> None:
        self.check("add_test(Plain true)\n" + skipping("Gpu/A", "no GPU"))
        self.check(skipping("Gpu/A", "no NCCL"), "Gpu/A:\n    no NCCL")
        self.check(
            skipping("Gpu/A", "no GPU") + skipping("NotGpu/A", "no GPU"), "1 expected and 1 unexpected"
        )

    def test_an_entry_can_hold_for_one_preset(self) -> None:
        self.check(skipping("Heap", "sanitizer"), preset="asan")
        self.check(skipping("Heap", "sanitizer"), "in Heap")

    def test_an_entry_can_end_with_a_variable(self) -> None:
        self.check(skipping("Data", "no data"))
        self.check(skipping("Data", "no data"), "in Data", DATA_FOLDER="/data")

    def test_a_disabled_test_is_a_skip(self) -> None:
        self.check(
            "add_test(On true)\nadd_test(Off true)\nset_tests_properties(Off PROPERTIES DISABLED 1)", "Off"
        )

    def test_skips_inside_a_passing_test_count(self) -> None:
        self.check('add_test(Whole echo "[  SKIPPED ] Suite.Test")', "in Whole")
        self.check(python("-v Tests.test_one"))
        self.check(python("-v Tests.test_one Tests.test_two"), "test_two")
        self.check(python("Tests.test_one"), "-v shows which")

    def test_an_incomplete_report_proves_nothing(self) -> None:
        self.check(python("Tests.test_three Tests.test_two"), "ctest cut the output")
        self.check("", "has no tests")


class Scripts(unittest.TestCase):
    def test_a_skipped_step_fails_only_on_request(self) -> None:
        for strict, status in (("", 0), ("1", 1)):
            result = subprocess.run(
                ["bash", "-c", 'source "$0"; skip "a step"; true', HERE.parent / "scripts/lib/common.sh"],
                env=os.environ | {"SKIPPED_STEPS_FAIL": strict},
                capture_output=True,
                text=True,
                check=False,
            )
            self.assertEqual(result.returncode, status)
            self.assertIn("Skipping a step", result.stderr)


if __name__ == "__main__":
    unittest.main()
