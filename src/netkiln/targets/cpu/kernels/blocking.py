"""The loops around a float product's register tiles: blocks of rows, and passes over the depth."""

from dataclasses import dataclass, replace
from functools import partial
from math import gcd

from netkiln.codegen import c, indices
from netkiln.codegen.nest import Loop, loops_over
from netkiln.codegen.scalar import Block, Frame
from netkiln.ir import Dim, dims
from netkiln.targets.cpu.code import Code, render, streams, vector_loops
from netkiln.targets.cpu.kernels.tiles import MAX_CHAIN, Problem, Tile
from netkiln.targets.cpu.machine import Machine

#: How many weights ahead a lone tile fetches.
_LEAD = 2048
#: One row does nothing but load weights. Fetches only slow that, if they fit in this many bytes.
_LAST_CACHE = 16 << 20
#: The most terms in one pass, and the most tiles whose totals wait between passes.
_PASS = 1024
_WAITING_TILES = 16


@dataclass(frozen=True)
class _Passes:
    """A tile's call runs `inner`, the first of them for up to `length` trips from one of `count`
    starts. The calls' sums are added in float64, so that no depth is too deep."""

    outer: tuple[Loop, ...]
    inner: tuple[Loop, ...]
    length: Dim

    @property
    def count(self) -> Dim:
        return dims.ceil_div(self.inner[0].end, self.length) if self.is_cut else 1

    @property
    def is_cut(self) -> bool:
        return self.length != self.inner[0].end

    @property
    def total(self) -> Dim:
        return dims.product(loop.end for loop in self.outer) * self.count

    @property
    def terms_a_trip(self) -> Dim:
        return dims.product(loop.end for loop in self.inner[1:])


def _passes(loops: tuple[Loop, ...], most: int | None) -> _Passes:
    """`loops` in passes of about equal length, each of up to `most` terms."""
    if most is None:
        return _Passes((), loops, loops[0].end)
    level, terms = len(loops) - 1, 1
    while isinstance(trips := loops[level].end, int) and level and terms * trips <= most:
        level, terms = level - 1, terms * trips
    length = most // terms
    if isinstance(trips, int):
        length = -(-trips // -(-trips // length))
        # Bfloat16 terms go in pairs.
        length += length % 2 if level == len(loops) - 1 and length < trips else 0
    return _Passes(loops[:level], loops[level:], length)


def _pass_terms(problem: Problem, tile: Tile, machine: Machine, itemsize: int) -> int | None:
    """The panel at work and the one that is being fetched both have to fit in the cache."""
    fitting = machine.cache // 3 // (tile.columns * itemsize)
    is_shared = dims.estimate(*problem.rows) > tile.rows
    if is_shared and dims.estimate(problem.depth) > 1.5 * fitting:
        return min(fitting, _PASS)
    return None if dims.at_most(problem.depth, MAX_CHAIN) else _PASS


def _block_tiles(problem: Problem, tile: Tile, machine: Machine, itemsize: int, most: int) -> int:
    """How many tiles of rows meet one panel before the next panel's turn.

    While all panels fit in the cache, one tile of rows meets them all. Otherwise they stream past
    as many rows as the cache holds.
    """
    rows, depth = dims.product(problem.rows), dims.estimate(problem.depth)
    if dims.estimate(problem.columns) * depth * itemsize <= machine.cache // 2:
        return 1
    overlap = 1
    if window := problem.window:
        overlap = max(dims.estimate(*window.size) // dims.estimate(*window.strides), 1)
    tiles = max(machine.cache // 2 * overlap // (depth * itemsize * tile.rows), 8)
    tiles = min(tiles, most or tiles)
    if not isinstance(rows, int):
        return tiles
    count = -(-rows // tile.rows)
    panels = dims.estimate(*problem.batches, dims.ceil_div(problem.columns, tile.columns))
    for_threads = -(-2 * machine.threads // panels) if machine.threads > 1 else 1
    return -(-count // max(-(-count // tiles), for_threads))


def code(frame: Frame, problem: Problem, tile: Tile, machine: Machine, band: Dim = 0) -> Code:
    """With a `band`, an item is one row, and a call is for about that many rows of one batch."""
    (x, w), rows = frame.anchor.inputs, dims.product(problem.rows)
    itemsize, pitch = w.dtype.itemsize, frame.places[w].strides[-2]
    taps, offset, run = problem.walk(x, frame.places[x].strides)
    walk = (*taps, k := Loop.over("k", run))
    passes = _passes(walk, _pass_terms(problem, tile, machine, itemsize))
    turns = _block_tiles(problem, tile, machine, itemsize, _WAITING_TILES * (passes.total != 1))

    batches, batch = loops_over("b", problem.batches)
    panel = Loop.over("panel", dims.ceil_div(problem.columns, tile.columns))
    heights, block = tile.heights(rows), turns * tile.rows
    loops = (*batches, Loop.over("block", dims.ceil_div(rows, block)), panel)
    shape = tuple(loop.count for loop in loops)
    items = dims.product(shape)
    trip = indices.unflatten(indices.variable("item", items), shape)
    limits, span = ("begin", "end"), ("0", frame.text(rows))
    if band != 0:
        heights = sorted({*tile.heights(band), *tile.heights(dims.size("any"))}, reverse=True)
        turns, block = 1, -(-dims.estimate(band) // tile.rows) * tile.rows
        first = indices.variable("begin", dims.product(problem.batches) * rows)
        item = indices.variable("item", rows * panel.count)
        trip = indices.unflatten(first // rows, shape[:-2])
        trip += indices.unflatten(item, (rows, panel.count))
        limits = ("0", frame.text(f"(end - begin + {block - 1}) / {block} * ", panel.count))
        span = (start := frame.text(first % rows), f"{start} + end - begin")

    # Where a pass starts, in a row and in the panel.
    grid = (*(loop.end for loop in passes.outer), passes.count)
    *outer, piece = indices.unflatten(indices.variable("pass", passes.total), grid)
    corner = (*outer, piece * passes.length, *[0] * (len(passes.inner) - 1))
    at = {loop.symbol.name: i for loop, i in zip(walk, corner, strict=True)}
    skipped = dims.substitute(offset + k.index, at)
    term = indices.flatten(corner, tuple(loop.end for loop in walk))

    def row_address(row: Dim) -> str:
        place = frame.places[x]
        where = place.offset(problem.row_start(x, batch, indices.variable("m", rows) + row))
        return frame.text(f"&{frame.pointer(place)}[", where + skipped, "]")

    fetched: dict[str, int] = {}

    def finish(count: Dim) -> str:
        column, body = replace(Loop.over("j", tile.columns), end=count), Block(frame)
        at = panel.index * tile.columns + column.index
        index = problem.result_index(batch, indices.variable("row", rows), at)
        body.finish(index, "sum[", column.index, "]")
        if dims.estimate(frame.anchor.type.nbytes) > machine.cache // 2:
            fetched.update(streams(body, column, "row"))
        return vector_loops(frame, (column,), body)

    # A tile fetches its share of the next weights or, if they all stay in the cache, the next rows.
    unit, terms = 4 // itemsize, passes.length * passes.terms_a_trip
    ahead, pace = frame.text("weights + ", terms * tile.columns), 0
    if turns > 1:
        pace = -(-4 * tile.columns // turns)
    elif band == 0 and (weight_bytes := dims.estimate(w.type.nbytes)) > machine.cache:
        if rows != 1 or weight_bytes > _LAST_CACHE:
            ahead, pace = f"weights + {_LEAD}", 4 * tile.columns
    elif band == 0 and passes.total == 1 and _rows_stream(frame, problem, machine):
        share = dims.ceil_div(tile.rows * run, panel.count)
        ahead = frame.text(row_address(tile.rows), " + ", panel.index * share)
        pace = -(-4 * tile.rows // dims.estimate(panel.count))

    full, left = problem.columns // tile.columns, problem.columns % tile.columns
    trips = [frame.text(loop.end) for loop in passes.inner]
    trips[0] = "trips" if passes.is_cut else trips[0]
    in_pass = dims.substitute(offset, {loop.symbol.name: 0 for loop in passes.outer})
    in_panel = indices.broadcast_index((*batch, panel.index, 0, 0), w.shape)
    remaining = passes.inner[0].end - piece * passes.length
    values = {
        "tile": tile,
        "heights": heights,
        "left": c.storage(x.dtype),
        "right": c.storage(w.dtype),
        "unit": unit,
        "taps": [(loop.name, n) for loop, n in zip(passes.inner[:-1], trips, strict=False)],
        "run": trips[-1],
        "run_offset": frame.text(in_pass),
        "panel_stride": frame.text(pitch),
        "pace": pace,
        "trip": [(loop.name, frame.text(i)) for loop, i in zip(loops, trip, strict=True)],
        "limits": limits,
        "order": _order(frame, panel.count, machine) if band == 0 else "turn",
        "span": span,
        "block": block,
        "passes": frame.text(passes.total),
        "trips": frame.text("nk_dim_min(", passes.length, ", ", remaining, ")") * passes.is_cut,
        "row_addresses": [row_address(row) for row in range(heights[0])],
        "weights": frame.text(frame.address(w, in_panel), " + ", term // unit * pitch),
        "ahead": ahead,
        "full_panels": frame.text(full),
        "finish_full": finish(tile.columns) if full != 0 else None,
        "finish_last": finish(left) if left != 0 else None,
        "fetched": fetched,
    }
    part = partial(render, **values, sizes=list(frame.sizes.values()))
    return Code(
        f"{'conv' if problem.window else 'matmul'} {tile.rows}x{tile.columns}",
        part("blocking.c.j2"),
        items,
        (2 * problem.multiplies + 3 * w.type.size) // (2 * tile.lanes),
        2 * problem.multiplies,
        scratch=8 * block * tile.columns * (passes.total != 1),
        helpers=part("tile.c.j2"),
    )


def _order(frame: Frame, panels: Dim, machine: Machine) -> str:
    """Which item is done at each `turn`. On a loop's odd trips each thread takes its panels
    backwards, and so starts with the weights that are still in its cache."""
    weights = dims.estimate(frame.anchor.inputs[1].type.nbytes)
    if frame.trip is None or not isinstance(panels, int) or weights <= machine.cache // 2:
        return "turn"
    share = panels // gcd(panels, machine.threads)
    return f"{frame.size(frame.trip)} % 2 ? turn + {share - 1} - turn % {share} * 2 : turn"


def _rows_stream(frame: Frame, problem: Problem, machine: Machine) -> bool:
    """Whether the left operand is large, and its rows are read once, one after the other."""
    x = frame.anchor.inputs[0]
    once = x.shape[-1] == problem.depth and x.shape[:-1] == frame.anchor.shape[:-1]
    large = dims.estimate(x.type.nbytes) > machine.cache // 2
    return once and large and frame.places[x].is_dense(x.shape)
