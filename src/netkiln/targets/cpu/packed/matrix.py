"""Finding the constant matrices that fit in 16 bits a weight or fewer, and packing them."""

from __future__ import annotations

from dataclasses import dataclass, replace
from math import gcd

import numpy as np

from netkiln.ir import Array, DType, Node, Range, base_of, dims
from netkiln.ir.arrays import BFLOAT16, FLOAT16, PIECE, exact_type, pieces, release
from netkiln.ir.dims import ceil_div
from netkiln.ir.types import FLOAT32, is_half, is_integer
from netkiln.ops import BlockDequantize, Constant, Reshape, Transpose, build
from netkiln.ops.quantized import LARGE_MATRIX, BitFields
from netkiln.targets.cpu.gemm.problem import evened
from netkiln.targets.cpu.packed.layout import UINT8, Packing

#: A longer block is cut up, and each piece repeats its scale. All widths fill lines of this many.
_MAX_BLOCK, _BLOCK_UNIT = 256, 16
#: The least palette, which a processor looks up in registers.
_ENTRIES = 16


@dataclass(frozen=True)
class Matrix:
    """Views of a model's constants, each with a row for a column of the matrix, or for several.

    `levels` are floats, or integers from `low` on, or with `is_packed` bytes that hold several.
    Each scale and zero point is for `block` columns and terms.
    """

    levels: Array
    depth: int
    bits: int = 16
    halves: DType | None = None
    is_packed: bool = False
    low: int = 0
    block: tuple[int, ...] = ()
    scales: Array | None = None
    zeros: Array | None = None
    palettes: Array | None = None

    @staticmethod
    def of(w: Node, transposed: bool = False) -> Matrix | None:
        """`w` is `[depth, columns]`, or the other way if `transposed`, after any axes of size 1."""
        stored = base_of(w)
        if not isinstance(stored.op, Constant | BlockDequantize) or not (axes := _axes(w)):
            return None
        axes = axes[::-1] if transposed else axes
        levels, *others = (_rows(x.op.evaluate(), axes) for x in stored.inputs[:3] or [stored])
        depth = dims.estimate(stored.shape[axes[1]])
        if not isinstance(stored.op, BlockDequantize):
            return _of_floats(levels) if levels.size >= LARGE_MATRIX else None
        (scales, zeros), fields = others, stored.op.fields
        if is_half(levels.dtype):
            return _of_floats(levels) if (scales == 1).all() and not zeros.any() else None
        if not is_integer(levels.dtype) or (fields and fields.axis != axes[1]):
            return None
        values, palettes = stored.inputs[0].range, None
        for table in (x.op.evaluate() for x in stored.inputs[3:]):
            if table.size != table.shape[axes[0]] * table.shape[-1]:
                return None
            palettes = table.reshape(-1, table.shape[-1])
        low = min(values.low, 0)
        needed = fields.bits if fields else Range(0, values.high - low).bits
        bits = max(2, 1 << (needed - 1).bit_length())
        block = tuple(stored.op.block[axis] for axis in axes)
        found = Matrix(levels, depth, bits, None, bool(fields), low, block, scales, zeros, palettes)
        fills_lines = gcd(depth, found._span) % max(32 // bits, 1) == 0
        return found if bits <= 8 and fills_lines and _is_normal(scales, palettes) else None

    @property
    def density(self) -> float:
        """The share of its floats that are not zero."""
        return float(sum(np.count_nonzero(x != 0) for x in pieces(self.levels)) / self.levels.size)

    def packed(self, strips: int, lanes: int) -> tuple[Packing, list[Node]]:
        """The packing, and the operands: the strips, and then any palettes."""
        packing, heads = Packing(strips, lanes, self.bits, self._span, self.halves), []
        if self.scales is not None and (self.scales != 1).any():
            packing = replace(packing, scales=exact_type(self.scales, BFLOAT16, FLOAT16))
            heads.append(self.scales.astype(packing.scales))
        if self.zeros is not None and self.zeros.size == 1:
            packing = replace(packing, zero=float(self.zeros.astype(FLOAT32).item()) - self.low)
        elif self.zeros is not None:
            zeros = self.zeros.astype(FLOAT32) - self.low
            packing = replace(packing, zeros=exact_type(zeros, UINT8, BFLOAT16, FLOAT16))
            heads.append(zeros.astype(packing.zeros))
        count = len(self.levels)
        result = packing.allocate(self.depth, count)
        step = ceil_div(PIECE, self.depth * packing.columns)
        for panel in range(0, result.shape[1], step):
            first, end = panel * packing.columns, min((panel + step) * packing.columns, count)
            own = (self._of_blocks(head, first, end) for head in heads)
            packing.fill(result[:, panel : panel + step], *own, self._bytes(first, end))
            if self.levels.flags.c_contiguous:
                release(self.levels)
        release()
        if self.palettes is None:
            return packing, [build.constant(result)]
        (groups, entries), width = self.palettes.shape, result.shape[1] * packing.columns
        group = width if groups == 1 else count // groups
        table = np.zeros((ceil_div(width, group), max(1 << self.bits, _ENTRIES)), FLOAT32)
        table[:groups, :entries] = self.palettes[:, : table.shape[1]]
        packing = replace(packing, entries=table.shape[1], group=group)
        return packing, [build.constant(result), build.constant(table)]

    @property
    def _span(self) -> int:
        """The terms in a block of the packing."""
        if self.block and self.block[1] < self.depth:
            return self.block[1] if self.block[1] <= _MAX_BLOCK else gcd(self.block[1], _MAX_BLOCK)
        return evened(ceil_div(self.depth, _BLOCK_UNIT), _MAX_BLOCK // _BLOCK_UNIT) * _BLOCK_UNIT

    def _of_blocks(self, values: Array, first: int, end: int) -> Array:
        """The value for each block of the packing, for these columns."""
        columns, terms = np.arange(first, end), np.arange(0, self.depth, self._span)
        return np.asarray(values[columns // self.block[0]][:, terms // self.block[1]])

    def _bytes(self, first: int, end: int) -> Array:
        levels = self.levels[first:end]
        if self.halves is not None or self.is_packed:
            return levels.astype(UINT8 if self.is_packed else self.halves, copy=False)
        levels = (levels.astype(np.int16) - self.low).astype(UINT8)
        return BitFields(self.bits, 1, self.depth).pack(levels)


def _of_floats(levels: Array) -> Matrix | None:
    """Float32 weights that were trained or stored in 16 bits go back to those, and lose nothing."""
    if levels.shape[1] % 2 or not (levels.dtype == FLOAT32 or is_half(levels.dtype)):
        return None
    kind = levels.dtype if is_half(levels.dtype) else exact_type(levels, BFLOAT16, FLOAT16)
    fits = kind == FLOAT16 or (kind == BFLOAT16 and _is_normal(levels))
    return Matrix(levels, levels.shape[1], halves=kind) if fits else None


def _axes(w: Node) -> tuple[int, ...] | None:
    """The axes of the tensor under the views `w` that are its last and its last but one, if the
    views do no more than swap those, and add or drop axes of size 1."""
    axes = (w.rank - 1, w.rank - 2)
    if w.rank < 2 or w.type.size == 0 or _long_axes(w) != [*axes[::-1]]:
        return None
    while w.op.is_view:
        (x,) = w.inputs
        own, theirs = _long_axes(w), _long_axes(x)
        if isinstance(w.op, Transpose):
            axes = (w.op.order[axes[0]], w.op.order[axes[1]])
        elif isinstance(w.op, Reshape) and [w.shape[i] for i in own] == [
            x.shape[i] for i in theirs
        ]:
            axes = (theirs[own.index(axes[0])], theirs[own.index(axes[1])])
        else:
            return None
        w = x
    return axes


def _long_axes(x: Node) -> list[int]:
    return [axis for axis, count in enumerate(x.shape) if count != 1]


def _rows(x: Array, axes: tuple[int, ...]) -> Array:
    """A view with only these axes. A scalar stays one."""
    return np.moveaxis(x, axes, (0, 1)).squeeze(tuple(range(2, x.ndim))) if x.ndim else x


def _is_normal(*arrays: Array | None) -> bool:
    """Whether none holds a denormal, which is for the float32 kernels to deal with."""
    least = np.finfo(FLOAT32).smallest_normal
    parts = (y.astype(FLOAT32) for x in arrays if x is not None for y in pieces(x))
    return not any(((y > -least) & (y < least) & (y != 0)).any() for y in parts)
