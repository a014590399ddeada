"""Two ranks use the shared library on NumPy arrays, with nothing but ctypes.

Usage: ctypes_test.py LIBRARY
"""

import ctypes
import sys
from ctypes import POINTER, byref, c_char_p, c_int, c_size_t, c_void_p

import numpy as np

TYPES = {"int64": 4, "float16": 6, "float32": 8}
SUM, AVG = 0, 4
CONTRACT_VIOLATION = 2


class Buffer(ctypes.Structure):
    _fields_ = (("data", c_void_p), ("count", c_size_t), ("type", c_int), ("device", c_int))


def view(array: np.ndarray) -> Buffer:
    return Buffer(array.ctypes.data, array.size, TYPES[array.dtype.name])


def main() -> None:
    library = ctypes.CDLL(sys.argv[1])
    library.collectives_error_message.restype = c_char_p
    library.collectives_error_culprits.restype = POINTER(c_int)

    def call(name: str, *arguments: object) -> None:
        assert getattr(library, f"collectives_{name}")(*arguments) == 0, library.collectives_error_message()

    world = c_void_p()
    call("init", None, byref(world))
    rank = library.collectives_rank(world)

    for dtype in TYPES:
        values = np.arange(1000).astype(dtype).reshape(10, 100) % 100 * (2 * rank + 1)
        call("all_reduce", world, view(values), view(values), AVG, None)
        np.testing.assert_array_equal(values.ravel(), np.arange(1000) % 100 * 2)

    mine = np.full(rank + 1, rank + 0.5, np.float32)
    everyone = np.empty(3, np.float32)
    counts = np.array([1, 2], np.uintp)
    call("all_gather", world, view(mine), view(everyone), c_void_p(counts.ctypes.data), None)
    np.testing.assert_array_equal(everyone, [0.5, 1.5, 1.5])

    message = np.array([rank], np.int64)
    sender = c_int(-1)
    call("send", world, view(message), 1 - rank, 3, None)
    call("recv_any", world, view(message), byref(sender), 3, None)
    assert message[0] == sender.value == 1 - rank

    assert library.collectives_all_reduce(world, view(mine), view(mine), SUM, None) == CONTRACT_VIOLATION
    assert b"disagree on the count" in library.collectives_error_message()
    count = c_size_t(9)
    library.collectives_error_culprits(byref(count))
    assert count.value == 0  # two ranks tie
    library.collectives_group_free(world)


if __name__ == "__main__":
    main()
