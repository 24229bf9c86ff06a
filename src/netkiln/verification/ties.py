"""Telling a rounding tie from a fault.

A *decision* is a quantiser or a ranking. One level that falls the other way changes everything
after it, so outputs alone cannot tell a tie from a fault. The reference is therefore run again with
every decision pinned to the other side's. Each is then judged by itself, from the same levels
before it, and so are the outputs.
"""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from netkiln import reference
from netkiln.ir import Array, Graph, Node, Op, TensorType, walk
from netkiln.ir.types import is_float
from netkiln.ops import ArgReduce, Cast, Constant, Map, Quantize, TopK, build
from netkiln.passes.streamline import is_quantizer
from netkiln.verification import tolerances

OPERAND = ", operand"
#: However large a value, no more than this share of a step makes it a tie.
_MAX_WIDTH = 0.25


def is_ranking(node: Node) -> bool:
    return isinstance(node.op, TopK | ArgReduce) and is_float(node.inputs[0].dtype)


def decisions(graph: Graph) -> dict[str, Node]:
    """The quantisers and rankings of floats, under keys that no tensor has."""
    found = (node for node in graph.nodes if is_quantizer(node) or is_ranking(node))
    return {f"netkiln: decision {i}": node for i, node in enumerate(found)}


def exposing(graph: Graph) -> Graph:
    """The graph with its `decisions` as further outputs."""
    return graph.with_outputs(graph.outputs | decisions(graph))


@dataclass(frozen=True)
class _Pin(Op):
    """Gives `levels` in place of the decision that it reads, if they have its shape."""

    levels: Array

    def infer(self, *inputs: Node) -> TensorType:
        return inputs[0].type

    def evaluate(self, *inputs: Array) -> Array:
        (own,) = inputs
        return self.levels.astype(own.dtype) if self.levels.shape == own.shape else own


def pinned(graph: Graph, levels: Mapping[Node, Array], wanted: Mapping[str, Node]) -> Graph:
    """`graph` with these decisions, giving the `wanted` tensors.

    For every decision it also gives, under its key, what it would have decided itself, and
    under the key with `OPERAND` after it, what it decides on.
    """
    new: dict[Node, Node] = {}
    own: dict[Node, Node] = {}
    for node in graph.nodes:
        own[node] = node.with_inputs(new[x] for x in node.inputs)
        new[node] = _Pin(levels[node])(own[node]) if node in levels else own[node]
    outputs = {name: new[node] for name, node in wanted.items()}
    for key, node in decisions(graph).items():
        outputs |= {key: own[node], key + OPERAND: operand(own[node])}
    return graph.mapped(new).with_outputs(outputs)


def levels_in(graph: Graph, tensors: Mapping[str, Array]) -> dict[Node, Array]:
    """The decisions that `tensors` show: under their keys, by name, or scaled by constants."""
    levels = {node: tensors[key] for key, node in decisions(graph).items() if key in tensors}
    for name, root in graph.tensors.items():
        x = root
        while name in tensors and (earlier := _before_scaling(x)):
            x = earlier
        if name in tensors and x is root and (is_quantizer(x) or is_ranking(x)):
            levels[x] = tensors[name]
        elif name in tensors and is_quantizer(x) and x not in levels:
            levels[x] = _unscaled(x, root, tensors[name])
    return levels


def _before_scaling(node: Node) -> Node | None:
    match node:
        case Node(Cast(), [x]) | Node(Map("add" | "sub" | "mul" | "div"), [x, Node(Constant())]):
            return x if x.shape == node.shape else None
    return None


def _unscaled(quantizer: Node, root: Node, scaled: Array) -> Array:
    """The levels for which `root`, an affine function of them, is nearest to `scaled`."""
    low, high, ends = quantizer.range.low, quantizer.range.high, []
    for level in (low, high):
        values = {quantizer: np.array(level, quantizer.dtype)}
        for step in walk([root], values.__contains__):
            values[step] = reference.evaluate(step, [values[x] for x in step.inputs], {})
        ends.append(values[root].astype(np.float64))
    with np.errstate(all="ignore"):
        share = np.nan_to_num((scaled - ends[0]) / (ends[1] - ends[0])).clip(0, 1)
    return np.asarray(np.rint(low + share * (high - low)), quantizer.dtype)


def operand(decision: Node) -> Node:
    """What a decision reads. A zero point found at run time is added after a rounding of its own,
    which is left out here, since that is where the ties are."""
    match decision:
        case Node(Quantize(), [Node(Map("add"), [Node(Map("round"), [x]), zero_point])]):
            return build.add(x, zero_point)
    return decision.inputs[0]


def around(quantizer: Node, x: Array, width: Array) -> list[Array]:
    """A quantiser's levels for values that are less than `x` by `width`, and more."""
    if isinstance(quantizer.op, Quantize) and not quantizer.range.bipolar:
        width = np.minimum(width, _MAX_WIDTH)
    tables = [reference.evaluate(table, [], {}) for table in quantizer.inputs[1:]]
    with np.errstate(all="ignore"):
        moved = [np.asarray(x + way * width, x.dtype) for way in (-1, 1)]
    return [reference.evaluate(quantizer, [y, *tables], {}) for y in moved]


def beyond_ties(decision: Node, x: Array, width: Array, given: Array, own: Array) -> str:
    """How `given` differs from `own` where moving `x` by `width` would not explain it, if so."""
    if given.shape != own.shape:
        return tolerances.compare(given, own, 0).detail
    if isinstance(decision.op, TopK | ArgReduce):
        axis = decision.op.axis

        def at(values: Array, positions: Array) -> Array:
            return np.take_along_axis(values, positions % x.shape[axis], axis)

        tied = tolerances.gaps(at(x, given), at(x, own)) < at(width, given) + at(width, own)
    else:
        less, more = around(decision, x, width)
        tied = (np.minimum(less, more) <= given) & (given <= np.maximum(less, more))
    found = tolerances.compare(np.where(tied, own, given.astype(own.dtype)), own, 0)
    return "" if found.ok else f"{found.detail}, and that is no tie"
