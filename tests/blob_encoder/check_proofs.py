"""Verifies blob_encoder's output with zksnake's pairings. Usage: check_proofs.py PROGRAM [G1_FILE G2_FILE]

Without files it makes a setup of its own.
"""

import json
import os
import random
import subprocess
import sys
import tempfile
from pathlib import Path

from zksnake.ecc import EllipticCurve

CURVE = EllipticCurve("BN254")
R = CURVE.order


def decompress(data):
    """arkworks has the same bytes in reverse, with other tags."""
    tag = {2: 0x00, 3: 0x80, 1: 0x40}[data[0] >> 6]
    return CURVE.from_hex((bytes([data[0] & 0x3F | tag]) + data[1:])[::-1].hex())


def compress(point):
    data = bytes.fromhex(point.to_hex())[::-1]
    return bytes([data[0] & 0x3F | (0xC0 if data[0] & 0x80 else 0x80)]) + data[1:]


def read_setup(path, size):
    data = path.read_bytes()
    return [decompress(data[at : at + size]) for at in range(0, len(data), size)]


def numbers(data):
    return [int.from_bytes(data[at : at + 32], "big") for at in range(0, len(data), 32)]


def symbols_of(payload):
    pieces = [b"\0\0" + len(payload).to_bytes(4, "big")]
    pieces += [b"\0" + payload[at : at + 31] for at in range(0, len(payload), 31)]
    count = 1 << (len(pieces) - 1).bit_length()
    return numbers(b"".join(piece.ljust(32, b"\0") for piece in pieces).ljust(32 * count, b"\0"))


def coefficients_of(values):
    count = len(values)
    root = pow(5, -(R - 1) // count, R)
    return [
        sum(value * pow(root, i * j % count, R) for j, value in enumerate(values)) * pow(count, -1, R) % R
        for i in range(count)
    ]


def check_blob(report, frames, polynomial, length, g1, g2):
    commitment, length_commitment, length_proof = (
        decompress(bytes.fromhex(report[name]))
        for name in ("commitment", "length_commitment", "length_proof")
    )
    assert commitment == CURVE.multiexp(g1, polynomial)
    assert CURVE.pairing(commitment, g2[0]) == CURVE.pairing(g1[0], length_commitment)
    assert CURVE.pairing(g1[len(g2) - len(polynomial)], length_commitment) == CURVE.pairing(
        g1[0], length_proof
    )
    bits = len(frames).bit_length() - 1
    for index, frame in enumerate(frames):
        root = pow(5, (R - 1) // len(frames) * int(f"{index:0{bits}b}"[::-1], 2), R)
        rest = commitment - CURVE.multiexp(g1, numbers(frame[32:]))
        proved = CURVE.pairing(decompress(frame[:32]), g2[length] - g2[0] * root)
        assert proved == CURVE.pairing(rest, g2[0]), f"the proof of frame {index} is wrong"


def main(folder):
    program, *files = sys.argv[1:]
    chance = random.Random(0)
    g1_file, g2_file = map(Path, files) if files else (folder / "g1", folder / "g2")
    if not files:
        secret = chance.randrange(R)
        for file, generator in ((g1_file, CURVE.G1()), (g2_file, CURVE.G2())):
            file.write_bytes(b"".join(compress(generator * pow(secret, power, R)) for power in range(300)))
    g1, g2 = read_setup(g1_file, 32), read_setup(g2_file, 64)

    cases = [(200, 8, 2, "coefficients"), (7000, 128, 8, "coefficients"), (1500, 64, 1, "evaluations")]
    for size, count, length, form in cases:
        payload = chance.randbytes(size)
        (folder / "payload").write_bytes(payload)
        flags = f"--frames {count} --frame-length {length} --form {form} --json".split()
        command = [program, "encode", folder / "payload", "--g1", g1_file, "--g2", g2_file, *flags]
        printed = subprocess.check_output(
            [*command, "--output", folder / "frames"], env=os.environ | {"XDG_CACHE_HOME": str(folder)}
        )
        data, step = (folder / "frames").read_bytes(), 32 * (length + 1)
        assert len(data) == count * step
        frames = [data[at : at + step] for at in range(0, len(data), step)]
        polynomial = coefficients_of(symbols_of(payload)) if form == "evaluations" else symbols_of(payload)
        check_blob(json.loads(printed), frames, polynomial, length, g1, g2)
        print(f"{count} proofs of a payload of {size} bytes hold, as {form}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
