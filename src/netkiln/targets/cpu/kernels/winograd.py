"""Winograd convolution over the last two spatial axes. Taps along earlier ones add to the depth.

The output is cut into patches. A band of patches is taken to the points, each point is a matrix
product over the channels, and the products of one panel of filters are taken back and finished.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from math import prod

import numpy as np

from netkiln.codegen import c, indices
from netkiln.codegen.fusion import Access
from netkiln.codegen.nest import Loop, loops_over
from netkiln.codegen.scalar import Block, Frame
from netkiln.ir import Array, Dim, Node, Shape, dims
from netkiln.ir.types import FLOAT32
from netkiln.ops import Constant, Conv, build
from netkiln.targets.cpu.code import Code, CpuOp, render, streams, vector_loops
from netkiln.targets.cpu.cost import Offer
from netkiln.targets.cpu.kernels import patches
from netkiln.targets.cpu.kernels.denormals import flushed
from netkiln.targets.cpu.kernels.patches import Axis, Scheme, Work
from netkiln.targets.cpu.kernels.tiles import MAX_CHAIN
from netkiln.targets.cpu.kernels.toom import Terms
from netkiln.targets.cpu.machine import Machine

#: Floats between the points' matrices, so that they fall into different cache sets.
_SKEW = 16
_MAX_WEIGHT = 1e30
#: The transform back triples a sum's error, so a deeper one goes in runs of half this many terms.
_MAX_RUN = 768
#: A tensor of this many times the cache is fetched ahead. A smaller one arrives in time by itself.
_FAR_CACHES = 2
#: An image of this many pixels has patches enough for a band.
_LONE_PIXELS = 48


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
    if down.taps == across.taps == 1 or depth > MAX_CHAIN or channels < min(machine.lanes, 4):
        return
    images, space = _images(node.shape)
    sizes = tuple(map(dims.estimate, space))
    repeats = dims.estimate(images[0]) if _goes_by_image(node.shape) else 1
    work = Work(dims.estimate(*images) // max(repeats, 1), sizes, axes, depth, channels, filters)
    if not (work.images and filters and all(sizes)):
        return
    if max(w.op.value.max(), -w.op.value.min()) < _MAX_WEIGHT:
        for cycles, scheme in patches.best(work, machine):
            growth = 4 * scheme.stored * depth * filters - w.op.value.nbytes
            build_it = partial(_lowered, node, w.op.value, scheme)
            yield Offer(repeats * cycles, build_it, growth=growth)


def _goes_by_image(shape: Shape) -> bool:
    """An open batch is often 1. So if images are large enough, each is cut up as if alone."""
    pixels = dims.product(shape[1:-1])
    return not isinstance(shape[0], int) and isinstance(pixels, int) and pixels >= _LONE_PIXELS


def _images(shape: Shape) -> tuple[Shape, Shape]:
    """The axes before the transformed ones, and those: a line is an image of one row."""
    return (shape[:1], (1, shape[1])) if len(shape) == 3 else (shape[:-3], shape[-3:-1])


def _lowered(node: Node, w: Array, scheme: Scheme) -> Node:
    assert isinstance(node.op, Conv)
    window, columns = node.op.window, scheme.tile.columns
    down, across = scheme.down, scheme.across
    shape: tuple[int, ...] = (1, *w.shape)
    rows, length, channels, filters = shape[-4:]
    extra = (down.taps * down.phases - rows, across.taps * across.phases - length)
    w = w.reshape(-1, rows, length, channels, filters)
    w = np.pad(w, [(0, more) for more in (0, *extra, 0, -filters % columns)])
    w = w.reshape(len(w), down.taps, down.phases, -1).swapaxes(1, 2)
    panels = -(-filters // columns)
    w = w.reshape(-1, down.taps * across.taps, across.phases * channels, panels, columns)
    if scheme.is_plain:
        tilted = w.transpose(3, 0, 2, 1, 4) * np.kron(down.tilts, across.tilts)[:, None]
        packed = tilted.astype(FLOAT32).reshape(panels, -1, scheme.stored * columns)
    else:
        by_tap = w.transpose(3, 1, 0, 2, 4).reshape(panels, w.shape[1], -1)
        matrix = np.kron(down.weights(), across.weights())
        packed = np.stack([(matrix @ panel).astype(FLOAT32) for panel in by_tap])

    after = list(window.after)
    for axis, transform in ((-1, across), (-2, down))[: len(after)]:
        count = node.shape[axis - 1]
        beyond = transform.patches(count) * transform.outputs - count
        after[axis] += beyond * transform.stride + extra[axis]
    x = build.pad(node.inputs[0], (0, *window.before, 0), (0, *after, 0))
    lead = (part[:-2] for part in (window.size, window.strides, window.dilations))
    return Winograd(node.type, scheme, *lead)(x, build.constant(flushed(packed)))


@dataclass(frozen=True)
class Winograd(CpuOp):
    """The input is padded to whole patches. `size`, `strides` and `dilations` are the window's
    along the axes that are not transformed."""

    scheme: Scheme
    size: tuple[int, ...]
    strides: tuple[int, ...]
    dilations: tuple[int, ...]

    finishes_once = True

    def access(self, operand: int) -> Access:
        # Neighbouring pixels' channels are one run, if they are phases.
        return "rows" if operand == 0 and self.scheme.across.phases == 1 else "dense"

    def code(self, frame: Frame, machine: Machine) -> Code:
        (x, w), scheme, shape = frame.anchor.inputs, self.scheme, self.result.shape
        down, across, tile, band = scheme.down, scheme.across, scheme.tile, scheme.band
        channels, filters, panels = dims.static(
            (x.shape[-1] * across.phases, shape[-1], w.shape[0])
        )
        runs = (*self.size, down.phases)
        depth, (images, (height, width)) = prod(runs) * channels, _images(shape)
        grid = (*images, down.patches(height), across.patches(width))
        total = dims.product(grid)
        names = [f"p{axis}" for axis in range(len(grid))]
        *image, row, column = (indices.variable(*pair) for pair in zip(names, grid, strict=True))
        top, left = down.first(row), across.first(column)
        place = indices.unflatten(indices.variable("patch", total), grid)

        def pixel(lead: indices.Index, row: Dim, column: Dim, channel: Dim) -> indices.Index:
            return (*lead, *(row, column)[len(shape) == 3 :], channel)

        taps, tap = loops_over("w", runs)
        axes = zip(image[1:], self.strides, tap[:-1], self.dilations, strict=True)
        seen = (image[0], *(i * stride + t * dilation for i, stride, t, dilation in axes))

        corner = pixel(seen, top * down.stride + tap[-1], left * across.stride, 0)
        fetched, far = dict[str, int](), _FAR_CACHES * machine.cache

        def finish(count: int) -> str:
            body, column = Block(frame), replace(Loop.over("j", tile.columns), end=count)
            u, v = indices.variable("u", down.outputs), indices.variable("v", across.outputs)
            at = indices.variable("panel", panels) * tile.columns + column.index
            index = pixel(tuple(image), top + u * down.dilation, left + v * across.dilation, at)
            body.finish(index, "sums[u][v][", column.index, "]")
            if dims.estimate(self.result.nbytes) > far:
                fetched.update(streams(body, column, names[-1]))
            return vector_loops(frame, (column,), body)

        def extent(count: Dim, first: Dim, axis: Axis) -> str:
            """How many of a patch's outputs lie inside the result."""
            if count % (axis.outputs * axis.dilation) == 0:
                return str(axis.outputs)
            inside = (count - first + axis.dilation - 1) // axis.dilation
            return frame.text(f"nk_dim_min({axis.outputs}, ", inside, ")")

        # No band crosses from one stretch of patches into the next.
        stretches = grid[0] if _goes_by_image(shape) else 1
        stretch = total if stretches == 1 else dims.product(grid[1:])
        last = stretch % band or band if isinstance(stretch, int) else stretch
        heights = {*tile.heights(band), *tile.heights(last)}
        # A tile's call does one point, or all of them.
        turns = 1 if scheme.late else scheme.points
        steps = -(-band // tile.rows) * down.points * -(-across.points // (scheme.late or 1))
        inputs, products = band * depth + _SKEW, band * tile.columns + _SKEW
        staged = (depth * tile.columns + _SKEW) * scheme.staged
        strides = frame.places[x].strides
        run = depth if depth <= _MAX_RUN else _MAX_RUN // 2
        values = {
            "scheme": scheme,
            "tile": tile,
            "heights": sorted(heights, reverse=True),
            "depth": depth,
            "run": patches.LATE_RUN if scheme.late else run,
            "staged": staged,
            "inputs": inputs,
            "products": products,
            "load_lanes": patches.load_lanes(channels, machine),
            "sum_of": _sum_of,
            "literal": partial(c.literal, dtype=FLOAT32),
            "pace": -(-4 * tile.columns * scheme.stored // steps),
            "turns": turns,
        }
        text = render(
            "winograd.c.j2",
            **values,
            stretch=frame.text(stretch),
            bands=frame.text(dims.ceil_div(stretch, band)),
            position=[(name, frame.text(i)) for name, i in zip(names, place, strict=True)],
            taps=[(loop.name, loop.end) for loop in taps],
            channels=channels,
            input_address=frame.address(x, corner),
            first_channel=frame.text(indices.flatten(tap, runs) * channels),
            line=frame.text(strides[-3] * down.dilation * down.stride),
            pixel=frame.text(strides[-2] * across.dilation * across.stride),
            weights=frame.address(w, (0, 0, 0)),
            panels=panels,
            fetched=fetched,
            fetches_input=dims.estimate(x.type.nbytes) > far,
            full_panels=filters // tile.columns,
            rows=extent(height, top, down),
            columns=extent(width, left, across),
            finish_full=finish(tile.columns) if filters >= tile.columns else None,
            finish_last=finish(filters % tile.columns) if filters % tile.columns else None,
        )
        work = total * scheme.points * depth * filters
        return Code(
            f"winograd F({down.outputs}x{across.outputs}) {tile.rows}x{tile.columns}",
            text,
            stretches * dims.ceil_div(stretch, band) * scheme.parts,
            work // tile.lanes,
            2 * work,
            scratch=4 * (scheme.points * (inputs + products) + across.points * staged),
            helpers=render("winograd_parts.c.j2", **values),
            notes={"weights": "plain" if scheme.is_plain else "transformed"},
        )


def _sum_of(terms: Terms) -> str:
    """The sum in C, starting from a term that needs no multiply."""
    terms = sorted(terms, key=lambda term: term[0] != 1)
    scaled = (x if abs(k) == 1 else f"{c.literal(abs(k), FLOAT32)} * {x}" for k, x in terms)
    text = " ".join(f"{'+-'[k < 0]} {x}" for (k, _), x in zip(terms, scaled, strict=True))
    return text.removeprefix("+ ")
