"""Depthwise convolutions and pools over small windows.

A thread computes a few channels of a few pixels in a row, and loads each input for them once.
"""

from math import prod

from netkiln.codegen import c, indices
from netkiln.codegen.nest import loops_over
from netkiln.codegen.scalar import Block, Frame
from netkiln.ir import Dim, Node, dims
from netkiln.ir.types import FLOAT32, is_float
from netkiln.ops import Conv, Pool
from netkiln.ops.reductions import identity
from netkiln.targets.cuda import code as cuda
from netkiln.targets.cuda import runs
from netkiln.targets.cuda.code import Code

#: The loops over the window are unrolled.
_MAX_TAPS = 49
_CHANNELS = 4
_PIXELS = 4
_TOTAL, _SEEN = "totals[pixel][lane]", "seen[lane]"


def takes(node: Node) -> bool:
    if not isinstance(node.op, Conv | Pool) or node.rank <= 2:
        return False
    alone = (
        isinstance(node.op, Pool) or node.op.groups == node.shape[-1] == node.inputs[0].shape[-1]
    )
    return alone and prod(node.op.window.size) <= _MAX_TAPS


def code(frame: Frame) -> Code:
    node, op = frame.anchor, frame.anchor.op
    assert isinstance(op, Conv | Pool)
    x, window = node.inputs[0], op.window
    *outer, across, channels = node.shape
    size, stride, dilation = window.size[-1], window.strides[-1], window.dilations[-1]
    lane = runs.lanes(channels, _CHANNELS)
    width = dims.estimate(lane.count)
    plenty = dims.estimate(*node.shape) >= cuda.BUSY * width * _PIXELS
    pixels = _PIXELS if plenty and dilation == 1 and stride < size else 1

    loops, (*where, run, group) = loops_over(
        "i", (*outer, dims.ceil_div(across, pixels), channels // width)
    )
    taps, tap = loops_over("w", window.size[:-1])
    column = indices.variable("column", (pixels - 1) * stride + size)
    channel = group * width + lane.index
    pixel = run * pixels + indices.variable("pixel", pixels)
    axes = zip((*where[1:], run * pixels), (*tap, column), strict=True)
    seen: list[Dim] = [
        at * window.strides[axis] + step * window.dilations[axis] - window.before[axis]
        for axis, (at, step) in enumerate(axes)
    ]

    dtype = FLOAT32 if is_float(node.dtype) and node.dtype.itemsize < 4 else node.dtype
    combine = op.combine if isinstance(op, Pool) else "add"
    load, step, finish = Block(frame), Block(frame), Block(frame)
    load.lines.append((f"{_SEEN} = {load.value(x, (where[0], *seen, channel))};",))
    if isinstance(op, Pool):
        total = c.function(combine, dtype, [_TOTAL, _SEEN])
    else:
        weight = step.value(node.inputs[1], (*tap, indices.variable("tap", size), 0, channel))
        if is_float(dtype):
            total = f"fma{'f' * (dtype == FLOAT32)}({_SEEN}, {weight}, {_TOTAL})"
        else:
            total = c.function("add", dtype, [_TOTAL, c.term(dtype, [_SEEN, weight])])
    step.lines.append((f"{_TOTAL} = {total};",))
    finish.finish((*where, pixel, channel), c.cast(dtype, node.dtype, _TOTAL))
    body = cuda.render(
        "window.cu.j2",
        type=c.ctype(dtype),
        start=c.literal(identity(combine, dtype)[()], dtype),
        taps=[(loop.name, loop.count) for loop in taps],
        pixels=pixels,
        width=width,
        size=size,
        totals=pixels * width,
        stride=stride,
        columns=(pixels - 1) * stride + size,
        inside=cuda.within(frame, zip(seen, x.shape[1:-1], strict=True)),
        wanted=cuda.within(frame, [(pixel, across)]),
        load=runs.unrolled(frame, lane, load.lines),
        step=runs.unrolled(frame, lane, step.lines),
        finish=runs.unrolled(frame, lane, finish.lines),
    )
    form = cuda.one_a_thread(frame, [(loops, body)])
    if isinstance(op, Pool):
        return Code("pool", (form,))
    return Code("depthwise", (form,), 2 * node.type.size * prod(window.size))
