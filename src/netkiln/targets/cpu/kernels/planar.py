"""The channel-first convolution kernel: pixels in the vector, and a list of weights a filter."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import product
from math import lcm

import numpy as np

from netkiln.codegen import indices
from netkiln.codegen.fusion import Access
from netkiln.codegen.indices import Index
from netkiln.codegen.nest import Loop, Nest
from netkiln.codegen.scalar import Block, Frame, expressions
from netkiln.ir import Array, Dim, Node, Op, Shape, dims
from netkiln.ir.dims import ceil_div
from netkiln.ir.types import FLOAT32
from netkiln.ops import Conv, Window, build
from netkiln.targets.cpu.gemm import denormals
from netkiln.targets.cpu.gemm.problem import MAX_CHAIN
from netkiln.targets.cpu.kernel import Code, CpuOp
from netkiln.targets.cpu.kernels.planar_tiling import CHAIN, MAX_GROUP, Scheme
from netkiln.targets.cpu.kernels.pruning import declare_sparse, dense_weights
from netkiln.targets.cpu.machine import Machine
from netkiln.targets.cpu.writer import KernelWriter, trips


@dataclass(frozen=True)
class Planar(CpuOp):
    """Takes `Pruning.operands`. Without a `density`, no weight is left out.

    Its result is `views` of `shape`, which like the input is `[image, channel, row, column]`.
    Either is transposed in registers on the way, if it is stored channels-last.
    """

    shape: Shape
    scheme: Scheme
    window: Window
    density: float | None
    scaled: int | None
    computes_input: bool
    views: tuple[Op, ...] = ()

    def evaluate(self, *inputs: Array) -> Array:
        x, filters = inputs[0], self.shape[1]
        ranks = np.argsort(np.argsort(self.scheme.offsets(x.shape[1]), kind="stable"))
        w = dense_weights(inputs[1:])[ranks, :filters].reshape(*self.window.size, x.shape[1], -1)
        y = np.moveaxis(Conv(self.window).evaluate(np.moveaxis(x, 1, -1), w), -1, 1)
        for view in self.views:
            y = view.evaluate(y)
        return y

    def access(self, operand: int) -> Access:
        return "dense" if operand else "once" if self.computes_input else "many"

    def code(self, frame: Frame, machine: Machine) -> Code:
        return _Loops(frame, self, machine).code()


class _Loops:
    """An item is one band, for one part of the filters. It is staged in planes, and then
    multiplied and finished a group of filters at a time."""

    def __init__(self, frame: Frame, op: Planar, machine: Machine) -> None:
        self.frame, self.op, self.scheme, self.out = frame, op, op.scheme, KernelWriter(frame)
        self.x, self.lanes, self.widest = frame.anchor.inputs[0], op.scheme.lanes, machine.lanes
        self.channels, self.filters = dims.estimate(self.x.shape[1]), dims.estimate(op.shape[1])
        self.can_transpose = self.lanes == machine.lanes >= 4
        self.axes = down, across = op.scheme.down, op.scheme.across
        counts = map(ceil_div, (op.shape[0], *op.shape[2:]), (1, down.count, across.count))
        self.bands = [*map(Loop.over, ("image", "band_row", "band_column"), counts)]
        self.image, row, column = (0 if loop.end == 1 else loop.index for loop in self.bands)
        self.top, self.left = row * down.count, column * across.count
        #: The loops over the band's rows and columns of the result.
        self.r = _loop("r", down.count, _left(op.shape[2], self.top, down.count))
        self.q = _loop("q", across.count, _left(op.shape[3], self.left, across.count))

    def code(self) -> Code:
        out, op, scheme, channels = self.out, self.op, self.scheme, max(self.channels, self.lanes)
        planes = _aligned(channels * scheme.planes * scheme.plane_size + scheme.span)
        stage = 0 if scheme.is_staged_in_place else _aligned(channels * scheme.stage_size)
        for name, start in {"planes": 0, "stage": stage and planes, "sums": planes + stage}.items():
            out.declare("float *", name, f"(float *)scratch + {start}")
        inside = (self._inside("r", 0, self.top), self._inside("q", 1, self.left))
        is_whole = [loop.end for loop, _, _ in inside] == [axis.reach for axis in self.axes]
        if scheme.span != scheme.pixels and (stage or is_whole):
            # The last tile reads past the band, where a stray denormal would slow it.
            out.do("memset", "planes", 0, 4 * planes)
        transposed, group = self._grouping()
        groups, part = ceil_div(self.filters, group), Loop.over("part", scheme.parts)
        low, high = ((part.index + n) * groups // scheme.parts for n in (0, 1))
        with out.items([*self.bands, part]):
            if not is_whole:
                out.do("memset", "stage", 0, 4 * (stage or planes))
            self._stage(*inside)
            floats = scheme.down.reach * scheme.stage_pitch + scheme.shared
            staged = ("stage", floats, self.channels, scheme.stage_size)
            out.let("is_finite", out.call("nk_is_finite", *staged))
            if stage:
                self._split_planes()
            with out.rolled("group", high, low):
                rows, all_rows = group // scheme.block, ceil_div(self.filters, scheme.block)
                out.let("first", f"group * {rows}")
                out.let("last", f"nk_dim_min(first + {rows}, {all_rows})")
                count = f"(last - first) * {scheme.block * scheme.span}"
                denormals.multiply(out, self.frame.anchor.inputs, op.scaled, self._multiply, count)
                self._finish(transposed, group)
        blocks = self.frame.anchor.inputs[1].shape[0] - 1
        work = op.shape[0] * dims.product(op.shape[2:]) * blocks * scheme.block
        cycles = (work + 4 * (self.x.type.size + op.result.size)) // self.lanes
        kind = f"{'planar' if op.density is None else 'sparse'} {scheme.block}x1"
        header = "kernels/transpose.h" if self.can_transpose else "kernels/float.h"
        code = out.code(kind, trips([*self.bands, part]), cycles, header)
        notes = {} if op.density is None else {"density": op.density}
        scratch = 4 * (planes + stage + group * scheme.span)
        return replace(code, flops=2 * work, scratch=scratch, notes=notes)

    def _inside(self, name: str, number: int, start: Dim) -> tuple[Loop, Dim, Dim]:
        """A loop over the band's inputs along one axis, less the padding; and where each lies, in
        the band and in the input."""
        axis, size = self.axes[number], self.x.shape[2 + number]
        first = start * axis.stride - self.op.window.before[number]
        skip = dims.maximum(-first, 0)
        loop = _loop(name, axis.reach, _clipped(size - first, axis.reach) - skip)
        return loop, skip + loop.index, first + skip + loop.index

    def _stage(self, down: tuple[Loop, Dim, Dim], across: tuple[Loop, Dim, Dim]) -> None:
        out, lanes, channels, size = self.out, self.lanes, self.channels, self.scheme.stage_size
        (r, line, row), (q, place, column) = down, across
        k, at = Loop.over("k", channels), line * self.scheme.stage_pitch + place

        def read(channel: Dim, *target: str | Dim) -> Block:
            block = Block(self.frame)
            value = block.value(self.x, (self.image, channel, row, column))
            block.lines.append((*target, f" = {value};"))
            return block

        if not (self.can_transpose and channels >= 4 and _runs_along(read(k.index, ""), k, q)):
            return self._vectorised((k, r, q), read(k.index, "stage[", k.index * size + at, "]"))
        j = Loop.over("j", min(lanes, channels))
        channel = indices.variable("k", channels - j.count + 1) + j.index
        with (
            out.rolled("r", r.end),
            out.loop("run", q.end, step=lanes),
            out.loop("c", channels, step=lanes),
        ):
            out.let("k", f"nk_dim_min(c, {channels - j.count})")
            out.let("stop", f"nk_dim_min(run + {lanes}, ", q.end, ")")
            out.line(f"_Alignas(64) float square[{lanes}][{lanes}];")
            with out.loop("q", f"run + {lanes}", "stop"):
                out.do(f"nk_store{lanes}", "square[q - run]", f"(nk_f{lanes}){{0}}")
            with out.loop("q", "stop", "run"):
                out.vectorised((j,), read(channel, "square[q - run][", j.index, "]"))
            to = out.text(f"stage + k * {size} + ", at - q.index, " + run")
            return out.do("nk_transpose", "square[0]", lanes, to, size)

    def _split_planes(self) -> None:
        out, scheme, (down, across) = self.out, self.scheme, self.axes
        with out.rolled("k", self.channels), out.loop("r", down.length):
            source = f"stage + k * {scheme.stage_size} + r * {down.stride * across.reach}"
            target = f"planes + k * {scheme.planes * scheme.plane_size} + r * {scheme.pitch}"
            out.line(f"const float *restrict from = {source};\nfloat *restrict to = {target};")
            for plane, (u, v) in enumerate(product(down.starts, across.starts)):
                with out.rolled("q", scheme.pitch):
                    seen = f"from[{u * across.reach + v} + q * {across.stride}]"
                    out.line(f"to[{plane * scheme.plane_size} + q] = {seen};")

    def _multiply(self, operands: Sequence[Node]) -> None:
        out, scheme, block, span = self.out, self.scheme, self.scheme.block, self.scheme.span
        wide, sums = int(operands[2].dtype.itemsize == 4), f"sums + (row - first) * {block * span}"
        chain = CHAIN * (self.channels * scheme.down.taps * scheme.across.taps > MAX_CHAIN)
        function, x, width = f"nk_planar_tile{self.lanes}", "x", scheme.vectors * self.lanes
        form = {"rows": block, "vectors": scheme.vectors, "sums_pitch": span, "chain": chain}
        if span == 1 and block in (4, 8, 16) and block <= self.widest and not chain:
            # For one pixel, the filters fill the vector.
            function, x, form = f"nk_block_sparse_tile{block}", "x, 0", {"rows": 1, "vectors": 1}
        declare_sparse(out, operands[1:])
        with out.rolled("pixel", span, step=width), out.loop("row", "last", "first"):
            out.declare("const float *", "x", "planes + pixel")
            out.declare("float *", "to", f"{sums} + pixel")
            with out.outlined("tile"):
                constants = out.struct("nk_float_form", wide_offsets=wide, **form)
                out.do(function, constants, "w", "row", x, "to")
        if self.op.density is not None:
            with out.block("if (!is_finite)"), out.loop("row", "last", "first"):
                rows, inputs = ceil_div(self.filters, block), ("planes", scheme.pixels)
                out.do("nk_add_skipped", "w", wide, "row", rows, *inputs, block, 1, 1, span, sums)

    def _fused(self, channel: Dim, *value: str | Dim) -> Block:
        block, y = Block(self.frame), build.placeholder("y", FLOAT32, self.op.shape)
        index: Index = (self.image, channel, self.top + self.r.index, self.left + self.q.index)
        for view in self.op.views:
            index = indices.result_index(y := view(y), index)
        block.finish(index, *value)
        return block

    def _grouping(self) -> tuple[bool, int]:
        """Whether the sums are transposed, and how many filters are finished together."""
        probe = self._fused((k := Loop.over("k", self.filters)).index, "0")
        probe.lines = probe.lines[-1:]
        transposed = self.can_transpose and self.filters >= 4 and _runs_along(probe, k, self.q)
        unit = lcm(self.scheme.block, self.lanes if transposed else 1)
        most = max(MAX_GROUP, unit) if transposed or self.lanes == 1 else unit
        sizes = range(most // unit * unit, 0, -unit)
        return transposed, min(sizes, key=lambda n: ceil_div(self.filters, n) * (n + unit // 2))

    def _finish(self, transposed: bool, group: int) -> None:
        out, scheme, lanes, r, q = self.out, self.scheme, self.lanes, self.r, self.q
        groups, span = ceil_div(self.filters, group), scheme.span
        first = 0 if groups == 1 else indices.variable("group", groups) * group
        j = _loop("j", group, _left(self.filters, first, group))
        if not transposed:
            at = j.index * span + r.index * scheme.pitch + q.index
            return self._vectorised((j, r, q), self._fused(first + j.index, "sums[", at, "]"))
        with out.rolled("run", scheme.pixels, step=lanes):
            out.line(f"_Alignas(64) float pixels[{lanes}][{group}];")
            with out.rolled("j", group, step=lanes):
                out.do("nk_transpose", f"sums + j * {span} + run", span, "&pixels[0][j]", group)
            with out.rolled("pixel", f"run + {lanes}", "run"):
                out.let("r", 0 if scheme.down.count == 1 else f"pixel / {scheme.pitch}")
                out.let("q", f"pixel - r * {scheme.pitch}")
                out.line("if (r >= ", r.end, " || q >= ", q.end, ") continue;")
                block = self._fused(first + j.index, "pixels[pixel - run][", j.index, "]")
                return out.vectorised((j,), block)

    def _vectorised(self, loops: tuple[Loop, ...], block: Block) -> None:
        """Without the loops of one trip."""
        once = {loop.symbol.name: 0 for loop in loops if loop.end == 1}
        block.lines = list(Nest((), tuple(block.lines)).substituted(once).body)
        self.out.vectorised(tuple(loop for loop in loops if loop.end != 1), block)


def _runs_along(block: Block, along: Loop, other: Loop) -> bool:
    """Whether `block` walks some tensor densely by `along`, and in strides by `other`."""
    steps = [
        (dims.coefficient(offset, along.symbol), dims.coefficient(offset, other.symbol))
        for offset in expressions(block.lines)
    ]
    return any(a == 1 and b not in (0, 1) for a, b in steps)


def _aligned(floats: int) -> int:
    return ceil_div(floats, 16) * 16


def _loop(name: str, most: int, count: Dim) -> Loop:
    return replace(Loop.over(name, most), end=count)


def _clipped(count: Dim, most: int) -> Dim:
    return most if dims.at_most(most, count) else dims.minimum(count, most)


def _left(total: Dim, first: Dim, step: int) -> Dim:
    """How many of the `step` places from `first`, a multiple of it, lie before `total`."""
    return step if total % step == 0 else _clipped(total - first, step)
