"""Integers as the bytes of stream beats. A build's driver carries this file: NumPy is all it needs.

Element 0 is in the lowest bits, a beat is padded to whole bytes, and bipolar -1 and +1 are 0 and 1.
"""

from __future__ import annotations

from typing import Any

import numpy as np


def pack(values: Any, bits: int, bipolar: bool = False) -> np.ndarray[Any, Any]:
    """Integers `[..., lanes]` as uint8 `[..., bytes]`, in two's complement."""
    codes = np.asarray(values) > 0 if bipolar else np.asarray(values)
    size = _container(bits)
    raw = np.ascontiguousarray(codes.astype(f"<u{size}")).view(np.uint8)
    if bits == 8 * size:
        return raw
    spread = np.unpackbits(raw.reshape(*codes.shape, size), -1, bits, "little")
    return np.packbits(spread.reshape(*codes.shape[:-1], codes.shape[-1] * bits), -1, "little")


def unpack(
    data: Any, lanes: int, bits: int, signed: bool = False, bipolar: bool = False
) -> np.ndarray[Any, Any]:
    """The inverse of `pack`: uint8 `[..., bytes]` as int64 `[..., lanes]`."""
    spread = np.unpackbits(data, -1, lanes * bits, "little").reshape(*data.shape[:-1], lanes, bits)
    raw = np.zeros((*spread.shape[:-1], _container(bits)), np.uint8)
    raw[..., : (bits + 7) // 8] = np.packbits(spread, -1, "little")
    codes = raw.view(f"<u{raw.shape[-1]}")[..., 0].astype(np.int64)
    if bipolar:
        return 2 * codes - 1
    return codes << (64 - bits) >> (64 - bits) if signed else codes


def _container(bits: int) -> int:
    return next(size for size in (1, 2, 4, 8) if bits <= 8 * size)
