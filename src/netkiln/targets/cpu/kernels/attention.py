"""Float32 attention in one kernel, whose memory does not grow with the sequence.

An item is a run of rows that share their keys and values: the tokens of a group of heads. Masks are
computed again for each score. If a result is not finite, the item goes over its keys a second time,
with the probabilities that the model itself would have.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from netkiln.codegen import c, indices
from netkiln.codegen.fusion import Access
from netkiln.codegen.indices import Index
from netkiln.codegen.nest import Loop, loops_over
from netkiln.codegen.scalar import Block, Frame
from netkiln.ir import Array, Dim, Node, dims
from netkiln.ir.dims import ceil_div
from netkiln.ir.types import BOOL, FLOAT32, is_half
from netkiln.ops import Attention, Cast, Composite, build
from netkiln.targets.cpu.gemm.problem import evened
from netkiln.targets.cpu.kernel import Code, CpuOp
from netkiln.targets.cpu.kernels.halves import HalfCast
from netkiln.targets.cpu.machine import Machine
from netkiln.targets.cpu.writer import KernelWriter, trips

#: The floats in a key or a value, up to which a block of them stays in the cache.
_MAX_FEATURES = 512
#: The most keys in a block, and the most rows that share its packing.
_BLOCK = 128
_ROWS = 192
#: Up to this many rows, or one token's, read keys and values in place, in tiles of a few rows.
#: Short blocks keep memory busy: on Zen 3, those of 16 or 64 keys take over 10% longer.
_FEW_ROWS = 16
_IN_PLACE_TILE = 4
_IN_PLACE_BLOCK = 32


def claims(node: Node) -> bool:
    """Only heads may share keys and values, and only the masks may broadcast otherwise."""
    if not isinstance(node.op, Attention) or node.rank < 3 or node.type.size == 0:
        return False
    q, k, v = node.inputs[:3]
    return (
        all(x.dtype == FLOAT32 and x.rank == node.rank for x in (q, k, v))
        and all(isinstance(n := x.shape[-1], int) and 0 < n <= _MAX_FEATURES for x in (k, v))
        and q.shape[:-1] == node.shape[:-1]
        and k.shape[:-2] == v.shape[:-2]
        and k.shape[-2] != 0
        and isinstance(q.shape[-3] // k.shape[-3], int)
    )


def lower(node: Node, machine: Machine) -> Node | None:
    if not isinstance(node.op, Attention) or not claims(node):
        return None
    q, k, v, *rest = node.inputs
    rest = [x if x.dtype == BOOL else build.cast(x, FLOAT32) for x in rest]
    may_be_zero = node.op.may_be_zero(*node.op.masks(rest))
    return OnlineAttention(node.type, node.op)(q, _stored(k), _stored(v), may_be_zero, *rest)


def _stored(x: Node) -> Node:
    """The kernel widens 16-bit floats a block at a time, so that a cache is never copied."""
    is_widened = isinstance(x.op, Cast | HalfCast) and is_half(x.inputs[0].dtype)
    return x.inputs[0] if is_widened else x


@dataclass(frozen=True)
class OnlineAttention(CpuOp):
    """Takes the operands of `source`, with its `may_be_zero` after the values."""

    source: Attention

    def evaluate(self, *inputs: Array) -> Array:
        q, k, v = (x.astype(FLOAT32, copy=False) for x in inputs[:3])
        return Composite.evaluate(self.source, q, k, v, *inputs[4:])

    def access(self, operand: int) -> Access:
        return "once" if operand == 0 else "rows" if operand < 3 else "recomputed"

    def code(self, frame: Frame, machine: Machine) -> Code:
        return _AttentionWriter(frame, self.source, machine).written()


class _AttentionWriter(KernelWriter):
    def __init__(self, frame: Frame, op: Attention, machine: Machine) -> None:
        super().__init__(frame)
        self.op, self.machine, self.panel = op, machine, 2 * machine.lanes
        self.q, self.k, self.v, self.may_be_zero, *self.rest = frame.anchor.inputs
        self.masks, self.keys = op.masks(self.rest), self.k.shape[-2]
        self.group, self.depth, self.features = dims.static(
            (self.q.shape[-3] // self.k.shape[-3], self.k.shape[-1], self.v.shape[-1])
        )
        self.scale = self.depth**-0.5 if op.scale is None else op.scale
        self.rows = self.q.shape[-2] * self.group
        self.width = _rounded_up(self.features, self.panel)
        self.most_keys = _rounded_up(min(dims.bounds(self.keys)[1], _BLOCK), self.panel)
        self.tile = machine.isa.registers * 3 // 8
        most = evened(self.rows, _ROWS) if isinstance(self.rows, int) else _ROWS
        self.most_rows = _rounded_up(most, self.tile)
        self.heads, self.head = loops_over("i", (*self.q.shape[:-3], self.k.shape[-3]))

    def written(self) -> Code:
        paths, loops = self.paths(), (*self.heads, Loop.over("part", self.parts))
        scratch = self.carve_scratch(packs=not all(in_place for _, in_place in paths))
        with self.items(loops):
            self.let("start", "part * ", self.most_rows)
            self.let(
                "count", self.call("nk_dim_min", self.most_rows, self.text(self.rows, " - start"))
            )
            self.start_rows()
            with self.loop("plain", 2):
                for in_place in self.cases(paths):
                    self.sweep(in_place)
                finish = self.call("nk_softmax_finish", "sums", "count", self.width, "totals")
                self.line(f"if (plain || {finish}) break;")
                with self.loop("r", "count"):
                    block = Block(self.frame)
                    may = block.operand(self.may_be_zero, (*self.row(), 0))
                    self.statements(block.lines)
                    self.line(f"if ({may} && !(totals[r] > 0)) totals[r] = -1;")
            with self.rolled("r", "count"):
                drain, f = Block(self.frame), Loop.over("f", self.features)
                drain.finish((*self.row(), f.index), "sums[r * ", self.width, " + ", f.index, "]")
                self.vectorised((f,), drain)
        flops = 2 * dims.product(self.q.shape[:-1]) * self.keys * (self.depth + self.features)
        code = self.code("attention", trips(loops), flops // self.panel, "kernels/attention.h")
        return replace(code, flops=flops, scratch=scratch)

    @property
    def parts(self) -> Dim:
        return ceil_div(self.rows, self.most_rows)

    def paths(self) -> list[tuple[str, bool]]:
        """Whether keys and values are read in place, with the test for each choice."""
        few = max(_FEW_ROWS, self.group)
        fits = self.depth % self.machine.lanes == self.features % self.machine.lanes == 0
        if not fits or dims.at_most(few + 1, self.rows):
            return [("", False)]
        if dims.at_most(self.rows, few):
            return [("", True)]
        return [(f"count <= {few}", True), ("", False)]

    def carve_scratch(self, packs: bool) -> int:
        """Declares the arrays, and gives their bytes. The last tile of rows may overhang."""
        rows, end = self.most_rows + _IN_PLACE_TILE, 0
        sizes = {"queries": rows * self.depth, "sums": rows * self.width}
        sizes |= {"peaks": rows, "totals": rows, "scores": self.tile * self.most_keys}
        if packs:
            sizes["key_panels"] = self.most_keys * self.depth
            sizes["value_panels"] = self.most_keys * self.width
        for name, x in (("keys", self.k), ("values", self.v)):
            if is_half(x.dtype):
                sizes[name] = self.most_keys * dims.estimate(x.shape[-1])
        for name, size in sizes.items():
            self.declare("float *const", name, f"(float *)scratch + {end}")
            end += _rounded_up(size, 16)
        return 4 * end

    def row(self) -> Index:
        """Where the item's row `r` lies among the queries."""
        self.let("token", f"(start + r) / {self.group}")
        self.let("member", f"(start + r) % {self.group}")
        member = indices.variable("member", self.group) if self.group > 1 else 0
        token = indices.variable("token", self.q.shape[-2])
        return (*self.head[:-1], self.head[-1] * self.group + member, token)

    def start_rows(self) -> None:
        """A sink is a first score that has no value."""
        self.let("padded", f"nk_dim_min(count + {self.tile}, {self.most_rows + _IN_PLACE_TILE})")
        self.line(
            f"memset(queries + count * {self.depth}, 0, (padded - count) * {4 * self.depth});"
        )
        self.line(f"memset(sums, 0, padded * {4 * self.width});")
        with self.rolled("r", "count"):
            row, fill, f = self.row(), Block(self.frame), Loop.over("f", self.depth)
            value = fill.value(self.q, (*row, f.index))
            fill.lines.append((f"queries[r * {self.depth} + ", f.index, f"] = {value};"))
            self.vectorised((f,), fill)
            if self.op.has_sinks:
                block = Block(self.frame)
                sink = block.operand(self.rest[-1], (*row, 0))
                self.statements(block.lines)
                self.line(f"peaks[r] = {sink} > -FLT_MAX ? {sink} : -FLT_MAX;")
                self.line(f"totals[r] = nk_expf({sink} - peaks[r]) * 0x1p32f;")
            else:
                self.line("peaks[r] = -FLT_MAX;\ntotals[r] = 0;")

    def form(self, rows: int, block: int) -> str:
        vectors = self.features // self.machine.lanes
        fitting = range(1, min(2 * self.tile // rows, 8) + 1)
        return self.struct(
            "nk_attention_form",
            depth=self.depth,
            features=self.features,
            width=self.width,
            block=block,
            key_pitch=self.pitch(self.k) if self.k.dtype == FLOAT32 else self.depth,
            value_pitch=self.pitch(self.v) if self.v.dtype == FLOAT32 else self.features,
            rows=rows,
            vectors=max(n for n in fitting if vectors % n == 0),
        )

    def pitch(self, x: Node) -> Dim:
        return self.frame.places[x].strides[-2]

    def read_block(self, name: str, x: Node) -> str:
        """Makes `name` the floats of the tokens from `key` on. Gives their `nk_tokens`."""
        corner = (*self.head, indices.variable("key", self.keys), 0)
        address = self.frame.address(x, indices.broadcast_index(corner, x.shape))
        first, unit = name if x.dtype == FLOAT32 else f"stored_{name}", x.dtype.itemsize
        self.declare(f"const {c.storage(x.dtype)} *const", first, address)
        sizes = {"bytes": unit * x.shape[-1], "pitch": unit * self.pitch(x)}
        tokens = self.struct("nk_tokens", first=first, **sizes)
        if is_half(x.dtype):
            self.do("nk_widen_tokens", tokens, "held", f"nk_cast_from_{x.dtype.name}", name)
        return tokens

    def sweep(self, in_place: bool) -> None:
        """Over all the keys, a block at a time, and within a block a tile of rows at a time."""
        fewest = self.rows if isinstance(self.rows, int) else self.group
        height = evened(fewest, _IN_PLACE_TILE) if in_place else self.tile
        block = min(self.most_keys, _IN_PLACE_BLOCK) if in_place else self.most_keys
        form, skips = self.form(height, block), bool(self.masks) and not in_place
        name = "in_place" if in_place else "packed"
        if skips:
            self.line(f"const float largest = nk_magnitude(queries, count * {self.depth});")
        with self.loop("key", self.keys, step=block):
            self.let("held", self.call("nk_dim_min", block, self.text(self.keys, " - key")))
            stored = (self.read_block("keys", self.k), self.read_block("values", self.v))
            panels = ("key_panels", "value_panels")
            if not in_place:
                with self.outlined("pack"):
                    self.do("nk_pack_block", form, "keys", "values", "held", *panels)
            if skips:
                bound = self.call("nk_score_bound", form, "largest", "held", *panels)
                self.line(f"const float bound = {bound} * {c.literal(abs(self.scale), FLOAT32)};")
            with self.loop("top", "count", step=height):
                self.let("bottom", f"nk_dim_min(top + {height}, count)")
                self.declare("int64_t", "first", 0)
                self.declare("int64_t", "last", "held")
                if skips:
                    with self.block("if (!plain && bound < INFINITY)"):
                        self.trim()
                operands: list[tuple[str, ...]] = [(x, "held", *stored) for x in ("keys", "values")]
                if not in_place:
                    operands = [(x, "first", "last") for x in panels]
                with self.outlined(f"score_{name}"):
                    queries = f"queries + top * {self.depth}"
                    self.do(f"nk_score_{name}", form, queries, *operands[0], "scores")
                self.softmax(block)
                with self.outlined(f"weigh_{name}"):
                    sums = f"sums + top * {self.width}"
                    self.do(f"nk_weigh_{name}", form, "scores", *operands[1], sums)

    def masked(self, block: Block, score: str, row: Index, key: Dim) -> str:
        """`score` after the masks, for the block's key `key`. It never falls as `score` rises."""
        for mask in self.masks:
            value = block.operand(mask, (*row, indices.variable("key", self.keys) + key))
            fill = c.literal(self.op.fill, FLOAT32)
            step = f"{value} ? {score} : {fill}" if mask.dtype == BOOL else f"{score} + {value}"
            score = block.let(FLOAT32, step)
        return score

    def trim(self) -> None:
        """Narrows `first` and `last` to the keys that can have a weight, whatever their scores
        within `bound`. Most tiles need not look between their ends."""
        self.line("float least = INFINITY;\nint ends = 0;")
        with self.rolled("r", "bottom", "top"):
            row, block = self.row(), Block(self.frame)
            low = self.masked(block, "-bound", row, 0)
            peak = block.let(FLOAT32, f"{low} > peaks[r] ? {low} : peaks[r]")
            block.lines.append((f"least = {peak} < least ? {peak} : least;",))
            for bit, key in ((1, 0), (2, indices.variable("held", self.most_keys + 1) - 1)):
                high = self.masked(block, "bound", row, key)
                block.lines.append((f"ends |= {high} - {peak} < -NK_NEGLIGIBLE ? 0 : {bit};",))
            self.statements(block.lines)
        with self.block("if (ends != 3)"):
            self.line(f"int32_t live[{self.most_keys}] = {{0}};")
            with self.rolled("r", "bottom", "top"):
                row, block, j = self.row(), Block(self.frame), self.each_key()
                if not _differ_by_head(self.masks):
                    self.line("if (r > top && member > 0) continue;")
                high = self.masked(block, "bound", row, j.index)
                block.lines.append((f"live[j] |= !({high} - least < -NK_NEGLIGIBLE);",))
                self.vectorised((j,), block)
            self.do("nk_trim_keys", "live", "&first", "&last")
            self.line("if (first >= last) continue;")

    def each_key(self) -> Loop:
        first, last = (indices.variable(name, self.most_keys + 1) for name in ("first", "last"))
        return replace(Loop.over("j", self.most_keys), begin=first, end=last)

    def softmax(self, pitch: int) -> None:
        with self.rolled("r", "bottom", "top"):
            row, block, j = self.row(), Block(self.frame), self.each_key()
            slot = f"scores[(r - top) * {pitch} + j]"
            score = block.let(FLOAT32, f"nk_mulf({slot}, {c.literal(self.scale, FLOAT32)})")
            if self.op.softcap:
                cap = c.literal(self.op.softcap, FLOAT32)
                score = block.let(FLOAT32, f"nk_mulf(nk_tanhf({score} / {cap}), {cap})")
            block.lines.append((f"{slot} = {self.masked(block, score, row, j.index)};",))
            self.vectorised((j,), block)
        tile, state = ("scores", pitch, "bottom - top"), ("peaks + top", "totals + top")
        sums = (f"sums + top * {self.width}", self.width)
        self.line("if (plain) ", self.call("nk_softmax_plain", *tile, "held", *state), ";")
        self.line("else ", self.call("nk_softmax_step", *tile, "first", "last", *state, *sums), ";")


def _differ_by_head(masks: Sequence[Node]) -> bool:
    return any(mask.rank >= 3 and mask.shape[-3] != 1 for mask in masks)


def _rounded_up(count: int, unit: int) -> int:
    return ceil_div(count, unit) * unit
