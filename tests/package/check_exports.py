"""Compares what the installed libraries export with what Clang finds declared in the installed headers."""

import json
import re
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

FUNCTIONS = {"FunctionDecl", "CXXMethodDecl", "CXXConstructorDecl", "CXXDestructorDecl", "CXXConversionDecl"}
SCOPES = {"NamespaceDecl", "CXXRecordDecl", "FriendDecl"}
INTERNAL = "collectives::detail::"


def output_of(*command: str | Path, text: str = "") -> str:
    return subprocess.run(command, input=text, stdout=subprocess.PIPE, text=True, check=True).stdout


def demangled(names: list[str]) -> list[str]:
    """The variants of a constructor or a destructor come out alike."""
    return output_of("c++filt", text="\n".join(names)).splitlines()


def without_a_body(node: dict[str, Any]) -> Iterator[str]:
    inner = node.get("inner", [])
    if node["kind"] in SCOPES:
        for child in inner:
            yield from without_a_body(child)
    elif node["kind"] in FUNCTIONS:
        has_body = any(child.get("kind") == "CompoundStmt" for child in inner)
        if not has_body and not node.keys() & {
            "isImplicit",
            "explicitlyDefaulted",
            "explicitlyDeleted",
            "pure",
        }:
            yield node["mangledName"]


def declared(include: Path) -> set[str]:
    source = "".join(f"#include <collectives/{header.name}>\n" for header in include.glob("collectives/*.h"))
    dump = ["-Xclang", "-ast-dump=json", "-Xclang", "-ast-dump-filter=collectives"]
    text = output_of(
        "clang++-19", "-std=c++20", "-I", include, "-fsyntax-only", *dump, "-xc++", "-", text=source
    )
    namespaces = json.loads("[" + text.replace("\n}\n{", "\n},\n{") + "]")
    names = demangled([name for namespace in namespaces for name in without_a_body(namespace)])
    # Only the library can call what takes an internal type.
    return {name for name in names if INTERNAL not in name}


def symbols(library: Path, which: str) -> list[tuple[str, str]]:
    """Names with their versions, apart from the versions' own entries."""
    lines = output_of("nm", "--dynamic", which, library).splitlines()
    parts = [re.split("@+", line.split()[-1] + "@") for line in lines if " A " not in line]
    return list(zip(demangled([part[0] for part in parts]), [part[1] for part in parts], strict=True))


def problems(include: Path, folder: Path) -> Iterator[str]:
    libraries = sorted(folder.glob("libcollectives*.so"))
    defined = {library: symbols(library, "--defined-only") for library in libraries}
    public = declared(include)
    if "collectives::version()" not in public:
        yield "the headers' declarations were not read"

    for library in libraries:
        if not re.search(rf"SONAME +{re.escape(library.name)}\.\d", output_of("objdump", "-p", library)):
            yield f"{library.name} has no version in its soname"
        for name, version in defined[library]:
            describes_type = re.fullmatch(r"(typeinfo|typeinfo name|vtable) for collectives::[\w:]+", name)
            is_public = name in public or (
                describes_type is not None and not re.search(r"::(detail|test)::", name)
            )
            if not is_public or not re.fullmatch(r"COLLECTIVES_[\d.]+", version):
                yield f"{library.name} exports {name} ({version or 'no version'}), which no header declares"
        for name, _ in symbols(library, "--undefined-only"):
            if name.startswith("collectives::") and name not in public:
                yield f"{library.name} needs {name}, which no header declares"

    exported = {name for library in libraries for name, _ in defined[library]}
    for name in sorted(public - exported):
        yield f"no library exports {name}"


if __name__ == "__main__":
    found = list(problems(Path(sys.argv[1]), Path(sys.argv[2])))
    sys.exit("\n".join(found) or 0)
