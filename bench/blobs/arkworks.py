"""Prints, as JSON, the seconds that zksnake's arkworks takes for what blob_bench times.

Each is a call less the same conversions from and to Python with next to no arithmetic.
"""

import itertools
import json
import random
import time
from collections.abc import Callable

from zksnake._algebra import polynomial_bn254 as polynomials
from zksnake.ecc import EllipticCurve


def seconds_of(call: Callable[[], object]) -> float:
    start = time.perf_counter()
    _result = call()  # freeing it is not timed
    return time.perf_counter() - start


def main() -> None:
    curve = EllipticCurve("BN254")
    symbols = [random.randrange(curve.order) for _ in range(2**19)]
    # From coordinates, so that the call need not normalise them.
    points = [curve(point.x, point.y) for point in itertools.accumulate([curve.G1()] * 2**16)]
    scalars, zeros = symbols[: len(points)], [curve.order] * len(points)
    curve.multiexp(points, zeros)
    msm = seconds_of(lambda: curve.multiexp(points, scalars))
    msm -= seconds_of(lambda: curve.multiexp(points, zeros))
    polynomials.fft(symbols, len(symbols))
    transform = seconds_of(lambda: polynomials.fft(symbols, len(symbols)))
    transform -= seconds_of(lambda: polynomials.fft(symbols, 2))
    transform -= seconds_of(lambda: polynomials.get_all_root_of_unity(len(symbols)))
    print(json.dumps({"msm": msm, "transform": transform}))


main()
