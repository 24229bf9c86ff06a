"""The Cook-Toom transforms behind Winograd's convolution, along one axis.

`outputs` results of a filter with `taps` weights take `outputs + taps - 1` multiplies: inputs and
weights are taken to that many points, multiplied there, and the products taken back. This module
has the weights' side, and `c/kernels/winograd.h` the rest.
"""

from dataclasses import dataclass
from math import prod

import numpy as np

from netkiln.ir import Array

#: Six points near 1 err several times less than the usual 1 and 2, and seven would err too much.
MAX_POINTS = 6
#: The pairs of opposite points, by their number. Opposite points share their sums.
_PAIRS = ((), (1.0, -1.0), (0.625, -0.625, 1.5, -1.5))


@dataclass(frozen=True)
class Transform:
    outputs: int
    taps: int

    @property
    def points(self) -> int:
        """The pairs, then 0 if the count is even, then infinity."""
        return self.outputs + self.taps - 1

    @property
    def pairs(self) -> int:
        return (self.points - 1) // 2

    @property
    def _finite(self) -> Array:
        return np.array([*_PAIRS[self.pairs], 0.0][: self.points - 1])

    @property
    def tilts(self) -> Array:
        """A filter goes to the points in three steps. First each tap is multiplied by its tilt,
        which leaves nothing but additions for the first two points."""
        return np.asarray((self._finite[0] if self.pairs else 1.0) ** np.arange(self.taps))

    @property
    def scales(self) -> Array:
        """The second step sums the taps for each point. The third multiplies by these."""
        gaps = [prod(p - q for q in self._finite if q != p) for p in self._finite]
        return np.array([1 / gap for gap in (*gaps, self.tilts[-1])])

    def from_tilted(self) -> Array:
        """The last two steps as one matrix."""
        powers = self._finite[:, None] ** np.arange(self.taps) / self.tilts
        return np.asarray(self.scales[:, None] * np.vstack([powers, np.eye(self.taps)[-1]]))

    def weights(self) -> Array:
        """All three steps as one matrix."""
        return np.asarray(self.from_tilted() * self.tilts)

    @property
    def operations(self) -> tuple[int, int, int]:
        """The vector operations for a line of inputs, of products, and of a filter's taps."""
        rest = (0, 1, 2 * self.outputs - 1)[self.pairs] + (self.points % 2 == 0)
        return self.pairs * self.points, 2 * self.pairs + rest, self.pairs * self.taps
