"""Tree ensembles: a bundle of trees stays in the cache while a block of rows goes down them."""

from dataclasses import dataclass, replace

import numpy as np

from netkiln.codegen import c, indices
from netkiln.codegen.fusion import Access
from netkiln.codegen.nest import loops_over
from netkiln.codegen.scalar import Block, Frame
from netkiln.ir import Array, Dim, Node, dims
from netkiln.ir.types import INT32, INT64
from netkiln.ops import Constant, TreeEnsemble, build
from netkiln.ops.reductions import Combine, identity
from netkiln.ops.trees import combined, heights
from netkiln.targets.cpu.kernel import Code, CpuOp
from netkiln.targets.cpu.machine import Machine
from netkiln.targets.cpu.writer import KernelWriter

#: The trees of a bundle: NK_WALKS in `trees.h`, which also describes the slots.
_WALKS = 8
#: The most rows in a block, and the most bytes of their keys and sums.
_BLOCK_ROWS, _BLOCK_BYTES = 256, 64 << 10
#: In shallower trees, asking whether all the walks have arrived costs more than it saves.
_RAGGED_DEPTH = 10
#: For one step down one tree, measured on Zen 3.
_CYCLES = 2
_DOUBLE = np.dtype(np.float64)


def claims(node: Node) -> bool:
    if not isinstance(node.op, TreeEnsemble):
        return False
    x, *tables = node.inputs
    return isinstance(x.shape[1], int) and all(isinstance(t.op, Constant) for t in tables)


def lower(node: Node, machine: Machine) -> Node | None:
    if not (isinstance(node.op, TreeEnsemble) and claims(node)):
        return None
    x, combine = node.inputs[0], node.op.combine
    tables = (table.op.evaluate() for table in node.inputs[1:])
    roots, columns, thresholds, children, leaves = tables
    # One more leaf, which changes no result, fills up the last bundle of each group.
    leaves = np.vstack([leaves, np.full_like(leaves[:1], identity(combine, leaves.dtype))])
    splits, filler = len(columns), len(columns) + len(leaves) - 1
    roots = np.pad(roots, ((0, 0), (0, -roots.shape[1] % _WALKS)), constant_values=filler)
    height = heights(children, splits)
    assert height is not None
    depths = height[np.minimum(roots, splits)]
    order = np.argsort(-depths, axis=1, kind="stable")
    roots, depths = np.take_along_axis(roots, order, 1), np.take_along_axis(depths, order, 1)

    nodes = np.concatenate([roots.ravel(), children.ravel()]).astype(INT64)
    is_leaf, split = nodes >= splits, np.minimum(nodes, splits - 1)
    shift = dims.estimate(x.shape[1]).bit_length()
    fits = x.dtype == INT32 and len(nodes) << shift <= 1 << 32
    distinct, rows = _distinct(leaves)
    firsts = np.where(is_leaf, rows[np.maximum(nodes - splits, 0)], thresholds[split])
    own, next_ = np.arange(len(nodes)) << shift, (roots.size + 2 * split) << shift
    links = np.where(is_leaf, own, next_ + columns[split] + 1)
    slots = np.column_stack([firsts, links]).astype(INT32 if fits else INT64)
    op = Walks(node.type, combine, shift, int(depths.max()), int(depths.sum()))
    return op(x, *map(build.constant, (slots, depths[:, ::_WALKS].astype(INT32), distinct)))


def _distinct(leaves: Array) -> tuple[Array, Array]:
    """The different rows, and which of them each is. A forest's classifier has very few."""
    whole = np.ascontiguousarray(leaves).view(f"V{leaves[0].nbytes}").ravel()
    _, firsts, rows = np.unique(whole, return_index=True, return_inverse=True)
    order = np.argsort(firsts)
    return leaves[firsts[order]], np.argsort(order)[rows]


@dataclass(frozen=True)
class Walks(CpuOp):
    """Inputs: the keys, the slots, the depth of each group's bundles, and the leaves.

    The deepest tree has `depth` splits on its longest path, and all the trees together `steps`.
    """

    combine: Combine
    shift: int
    depth: int
    steps: int

    def evaluate(self, *inputs: Array) -> Array:
        x, slots, depths, leaves = inputs
        keys = np.insert(x.astype(slots.dtype), 0, np.iinfo(slots.dtype).min, axis=1)
        children, columns = divmod(slots[:, 1].view(f"u{slots.itemsize}"), 1 << self.shift)
        at = np.tile(np.arange(depths.size * _WALKS), (len(x), 1))
        for _ in range(self.depth):
            at = children[at] + (np.take_along_axis(keys, columns[at], 1) > slots[at, 0])
        reached = slots[at, 0].reshape(len(x), len(depths), depths.shape[1] * _WALKS)
        return combined(self.combine, leaves, reached)

    def access(self, operand: int) -> Access:
        return "dense" if operand else "once"

    def code(self, frame: Frame, machine: Machine) -> Code:
        x, slots, depths, leaves = frame.anchor.inputs
        rows, (groups, bundles), width = x.shape[0], depths.shape, leaves.shape[1]
        key, bits = c.ctype(slots.dtype), 8 * slots.dtype.itemsize
        columns, totals = x.shape[1] + 1, groups * width
        row_bytes = dims.estimate(8 * totals + columns * slots.dtype.itemsize)
        block = min(max(_BLOCK_BYTES // row_bytes, 1), _BLOCK_ROWS, max(dims.bounds(rows)[1], 1))
        row = indices.variable("row", rows)
        (across, (column,)), (results, place) = (
            loops_over("j", x.shape[1:]),
            loops_over("k", (groups, width)),
        )
        fill, drain = Block(frame), Block(frame)
        fill.lines.append(("own[1 + ", column, f"] = {fill.value(x, (row, column))};"))
        drain.finish((row, *place), "own[", indices.flatten(place, (groups, width)), "]")

        out = KernelWriter(frame)
        out.line("double *const sums = (double *)scratch;")
        out.line(f"{key} *const keys = ({key} *)(sums + ", block * totals, ");")
        with out.loop("first", "end", "begin", block):
            out.let("stop", f"nk_dim_min(first + {block}, end)")
            with out.rolled("row", "stop", "first"):
                out.line(f"{key} *const own = keys + (row - first) * ", columns, ";")
                out.line(f"own[0] = INT{bits}_MIN;")
                out.vectorised(across, fill)
            with out.loop("i", out.text("(stop - first) * ", totals)):
                out.line(f"sums[i] = {c.literal(identity(self.combine, _DOUBLE)[()], _DOUBLE)};")
            with out.rolled("bundle", groups * bundles), out.rolled("i", "stop - first"):
                out.line("size_t reached[NK_WALKS];")
                out.do(
                    f"nk_walk_trees{bits}",
                    *(self.shift, int(self.depth > _RAGGED_DEPTH), frame.address(slots, (0, 0))),
                    *("bundle * NK_WALKS", f"({frame.address(depths, (0, 0))})[bundle]"),
                    *(out.text("keys + i * ", columns), "reached"),
                )
                out.line(
                    "double *const own = sums + i * ",
                    totals,
                    " + bundle / ",
                    bundles,
                    " * ",
                    width,
                    ";",
                )
                with out.loop("k", width):
                    self._add_leaves(out, frame.address(leaves, (0, 0)), width)
            with out.rolled("row", "stop", "first"):
                out.line("const double *const own = sums + (row - first) * ", totals, ";")
                out.vectorised(results, drain)
        kind = f"trees of depth {self.depth}"
        code = out.code(kind, rows, _CYCLES * rows * self.steps, "kernels/trees.h")
        return replace(code, scratch=block * row_bytes)

    def _add_leaves(self, out: KernelWriter, leaves: str, width: Dim) -> None:
        """In pairs, so that one addition need not wait for another."""
        names = [f"leaf{i}" for i in range(_WALKS)]
        for i, name in enumerate(names):
            out.line(f"const double {name} = ({leaves})[reached[{i}] * ", width, " + k];")
        for i in range(_WALKS - 1):
            names.append(f"pair{i}")
            out.declare(
                "const double",
                names[-1],
                c.function(self.combine, _DOUBLE, names[2 * i : 2 * i + 2]),
            )
        out.line(f"own[k] = {c.function(self.combine, _DOUBLE, ['own[k]', names[-1]])};")
