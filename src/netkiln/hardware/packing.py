"""Tensors as bytes for hardware. A build's driver carries this file, so it imports only NumPy.

Element 0 is in the lowest bits, a beat is padded to whole bytes, and bipolar -1 and +1 are 0 and 1.
"""

from __future__ import annotations

from dataclasses import dataclass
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


@dataclass(frozen=True)
class Place:
    """An array in the accelerator's DRAM, as `[rows, columns, channels]` of the type `stored`.

    Each plane holds `depth` channels of every pixel. Sizes and `offset` are in bytes.
    """

    name: str
    shape: list[int]
    dtype: str
    stored: str
    offset: int
    rows: int
    columns: int
    channels: int
    depth: int
    row_bytes: int
    plane_bytes: int

    @property
    def planes(self) -> int:
        return len(range(0, self.channels, self.depth))

    @property
    def nbytes(self) -> int:
        return self.planes * self.plane_bytes

    def pack(self, samples: np.ndarray[Any, Any]) -> np.ndarray[Any, Any]:
        """The bytes of each sample."""
        data = np.zeros((len(samples), self.nbytes), np.uint8)
        image = samples.reshape(-1, self.rows, self.columns, self.channels)
        image = np.pad(image, [(0, 0)] * 3 + [(0, -self.channels % self.depth)])
        pixels = self._pixels(data)
        pixels[...] = image.reshape(pixels.shape)
        return data

    def unpack(self, data: np.ndarray[Any, Any]) -> np.ndarray[Any, Any]:
        pixels = self._pixels(np.ascontiguousarray(data))
        image = pixels.reshape(*pixels.shape[:3], -1)[..., : self.channels]
        return image.astype(self.dtype).reshape(len(data), *self.shape)

    def _pixels(self, data: np.ndarray[Any, Any]) -> np.ndarray[Any, Any]:
        """A view of the bytes as `[samples, rows, columns, planes, depth]`."""
        size = np.dtype(self.stored).itemsize
        shape = (len(data), self.rows, self.columns, self.planes, self.depth)
        strides = (self.nbytes, self.row_bytes, self.depth * size, self.plane_bytes, size)
        return np.ndarray(shape, self.stored, data, 0, strides)
