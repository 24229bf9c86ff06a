"""The C of a Winograd convolution: the loops that feed `c/kernels/winograd.h`."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, replace
from math import prod

from netkiln.codegen import c, indices
from netkiln.codegen.indices import Index
from netkiln.codegen.nest import Loop, loops_over
from netkiln.codegen.scalar import Block, Frame
from netkiln.ir import Array, Dim, Node, dims
from netkiln.ir.dims import ceil_div
from netkiln.ir.types import FLOAT32
from netkiln.ops import Window
from netkiln.targets.cpu.gemm.driver import each_width
from netkiln.targets.cpu.kernel import Code
from netkiln.targets.cpu.kernels.winograd_tiling import (
    LATE_RUN,
    Axis,
    Scheme,
    goes_by_image,
    images_of,
    load_lanes,
)
from netkiln.targets.cpu.machine import Machine
from netkiln.targets.cpu.writer import KernelWriter, streams, trips

#: Floats between the points' matrices, so that they fall into different cache sets.
_SKEW = 16
#: The transform back triples a sum's error, so a deeper one goes in chains of half this many terms.
_MAX_CHAIN = 768
#: A tensor of this many times the cache is fetched ahead. A smaller one arrives in time by itself.
_FAR_CACHES = 2
#: The least number of weights by which fetching runs ahead.
_LEAD = 2048
_FORM = "form_NK_KERNEL"


class Loops:
    """An item is the `count` patches from `first`, for one part of the panels."""

    def __init__(self, frame: Frame, scheme: Scheme, window: Window, machine: Machine) -> None:
        self.frame, self.scheme, self.window, self.out = frame, scheme, window, KernelWriter(frame)
        self.down, self.across, self.tile = scheme.down, scheme.across, scheme.tile
        self.x, self.plain, self.floors, *self.transformed = frame.anchor.inputs
        panels, self.depth = dims.static(self.plain.shape[:2])
        self.panel = Loop.over("panel", panels)
        self.channels = dims.estimate(self.x.shape[-1]) * self.across.phases
        self.load_lanes, self.cache = load_lanes(self.channels, machine), machine.isa.cache
        images, self.space = images_of(frame.anchor.shape)
        grid = (*images, self.down.patches(self.space[0]), self.across.patches(self.space[1]))
        self.grid = [Loop.over(f"p{axis}", count) for axis, count in enumerate(grid)]
        *self.image, row, column = (loop.index for loop in self.grid)
        self.top, self.left = self.down.first(row), self.across.first(column)
        #: No band crosses from one stretch of this many patches into the next.
        self.stretch = dims.product(grid[1:] if goes_by_image(frame.anchor.shape) else grid)
        self.stretches = grid[0] if goes_by_image(frame.anchor.shape) else 1
        #: The floats that one point takes in scratch memory.
        self.inputs = scheme.band * self.depth + _SKEW
        self.products = scheme.band * self.tile.columns + _SKEW
        self.staged = (self.depth * self.tile.columns + _SKEW) * scheme.staged
        #: A tile's call does one point, or all of them.
        self.turns = 1 if scheme.late else scheme.points

    def code(self, scale: float) -> Code:
        out, scheme, band = self.out, self.scheme, self.scheme.band
        self._declare()
        counts = (self.stretches, ceil_div(self.stretch, band), scheme.parts)
        loops = [*map(Loop.over, ("stretch", "band", "part"), counts)]
        low, high = ((loops[2].index + n) * self.panel.end // scheme.parts for n in (0, 1))
        with out.items(loops):
            out.let("stop", "(stretch + 1) * ", self.stretch)
            out.let("first", "stretch * ", self.stretch, f" + band * {band}")
            out.let("count", f"nk_dim_min({band}, stop - first)")
            out.let("first_panel", low)
            out.line(f"float energies[{band}];\nchar is_direct[{band}];")
            with self._each_patch():
                self._to_points()
            with out.rolled("panel", high, "first_panel"):
                with out.rolled("point", self.turns):
                    self._fetch_results()
                    self._fetch_inputs()
                    self._point_at_weights()
                    self._multiply()
                with self._each_patch():
                    self._from_points(scale)
        work = trips(self.grid) * scheme.points * self.depth * self.frame.anchor.shape[-1]
        floats = scheme.points * (self.inputs + self.products) + self.across.points * self.staged
        kind = f"winograd F({self.down.outputs}x{self.across.outputs}) {self.tile}"
        code = out.code(kind, trips(loops), work // self.tile.lanes, "kernels/winograd.h")
        notes = {"weights": "plain" if scheme.is_plain else "transformed"}
        return replace(code, flops=2 * work, scratch=4 * floats, notes=notes)

    def _declare(self) -> None:
        out, strides = self.out, self.frame.places[self.x].strides
        down, across = (out.struct("nk_axis", **asdict(x)) for x in (self.down, self.across))
        sizes = {"columns": self.tile.columns, "depth": self.depth, "inputs": self.inputs}
        sizes |= {"products": self.products, "staged": self.staged}
        form = out.struct("nk_winograd_form", down=down, across=across, **sizes)
        out.helpers.line(f"#define {_FORM} {form}")
        out.let("line_step", strides[-3] * self.down.dilation)
        out.let("pixel_step", strides[-2] * self.across.dilation)
        out.declare("float *", "inputs", "(float *)scratch")
        out.declare("float *", "products", f"inputs + {self.scheme.points * self.inputs}")

    def _constants(self, name: str, values: Array) -> str:
        literals = (c.literal(x, FLOAT32) for x in values.flat)
        self.out.helpers.array("static const float", f"{name}_NK_KERNEL", values=literals)
        return f"{name}_NK_KERNEL"

    @contextmanager
    def _each_patch(self) -> Iterator[None]:
        with self.out.rolled("i", "count"):
            self.out.let("patch", "first + i")
            self.out.locate("patch", self.grid)
            yield

    def _pixel(self, lead: Index, row: Dim, column: Dim, channel: Dim) -> Index:
        return (*lead, *(row, column)[self.x.rank == 3 :], channel)

    def _corner(self, tap: Index, phase: Dim = 0) -> str:
        """A patch's first input, for a `tap` along the axes that are not transformed."""
        axes = zip(self.image[1:], self.window.strides, tap, self.window.dilations, strict=False)
        seen = (self.image[0], *(i * stride + t * dilation for i, stride, t, dilation in axes))
        row, column = self.top * self.down.stride + phase, self.left * self.across.stride
        return self.frame.address(self.x, self._pixel(seen, row, column, 0))

    def _to_points(self) -> None:
        """The last vector of channels overlaps the one before."""
        out, lanes, runs = self.out, self.load_lanes, (*self.window.size[:-2], self.down.phases)
        taps, tap = loops_over("w", runs)
        vector = Loop.over("vector", ceil_div(self.channels, lanes))
        out.line(f"nk_f{lanes} energy[2] = {{0}};")
        with out.nested((*taps, vector), "NK_ROLLED"):
            out.let("k", dims.minimum(vector.index * lanes, self.channels - lanes))
            out.let("term", indices.flatten(tap, runs) * self.channels, " + k")
            x, to = f"{self._corner(tap[:-1], tap[-1])} + k", f"inputs + i * {self.depth} + term"
            out.do(f"nk_to_points{lanes}", _FORM, x, "line_step", "pixel_step", to, "energy")
        out.line(f"energies[i] = nk_patch_energy{lanes}(energy);")

    def _point_at_weights(self) -> None:
        """Sets `weights` to this point's, and `ahead` to where fetching starts."""
        out, scheme, points = self.out, self.scheme, self.across.points
        w, a_term = [*self.transformed, self.plain][0], self.tile.columns * scheme.stored
        a_turn = self.depth * a_term // self.turns
        stored = self.frame.address(w, (self.panel.index, *[0] * (w.rank - 1)))
        out.declare("const float *", "stored", stored)
        if scheme.staged:
            staging = f"products + {scheme.points * self.products}"
            out.declare("float *", "weights", f"{staging} + point % {points} * {self.staged}")
            with out.block(f"if (point % {points} == 0)"), out.outlined("stage"):
                factors = self._constants("factors", self.down.from_tilted())
                factors += f" + point / {points} * {self.down.taps}"
                scales = self._constants("scales", self.across.scales)
                out.do(
                    f"nk_stage_weights{self.tile.lanes}",
                    _FORM,
                    "stored",
                    factors,
                    scales,
                    "weights",
                )
            lead = self.depth * a_term
        else:
            out.declare("const float *", "weights", f"stored + point * {a_turn}")
            is_alone = scheme.late and scheme.band == self.tile.rows
            lead = a_term * LATE_RUN if is_alone else max(a_turn, _LEAD)
        out.declare("const char *", "ahead", f"(const char *)(stored + point * {a_turn} + {lead})")

    def _multiply(self) -> None:
        out, scheme, tile, band = self.out, self.scheme, self.tile, self.scheme.band
        steps = ceil_div(band, tile.rows) * self.down.points
        steps *= ceil_div(self.across.points, scheme.late or 1)
        form = {"vectors": scheme.late or tile.vectors, "sums_pitch": tile.columns}
        form["prefetch"] = ceil_div(4 * tile.columns * scheme.stored, steps)
        form["chain"] = self.depth if self.depth <= _MAX_CHAIN else _MAX_CHAIN // 2
        function, constants = f"ahead = nk_point_tile{tile.lanes}", str(self.depth)
        if scheme.late:
            scales = self._constants("scales", self.down.scales[:, None] * self.across.scales)
            function, constants = f"ahead = nk_late_tile{tile.lanes}", f"{_FORM}, {scales}"
            form["chain"] = LATE_RUN
        last = self.stretch % band or band if isinstance(self.stretch, int) else self.stretch
        heights = sorted({*tile.heights(band), *tile.heights(last)}, reverse=True)
        with out.block("NK_ROLLED for (int64_t m = 0; m < count;)"):
            out.declare("const float *", "x", f"inputs + point * {self.inputs} + m * {self.depth}")
            out.declare("float *", "to", f"products + point * {self.products} + m * {tile.columns}")
            for height in out.cases((f"m + {height} <= count", height) for height in heights):
                with out.outlined(f"tile{height}", "ahead"):
                    own = out.struct("nk_float_form", rows=height, **form)
                    out.do(function, own, constants, "x", "weights", "ahead", "to")
                out.line(f"m += {height};")

    def _from_points(self, scale: float) -> None:
        """The part's first panel decides for all whether a patch is computed directly."""
        out, columns, lanes = self.out, self.tile.columns, self.tile.lanes
        count = self.down.outputs * self.across.outputs * columns
        out.array("_Alignas(64) float", "sums", count)
        with out.rolled("j", columns, step=lanes):
            out.do(f"nk_from_points{lanes}", _FORM, f"products + i * {columns} + j", "sums + j")
        out.let("rows", _inside(self.space[0], self.top, self.down))
        out.let("columns", _inside(self.space[1], self.left, self.across))
        with out.block("if (panel == first_panel)"):
            floors = self.frame.address(self.floors, (self.panel.index, 0))
            out.do(
                "is_direct[i] = nk_is_doubtful", _FORM, "sums, rows, columns, energies[i]", floors
            )
        overflows = f" || !nk_unscale(sums, {count}, {(1 / scale).hex()})" * (scale != 1)
        with out.block(f"if (__builtin_expect(is_direct[i]{overflows}, 0))"):
            self._directly(scale)
        with out.rolled("u", "rows"), out.loop("v", "columns"):
            for first, width in each_width(out, self.frame.anchor.shape[-1], columns):
                body, column = self._fused(first, width)
                out.vectorised((column,), body)

    def _directly(self, scale: float) -> None:
        lead = self.window.size[:-2]
        taps, tap = loops_over("w", lead)
        term = indices.flatten(tap, lead) * (self.depth // prod(lead))
        x = (self._corner(tap), "line_step", "pixel_step", self.x.shape[-1])
        w = self.frame.address(self.plain, (self.panel.index, term, 0, 0))
        self.out.line("memset(sums, 0, sizeof sums);")
        with self.out.nested(taps, "NK_ROLLED"):
            self.out.do("nk_direct_patch", f"&{_FORM}", *x, w, c.literal(scale, FLOAT32), "sums")

    def _fused(self, first: Dim, width: Dim) -> tuple[Block, Loop]:
        """The fused expression for one result at output (u, v) of a patch, and its loop."""
        down, across, columns = self.down, self.across, self.tile.columns
        body, column = Block(self.frame), replace(Loop.over("j", columns), end=width)
        u, v = indices.variable("u", down.outputs), indices.variable("v", across.outputs)
        where = (self.top + u * down.dilation, self.left + v * across.dilation)
        at = (u * across.outputs + v) * columns + column.index
        body.finish(self._pixel(tuple(self.image), *where, first + column.index), "sums[", at, "]")
        return body, column

    @contextmanager
    def _share(self, turn: str, turns: int, first: str, count: str, lines: int) -> Iterator[None]:
        """This turn's share of the lines `u` of the `count` patches from `first`."""
        out, pace = self.out, ceil_div(self.scheme.band * lines, turns)
        end = f"nk_dim_min(({turn} + 1) * {pace}, {count} * {lines})"
        with out.rolled("line", end, f"({turn}) * {pace}"):
            out.let("patch", f"{first} + line / {lines}")
            out.let("u", f"line % {lines}")
            out.locate("patch", self.grid)
            yield

    def _is_far(self, x: Node) -> bool:
        return dims.estimate(x.type.nbytes) > _FAR_CACHES * self.cache

    def _fetch_results(self) -> None:
        out, columns = self.out, self.tile.columns
        body, column = self._fused(self.panel.index * columns, columns)
        if self._is_far(self.frame.anchor) and (found := streams(body, column, self.grid[-1].name)):
            share = self._share("point", self.turns, "first", "count", self.down.outputs)
            with share, out.loop("v", self.across.outputs):
                for address, itemsize in found.items():
                    out.do("nk_fetch", address, columns * itemsize)

    def _fetch_inputs(self) -> None:
        """Those of the next band."""
        out, down, across = self.out, self.down, self.across
        if self._is_far(self.x) and self.depth == self.channels and self.scheme.parts == 1:
            turn, turns = f"panel * {self.turns} + point", dims.estimate(self.panel.end, self.turns)
            left = f"nk_dim_min({self.scheme.band}, stop - first - count)"
            share = self._share(turn, turns, "first + count", left, down.points)
            with share, out.loop("v", across.points, across.taps - 1):
                at = f"u * {down.stride} * line_step + v * {across.stride} * pixel_step"
                out.do("nk_fetch", f"{self._corner((0,) * self.x.rank)} + {at}", 4 * self.channels)


def _inside(count: Dim, first: Dim, axis: Axis) -> Dim:
    """How many of a patch's outputs lie inside the result."""
    if count % (axis.outputs * axis.dilation) == 0:
        return axis.outputs
    return dims.minimum(axis.outputs, ceil_div(count - first, axis.dilation))
