"""Where an input or an output lies in DRAM, and the way there and back."""

from dataclasses import dataclass

import numpy as np

from netkiln.ir import Array
from netkiln.ir.dims import ceil_div


@dataclass(frozen=True)
class Place:
    """An array of `shape` and `dtype`, seen as `[rows, columns, channels]` of the type `stored`.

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
        return ceil_div(self.channels, self.depth)

    @property
    def nbytes(self) -> int:
        return self.planes * self.plane_bytes

    def pack(self, samples: Array) -> Array:
        """The bytes of each sample."""
        data = np.zeros((len(samples), self.nbytes), np.uint8)
        image = samples.reshape(-1, self.rows, self.columns, self.channels)
        image = np.pad(image, [(0, 0)] * 3 + [(0, -self.channels % self.depth)])
        pixels = self._pixels(data)
        pixels[...] = image.reshape(pixels.shape)
        return data

    def unpack(self, data: Array) -> Array:
        pixels = self._pixels(np.ascontiguousarray(data))
        image = pixels.reshape(*pixels.shape[:3], -1)[..., : self.channels]
        return image.astype(self.dtype).reshape(len(data), *self.shape)

    def _pixels(self, data: Array) -> Array:
        """A view of the bytes as `[samples, rows, columns, planes, depth]`."""
        size = np.dtype(self.stored).itemsize
        shape = (len(data), self.rows, self.columns, self.planes, self.depth)
        strides = (self.nbytes, self.row_bytes, self.depth * size, self.plane_bytes, size)
        return np.ndarray(shape, self.stored, data, 0, strides)
