"""Rewrites that change no value: steps that do nothing go, and chains of steps become one."""

from dataclasses import replace
from operator import add

import numpy as np

from netkiln.ir import Dim, Node, Shared, base_of, dims
from netkiln.ir.types import INT64, is_float
from netkiln.ops import (
    Broadcast,
    Cast,
    Concat,
    Constant,
    Conv,
    Gather,
    Map,
    MatMul,
    Pad,
    Pool,
    Reduce,
    Reshape,
    Slice,
    Transpose,
    build,
)
from netkiln.ops.reductions import identity
from netkiln.ops.shapes import broadcast_shapes, replaced
from netkiln.passes.patterns import is_all, value_of, without_units

_COMMUTATIVE = frozenset({"add", "mul", "min", "max", "and", "or", "xor", "eq"})
_NEUTRAL = {"add": 0, "sub": 0, "mul": 1, "div": 1, "pow": 1}

#: Flattening a chain of concats without a limit would take quadratic time.
_MAX_PIECES = 64


def drop_no_op(node: Node, shared: Shared) -> Node | None:
    if not node.inputs or (x := node.inputs[0]).shape != node.shape:
        return None
    match node.op:
        case Reshape() | Broadcast() | Pad() | Reduce():
            return x
        case Cast(dtype) if dtype == x.dtype:
            return x
        case Concat() if len(node.inputs) == 1:
            return x
        case Transpose(order) if order == tuple(range(x.rank)):
            return x
        case Slice(starts) if all(start == 0 for start in starts):
            return x
        case Map(function) if function in _NEUTRAL and _is_neutral(function, *node.inputs):
            return x
    return None


def _is_neutral(function: str, x: Node, c: Node) -> bool:
    """Adding +0 turns -0 into +0. The sums of a product start from +0, so they have had that."""
    if not is_all(c, _NEUTRAL[function]):
        return False
    if not is_float(c.dtype) or isinstance(base_of(x).op, Conv | MatMul):
        return True
    return bool((np.signbit(np.asarray(value_of(c), np.float64)) == (function == "add")).all())


def merge_views(node: Node, shared: Shared) -> Node | None:
    match node:
        case Node(Reshape(shape), [Node(Reshape(), [x])]):
            return build.reshape(x, shape)
        case Node(Broadcast(shape), [Node(Broadcast(), [x])]):
            return build.broadcast(x, shape)
        case Node(Transpose(outer), [Node(Transpose(inner), [x])]):
            return build.transpose(x, (inner[axis] for axis in outer))
        case Node(Slice() as outer, [Node(Slice() as inner, [x])]):
            axes = zip(inner.starts, inner.steps, outer.starts, strict=True)
            starts = tuple(start + step * offset for start, step, offset in axes)
            steps = tuple(a * b for a, b in zip(inner.steps, outer.steps, strict=True))
            return Slice(starts, steps, outer.shape)(x)
    return None


def transpose_as_reshape(node: Node, shared: Shared) -> Node | None:
    """A transpose that only moves axes of size 1 moves no element."""
    match node:
        case Node(Transpose(order), [x]):
            moved = without_units(order, x.shape)
            return build.reshape(x, node.shape) if list(moved) == sorted(moved) else None
    return None


def normalize_arithmetic(node: Node, shared: Shared) -> Node | None:
    """One spelling for later rules: constants on the right, `x + -c`, `x * x`, no idle test."""
    match node:
        case Node(Map(function), [Node(Constant()) as c, x]) if function in _COMMUTATIVE:
            return None if isinstance(x.op, Constant) else node.op(x, c)
        case Node(Map("sub"), [x, Node(Constant(value)) as c]):
            if is_float(x.dtype) or (x.dtype.kind == "i" and c.range.low > np.iinfo(x.dtype).min):
                return build.add(x, -value)
        case Node(Map("pow"), [x, c]) if x.shape == node.shape and is_all(c, 2):
            return build.mul(x, x)
        case Node(Map("where"), [test, _, x]) if x.shape == node.shape and is_all(test, False):
            return x
    return None


def drop_broadcast(node: Node, shared: Shared) -> Node | None:
    """A map broadcasts by itself."""
    if not isinstance(node.op, Map):
        return None
    for i, x in enumerate(node.inputs):
        if isinstance(x.op, Broadcast):
            operands = (*node.inputs[:i], x.inputs[0], *node.inputs[i + 1 :])
            if broadcast_shapes(*(operand.shape for operand in operands)) == node.shape:
                return node.op(*operands)
    return None


def gather_as_slice(node: Node, shared: Shared) -> Node | None:
    """Constant indices that are evenly spaced."""
    match node:
        case Node(Gather(axis), [x, Node(Constant(value)) as index]) if value.size:
            length, positions = x.shape[axis], value.reshape(-1).astype(INT64)
            most = dims.bounds(length)[1]
            if index.range.low < -most or index.range.high >= most:
                return None
            origin: Dim = 0
            if isinstance(length, int):
                positions %= length
            elif index.range.high < 0:
                origin = length
            elif index.range.low < 0:
                return None
            step = int(positions[1] - positions[0]) if value.size > 1 else 1
            if step != 0 and (np.diff(positions) == step).all():
                picked = build.narrow(x, axis, origin + int(positions[0]), value.size, step)
                return build.reshape(picked, node.shape)
    return None


def slice_of_concat(node: Node, shared: Shared) -> Node | None:
    """A slice that lies in one piece reads that piece."""
    match node:
        case Node(Slice(starts, steps, shape), [Node(Concat(axis), pieces)]) if shape[axis] != 0:
            start = starts[axis]
            for piece in pieces:
                ends = (start, start + (shape[axis] - 1) * steps[axis])
                if all(dims.at_most(0, i) and dims.at_most(i + 1, piece.shape[axis]) for i in ends):
                    return Slice(replaced(starts, axis, start), steps, shape)(piece)
                start -= piece.shape[axis]
    return None


def flatten_concat(node: Node, shared: Shared) -> Node | None:
    """Nested concats become one, and empty pieces go."""
    if not isinstance(node.op, Concat):
        return None
    pieces: list[Node] = []
    for x in node.inputs:
        if x.op == node.op and not shared(x) and len(x.inputs) < _MAX_PIECES:
            pieces += x.inputs
        elif x.shape[node.op.axis] != 0:
            pieces.append(x)
    changed = pieces and tuple(pieces) != node.inputs
    return build.concat(pieces, node.op.axis) if changed else None


def pad_into_window(node: Node, shared: Shared) -> Node | None:
    """Padding of the spatial axes that adds nothing to a convolution or pool."""
    match node:
        case Node(Conv() | Pool() as op, [Node(Pad(before, after), [x, fill]), *weights]):
            neutral = identity(op.combine if isinstance(op, Pool) else "add", x.dtype)
            spatial = (before[0], after[0], before[-1], after[-1]) == (0, 0, 0, 0)
            if spatial and value_of(fill) == neutral:
                window = replace(
                    op.window,
                    before=tuple(map(add, op.window.before, before[1:-1])),
                    after=tuple(map(add, op.window.after, after[1:-1])),
                )
                return replace(op, window=window)(x, *weights)
    return None


#: Without `transpose_as_reshape`, which would hide from the layout pass where an axis went.
RULES = (
    drop_no_op,
    merge_views,
    normalize_arithmetic,
    drop_broadcast,
    gather_as_slice,
    slice_of_concat,
    flatten_concat,
    pad_into_window,
)
