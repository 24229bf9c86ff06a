"""The NumPy meaning of an integer product. It reads packed operands as the micro-kernel does."""

import numpy as np

from netkiln.codegen import indices
from netkiln.ir import Array, Range, dims
from netkiln.ir.types import INT64
from netkiln.targets.cpu.integer import outliers, winograd
from netkiln.targets.cpu.integer.dots import Dot
from netkiln.targets.cpu.integer.layout import Layout, Operands


def evaluate(layout: Layout, operands: Operands[Array]) -> Array:
    """The results in their order, as `[..., columns]`, or as the bytes of their planes."""
    problem, steps, batches = layout.problem, layout.steps, dims.static(layout.problem.batches)
    # A convolution's batches are its groups, which lie side by side in each row.
    axis, rows = 1 if problem.window else 0, dims.estimate(*problem.rows)
    shape = [rows, dims.estimate(problem.columns)]
    shape.insert(axis, dims.estimate(*batches))
    results = []
    for number, batch in enumerate(np.ndindex(batches)):
        table = np.zeros((0, 0), INT64)
        if operands.table is not None:
            table = _columns(layout, operands.table[batch])
        start = 0 if steps.start is None else table[steps.start]
        places = [start + sums for sums in _sums(layout, operands, batch)]
        for step in steps.flip:
            places = [step.evaluate(sums, table) for sums in places]
        sums = np.max(places, 0)
        skip = np.zeros_like(sums)
        if operands.skip is not None:
            skip[:, : shape[-1]] = operands.skip.reshape(shape).take(number, axis)
        for step in steps.sequence:
            sums = step.evaluate(sums, table, skip)
        if packed := layout.packed:
            bits = np.stack([step.evaluate(sums, table) for step in steps.planes], 1)
            words = bits.reshape(rows, packed.count, -1, 4, packed.per_byte).swapaxes(1, 2)
            return np.packbits(words, -1, "little")
        stored = Range.of_type(steps.dtype)
        results.append(np.clip(sums[:, : shape[-1]], stored.low, stored.high).astype(steps.dtype))
    result = np.stack(results, axis)
    return result if operands.lookup is None else np.asarray(operands.lookup[result.view(np.uint8)])


def _columns(layout: Layout, panels: Array) -> Array:
    """`[panel, line, column, ...]` as `[line, column, ...]`, with the channels in order."""
    if layout.dot.is_paired:
        by_lane = panels.reshape(*panels.shape[:2], 4, layout.tile.lanes, *panels.shape[3:])
        panels = by_lane.swapaxes(2, 3).reshape(panels.shape)
    return panels.swapaxes(0, 1).reshape(panels.shape[1], -1, *panels.shape[3:])


def _sums(layout: Layout, operands: Operands[Array], batch: tuple[int, ...]) -> list[Array]:
    """`[row, column]`, for each place of a pool."""
    (x, panels, *_), dot = operands, layout.dot
    w = _columns(layout, panels[dims.static(indices.broadcast_index(batch, panels.shape[:-4]))])
    strides = indices.dense_strides(x.shape)
    places = [dims.static(runs) for runs in layout.runs(strides, x.itemsize)]
    words = dims.estimate(layout.words(len(w), len(places[0])))
    if operands.outliers is not None:
        w = w + outliers.unlisted(operands.outliers, w.shape, words, layout.tile.lanes)
    if dot.is_paired:
        w = w.reshape(*w.shape[:2], 2, 2).sum(-1).swapaxes(1, 2).reshape(-1, w.shape[1], 1)
    data = np.ascontiguousarray(x).reshape(-1).view(np.uint8)
    rows = range(0, dims.estimate(*layout.problem.rows), dot.rows_a_sum)
    corners = (layout.problem.row_start(x.shape, batch, row) for row in rows)
    starts = np.array([indices.dot(corner, strides) for corner in corners], INT64) * x.itemsize
    planes = dot.planes.count if dot.planes else 1
    length = w.shape[1] if dot.is_depthwise else dot.word_bytes * words * planes

    def products(runs: tuple[int, ...], offset: int, w: Array) -> Array:
        seen = (
            data.take(starts[:, None] + run + offset + np.arange(length), mode="clip")
            for run in runs
        )
        parts = [_dot(dot, *pair) for pair in zip(seen, np.split(w, len(runs)), strict=True)]
        return np.asarray(sum(parts), INT64)

    if not dot.winograd_axes:
        return [products(runs, 0, w) for runs in places]
    parts = enumerate(np.split(w, dot.points))
    points = np.stack([products(places[0], p * length, w) for p, w in parts])
    return [winograd.results(points, dot.winograd_axes)]


def _dot(dot: Dot, seen: Array, w: Array) -> Array:
    """One run's bytes, `[row, byte]`, by its weights, `[word, column, element]`."""
    if dot.is_depthwise:
        return np.asarray(seen.view(dot.activations).astype(INT64) * w[0, :, 0])
    if not dot.planes:
        matrix = w.swapaxes(1, 2).reshape(-1, w.shape[1])
        return np.asarray(seen.view(dot.activations) @ matrix.astype(np.float64))
    bits = np.unpackbits(w, -1).reshape(-1, dot.loads, w.shape[1], 32).transpose(1, 0, 3, 2)
    signs, *masks = bits.reshape(dot.loads, -1, w.shape[1]).astype(np.float64)
    mask, planes = (
        masks[0] if masks else 1,
        np.unpackbits(seen, -1).reshape(len(seen), -1, dot.planes.count, 32),
    )
    directions = np.where(np.arange(dot.planes.count) < dot.planes.negative, -1, 1)
    # A bit differs from a weight's if it is set and the weight's is not, or the reverse.
    levels = np.einsum("rwpb,p->rwb", planes, directions).reshape(len(seen), -1)
    return np.asarray(levels @ (mask * (1 - 2 * signs)) + directions.sum() * (mask * signs).sum(0))
