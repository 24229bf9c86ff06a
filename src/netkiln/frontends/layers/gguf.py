"""GGUF's layouts of quantised weights. Each is a function from a block's bytes to its meaning."""

from collections.abc import Callable, Sequence
from functools import reduce
from typing import NamedTuple

import ml_dtypes
import numpy as np

from netkiln import reference
from netkiln.ir import Array, Graph, Node, dims
from netkiln.ir.types import FLOAT32
from netkiln.ops import Bits, BlockDequantize, Gather, build
from netkiln.ops.build import add, apply, cast, mul, sub
from netkiln.ops.quantized import BitFields


class Blocks(NamedTuple):
    """A weight is `(level - zero) * scale + offset`, after any look-up of its level in `palette`.

    Each tensor has a row for each block. A row's uint8 levels share its scales in equal runs.
    """

    levels: Node
    scales: Node
    zero: int = 0
    offsets: Node | None = None
    palette: Array | None = None


class Layout(NamedTuple):
    weights: int
    nbytes: int
    decode: Callable[[Node], Blocks]


_NON_LINEAR = np.array([-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113])
#: The formats double their 4-bit floats and halve their scales, so that no scale overflows.
_FLOAT4 = np.array([0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12])
_POWERS = np.ldexp(0.5, np.arange(256) - 127)
_FLOAT8 = np.nan_to_num(np.arange(128, dtype=np.uint8).view(ml_dtypes.float8_e4m3fn).astype(float))
#: Its top bit is ignored, but for the one code that is NaN in the signed type.
_UNSIGNED_FLOAT8 = np.concatenate([_FLOAT8, _FLOAT8[:-1], [480]]) / 2


def _part(x: Node, start: int, count: int) -> Node:
    return build.narrow(x, 1, start, count)


def _float(x: Node, start: int, size: int = 2) -> Node:
    parts = [apply("shl", cast(_part(x, start + i, 1), f"u{size}"), 8 * i) for i in range(size)]
    return cast(Bits(np.dtype(f"f{size}"))(reduce(add, parts)), FLOAT32)


def _spread(x: Node, group: int, change: Callable[[Node, Array], Node], by: Sequence[int]) -> Node:
    """Each `group` of bytes in turn, changed by each of the numbers `by` in turn."""
    blocks, count = dims.static(x.shape)
    groups = build.reshape(x, (blocks, count // group, 1, group))
    return build.reshape(change(groups, np.array(by)[:, None]), (blocks, count * len(by)))


def _fields(x: Node, start: int, count: int, bits: int, group: int) -> Node:
    """The lowest `bits` of each `group` of bytes come first, then the next, and so on."""
    shifted = _spread(
        _part(x, start, count), group, lambda y, n: apply("shr", y, n), range(0, 8, bits)
    )
    return apply("and", shifted, (1 << bits) - 1)


def _joined(low: Node, high: Node, bits: int = 4) -> Node:
    return apply("or", low, apply("shl", high, bits))


def _biased(x: Node) -> Node:
    """Signed bytes plus 128."""
    return apply("xor", x, 128)


def _times(factor: Node, steps: Node, zero: int = 0) -> Node:
    return mul(factor, sub(cast(steps, FLOAT32), zero))


def _looked_up(table: Array, picks: Node) -> Node:
    return Gather(0)(build.constant(table, FLOAT32), picks)


def _five_bits(x: Node, start: int) -> Node:
    return _joined(_fields(x, start + 4, 16, 4, 16), _fields(x, start, 4, 1, 1))


def _q2_k(x: Node) -> Blocks:
    steps = _fields(x, 0, 16, 4, 16)
    scales, minima = (_times(_float(x, 80 + 2 * i), _part(steps, 16 * i, 16)) for i in (0, 1))
    return Blocks(_fields(x, 16, 64, 2, 32), scales, offsets=apply("neg", minima))


def _q3_k(x: Node) -> Blocks:
    steps = _joined(_fields(x, 96, 8, 4, 8), _fields(x, 104, 4, 2, 4))
    levels = _joined(_fields(x, 32, 64, 2, 32), _fields(x, 0, 32, 1, 32), 2)
    return Blocks(levels, _times(_float(x, 108), steps, 32), 4)


def _with_minima(x: Node, levels: Node) -> Blocks:
    """Twelve bytes hold eight scales and eight minima of 6 bits: four of each in two pieces."""

    def decoded(i: int) -> Node:
        own, low = _part(x, 4 + 4 * i, 4), _part(_fields(x, 12, 4, 4, 4), 4 * i, 4)
        steps = [apply("and", own, 63), _joined(low, apply("shr", own, 6))]
        return _times(_float(x, 2 * i), build.concat(steps, 1))

    return Blocks(levels, decoded(0), offsets=apply("neg", decoded(1)))


def _q5_k(x: Node) -> Blocks:
    return _with_minima(x, _joined(_fields(x, 48, 128, 4, 32), _fields(x, 16, 32, 1, 32)))


def _q6_k(x: Node) -> Blocks:
    levels = _joined(_fields(x, 0, 128, 4, 64), _fields(x, 128, 64, 2, 32))
    return Blocks(levels, _times(_float(x, 208), _biased(_part(x, 192, 16)), 128), 32)


def _iq4_xs(x: Node) -> Blocks:
    steps = _joined(_fields(x, 4, 4, 4, 1), _fields(x, 2, 2, 2, 1))
    return Blocks(_fields(x, 8, 128, 4, 16), _times(_float(x, 0), steps, 32), palette=_NON_LINEAR)


def _tq1_0(x: Node) -> Blocks:
    """A byte is a fraction of 256, whose first digits in base 3 are the levels."""
    runs = ((0, 32, 5), (32, 16, 5), (48, 4, 4))
    rests = [
        _spread(_part(x, at, n), n, mul, [3**i for i in range(digits)]) for at, n, digits in runs
    ]
    levels = apply("shr", mul(cast(build.concat(rests, 1), np.uint16), 3), 8)
    return Blocks(cast(levels, np.uint8), _float(x, 52), 1)


def _mxfp4(x: Node) -> Blocks:
    return Blocks(_fields(x, 1, 16, 4, 16), _looked_up(_POWERS, _part(x, 0, 1)), palette=_FLOAT4)


def _nvfp4(x: Node) -> Blocks:
    scales = _looked_up(_UNSIGNED_FLOAT8, _part(x, 0, 4))
    return Blocks(_fields(x, 4, 32, 4, 8), scales, palette=_FLOAT4)


LAYOUTS = {
    "q4_0": Layout(32, 18, lambda x: Blocks(_fields(x, 2, 16, 4, 16), _float(x, 0), 8)),
    "q4_1": Layout(
        32, 20, lambda x: Blocks(_fields(x, 4, 16, 4, 16), _float(x, 0), 0, _float(x, 2))
    ),
    "q5_0": Layout(32, 22, lambda x: Blocks(_five_bits(x, 2), _float(x, 0), 16)),
    "q5_1": Layout(32, 24, lambda x: Blocks(_five_bits(x, 4), _float(x, 0), 0, _float(x, 2))),
    "q8_0": Layout(32, 34, lambda x: Blocks(_biased(_part(x, 2, 32)), _float(x, 0), 128)),
    "q8_1": Layout(32, 36, lambda x: Blocks(_biased(_part(x, 4, 32)), _float(x, 0), 128)),
    "q2_k": Layout(256, 84, _q2_k),
    "q3_k": Layout(256, 110, _q3_k),
    "q4_k": Layout(256, 144, lambda x: _with_minima(x, _fields(x, 16, 128, 4, 32))),
    "q5_k": Layout(256, 176, _q5_k),
    "q6_k": Layout(256, 210, _q6_k),
    "q8_k": Layout(256, 292, lambda x: Blocks(_biased(_part(x, 4, 256)), _float(x, 0, 4), 128)),
    "iq4_nl": Layout(
        32, 18, lambda x: Blocks(_fields(x, 2, 16, 4, 16), _float(x, 0), palette=_NON_LINEAR)
    ),
    "iq4_xs": Layout(256, 136, _iq4_xs),
    "tq1_0": Layout(256, 54, _tq1_0),
    "tq2_0": Layout(256, 66, lambda x: Blocks(_fields(x, 0, 64, 2, 32), _float(x, 64), 1)),
    "mxfp4": Layout(32, 17, _mxfp4),
    "nvfp4": Layout(64, 36, _nvfp4),
    "q1_0": Layout(128, 18, lambda x: Blocks(mul(_fields(x, 2, 16, 1, 1), 2), _float(x, 0), 1)),
    "q2_0": Layout(64, 18, lambda x: Blocks(_fields(x, 2, 16, 2, 1), _float(x, 0), 1)),
}


def dequantized(blocks: Blocks) -> Node:
    """The weights in float32, as `[block, run, weight]`."""
    (count, runs), (_, length) = dims.static(blocks.scales.shape), dims.static(blocks.levels.shape)
    levels = build.reshape(blocks.levels, (count, runs, length // runs))
    values = levels if blocks.palette is None else _looked_up(blocks.palette, levels)
    y = _times(build.reshape(blocks.scales, (count, runs, 1)), values, blocks.zero)
    return add(y, build.reshape(blocks.offsets, (count, runs, 1))) if blocks.offsets else y


def packed_matrix(blocks: Blocks, shape: tuple[int, ...]) -> Node | None:
    """Constant blocks in a form that stays packed, unless a scale or an offset is not finite."""
    parts = {"levels": blocks.levels, "scales": blocks.scales, "offsets": blocks.offsets}
    values = reference.run(Graph({}, {name: x for name, x in parts.items() if x}), {})
    levels, scales, *offsets = (x.reshape(shape[0], -1) for x in values.values())
    if not all(np.isfinite(x).all() for x in (scales, *offsets)):
        return None
    run, zeros = shape[1] // scales.shape[1], np.array(blocks.zero, FLOAT32)
    for offset in offsets:
        # A run whose scale is zero holds nothing but its offset.
        levels = levels * (scales != 0).repeat(run, 1)
        scales = np.where(scales != 0, scales, 1)
        zeros = -offset / scales
    fields = BitFields(next(n for n in (2, 4, 8) if int(levels.max()) < 1 << n), 1, shape[1])
    palettes = [] if blocks.palette is None else [blocks.palette[None, None].astype(FLOAT32)]
    operands = (fields.pack(levels), scales, zeros, *palettes)
    return BlockDequantize((1, run), fields)(*map(build.constant, operands))
