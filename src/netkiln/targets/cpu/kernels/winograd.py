"""Winograd convolution over the last two spatial axes. Taps along earlier ones add to the depth.

The output is cut into patches. A band of patches is taken to the points, each point is a matrix
product over the channels, and the products of one panel of filters are taken back and finished.

The transforms mix a patch's inputs, so a NaN, an outlier or a large offset would spoil results that
do not depend on it. The kernel notices such a patch, and computes it directly from plain weights.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from math import prod

import numpy as np

from netkiln.codegen.fusion import Access
from netkiln.codegen.scalar import Frame
from netkiln.ir import Array, Node, dims
from netkiln.ir.dims import ceil_div
from netkiln.ir.types import FLOAT32
from netkiln.ops import Constant, Conv, Window, build
from netkiln.targets.cpu.cost import Offer
from netkiln.targets.cpu.gemm import denormals
from netkiln.targets.cpu.gemm.problem import MAX_CHAIN, unpadded
from netkiln.targets.cpu.kernel import Code, CpuOp
from netkiln.targets.cpu.kernels import winograd_tiling
from netkiln.targets.cpu.kernels.winograd_loops import Loops
from netkiln.targets.cpu.kernels.winograd_tiling import Axis, Scheme, Work, goes_by_image, images_of
from netkiln.targets.cpu.machine import Machine

_LEAST_CHANNELS = 4
#: With larger weights, inputs whose squares are finite could overflow at the points.
_MAX_WEIGHT = 2.0**40
#: A result is safe if it is at least this share of what its patch's inputs typically give. Below
#: that, in most filters, the patch is computed directly.
_SAFE_SHARE = 1 / 256


def offers(node: Node, machine: Machine) -> Iterator[Offer]:
    if not isinstance(node.op, Conv) or node.op.groups != 1 or node.rank < 3:
        return
    window, w = node.op.window, node.inputs[1]
    lasts = ((1, *part)[-2:] for part in (window.size, window.dilations, window.strides))
    down, across = axes = tuple(map(Axis.of, *lasts))
    if not isinstance(w.op, Constant) or any(x.stride > 1 < x.dilation for x in axes):
        return
    channels, filters = across.phases * w.op.value.shape[-2], w.op.value.shape[-1]
    depth = prod(window.size[:-2]) * down.phases * channels
    if down.taps == across.taps == 1 or depth > MAX_CHAIN or channels < _LEAST_CHANNELS:
        return
    images, space = images_of(node.shape)
    sizes = tuple(map(dims.estimate, space))
    repeats = dims.estimate(images[0]) if goes_by_image(node.shape) else 1
    work = Work(dims.estimate(*images) // max(repeats, 1), sizes, axes, depth, channels, filters)
    if not (work.images and filters and all(sizes)):
        return
    if max(w.op.value.max(), -w.op.value.min()) < _MAX_WEIGHT:
        for cycles, scheme in winograd_tiling.best(work, machine):
            stored = down.taps * across.taps + scheme.points * (not scheme.is_plain)
            growth = 4 * stored * depth * filters - w.op.value.nbytes
            build_it = partial(_lowered, node, w.op.value, scheme)
            yield Offer(repeats * cycles, build_it, growth=growth)


def _lowered(node: Node, w: Array, scheme: Scheme) -> Node:
    assert isinstance(node.op, Conv)
    window, columns = node.op.window, scheme.tile.columns
    down, across = scheme.down, scheme.across
    scale = denormals.SCALE if denormals.need_scaling(w) else 1.0
    shape: tuple[int, ...] = (1, *w.shape)
    rows, length, channels, filters = shape[-4:]
    extra = (down.taps * down.phases - rows, across.taps * across.phases - length)
    w = w.reshape(-1, rows, length, channels, filters) * FLOAT32.type(scale)
    w = np.pad(w, [(0, more) for more in (0, *extra, 0, -filters % columns)])
    w = w.reshape(len(w), down.taps, down.phases, -1).swapaxes(1, 2)
    panels, taps = ceil_div(filters, columns), down.taps * across.taps
    w = w.reshape(-1, taps, across.phases * channels, panels, columns)
    plain = np.ascontiguousarray(w.transpose(3, 0, 2, 1, 4)).reshape(panels, -1, taps, columns)
    norms = np.sqrt(np.einsum("pdtc,pdtc->pc", plain, plain, dtype=np.float64))
    floors = _SAFE_SHARE * norms / np.sqrt(scheme.points * plain.shape[1])
    operands = [plain * _tilts(scheme), floors]
    if not scheme.is_plain:
        matrix = np.kron(down.weights(), across.weights())
        by_tap = (panel.swapaxes(0, 1).reshape(taps, -1) for panel in plain)
        operands.append(np.stack([(matrix @ panel).astype(FLOAT32) for panel in by_tap]))

    after = list(window.after)
    for axis, transform in ((-1, across), (-2, down))[: len(after)]:
        count = node.shape[axis - 1]
        beyond = transform.patches(count) * transform.outputs - count
        after[axis] += beyond * transform.stride + extra[axis]
    x = build.pad(node.inputs[0], (0, *window.before, 0), (0, *after, 0))
    op = Winograd(node.type, scheme, unpadded(window), scale)
    return op(x, *(build.constant(operand, FLOAT32) for operand in operands))


def _tilts(scheme: Scheme) -> Array:
    return np.kron(scheme.down.tilts, scheme.across.tilts).astype(FLOAT32)[:, None]


@dataclass(frozen=True)
class Winograd(CpuOp):
    """Takes the input, padded to whole patches; the tilted plain weights, `[panel, depth, tap,
    column]`; the floors of `nk_is_doubtful`; and the weights at the points, if they are stored so.
    All weights are times `scale`."""

    scheme: Scheme
    window: Window
    scale: float

    def evaluate(self, *inputs: Array) -> Array:
        (x, plain, *_), down, across = inputs, self.scheme.down, self.scheme.across
        shape, size = dims.static(self.result.shape), (1, *self.window.size)[-2:]
        w = (plain / _tilts(self.scheme) / self.scale).astype(FLOAT32)
        w = w.reshape(
            len(w), -1, down.phases, across.phases, x.shape[-1], down.taps, across.taps, w.shape[-1]
        )
        w = w.transpose(1, 5, 2, 6, 3, 4, 0, 7)
        w = w.reshape(len(w), down.taps * down.phases, across.taps * across.phases, x.shape[-1], -1)
        w = w[:, : size[0], : size[1], :, : shape[-1]].reshape(*self.window.size, -1, shape[-1])
        return Conv(self.window).evaluate(x, w)[tuple(map(slice, shape))]

    def access(self, operand: int) -> Access:
        # Neighbouring pixels' channels are one run, if they are phases.
        return "rows" if operand == 0 and self.scheme.across.phases == 1 else "dense"

    def code(self, frame: Frame, machine: Machine) -> Code:
        return Loops(frame, self.scheme, self.window, machine).code(self.scale)
