"""Copies the shared libraries that the wheel's binaries need into it, with their licences.

The dynamic linker loads one library for each soname, so each copy gets a soname of its own. Otherwise
PyTorch or Python might be given our OpenSSL, or we theirs.
"""

import argparse
import re
import shutil
import subprocess
import sys
from pathlib import Path

# What every machine with PyTorch has.
PROVIDED = re.compile(r"ld-linux|lib(c|dl|m|pthread|rt|gcc_s|stdc\+\+|c10|torch_cpu)\.so")


def output(*command: str | Path) -> str:
    return subprocess.check_output(command, text=True)


def private_name(soname: str) -> str:
    return "libcollectives-" + soname.removeprefix("lib")


def bundle(original: Path, copy: Path, folder: Path, patchelf: Path) -> set[Path]:
    """Has `copy` use copies in `folder` of the libraries that `original` uses. Returns those it added."""
    paths = dict(re.findall(r"(\S+) => (.+) \(0x", output("ldd", original)))
    added = set()
    for soname in output(patchelf, "--print-needed", original).split():
        if PROVIDED.match(soname):
            continue
        library, private = Path(paths[soname]).resolve(), folder / private_name(soname)
        output(patchelf, "--replace-needed", soname, private.name, copy)
        if not private.exists():
            shutil.copyfile(library, private)
            output(patchelf, "--set-soname", private.name, private)
            output(patchelf, "--set-rpath", "$ORIGIN", private)
            added |= {library} | bundle(library, private, folder, patchelf)
    return added


def debian_package(file: Path) -> str | None:
    if not shutil.which("dpkg-query"):
        return None
    # dpkg may know a file of /usr/lib by its path in /lib, which is the same folder.
    command = ["dpkg-query", "--search", str(file), str(file).removeprefix("/usr")]
    owners = subprocess.run(command, capture_output=True, text=True, check=False).stdout
    return owners.partition(":")[0] or None


def copy_license(file: Path, folder: Path) -> None:
    package = debian_package(file)
    notice = Path(f"/usr/share/doc/{package}/copyright")
    if package is None or not notice.exists():
        warning = f"No Debian package gave the licence of {file}. Add it before you pass this wheel on.\n"
        sys.stderr.write(warning)
        with (folder / "MISSING.txt").open("a") as missing:
            missing.write(warning)
        return
    shutil.copyfile(notice, folder / f"{package}.txt")
    # Debian's notices only refer to the texts of the common licences.
    for common in Path("/usr/share/common-licenses").iterdir():
        if re.search(re.escape(str(common)).encode() + rb"(?![\w-])", notice.read_bytes()):
            shutil.copyfile(common, folder / f"{common.name}.txt")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--patchelf", type=Path, required=True)
    parser.add_argument("--binary", type=Path, nargs=2, action="append", metavar=("BUILT", "INSTALLED"))
    parser.add_argument("--libraries", type=Path, required=True, help="the folder for the copies")
    parser.add_argument("--licenses", type=Path, required=True, help="the folder for the licences")
    parser.add_argument("--headers", type=Path, nargs="+", help="files of the projects that are compiled in")
    args = parser.parse_args()

    args.libraries.mkdir()
    args.licenses.mkdir()
    files = set(args.headers)
    for built, installed in args.binary:
        files |= bundle(built, installed, args.libraries, args.patchelf)
    for file in sorted(files):
        copy_license(file, args.licenses)


if __name__ == "__main__":
    main()
