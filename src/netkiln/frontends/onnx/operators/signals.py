"""Fourier transforms and mel filters. A last axis of 1 holds real numbers, and of 2 complex."""

import numpy as np

from netkiln.frontends import static
from netkiln.frontends.layers import fourier
from netkiln.frontends.layers.arithmetic import narrowed, widened
from netkiln.frontends.layers.rearranging import extend, stack, take
from netkiln.frontends.onnx.files import element_type
from netkiln.frontends.onnx.registry import operator
from netkiln.frontends.static import Static
from netkiln.ir import Node, dims
from netkiln.ops import Gather, Iota, build
from netkiln.ops.build import add, apply, mul
from netkiln.ops.shapes import expect


@operator("DFT")
def dft(
    x: Node,
    length: Static = (),
    axis: Static = (),
    *,
    inverse: int = 0,
    onesided: int = 0,
    opset: int,
) -> Node:
    fits = x.rank >= 2 and static.integers(x.shape[-1:]) in ((1,), (2,))
    expect(fits, "the last axis must have 1 or 2 parts", x)
    along = build.axis_of(x, *(static.integers(axis) or [-2 if opset >= 20 else 1]))
    expect(along < x.rank - 1, "the last axis cannot be transformed", x)
    given, mirrored = x.shape[along], inverse and onesided
    (n,) = static.sizes(length) or [2 * (given - 1) if mirrored else given]
    y = build.narrow(widened(x), along, 0, dims.minimum(given, n // 2 + 1 if mirrored else n))
    y = build.move_axis(extend(y, along, n), along, -2)
    parts = [take(y, -1, i) for i in range(*dims.static(x.shape[-1:]))]
    if mirrored:
        # Each term but the first and the middle one stands for its conjugate too.
        alone = apply("eq", apply("mod", mul(Iota(n)(), 2), n), 0)
        parts = [mul(part, build.sub(2, build.cast(alone, y.dtype))) for part in parts]
    count = n // 2 + 1 if onesided and not inverse else n
    made = fourier.transform(fourier.Complex(*parts), count, bool(inverse))
    y = stack(made[: 1 if mirrored else 2], -1)
    return narrowed(build.move_axis(build.div(y, n) if inverse else y, -2, along), x.dtype)


@operator("STFT")
def stft(
    x: Node, step: Static, window: Node | None = None, length: Static = (), *, onesided: int = 1
) -> Node:
    x = build.reshape(x, (*x.shape, 1)) if x.rank == 2 else x
    expect(x.rank == 3, "the signal must be [batch, samples, parts]", x)
    (hop,), (n,) = (
        static.integers(step),
        static.sizes(length) or (window or take(x, 0, 0)).shape[:1],
    )
    expect(hop > 0, "the step must be positive", x)
    shape = ((x.shape[1] - n) // hop + 1, n)
    frames = Gather(1)(x, add(mul(build.positions(shape, 0), hop), build.positions(shape, 1)))
    frames = frames if window is None else mul(frames, build.reshape(window, (n, 1)))
    return dft(frames, axis=2, onesided=onesided, opset=20)


@operator("MelWeightMatrix")
def mel_weight_matrix(
    bins: Node, length: Node, rate: Node, lowest: Node, highest: Node, *, output_datatype: int = 1
) -> Node:
    (count,), (n,), (hertz,) = map(static.integers, (bins, length, rate))
    low, high = (np.log1p(static.floats(edge)[0] / 700) for edge in (lowest, highest))
    edges = 700 * np.expm1(low + np.arange(count + 2) * (high - low) / (count + 2))
    places, row = (n + 1) * edges // hertz, np.arange(n // 2 + 1)[:, None]
    left, middle, right = places[:-2], places[1:-1], places[2:]
    rising, falling = (
        (row - left) / np.maximum(middle - left, 1),
        (right - row) / np.maximum(right - middle, 1),
    )
    weights = np.where(row == middle, 1, np.maximum(np.where(row < middle, rising, falling), 0))
    return build.constant(weights, element_type(output_datatype))
