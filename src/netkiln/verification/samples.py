"""Seeded inputs that a model accepts, for checking and timing it when the user gives none."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from netkiln import ops, reference
from netkiln.ir import Array, Graph, Node, dims
from netkiln.ir.conditions import Condition
from netkiln.ir.errors import InputError
from netkiln.ir.feeds import check_feed
from netkiln.ir.types import is_float
from netkiln.runtime import features

_SIZES_TRIED = (*range(1, 1025), *range(1056, 1 << 15, 32))
_SIZES_COMPARED = 64


class Sample(NamedTuple):
    """A feed, in the model's order and types, and the reference's outputs for it."""

    feed: dict[str, Array]
    outputs: dict[str, Array]


def take(graph: Graph, feed: Mapping[str, Any] | None = None) -> Sample:
    """The sample for `feed`, or else for seeded values.

    Where varied values make the model fail or leave the finite numbers, plainer ones are tried.
    """
    if feed is not None:
        inputs = {name: node.type for name, node in graph.inputs.items()}
        arrays, _ = check_feed(inputs, features.tensors(graph.features, inputs, feed))
        return Sample(arrays, reference.run(graph, arrays))
    sizes, rng = small_sizes(graph), np.random.default_rng(0)
    accepted = []
    for fill in (None, 1, 0):
        try:
            made = {name: _values(graph, x, sizes, rng, fill) for name, x in graph.inputs.items()}
        except MemoryError:
            raise InputError(f"there is not enough memory for the inputs of {graph.name}") from None
        try:
            accepted.append(take(graph, made))
        except InputError as error:
            cause = str(error)
            continue
        if all(np.isfinite(y).all() for y in accepted[-1].outputs.values()):
            return accepted[-1]
    if not accepted:
        raise InputError(f"cannot make up inputs for {graph.name}, so give some: {cause}")
    return accepted[0]


def small_sizes(graph: Graph) -> dict[str, int]:
    """Values for the open sizes that meet the graph's conditions, and differ where they can."""
    sizes = {name: 3 + 2 * i if i else 2 for i, name in enumerate(graph.sizes)}
    for _ in range(8 * len(sizes) + 1):
        broken = _broken(graph.conditions, sizes)
        if not broken:
            return sizes
        repairs = _repairs(broken[0], sizes)
        sizes = min(repairs, key=lambda s: len(_broken(graph.conditions, s)), default=sizes)
    raise InputError(f"cannot make up sizes for {graph.name}, so pin the shapes: {broken[0]}")


def _broken(conditions: Sequence[Condition], sizes: Mapping[str, int]) -> list[Condition]:
    return [condition for condition in conditions if condition.bind(sizes).refuted]


def _repairs(condition: Condition, sizes: dict[str, int]) -> Iterator[dict[str, int]]:
    """Ways to meet `condition` by giving one of its sizes, or all of them, a new value."""
    names = sorted(symbol.name for symbol in dims.symbols(condition.left, condition.right))
    for group in dict.fromkeys([tuple(names), *((name,) for name in names)]):
        changed = (sizes | dict.fromkeys(group, value) for value in _SIZES_TRIED)
        yield from islice((s for s in changed if not _broken([condition], s)), _SIZES_COMPARED)


def _values(
    graph: Graph, x: Node, sizes: Mapping[str, int], rng: np.random.Generator, fill: int | None
) -> Array:
    """Varied values; or, with `fill`, that integer throughout and floats between 0 and 1."""
    shape = dims.static(dims.substitute(dim, sizes) for dim in x.shape)
    values: Array
    if x.name in graph.features.pictures:
        values = rng.integers(0, 256, shape)
    elif is_float(x.dtype):
        values = rng.standard_normal(shape) if fill is None else rng.uniform(0.1, 0.9, shape)
    elif fill is not None:
        values = np.full(shape, fill)
    elif x.type.range and x.range.bipolar:
        values = rng.choice([-1, 1], shape)
    elif x.type.range and (rows := _rows_indexed(graph, x, sizes)):
        values = rng.integers(max(x.range.low, 0), min(x.range.high + 1, rows), shape)
    elif x.type.range and x.range.bits <= 16:
        values = rng.integers(x.range.low, x.range.high + 1, shape)
    else:
        # Wide integers that index nothing are mostly masks, and a mask keeps its first position.
        first = np.arange(shape[-1]) == 0 if shape else True
        values = (rng.random(shape) < 0.75) | first
    return np.asarray(values).astype(x.dtype)


def _rows_indexed(graph: Graph, x: Node, sizes: Mapping[str, int]) -> int:
    """The length of the shortest axis that the values of `x` index, or 0 if they index none."""
    copies, lengths = {x}, []
    for node in graph.nodes:
        if (node.op.is_view or isinstance(node.op, ops.Cast)) and node.inputs[0] in copies:
            copies.add(node)
        elif isinstance(node.op, ops.Gather | ops.Scatter):
            indices = node.inputs[1 if isinstance(node.op, ops.Gather) else 2 :]
            axes = zip(indices, node.inputs[0].shape[node.op.axis :], strict=False)
            lengths += [dims.substitute(dim, sizes) for index, dim in axes if index in copies]
    return min(dims.static(lengths), default=0)
