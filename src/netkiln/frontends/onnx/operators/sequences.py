"""Sequences and optionals, which are taken apart into tensors while the model is read."""

from itertools import accumulate
from typing import Any

from netkiln.frontends import static
from netkiln.frontends.context import Context
from netkiln.frontends.layers import rearranging
from netkiln.frontends.onnx import packing
from netkiln.frontends.onnx.registry import operator
from netkiln.frontends.onnx.values import (
    AnySequence,
    Nothing,
    Pieces,
    Rows,
    Tensors,
    Value,
    tensors,
)
from netkiln.ir import Dim, Node, conditions, dims
from netkiln.ir.errors import ModelError
from netkiln.ir.types import INT64
from netkiln.ops import Constant, Gather, Iota, build
from netkiln.ops.build import apply
from netkiln.ops.shapes import expect
from netkiln.passes.fold import symbolic_value


def _sequence(value: Value) -> AnySequence:
    if not isinstance(value, AnySequence):
        raise ModelError("its input must be a sequence")
    return value


def _is_listed(sequence: Tensors, position: Node) -> bool:
    """Whether a position in `sequence` is known, or has to be."""
    return isinstance(position.op, Constant) or len({x.shape for x in sequence.items}) != 1


def _position(position: Node, count: int, last: int) -> int:
    (index,) = static.integers(position)
    if not -count <= index <= last:
        raise ModelError(f"a sequence of {count} has no position {index}")
    return index + count * (index < 0)


def _from_end(position: Node, count: Dim) -> Node:
    index = build.reshape(build.cast(position, INT64), ())
    return build.where(apply("lt", index, 0), build.add(index, count), index)


def _spliced(sequence: AnySequence, position: Node, new: list[Node], context: Context) -> Value:
    """`sequence` with `new` before one of its items or, if there is nothing new, less that item."""
    gone = int(not new)
    if isinstance(sequence, Tensors) and _is_listed(sequence, position):
        items = sequence.items
        index = _position(position, len(items), len(items) - gone)
        return Tensors((*items[:index], *new, *items[index + gone :]))
    data, count = packing.as_rows(sequence, context).data, packing.length(sequence)
    if symbolic_value(position) is not None:
        place = rearranging.from_end(static.sizes(position)[0], count)
    else:
        place = context.measure(_from_end(position, count), count)
    before, after = (0, place), (place + gone, count - place - gone)
    head, tail = (Rows(build.narrow(data, 0, *span)) for span in (before, after))
    return packing.chained(head, Tensors(tuple(new)), tail)


@operator("SequenceEmpty")
def empty(*, dtype: int = 1) -> Tensors:
    return Tensors()


@operator("SequenceConstruct")
def construct(*items: Node) -> Tensors:
    return Tensors(items)


@operator("SequenceLength", any_values=True)
def length(sequence: Value) -> Node:
    return build.sizes([packing.length(_sequence(sequence))], ())


@operator("SequenceAt", any_values=True)
def at(sequence: Value, position: Value, *, context: Context) -> Node:
    sequence, (index,) = _sequence(sequence), tensors([position])
    if isinstance(sequence, Tensors) and _is_listed(sequence, index):
        return sequence.items[_position(index, len(sequence.items), len(sequence.items) - 1)]
    if isinstance(sequence, Pieces):
        data, counts, axis = sequence.data, sequence.counts, sequence.axis
        earlier = apply("lt", Iota(counts.shape[0])(), _from_end(index, counts.shape[0]))
        start = build.reduce("add", build.where(earlier, counts, 0), [0])
        width = context.measure(Gather(0)(counts, index), data.shape[axis])
        return Gather(axis)(data, build.add(Iota(width)(), start))
    data = packing.as_rows(sequence, context).data
    if symbolic_value(index) is not None:
        return rearranging.take(data, 0, *static.sizes(index))
    return Gather(0)(data, build.reshape(index, ()))


@operator("SequenceInsert", any_values=True)
def insert(sequence: Value, x: Value, position: Value | None = None, *, context: Context) -> Value:
    sequence, new = _sequence(sequence), tensors([x])
    if position is not None:
        return _spliced(sequence, tensors([position])[0], new, context)
    if isinstance(sequence, Tensors):
        return Tensors((*sequence.items, *new))
    return packing.chained(sequence, Tensors(tuple(new)))


@operator("SequenceErase", any_values=True)
def erase(sequence: Value, position: Value | None = None, *, context: Context) -> Value:
    (index,) = tensors([position or build.constant(-1, INT64)])
    return _spliced(_sequence(sequence), index, [], context)


@operator("ConcatFromSequence", any_values=True)
def concat(sequence: Value, *, axis: int, new_axis: int = 0, context: Context) -> Node:
    if isinstance(sequence := _sequence(sequence), Tensors):
        if not (items := sequence.items):
            raise ModelError("the sequence is empty")
        return rearranging.stack(items, axis) if new_axis else build.concat(items, axis)
    match sequence:
        case Pieces(data, _, along) if not new_axis and build.axis_of(data, axis) == along:
            return data
    rows = packing.as_rows(sequence, context)
    if new_axis:
        return build.move_axis(rows.data, 0, axis)
    expect(1 - rows.data.rank <= axis < rows.data.rank - 1, f"there is no axis {axis}", rows.data)
    return packing.joined(rows, axis % (rows.data.rank - 1))


@operator("SplitToSequence")
def split(
    x: Node, split: Node | None = None, *, axis: int = 0, keepdims: int = 1, context: Context
) -> Value:
    axis, whole = build.axis_of(x, axis), x.shape[axis]
    if split is None or not split.rank:
        (most,) = static.sizes(1 if split is None else split)
        context.require(conditions.at_most(1, most, "a piece cannot be empty"))
        dropped = [axis] if split is None and not keepdims else []
        if isinstance(whole, int) and isinstance(most, int):
            cuts = ((start, min(most, whole - start)) for start in range(0, whole, most))
            items = (rearranging.squeeze(build.narrow(x, axis, *cut), dropped) for cut in cuts)
            return Tensors(tuple(items))
        if most != 1:
            return packing.split_evenly(x, axis, most)
        rows = x if dropped else rearranging.unsqueeze(x, [axis + 1])
        return Rows(build.move_axis(rows, axis, 0))
    if (split.range.low, split.range.high) == (1, 1) and not dims.is_static(split.shape):
        ones = rearranging.with_size(x, axis, split.shape[0])
        return Rows(build.move_axis(rearranging.unsqueeze(ones, [axis + 1]), axis, 0))
    if not dims.is_static(split.shape):
        total = context.measure(build.reduce("add", split, [0]), whole)
        context.require(conditions.equal(total, whole, "the pieces must make up the input"))
        return Pieces(x, build.cast(split, INT64), axis)
    counts = static.sizes(split)
    context.require(
        conditions.equal(dims.total(counts), whole, "the pieces must make up the input")
    )
    starts = accumulate(counts, initial=0)
    return Tensors(tuple(build.narrow(x, axis, *cut) for cut in zip(starts, counts, strict=False)))


@operator("Optional", any_values=True)
def optional(contents: Value | None = None, *, type: Any = None) -> Value:
    return Nothing() if contents is None else contents


@operator("OptionalHasElement", any_values=True)
def has_element(x: Value | None = None) -> Node:
    return build.constant(x is not None and not isinstance(x, Nothing))


@operator("OptionalGetElement", any_values=True)
def get_element(x: Value) -> Value:
    if isinstance(x, Nothing):
        raise ModelError("the optional is empty")
    return x


@operator("Identity", any_values=True)
def identity(x: Value) -> Value:
    return x
