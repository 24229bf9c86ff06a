"""Turning one form of a sequence into another, so that loops and branches can carry it."""

from collections.abc import Callable
from typing import TypeAlias

from netkiln.frontends.context import Context
from netkiln.frontends.layers.rearranging import stack
from netkiln.frontends.onnx.values import AnySequence, Pieces, Rows, Tensors, Value, parts
from netkiln.ir import Dim, DType, Node, Shape, dims
from netkiln.ir.errors import UnsupportedError
from netkiln.ops import build
from netkiln.ops.shapes import replaced

#: The shape of a sequence's items, with None where they differ.
_Pattern: TypeAlias = tuple[Dim | None, ...]


def length(sequence: AnySequence) -> Dim:
    return len(sequence.items) if isinstance(sequence, Tensors) else parts([sequence])[-1].shape[0]


def empty(dtype: DType, shape: Shape) -> Node:
    return build.broadcast(build.constant(0, dtype), shape)


def joined(rows: Rows, axis: int) -> Node:
    """The items, side by side on one of their own axes."""
    count, *shape = rows.data.shape
    side_by_side = build.move_axis(rows.data, 0, axis)
    return build.reshape(side_by_side, replaced(tuple(shape), axis, count * shape[axis]))


def as_rows(sequence: AnySequence, context: Context) -> Rows:
    """Pieces must then all be as wide as the widest, which is checked as the model runs."""
    if isinstance(sequence, Tensors):
        return Rows(stack(sequence.items, 0))
    if isinstance(sequence, Rows):
        return sequence
    shape, axis = sequence.data.shape, sequence.axis
    widest = build.maximum(build.reduce("max", sequence.counts, [0]), 0)
    split = (length(sequence), context.measure(widest, shape[axis]))
    data = build.reshape(sequence.data, (*shape[:axis], *split, *shape[axis + 1 :]))
    return Rows(build.move_axis(data, axis, 0))


def alike(a: Value, b: Value, varies: Callable[[Shape], bool] = lambda _: False) -> list[Value]:
    """`a` and `b` in one form. `varies` tells the sizes that all the items cannot share."""
    if isinstance(a, Tensors) and isinstance(b, Tensors) and length(a) == length(b):
        return [a, b]
    if isinstance(a, AnySequence) and isinstance(b, AnySequence):
        return [*packed(a, b, varies=varies)]
    if type(a) is not type(b):
        raise UnsupportedError("whether an optional is empty must be known before the model runs")
    return [a, b]


def packed(
    *sequences: AnySequence, varies: Callable[[Shape], bool] = lambda _: False
) -> list[Rows | Pieces]:
    """All of `sequences` as rows, or all as pieces."""
    patterns = [pattern for sequence in sequences for pattern in _patterns(sequence)]
    if len(set(map(len, patterns))) != 1:
        raise UnsupportedError("the items of a sequence of unknown length must have one rank")
    columns = [set(column) for column in zip(*patterns, strict=True)]
    shared = [column.pop() if len(column) == 1 else None for column in columns]
    ragged = [axis for axis, dim in enumerate(shared) if dim is None or varies((dim,))]
    if len(ragged) > 1:
        raise UnsupportedError("the items of a sequence of unknown length may differ on one axis")
    dtype, shape = parts(sequences)[0].dtype, tuple(dim or 0 for dim in shared)
    if ragged:
        none = empty(dtype, replaced(shape, ragged[0], 0))
        return [_as_pieces(sequence, ragged[0], none) for sequence in sequences]
    no_rows = Rows(empty(dtype, (0, *shape)))
    return [
        (Rows(stack(x.items, 0)) if x.items else no_rows) if isinstance(x, Tensors) else x
        for x in sequences
    ]


def _patterns(sequence: AnySequence) -> list[_Pattern]:
    if isinstance(sequence, Tensors):
        return [x.shape for x in sequence.items]
    if isinstance(sequence, Rows):
        return [sequence.data.shape[1:]]
    return [tuple(None if i == sequence.axis else n for i, n in enumerate(sequence.data.shape))]


def _as_pieces(sequence: AnySequence, axis: int, none: Node) -> Pieces:
    if isinstance(sequence, Tensors):
        counts = build.sizes([x.shape[axis] for x in sequence.items])
        return Pieces(build.concat(sequence.items or [none], axis), counts, axis)
    if isinstance(sequence, Rows):
        width = build.sizes([sequence.data.shape[1 + axis]])
        return Pieces(joined(sequence, axis), build.broadcast(width, [length(sequence)]), axis)
    return sequence


def chained(*sequences: AnySequence) -> Rows | Pieces:
    """The items of `sequences`, one after another."""
    forms = packed(*sequences)
    data = [x.data for x in forms]
    if isinstance(first := forms[0], Rows):
        return Rows(build.concat(data, 0))
    counts = build.concat([x.counts for x in forms if isinstance(x, Pieces)], 0)
    return Pieces(build.concat(data, first.axis), counts, first.axis)


def split_evenly(x: Node, axis: int, width: Dim) -> Pieces:
    """The last piece may be narrower."""
    whole = x.shape[axis]
    starts = build.mul(build.positions((dims.ceil_div(whole, width),), 0), width)
    return Pieces(x, build.minimum(build.sub(whole, starts), width), axis)
