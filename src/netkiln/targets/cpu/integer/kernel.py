"""The integer kernel: one loop nest for every dot product, convolution and matrix product."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import product
from typing import Any

from netkiln.codegen import c, indices
from netkiln.codegen.fusion import Access
from netkiln.codegen.nest import Loop, loops_over
from netkiln.codegen.scalar import Block, Frame
from netkiln.ir import Dim, Shape, dims
from netkiln.ops import Window
from netkiln.targets.cpu.code import Code, CpuOp, render, vector_loops
from netkiln.targets.cpu.integer import winograd
from netkiln.targets.cpu.integer.dots import Dot, Planes
from netkiln.targets.cpu.integer.steps import Steps
from netkiln.targets.cpu.kernels.tiles import Problem, Tile
from netkiln.targets.cpu.machine import Machine

#: `NK_MAX_TILE`.
_MAX_TILE = 8
#: Independent dot products that hide their latency.
_IN_FLIGHT = 8
#: What it costs to find and store a row, and to call a tile, in dot products.
_ROW_COST, _TILE_COST = 8, 20
#: From this many words on, sums may pass through memory on their way to the steps.
_LEAST_APART = 16
_CACHE_LINE = 64
#: Weights of up to this many bytes stay in the first-level cache.
_FIRST_LEVEL = 24 << 10


def choose_tile(problem: Problem, dot: Dot, machine: Machine, packed: Planes | None) -> Tile:
    """The tile with the fewest estimated cycles, of those that can give `packed` bits."""
    rows, columns = dims.product(problem.rows) // dot.rows_a_sum, dims.estimate(problem.columns)
    words = dims.estimate(problem.depth) / (
        dot.planes.per_word // 2 if dot.planes else dot.per_word
    )
    loads = 2 if dot.kind == "masked_bits" else 1

    def step(height: int, vectors: int) -> float:
        once = (_ROW_COST * height + _TILE_COST) / words
        return max(height * vectors, _IN_FLIGHT) + 0.2 * height + 0.4 * vectors * loads + once

    def cycles(tile: Tile) -> float:
        whole, left = divmod(rows if isinstance(rows, int) else 20 * tile.rows, tile.rows)
        column = whole * step(tile.rows, tile.vectors) + (left > 0) * step(left, tile.vectors)
        return column / (whole * tile.rows + left) * -(-columns // tile.columns)

    def candidates() -> Iterator[Tile]:
        for vectors in [4] if dot.is_paired else range(1, _MAX_TILE + 1):
            if packed and not packed.is_tiled_by(vectors * machine.lanes, columns):
                continue
            room = (machine.registers - dot.spare_registers(machine)) // vectors - loads
            tallest = min(max(room, 1 if packed else 0), _MAX_TILE)
            yield from (Tile(height, vectors, machine.lanes) for height in range(1, tallest + 1))

    best = min(candidates(), key=cycles)
    return replace(best, rows=best.rows * dot.rows_a_sum)


@dataclass(frozen=True)
class IntegerProduct(CpuOp):
    """Sums that take `steps`, and end as int32, bytes or `packed` bits.

    The operands are `(x, panels[, excess][, skip][, curve][, table])`.
    With a `pool`, the rows of `problem` are the pool's results, and its window steps from one of
    those to the next; `places` are then the corners of the pooled windows, relative to the first.
    """

    problem: Problem
    tile: Tile
    dot: Dot
    #: How many taps of the window's last axis are one run of words.
    merged: int
    multiplies: Dim
    places: tuple[tuple[int, ...], ...]
    steps: Steps
    packed: Planes | None

    @property
    def takes_epilogue(self) -> bool:
        return self.packed is None

    def access(self, operand: int) -> Access:
        return "rows" if self.steps.has_skip and operand == 2 + self.dot.has_excess else "dense"

    def code(self, frame: Frame, machine: Machine) -> Code:
        problem, tile, (x, panels, *others) = self.problem, self.tile, frame.anchor.inputs
        excess = others.pop(0) if self.dot.has_excess else None
        skip = others.pop(0) if self.steps.has_skip else None
        skip_size = skip.dtype.itemsize if skip else 0
        curve = others.pop(0) if self.steps.has_curve else None
        rows, (count, steps) = dims.product(problem.rows), panels.shape[-4:-2]
        panel_bytes = dims.product(panels.shape[-3:]) * panels.dtype.itemsize
        block = self._block_rows(panel_bytes, count, x.type.nbytes, machine)

        batches, batch = loops_over("b", problem.batches)
        panel, row = Loop.over("panel", count), indices.variable("row", rows)
        loops = (*batches, Loop.over("block", dims.ceil_div(rows, block)), panel)
        shape = tuple(loop.count for loop in loops)
        items, first = dims.product(shape), panel.index * tile.columns
        trip = indices.unflatten(indices.variable("item", items), shape)

        def address(operand: Any, *index: Dim) -> str:
            return frame.address(operand, indices.broadcast_index(index, operand.shape))

        def finish(first: Dim, width: Dim) -> str:
            column = replace(
                Loop.over("j", width if isinstance(width, int) else tile.columns), end=width
            )
            index, body = problem.result_index(batch, row, first + column.index), Block(frame)
            if (target := _copied_to(frame, index, column)) is not None:
                return frame.text(
                    f"memcpy({target}, {held}, ", width * self.result.dtype.itemsize, ");"
                )
            body.finish(index, f"({held})[", column.index, "]")
            return vector_loops(frame, (column,), body)

        def fetch(first: Dim, width: Dim) -> str:
            source = address(skip, *problem.result_index(batch, row, first))
            target = f"skip + r * {tile.columns * skip_size}"
            return frame.text(f"memcpy({target}, {source}, ", width * skip_size, ");")

        *corner, channel = problem.row_start(x, batch, row)
        channel = first if self.dot.is_depthwise else channel
        strides = tuple(s * x.dtype.itemsize for s in frame.places[x].strides[1:-1])
        runs = [[frame.text(n) for n in self._runs(place, strides)] for place in self.places]
        words = steps // (len(runs[0]) * (2 if self.dot.kind == "masked_bits" else 1))
        words //= winograd.POINTS if self.dot.is_winograd else 1
        full, held = problem.columns // tile.columns, f"results + r * {tile.columns}"
        # The first column and the width of a full panel, and of the one after those.
        spans = (
            (Loop.over("panel", full).index * tile.columns, tile.columns) if full != 0 else None,
            (full * tile.columns, left) if (left := problem.columns % tile.columns) != 0 else None,
        )
        bits_address = None
        if self.packed:
            *where, _ = problem.result_index(batch, row, 0)
            word, inside = first // self.packed.per_word, first % self.packed.per_word
            byte = word * 4 * self.packed.count + inside // self.packed.per_byte
            target = frame.element(frame.kernel.place, (*where, byte))
            bits_address = frame.text("&", *target)
        shared = {"tile": tile, "heights": self._heights()}
        text = render(
            "integer.c.j2",
            **shared,
            runs=[run for place in runs for run in place],
            words=frame.text(words),
            trip=[(loop.name, frame.text(i)) for loop, i in zip(loops, trip, strict=True)],
            rows=frame.text(rows),
            block_rows=block,
            row_address=frame.address(x, (*corner, channel)),
            panel_address=address(panels, *batch, panel.index, 0, 0, 0),
            panel_bytes=frame.text(panel_bytes),
            table_address=others and address(others[0], *batch, panel.index, 0, 0),
            excess_address=excess and frame.address(excess, (panel.index * tile.vectors,)),
            bits_address=bits_address,
            skip_bytes=tile.rows * tile.columns * skip_size,
            curve_address=curve and frame.address(curve, (0,)),
            element=c.storage(self.result.dtype),
            full_panels=frame.text(full),
            fetch=skip and [span and fetch(*span) for span in spans],
            finish=not self.packed and [span and finish(*span) for span in spans],
        )
        helpers = render(
            "integer_tile.c.j2",
            **shared,
            dot=self.dot,
            planes=self.dot.planes,
            element=c.storage(self.result.dtype if self.packed else self.steps.dtype),
            steps=self.steps,
            packed=self.packed,
            pitch=self.result.shape[-1],
            places=len(runs),
            runs=len(runs[0]),
            words=words,
            apart=self.dot.is_crowded(machine) and dims.estimate(steps) >= _LEAST_APART,
            pace=self._pace(block, panels.type.nbytes),
        )
        work = dims.product((*problem.batches, rows, count, steps)) * len(runs) * tile.vectors
        work //= self.dot.rows_a_sum
        work *= self.dot.planes.count if self.dot.planes else 1
        cycles = work + 2 * self.result.size // machine.lanes
        return Code(self._kind(), text, items, cycles, 2 * self.multiplies, helpers=helpers)

    def _heights(self) -> list[int]:
        each = self.dot.rows_a_sum
        sums = replace(self.tile, rows=self.tile.rows // each)
        return [n * each for n in sums.heights(dims.product(self.problem.rows) // each)]

    def _kind(self) -> str:
        name = "conv" if self.problem.window else "matmul"
        name = (
            "depthwise" if self.dot.is_depthwise else "winograd" if self.dot.is_winograd else name
        )
        held = "bits" if self.dot.planes else "int16" if self.dot.kind == "shorts" else "int8"
        fused = ["pool"] * (len(self.places) > 1) + ["add"] * self.steps.has_skip
        fused += ["curve"] * self.steps.has_curve + ["pack"] * bool(self.packed)
        return " ".join([f"{name} {held} {self.tile.rows}x{self.tile.columns}", *fused])

    def _runs(self, place: tuple[int, ...], strides: Shape) -> list[Dim]:
        """Where each run starts, in bytes from a row's first element."""
        window: Window | None = self.problem.window
        if window is None:
            return [0]
        size = (*window.size[:-1], window.size[-1] // self.merged) if window.size else ()
        steps = tuple(d * s for d, s in zip(window.dilations, strides, strict=True))
        start = indices.dot(place, strides)
        runs = [start + indices.dot(tap, steps) for tap in product(*map(range, size))]
        return runs + runs[-1:] * (self.dot.is_paired and len(runs) % 2)

    def _block_rows(self, panel_bytes: Dim, panels: Dim, input_bytes: Dim, machine: Machine) -> int:
        """How many rows meet one panel before the next panel's turn."""
        rows, height = dims.product(self.problem.rows), self.tile.rows
        if self.dot.is_depthwise or dims.estimate(panel_bytes, panels) <= _FIRST_LEVEL:
            return 2 * height
        a_row = dims.estimate(input_bytes) // dims.estimate(rows, *self.problem.batches) + 1
        tiles = max(machine.cache // 8 // (a_row * height), 16)
        if isinstance(rows, int):
            count = -(-rows // height)
            others = dims.estimate(*self.problem.batches, panels)
            least = -(-2 * machine.threads // others) if machine.threads > 1 else 1
            tiles = -(-count // max(-(-count // tiles), least))
        return tiles * height

    def _pace(self, block: int, weight_bytes: Dim) -> int:
        """While one panel is at work the next is fetched, spread evenly over the block's tiles."""
        turns = block // self.tile.rows * len(self.places)
        if dims.estimate(weight_bytes) <= _FIRST_LEVEL or turns < 2:
            return 0
        step = self.tile.columns * 4 * (2 if self.dot.kind == "masked_bits" else 1)
        return min(-(-step // turns), _CACHE_LINE)


def _copied_to(frame: Frame, index: indices.Index, column: Loop) -> str | None:
    """Where a row of results starts, if it is stored as it is and in one piece."""
    kernel = frame.kernel
    if len(kernel.members) > 1 + len(kernel.spine):
        return None
    for view in kernel.spine:
        index = indices.result_index(view, index)
    offset = kernel.place.offset(index)
    if dims.coefficient(offset, column.symbol) != 1:
        return None
    return frame.text(f"{frame.pointer(kernel.place)} + ", offset - column.index)
