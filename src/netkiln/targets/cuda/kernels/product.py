"""Matrix products and convolutions as tiled implicit GEMM, the whole batch in one launch."""

from dataclasses import astuple, dataclass
from functools import partial
from typing import NamedTuple

import numpy as np

from netkiln.codegen import c, indices
from netkiln.codegen.fusion import Access
from netkiln.codegen.indices import Index
from netkiln.codegen.places import Place, alias
from netkiln.codegen.scalar import Block, Frame
from netkiln.ir import Array, Dim, DType, Node, Shape, base_of, dims
from netkiln.ir.types import FLOAT32, INT32
from netkiln.ops import Constant, Conv, Input, MatMul, Window, build
from netkiln.targets.cuda import code as cuda
from netkiln.targets.cuda import runs
from netkiln.targets.cuda.code import CHUNK, Code, CudaOp, Form, statements
from netkiln.targets.cuda.kernels import tiles, windows
from netkiln.targets.cuda.kernels.tiles import Tile

#: With fewer columns than this, nearly all of a tile would be wasted.
_MIN_COLUMNS = 2
#: An open number of rows gets a kernel for each of these, unless its least is larger.
_MANY_ROWS, _FEW_ROWS = 1 << 15, 64
#: Gathering an operand element by element is nearly all index arithmetic, which folds away if the
#: depth is unrolled. This is enough for a 7 x 7 filter over four channels.
_UNROLLED_DEPTH = 196


class Math(NamedTuple):
    """A kind of arithmetic in nk_product.cuh, with the types of its operands and its sums."""

    name: str
    left: DType
    right: DType
    sum: DType


_HALF, _INT8, _UINT8 = map(np.dtype, ("float16", "int8", "uint8"))
_FLOATS = {
    "f32": Math("nk_f32", FLOAT32, FLOAT32, FLOAT32),
    "tf32": Math("nk_tf32", FLOAT32, FLOAT32, FLOAT32),
    "f16": Math("nk_f16", _HALF, _HALF, FLOAT32),
}
_BYTES = (Math("nk_s8", _INT8, _INT8, INT32), Math("nk_u8", _UINT8, _INT8, INT32))


def lower(node: Node, precision: str) -> Node | None:
    if not isinstance(node.op, Conv | MatMul) or windows.takes(node):
        return None
    x, w = node.inputs
    on_bytes = (math for math in _BYTES if (math.left, math.right) == (x.dtype, w.dtype))
    math = _float_math(w, precision) if node.dtype == FLOAT32 else next(on_bytes, None)
    if math is None or 0 in (*x.shape, *w.shape, *node.shape):
        return None
    if isinstance(node.op, Conv):
        window, groups = node.op.window, node.op.groups
        batches: Shape = (groups,)
        rows, depth, columns = node.shape[:-1], dims.product(w.shape[:-1]), w.shape[-1] // groups
        right = build.transpose(build.reshape(w, (depth, groups, columns)), (1, 2, 0))
    else:
        lead = 0 if dims.product(w.shape[:-2]) == 1 else node.rank - 2
        window, batches, rows = None, node.shape[:lead], node.shape[lead:-1]
        depth, columns = w.shape[-2:]
        right = build.move_axis(w if lead else build.reshape(w, (depth, columns)), -1, -2)
    if dims.at_most(columns, _MIN_COLUMNS - 1):
        return None
    if isinstance(w.op, Constant):
        zeros, extra = (0,) * right.rank, -depth % (CHUNK // math.right.itemsize)
        right = build.pad(build.cast(right, math.right), zeros, (*zeros[1:], extra))
    # Whole chunks are worth storing the left operand for. An input's own layout is not: it would
    # cost a kernel, and its first layer has few channels.
    run = x.shape[-1] // batches[0] if window else depth
    stored = run * math.left.itemsize % CHUNK == 0 or not isinstance(base_of(x).op, Input)
    return Product(node.type, math, batches, rows, depth, columns, window, stored)(x, right)


def _float_math(w: Node, precision: str) -> Math:
    """Weights outside float16's range take tf32, which has as many digits."""
    if precision == "f16" and isinstance(w.op, Constant):
        largest, limits = np.abs(w.op.value).max(initial=0), np.finfo(_HALF)
        if largest > limits.max or 0 < largest < limits.smallest_normal:
            return _FLOATS["tf32"]
    return _FLOATS[precision]


@dataclass(frozen=True)
class Product(CudaOp):
    """Batches of `rows x depth` times `depth x columns`. The right operand comes transposed, and
    may be padded along the depth. A convolution's batches are its groups."""

    math: Math
    batches: Shape
    rows: Shape
    depth: Dim
    columns: Dim
    window: Window | None
    stored: bool

    def access(self, operand: int) -> Access:
        return "rows" if operand == 0 and self.stored else "many"

    def evaluate(self, *inputs: Array) -> Array:
        """Operands are rounded to their stored types. The rounding of tf32 is left out."""
        (depth,), shape = dims.static([self.depth]), dims.static(self.result.shape)
        x = inputs[0].astype(self.math.left).astype(self.math.sum)
        w = inputs[1][..., :depth].astype(self.math.right).astype(self.math.sum)
        if self.window is None:
            return MatMul().evaluate(x, w.swapaxes(-1, -2)).reshape(shape)
        filters = np.moveaxis(w, -1, 0).reshape(*self.window.size, -1, shape[-1])
        return Conv(self.window, groups=len(w)).evaluate(x, filters)

    def code(self, frame: Frame) -> Code:
        rows, batches = dims.product(self.rows), dims.product(self.batches)
        columns, depth = dims.estimate(self.columns), dims.estimate(self.depth)
        sizes = [(batches, rows)]
        if not dims.is_static(sizes[0]):
            least = [max(dims.bounds(n)[0], 1) for n in (batches, rows)]
            few = (least[0], rows if isinstance(rows, int) else max(least[1], _FEW_ROWS))
            many = (dims.estimate(batches), dims.estimate(rows))
            sizes = [many if isinstance(rows, int) else (least[0], max(many[1], _MANY_ROWS)), few]
        choose = partial(tiles.choose, columns=columns, depth_bytes=depth * self.math.left.itemsize)
        choices = dict(choose(self.math.name, *dims.static(size)) for size in sizes)
        forms = tuple(self._form(frame, tile, splits) for tile, splits in choices.items())
        shares = (
            min(dims.bounds(self._tiles(tile) * batches)[1] * splits, tiles.MAX_SHARES)
            * tile.sum_bytes
            for tile, splits in choices.items()
            if splits > 1
        )
        flops = 2 * self.result.size * self.depth
        kind, shown = (
            "conv" if self.window else "matmul",
            (f"{x.rows}x{x.columns}" for x in choices),
        )
        return Code(kind, forms, flops, max(shares, default=0), {"tile": " or ".join(shown)})

    def _tiles(self, tile: Tile) -> Dim:
        down = dims.ceil_div(dims.product(self.rows), tile.rows)
        return down * dims.ceil_div(self.columns, tile.columns)

    def _form(self, frame: Frame, tile: Tile, splits: int) -> Form:
        blocks = frame.text(self._tiles(tile) * dims.product(self.batches))
        steps = tile.steps(dims.bounds(self.depth)[1] * self.math.left.itemsize)
        shares = f"nk_splits(queue, {blocks}, {splits})" if splits > 1 else "1"
        text = self._text(frame, tile, splits > 1)
        return Form(text, blocks, tile.threads, shares, min(steps, tile.stages) * tile.stage_bytes)

    def _text(self, frame: Frame, tile: Tile, split: bool) -> str:
        (x, w), batches, rows = frame.anchor.inputs, dims.product(self.batches), self.rows
        batch = indices.unflatten(indices.variable("batch", batches), self.batches)
        row = indices.unflatten(indices.variable("line", dims.product(rows)), rows)
        lane = runs.lanes(self.columns, tile.run)
        column = indices.variable("group", self.columns // lane.count) * lane.count + lane.index
        # A step may reach past the depth.
        k = indices.variable("k", dims.maximum(self.depth, w.shape[-1]) + 8 * CHUNK)
        run, tests = self.depth, list[tuple[Dim, Dim]]([(k, self.depth)])
        if self.window is None:
            left, result = (*batch, *row, k), (*batch, *row, column)
        else:
            run, window = x.shape[-1] // self.batches[0], self.window
            *tap, channel = indices.unflatten(k, (*window.size, run))
            axes = zip(row[1:], window.strides, tap, window.dilations, window.before, strict=True)
            seen = [at * stride + t * apart - before for at, stride, t, apart, before in axes]
            tests += zip(seen, x.shape[1:-1], strict=True) if window.is_padded else ()
            left = (row[0], *seen, batch[0] * run + channel)
            result = (*row, batch[0] * self.columns + column)
        right = (*batch, indices.variable("line", self.columns), k)
        finish = Block(frame)
        finish.finish(result, c.cast(self.math.sum, self.result.dtype, "sums[lane]"))
        count = frame.text(self._tiles(tile))
        steps = tile.steps(dims.bounds(self.depth)[1] * self.math.left.itemsize)
        is_short = isinstance(self.depth, int) and self.depth <= _UNROLLED_DEPTH
        return cuda.render(
            "product.cu.j2",
            math=self.math.name,
            tile=(*astuple(tile), tile.stages),
            tiles=count,
            batched=batches != 1,
            own_tile="blockIdx.x" if batches == 1 else f"blockIdx.x % (unsigned){count}",
            split=split,
            unroll=steps + tile.stages if is_short and not (self.stored or split) else 1,
            shares="(uint4 *)scratch, control->arrivals" if split else "nullptr, nullptr",
            sum=c.ctype(self.math.sum),
            left=_operand(frame, x, left, tests, run, self.math.left),
            right=_operand(frame, w, right, [(k, w.shape[-1])], w.shape[-1], self.math.right),
            finish=runs.unrolled(frame, lane, finish.lines),
            width=lane.count,
            rows=frame.text(dims.product(rows)),
            columns=frame.text(self.columns),
            depth=frame.text(self.depth),
        )


def _operand(
    frame: Frame, x: Node, index: Index, tests: list[tuple[Dim, Dim]], run: Dim, dtype: DType
) -> str:
    """The type and body of a lambda for `x` at `index`. Its last axis is read in runs of `run`."""
    index, inside = indices.broadcast_index(index, x.shape), cuda.within(frame, tests)
    place = _place(frame, x)
    if place and place.dtype == dtype and place.strides[-1] == 1:
        steps = (s for s, count in zip(place.strides[:-1], x.shape, strict=False) if count != 1)
        whole = all(n * dtype.itemsize % CHUNK == 0 for n in (run, *steps))
        if whole and cuda.is_aligned(frame, place):
            address = frame.text("&", *frame.element(place, index))
            return cuda.braced("nk_chunk", f"return {{{address}, bool({inside})}};")
    block = Block(frame)
    block.lines.append((f"value = {block.value(x, index)};",))
    load = cuda.braced(f"if ({inside})", statements(frame, block.lines))
    # The value is rounded after the branch: inside it, each load would be waited for in turn.
    stored = f"return {c.store(dtype, 'value')};"
    return cuda.braced("Element", f"{c.ctype(dtype)} value = 0;", load, stored)


def _place(frame: Frame, x: Node) -> Place | None:
    """Where `x` lies, if it is stored, or is a strided view of something stored."""
    if x not in frame.kernel.members:
        return frame.places[x]
    base = base_of(x)
    return (
        None
        if base in frame.kernel.members or base not in frame.places
        else alias(x, frame.places[base])
    )
