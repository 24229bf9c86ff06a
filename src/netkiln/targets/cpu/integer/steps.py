"""What happens to a tile's sums while they are in vectors: pooling, requantising, thresholds."""

from dataclasses import dataclass, field, replace
from typing import Literal

import numpy as np

from netkiln.ir import Array, DType, Node, Range
from netkiln.ir.dims import ceil_div
from netkiln.ir.types import FLOAT32, INT32, INT64
from netkiln.ops import Constant, Threshold
from netkiln.targets.cpu.integer.dots import Planes
from netkiln.targets.cpu.integer.scaling import LOW_BITS, SAFE, Residual, Scaling

_WHOLE = Range.of_type(INT32)


@dataclass(frozen=True)
class Step:
    """A function of `c/kernels/integer.h`. It takes `constants`, and the rows from `row` on of a
    table that has a column for each channel."""

    name: Literal["flip", "affine", "clamp", "requantize", "add_residual", "store_plane"]
    row: int | None
    constants: tuple[int, ...] = ()

    def evaluate(self, sums: Array, table: Array, skip: Array | int = 0) -> Array:
        rows = table[self.row :]
        match self.name, self.constants:
            case "flip", _:
                return np.asarray(sums ^ rows[0])
            case "affine", (scale,):
                return np.asarray(sums * scale + rows[0])
            case "clamp", (low, high):
                return np.clip(sums, low, high)
            case "store_plane", (flips,):
                return np.asarray((sums ^ rows[1] if flips else sums) > rows[0])
            case "requantize", _:
                gain, rest = rows[:2].view(FLOAT32).astype(np.float64)
                total = sums.astype(FLOAT32) * gain + rest
                result, dropped = np.floor(total).astype(INT64) + rows[2], total % 1
            case _:
                low, high = (row.view(np.int16).reshape(-1, 2).T.astype(INT64) for row in rows[:2])
                (m, n), bias = (
                    low + (high << LOW_BITS),
                    rows[2] + (rows[3].astype(INT64) << LOW_BITS),
                )
                result, dropped = np.divmod(
                    sums * m + skip * n + bias, 1 << rows[4].astype(INT64) + LOW_BITS
                )
        ties, zero_point = self.constants
        return np.asarray(result - ((dropped == 0) & (result ^ zero_point) & ties))


@dataclass(frozen=True)
class Steps:
    """Sums begin as the row `start`, take `flip` before they are pooled, and then the `sequence`.
    Each of `planes` gives one plane of bits. With none they are stored as `dtype`, and may then go
    through a lookup table."""

    start: int | None = None
    flip: tuple[Step, ...] = ()
    sequence: tuple[Step, ...] = ()
    planes: tuple[Step, ...] = ()
    dtype: DType = INT32
    has_skip: bool = False
    has_lookup: bool = False


@dataclass
class StepBuilder:
    """So far, a channel's true value is `sum * scale + offset`.

    Every parameter goes in the table, so that layers of one shape share their code. Each row comes
    with its value for the columns past the last channel.
    """

    offset: Array
    scale: int = 1
    #: Until then, an offset can be where the sums start.
    is_scaled: bool = False
    steps: Steps = field(default_factory=Steps)
    table: list[tuple[Array, int]] = field(default_factory=list)

    def pool(self, falling: Array) -> None:
        """A falling channel wants its least sum, which is the largest once the bits are flipped."""
        if falling.any():
            flip = Step("flip", self._rows(-falling.astype(INT32)))
            self.steps = replace(self.steps, flip=(flip,))
            self._then(flip)

    def settle(self, origin: Array | int = 0) -> None:
        """Make the sum the true value, less `origin`."""
        offset = self.offset - origin
        if self.scale != 1 or (offset.any() and self.is_scaled):
            self._then(Step("affine", self._rows(offset), (self.scale,)))
        elif offset.any():
            self.steps = replace(self.steps, start=self._rows(offset))
        self.scale, self.offset, self.is_scaled = 1, np.zeros(1, INT64), True

    def requantize(self, step: Scaling | Residual, held: Range) -> None:
        """Whatever comes next saturates to `held`."""
        rounding, levels = (int(step.ties), step.op.zero_point & step.ties), step.op.levels
        if isinstance(step, Scaling):
            self.settle(step.origin)
            rows = self._rows(step.gain.view(INT32), step.rest.view(INT32), step.level)
            self._then(Step("requantize", rows, rounding))
        else:
            self.settle()
            self._then(Step("add_residual", self._rows(*step.rows), rounding))
        low = levels.low if levels.low > held.low else _WHOLE.low
        high = levels.high if levels.high < held.high else _WHOLE.high
        if Range(low, high) != _WHOLE:
            self._then(Step("clamp", None, (low, high)))

    def threshold(self, node: Node, planes: Planes) -> None:
        """End in the tests that give `planes`."""
        op, (_, *constants) = node.op, node.inputs
        assert isinstance(op, Threshold)
        table, falling = (x.op.value for x in constants if isinstance(x.op, Constant))
        table = np.clip(table.astype(object), -SAFE - 1, SAFE + 1).astype(INT64)
        for level in planes.levels[1:]:
            count = ceil_div(level - op.levels.low, 1 + op.levels.bipolar)
            limit = np.where(falling, table[op.steps - count], table[count - 1])
            limit = -((self.offset - limit) // self.scale)
            inverted = falling ^ (level <= planes.base)
            row = self._rows(np.where(inverted, -limit, limit) - 1, filler=_WHOLE.high)
            if flips := int(inverted.any()):
                self._rows(-inverted.astype(INT32))
            self.steps = replace(
                self.steps, planes=(*self.steps.planes, Step("store_plane", row, (flips,)))
            )

    def _then(self, step: Step) -> None:
        self.steps = replace(self.steps, sequence=(*self.steps.sequence, step))

    def _rows(self, *rows: Array, filler: int = 0) -> int:
        self.table += ((values.astype(INT32), filler) for values in rows)
        return len(self.table) - len(rows)
