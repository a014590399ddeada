"""Checks each quantised format against gguf on the same bytes. Usage: check_quantized.py BUILD_FOLDER"""

import subprocess
import sys
from pathlib import Path

import gguf
import numpy as np

FORMATS = ("Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0", "Q4_K", "Q5_K", "Q6_K")
OUTPUTS, INPUTS = 45, 512


def random_rows(kind, random):
    """Any bytes at all, but for those whose scales are not finite."""
    weights, size = gguf.GGML_QUANT_SIZES[kind]
    needed = OUTPUTS * INPUTS // weights
    blocks = random.integers(0, 256, (2 * needed, size), dtype=np.uint8)
    with np.errstate(invalid="ignore"):
        finite = np.isfinite(gguf.dequantize(blocks, kind)).all(axis=1)
    return blocks[finite][:needed].reshape(OUTPUTS, -1)


def main():
    program = Path(sys.argv[1]) / "tests/bin/expand_blocks"
    random = np.random.default_rng(0)
    for name in FORMATS:
        kind = gguf.GGMLQuantizationType[name]
        rows = random_rows(kind, random)
        expected = gguf.dequantize(rows, kind)
        output = subprocess.check_output([program, name, str(INPUTS)], input=rows.tobytes())
        expanded, multiplied = np.frombuffer(output, np.float32).reshape(2, -1)
        np.testing.assert_array_equal(expanded.reshape(OUTPUTS, INPUTS), expected, name)
        # A weight may be the small difference of two products, which are rounded apart.
        largest = np.abs(expected).reshape(OUTPUTS, -1, 32).max(axis=2).repeat(32, axis=1)
        assert (np.abs(multiplied.reshape(INPUTS, OUTPUTS).T - expected) <= 2e-6 * largest).all(), name
    print(f"{len(FORMATS)} quantised formats agree with gguf")


if __name__ == "__main__":
    main()
