"""One integer layer as its kernel: activations held as it wants them, and weights in panels."""

from __future__ import annotations

from dataclasses import dataclass, replace
from itertools import product
from math import prod

import numpy as np

from netkiln.ir import Array, Dim, DType, Node, Op, Range, TensorType, dims
from netkiln.ir.dims import ceil_div
from netkiln.ir.types import INT32, INT64
from netkiln.ops import Constant, Conv, Pad, Pool, Threshold, Window, build
from netkiln.ops.quantized import narrowest
from netkiln.targets.cpu.gemm.problem import Problem, Tile, pack
from netkiln.targets.cpu.integer import depthwise, dots, outliers, winograd
from netkiln.targets.cpu.integer.dots import Dot, Planes
from netkiln.targets.cpu.integer.layout import Layout
from netkiln.targets.cpu.integer.product import IntegerProduct, choose_tile
from netkiln.targets.cpu.integer.scaling import Residual, Scaling
from netkiln.targets.cpu.integer.steps import StepBuilder
from netkiln.targets.cpu.machine import Machine

_MAX_FOLDED = 8


@dataclass(frozen=True)
class PooledSums(Op):
    """A max pool over a product's sums; in a `falling` channel, a min pool."""

    window: Window
    falling: tuple[bool, ...]

    def infer(self, *inputs: Node) -> TensorType:
        return Pool("max", self.window).infer(*inputs)


@dataclass(frozen=True)
class Layer:
    """A product and what its kernel does after it. `nodes` end in the result, and `skip` is
    the other term of the one residual among the `steps`. `lookup` is the table of a last `Lookup`.

    If `dot` counts bits, `source` is what they were packed from, before any flattening. If the
    layer has `packed`, it ends in a threshold and gives those planes in place of its result.
    """

    nodes: tuple[Node, ...]
    dot: Dot
    source: Node
    pool: PooledSums | None = None
    steps: tuple[Scaling | Residual, ...] = ()
    skip: Node | None = None
    lookup: Node | None = None
    packed: Planes | None = None

    @property
    def product(self) -> Node:
        return self.nodes[0]


def lowered(layer: Layer, x: Node, w: Node, skip: Node | None, machine: Machine) -> Node:
    """The layer's result, given its operands. For a dot product of bits, `x` is packed."""
    node, result = layer.product, layer.nodes[-1]
    dtype = _stored_type(layer)
    if layer.dot.is_depthwise and dtype != INT32 and not skip:
        layer = replace(layer, dot=dots.in_pairs(node, machine.isa) or layer.dot)
    dot, (problem, places) = layer.dot, _problem(layer, machine)
    tile = choose_tile(problem, dot, machine, layer.packed)
    width = layer.packed.filled(dims.estimate(problem.columns)) if layer.packed else problem.columns

    builder = StepBuilder(_offset(layer, problem))
    if dot.planes:
        if not isinstance(node.op, Conv):
            rows = node.inputs[0].shape[:-1]
            x = build.reshape(x, (*rows, x.shape[-1] * (w.shape[-2] // layer.source.shape[-1])))
        w, negatives = _bit_weights(w, layer)
        builder.scale = dot.planes.levels[1] - dot.planes.levels[0]
        directions = dot.planes.count - 2 * dot.planes.negative
        builder.offset = builder.offset - builder.scale * directions * negatives
    else:
        x = _held(x, dot)
    _add_steps(builder, layer, Range.of_type(dtype))
    if layer.packed:
        shape = (*result.shape[:-1], 4 * layer.packed.words(dims.estimate(width)))
        kind = TensorType(np.uint8, shape)
    else:
        shape = (
            (*problem.rows, problem.columns) if dot.is_paired or dot.winograd_axes else result.shape
        )
        kind = TensorType(result.dtype if layer.lookup else dtype, shape, result.range)

    merged = _merged_taps(node, dot)
    multiplies = Problem.of(node).multiplies
    if dot.winograd_axes:
        skip = skip and winograd.by_patch(skip, dot.winograd_axes)
        multiplies = problem.multiplies // dot.rows_a_sum
    operands = [*_factors(layer, x, w, problem, tile, width), *filter(None, (skip, layer.lookup))]
    operands += [_table(builder, dot, problem, tile, width)] if builder.table else []
    steps = replace(builder.steps, dtype=dtype, has_skip=bool(skip), has_lookup=bool(layer.lookup))
    op = IntegerProduct(
        kind, Layout(problem, tile, dot, merged, places, steps, layer.packed), multiplies
    )
    sources = tuple(dict.fromkeys(source for part in layer.nodes for source in part.sources))
    made = replace(op(*operands), sources=sources)
    if dot.winograd_axes:
        made = winograd.by_line(made, dot.winograd_axes, result.shape)
    if not layer.packed:
        made = build.cast(build.reshape(made, result.shape), result.dtype)
    return replace(made, name=result.name, sources=sources)


def _factors(
    layer: Layer, x: Node, w: Node, problem: Problem, tile: Tile, width: Dim
) -> list[Node]:
    """The padded activations, the panels of weights, and their outliers if they have any."""
    node, dot = layer.product, layer.dot
    merged, left_out = _merged_taps(node, dot), []
    if dot.is_paired:
        overrun = -problem.columns % tile.columns
        return [_padded(x, node, -dot.base, overrun), _paired_panels(w, problem, tile)]
    if axes := dot.winograd_axes:
        panels, _ = _panels(winograd.weight_points(w, axes), layer, problem, merged, tile, width)
        x = _padded(x, winograd.lengthened(node, axes), 0, 0)
        return [winograd.input_points(x, axes), panels]
    if dot.has_outliers:
        w, entries = _without_outliers(w, merged, tile, width)
        left_out = [entries]
    panels, overrun = _panels(w, layer, problem, merged, tile, width)
    return [_padded(x, node, 0 if dot.planes else -dot.base, overrun), panels, *left_out]


def _stored_type(layer: Layer) -> DType:
    """That of a tile's results. Steps may narrow them to bytes, and a lookup needs bytes."""
    if layer.packed or not (layer.steps or layer.lookup):
        return INT32
    dtype = narrowest(layer.nodes[-2 if layer.lookup else -1].range)
    return dtype if dtype.itemsize == 1 else INT32


def _add_steps(builder: StepBuilder, layer: Layer, stored: Range) -> None:
    if layer.pool:
        builder.pool(np.array(layer.pool.falling))
    for step in layer.steps:
        builder.requantize(step, stored if step is layer.steps[-1] else Range.of_type(INT32))
    if layer.packed:
        builder.threshold(layer.nodes[-1], layer.packed)
    else:
        builder.settle()


def to_planes(x: Node, planes: Planes, machine: Machine) -> Node:
    """`x` as bits, which is a layer too: each channel times 1, and a threshold at each level."""
    *rows, channels = x.shape
    line = build.reshape(x, (1, dims.product(rows), channels))
    sums = depthwise.copied(line)
    values = replace(x.range, low=planes.levels[0], high=planes.levels[-1])
    values = replace(values, bipolar=planes.levels == (-1, 1))
    limits = build.constant(np.array(planes.levels[1:], INT32)[:, None])
    levels = Threshold(values, INT32)(sums, limits, build.constant([False]))
    sums = replace(sums, sources=x.sources)
    layer = Layer((sums, levels), Dot("depthwise", values.low), line, packed=planes)
    bits = lowered(layer, line, sums.inputs[1], None, machine)
    return build.reshape(bits, (*rows, bits.shape[-1]))


def _problem(layer: Layer, machine: Machine) -> tuple[Problem, tuple[tuple[int, ...], ...]]:
    """The kernel's rows and columns, and the places of a pool's window."""
    axes = layer.dot.winograd_axes
    problem = winograd.problem_of(layer.product, axes) if axes else Problem.of(layer.product)
    if layer.dot.is_depthwise:
        problem = replace(problem, batches=(1,), columns=layer.product.shape[-1])
    if (own_window := problem.window) is None:
        return problem, ((),)
    own = own_window.strides
    if layer.pool is None:
        problem = _folded(problem, 4 * machine.lanes) if layer.dot.is_paired else problem
        return problem, ((0,) * len(own),)
    pool = layer.pool.window
    strides = tuple(a * b for a, b in zip(own, pool.strides, strict=True))
    slides = zip(pool.size, pool.dilations, own, strict=True)
    places = product(*(range(0, n * d * s, d * s) for n, d, s in slides))
    window = replace(own_window, strides=strides)
    return replace(problem, rows=layer.nodes[-1].shape[:-1], window=window), tuple(places)


def _folded(problem: Problem, width: int) -> Problem:
    """A depthwise problem with neighbouring pixels as one row, if that fills tiles better."""
    (*lead, pixels), window, channels = problem.rows, problem.window, dims.estimate(problem.columns)
    assert window is not None
    if window.strides[-1] != 1 or not isinstance(pixels, int):
        return problem
    counts = (n for n in range(1, _MAX_FOLDED + 1) if pixels % n == 0)
    count = min(counts, key=lambda n: ceil_div(n * channels, width) / n)
    window = replace(window, strides=(*window.strides[:-1], count))
    return replace(problem, rows=(*lead, pixels // count), columns=count * channels, window=window)


def _offset(layer: Layer, problem: Problem) -> Array:
    """What each column's sum lacks because the kernel sees the activations less a base."""
    w = layer.product.inputs[1]
    if layer.dot.base == 0:
        return np.zeros(1, INT64)
    assert isinstance(w.op, Constant)
    columns = w.op.value.reshape(-1, *dims.static((problem.depth, w.shape[-1])))
    return np.asarray(layer.dot.base * columns.sum(1, INT64).reshape(-1))


def _held(x: Node, dot: Dot) -> Node:
    """`x - base` in the kernel's type. It goes inside a padding, so that its producer can do it."""
    if isinstance(x.op, Pad):
        return x.with_inputs(_held(part, dot) for part in x.inputs)
    x = build.cast(x, dot.activations)
    return build.sub(x, np.array(dot.base).astype(x.dtype)) if dot.base else x


def _merged_taps(node: Node, dot: Dot) -> int:
    if not isinstance(node.op, Conv) or node.op.groups > 1 or dot.winograd_axes:
        return 1
    return node.op.window.size[-1] if node.op.window.dilations[-1] == 1 else 1


def _bit_weights(w: Node, layer: Layer) -> tuple[Node, Array]:
    """Weights as bytes of sign bits, each word followed by its mask if there are any masks; and
    how many of each column's are negative."""
    planes = layer.dot.planes
    assert planes and isinstance(w.op, Constant)
    channels, columns = dims.static((layer.source.shape[-1], w.shape[-1]))
    signs = w.op.value
    for count, room in ((channels, planes.filled(channels)), (planes.per_byte, 8)):
        signs = np.pad(signs.reshape(-1, count, columns), ((0, 0), (0, room - count), (0, 0)))
    signs = signs.reshape(-1, columns)
    parts = [signs < 0, signs != 0][: layer.dot.loads]
    words = (np.packbits(part.T, 1, "little").reshape(columns, -1, 1, 4) for part in parts)
    return build.constant(np.concatenate(list(words), 2).reshape(columns, -1).T), parts[0].sum(0)


def _without_outliers(w: Node, merged: int, tile: Tile, width: Dim) -> tuple[Node, Node]:
    """Weights that cannot saturate, and the list of what they lack."""
    assert isinstance(w.op, Constant)
    kept, moved = outliers.split(w.op.value)
    channels, filters = moved.shape[-2:]
    vectors = ceil_div(dims.estimate(width), tile.columns) * tile.vectors
    entries = outliers.listed(moved.reshape(-1, merged * channels, filters), tile.lanes, vectors)
    return build.constant(kept), build.constant(entries)


def _panels(
    w: Node, layer: Layer, problem: Problem, merged: int, tile: Tile, width: Dim
) -> tuple[Node, Dim]:
    """The weights as `[*batches, panel, word, column, element]`, each run filled up to whole words;
    and by how many elements the kernel then reads past a run."""
    dot = layer.dot
    overrun: Dim = 0
    if dot.planes:
        depth = w.shape[0]
    else:
        runs = prod(problem.window.size) // merged if problem.window else 1
        run = w.shape[-2] * merged
        overrun = -run % dot.per_word
        lead = () if problem.window else w.shape[:-2]
        w = build.reshape(build.cast(w, dot.weights), (*lead, runs, run, w.shape[-1]))
        w = build.pad(w, (0,) * w.rank, (*[0] * (w.rank - 2), overrun, 0))
        depth = runs * (run + overrun)
        w = build.reshape(w, (*lead, depth, w.shape[-1]))
    if layer.packed:
        w = build.pad(w, (0,) * w.rank, (*[0] * (w.rank - 1), width - problem.columns))
    w = pack(w, replace(problem, depth=depth, columns=width), tile.columns)
    w = build.reshape(w, (*w.shape[:-2], depth // dot.per_word, dot.per_word, tile.columns))
    if dot.kind == "depthwise":
        overrun = w.shape[-4] * tile.columns - problem.columns
    return build.move_axis(w, -1, -2), overrun


def _paired_panels(w: Node, problem: Problem, tile: Tile) -> Node:
    """Depthwise weights as `nk_paired_tile` reads them: `[1, panel, pair, column, byte]`."""
    assert isinstance(w.op, Constant)
    taps = w.op.value.reshape(-1, w.op.value.shape[-1]).astype(np.int8)
    taps = np.tile(taps, dims.estimate(problem.columns) // taps.shape[1])
    taps = np.pad(taps, ((0, len(taps) % 2), (0, -taps.shape[1] % tile.columns)))
    # From [pair, tap, panel, lane, vector] to [panel, pair, vector, lane, tap].
    pairs = taps.reshape(len(taps) // 2, 2, -1, tile.lanes, 4).transpose(2, 0, 4, 3, 1)
    words = np.zeros((*pairs.shape[:-1], 4), np.int8)
    for half in (0, 1):
        words[:, :, half::2, :, half::2] = pairs[:, :, half::2]
    return build.constant(words.reshape(1, *pairs.shape[:2], tile.columns, 4))


def _padded(x: Node, node: Node, fill: int, overrun: Dim) -> Node:
    """`x` with the window's padding, and room after each line for what the kernel reads past it."""
    before: list[Dim] = [0] * x.rank
    after = before.copy()
    if isinstance(node.op, Conv) and x.rank > 2:
        before[1:-1], after[1:-1] = node.op.window.before, node.op.window.after
        after[-2] += ceil_div(overrun, x.shape[-1])
    else:
        after[-1] = overrun
    return build.pad(x, tuple(before), tuple(after), np.array(fill).astype(x.dtype))


def _table(builder: StepBuilder, dot: Dot, problem: Problem, tile: Tile, width: Dim) -> Node:
    """The steps' rows as `[*batches, panel, row, column]`."""
    *batches, columns = dims.static((*problem.batches, problem.columns))
    panels = ceil_div(dims.estimate(width), tile.columns)
    rows = []
    for values, filler in builder.table:
        row = np.full((*batches, panels * tile.columns), filler, INT32)
        row[..., :columns] = np.resize(values, (*batches, columns))
        if dot.is_paired:
            row = row.reshape(panels, tile.lanes, tile.vectors).swapaxes(1, 2)
        rows.append(row.reshape(*batches, panels, tile.columns))
    return build.constant(np.stack(rows, -2))
