"""The most float32 operations that a core can do in a second, to judge kernels by."""

import ctypes
import time
from pathlib import Path

from netkiln.runtime import toolchain
from netkiln.targets.cpu import isa

_ROUNDS = 200_000
_TRIES = 15


def flops(name: str) -> float:
    """Measured, in the vectors of that instruction set, or else this processor's own."""
    chosen = isa.find(name if name in isa.runnable() else "native")
    # The compiler finds 128-bit vectors in plain C by itself.
    sizes = (f"-DLANES={max(chosen.lanes, 4)}", f"-DCHAINS={chosen.registers * 3 // 4}")
    folder = Path(__file__).with_name("c")
    library = toolchain.shared_library(folder, ["peak.c"], (*chosen.flags, *sizes))
    work = ctypes.CDLL(str(library)).nk_multiply_add
    work.restype, sums = ctypes.c_double, (ctypes.c_float * 16)()

    def rate() -> float:
        start = time.perf_counter()
        done = work(ctypes.c_int64(_ROUNDS), ctypes.c_float(0.5), sums)
        return float(done) / (time.perf_counter() - start)

    return max(rate() for _ in range(_TRIES))
