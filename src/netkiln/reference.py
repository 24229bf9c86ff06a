"""The NumPy executor that every stage and target is checked against."""

from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from netkiln.ir import Array, Graph, Measure, Node, dims
from netkiln.ir.errors import InputError
from netkiln.ir.feeds import check_feed, check_sizes
from netkiln.ir.sizes import CAPACITY
from netkiln.ops.control import Control

_FIRST_CAPACITY = 64


class _CapacityError(Exception):
    """A tensor that a loop carries has outgrown the room that it was given."""


def trace(graph: Graph, feed: Mapping[str, Any]) -> Iterator[tuple[Node, Array]]:
    """Every node with its value, in order. A value is dropped after its last use."""
    arrays, sizes = check_feed(graph.input_types, feed)
    if not any(CAPACITY.name in node.op.size_names for node in graph.nodes):
        return _trace(graph, list(arrays.values()), sizes)
    capacity = _FIRST_CAPACITY
    while True:
        try:
            return iter([*_trace(graph, list(arrays.values()), sizes | {CAPACITY.name: capacity})])
        except _CapacityError:
            capacity *= 2


def _trace(
    graph: Graph, arrays: Sequence[Array], sizes: dict[str, int]
) -> Iterator[tuple[Node, Array]]:
    check_sizes(graph.conditions, sizes)
    values = dict(zip(graph.inputs.values(), arrays, strict=True))
    waiting, counts = deque(graph.measures), dict.fromkeys(m.node for m in graph.measures)
    for node in graph.nodes:
        if node not in values:
            values[node] = evaluate(node, [values[x] for x in node.inputs], sizes)
        yield node, values[node]
        if node in counts:
            counts[node] = int(values[node])
        while waiting and (count := counts[waiting[0].node]) is not None:
            _set_size(waiting.popleft(), count, sizes)
            check_sizes(graph.conditions, sizes)
        for x in set(node.inputs):
            if graph.users[x][-1] is node:
                del values[x]


def _set_size(measure: Measure, count: int, sizes: dict[str, int]) -> None:
    bound = dims.LARGEST_SIZE if measure.bound is None else dims.substitute(measure.bound, sizes)
    if count < 0 or dims.at_most(bound + 1, count):
        raise InputError(f"{measure.node.label}: a size of {count} is out of range")
    if measure.bound is None and count > sizes.get(CAPACITY.name, count):
        raise _CapacityError
    sizes[measure.name] = count


def _run_body(
    sizes: Mapping[str, int], body: Graph, arrays: Sequence[Array], more: Mapping[str, int]
) -> list[Array]:
    wanted = set(body.outputs.values())
    values = {node: y for node, y in _trace(body, arrays, {**sizes, **more}) if node in wanted}
    return [values[node] for node in body.outputs.values()]


def evaluate(node: Node, operands: list[Array], sizes: Mapping[str, int]) -> Array:
    """The value of a loop or a branch is a vector of objects, which are its results."""
    try:
        if isinstance(node.op, Control):
            return np.fromiter(node.op.run(partial(_run_body, sizes), sizes, *operands), object)
        with np.errstate(all="ignore"):
            return node.op.bind(sizes).evaluate(*operands)
    except InputError as error:
        error.args = (f"{node.label}: {error}",)
        raise
    except MemoryError:
        raise _too_large(node) from None


def _copy(node: Node, value: Array) -> Array:
    try:
        return np.array(value, order="C")
    except MemoryError:
        raise _too_large(node) from None


def _too_large(node: Node) -> InputError:
    return InputError(f"{node.label}: there is not enough memory for {node.type}")


def run(graph: Graph, feed: Mapping[str, Any]) -> dict[str, Array]:
    """The outputs, which belong to the caller. For a part of a graph, see `Graph.between`."""
    wanted = set(graph.outputs.values())
    values = {node: value for node, value in trace(graph, feed) if node in wanted}
    return {name: _copy(node, values[node]) for name, node in graph.outputs.items()}


def intermediates(graph: Graph, feed: Mapping[str, Any]) -> dict[str, Array]:
    """Every tensor that has a name in the model."""
    values = dict(trace(graph, feed))
    return {name: values[node] for name, node in graph.tensors.items()}
