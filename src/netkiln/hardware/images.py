"""Memory images for `$readmemh`. Name them `.mem`, which is what Vivado looks for."""

import numpy as np

from netkiln.hardware.packing import pack
from netkiln.ir import Array
from netkiln.ir.dims import ceil_div

_DIGITS = np.frombuffer(b"0123456789abcdef", np.uint8)


def hex_words(values: Array, bits: int, bipolar: bool = False) -> str:
    """A line for each word of `values[words, lanes]`, with lane 0 in the lowest `bits`."""
    values = values[:, None] if values.ndim == 1 else values
    data = pack(values, bits, bipolar)
    digits = ceil_div(values.shape[1] * bits, 4)
    nibbles = np.stack([data & 15, data >> 4], -1).reshape(len(data), 2 * data.shape[1])
    lines = np.full((len(data), digits + 1), ord("\n"), np.uint8)
    lines[:, :-1] = _DIGITS[nibbles[:, digits - 1 :: -1]]
    return lines.tobytes().decode()
