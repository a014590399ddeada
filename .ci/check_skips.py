"""Fails if ctest's JUnit report has a skip that the list of expected skips lacks."""

import argparse
import os
import re
import sys
import tomllib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from xml.etree import ElementTree


@dataclass(frozen=True)
class Skip:
    test: str
    reason: str


@dataclass(frozen=True)
class Expected:
    tests: str
    says: str
    preset: str | None = None
    unless: str | None = None

    def allows(self, skip: Skip, preset: str) -> bool:
        return (
            re.match(self.tests, skip.test) is not None
            and re.search(self.says, skip.reason) is not None
            and self.preset in (None, preset)
            and (self.unless is None or self.unless not in os.environ)
        )


def unittest_reasons(output: str) -> list[str]:
    """A Python file is one test to ctest, which passes however many of the file's own tests skip."""
    total = sum(map(int, re.findall(r"^(?:OK|FAILED) \(.*\bskipped=(\d+)", output, re.MULTILINE)))
    reasons = re.findall(r"^.*\bskipped ['\"].*$", output, re.MULTILINE) if total else []
    return reasons + ["unittest skipped a test; -v shows which"] * (total - len(reasons))


def skips_in(cases: list[ElementTree.Element]) -> Iterator[Skip]:
    for case in cases:
        name, output = case.attrib["name"], case.findtext("system-out", "")
        if case.attrib["status"] not in ("run", "fail") or "[  SKIPPED ]" in output:
            yield Skip(name, output.strip())
        elif "part of the test output was removed" in output or "rest of the test output was" in output:
            yield Skip(name, "ctest cut the output, which may have told of a skip")
        else:
            yield from (Skip(name, reason) for reason in unittest_reasons(output))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("report", type=Path, help="what ctest --output-junit wrote")
    parser.add_argument("--preset", required=True, help="the preset that was tested")
    parser.add_argument("--expected", type=Path, default=Path(__file__).with_name("expected_skips.toml"))
    args = parser.parse_args()

    expected = [Expected(**entry) for entry in tomllib.loads(args.expected.read_text())["skip"]]
    cases = ElementTree.parse(args.report).findall("testcase")
    if not cases:
        sys.exit(f"{args.report} has no tests")
    skips = list(skips_in(cases))
    unexpected = [skip for skip in skips if not any(entry.allows(skip, args.preset) for entry in expected)]
    for skip in unexpected:
        print(f"Unexpected skip in {skip.test}:", *skip.reason.splitlines(), sep="\n    ")
    print(f"{len(skips) - len(unexpected)} expected and {len(unexpected)} unexpected skips")
    if unexpected:
        print(f"Make those tests run, or add them with a reason to {args.expected}")
    return 1 if unexpected else 0


if __name__ == "__main__":
    sys.exit(main())
