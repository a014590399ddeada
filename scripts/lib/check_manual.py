"""Checks the manual's links and anchors, the pages that source files name, and the tutorial's code."""

import re
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
CODE_BLOCK = re.compile(r"^```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)


def git(*arguments: str) -> list[str]:
    done = subprocess.run(["git", *arguments], cwd=ROOT, check=True, stdout=subprocess.PIPE, text=True)
    return done.stdout.splitlines()


def prose(page: Path) -> str:
    return CODE_BLOCK.sub("", page.read_text(encoding="utf-8"))


def anchors(page: Path) -> set[str]:
    """The page's headings, as GitHub spells them in a link."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def broken_links() -> Iterator[str]:
    for name in git("ls-files", "--cached", "--others", "--exclude-standard", "*.md"):
        page = ROOT / name
        for link in re.findall(r"\]\(([^):\s]+)\)", prose(page)):
            file, _, anchor = link.partition("#")
            target = page.parent / file if file else page
            if not target.exists():
                yield f"{name}: the link {link} leads to no file"
            elif anchor and anchor not in anchors(target):
                yield f"{name}: the link {link} leads to no heading"


def missing_pages() -> Iterator[str]:
    for line in git("grep", "--only-matching", "--extended-regexp", r"docs/[a-z_]+\.md"):
        name, page = line.split(":")
        if not (ROOT / page).exists():
            yield f"{name}: there is no {page}"


def untested_code() -> Iterator[str]:
    """The tutorial may show only code from examples/, which the tests run. Indentation may differ."""
    examples = [" ".join(file.read_text(encoding="utf-8").split()) for file in ROOT.glob("examples/*.cc")]
    for language, code in CODE_BLOCK.findall((ROOT / "docs/tutorial.md").read_text(encoding="utf-8")):
        if language == "cpp" and not any(" ".join(code.split()) in example for example in examples):
            yield f"docs/tutorial.md: no example has the code that starts with: {code.splitlines()[0]}"


if __name__ == "__main__":
    sys.exit("\n".join([*broken_links(), *missing_pages(), *untested_code()]) or None)
