"""Post-training quantisation of an optimised float graph, given the ranges of its activations.

Every product with constant weights gets int8 weights and a uint8 input. What lies between two such
layers is quantised as well wherever that lets integers flow from one to the next: pools, residual
adds, gates, concatenations and activations. All else, and the last layer's result, stays float.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from netkiln.ir import Array, Graph, Node
from netkiln.ir.types import FLOAT32, INT32
from netkiln.ops import (
    Concat,
    Constant,
    Conv,
    Dequantize,
    Gather,
    Map,
    MatMul,
    Pad,
    Pool,
    Reduce,
    build,
)
from netkiln.ops.fake_quantize import FakeQuantize
from netkiln.passes.patterns import is_all, value_of

_LARGEST_WEIGHT = 127
#: A bias leaves room in an int32 for the sum that it joins.
_LARGEST_BIAS = 1 << 30
_LINEAR = ("add", "sub", "mul", "neg")


class Scheme:
    """Which tensors of a graph are quantised.

    `layers` maps each product to its biased result. `calibrated` are the tensors that need a range
    of their own; those that only move a quantised tensor's values share its levels.
    """

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.layers = {node: self._biased(node) for node in graph.nodes if _is_layer(node)}
        #: The tensors that can be computed from levels alone.
        self._reachable: set[Node] = set()
        #: For a function of one tensor, element by element, that tensor.
        self._argument: dict[Node, Node] = {}
        layer_inputs = {node.inputs[0] for node in self.layers}
        for node in graph.nodes:
            operands = _variables(node)
            arguments = {self._argument.get(x, x) for x in operands}
            if isinstance(node.op, Map) and len(arguments) == 1:
                [self._argument[node]] = arguments
            fed = all(x in self._reachable or x in layer_inputs for x in operands)
            takes_levels = node in self._argument or _moves(node) or _joins(node)
            if node in self.layers or (operands and fed and takes_levels):
                self._reachable.add(node)
        self._inside, self._rounded = set(self.layers), set(layer_inputs)
        for node in reversed(graph.nodes):
            if node in self._rounded and node in self._reachable:
                self._inside.add(node)
            if node in self._inside and node not in self.layers:
                self._feed(node)
        self.calibrated = [x for x in graph.nodes if x in self._rounded and not self._shares(x)]

    def applied(self, levels: Mapping[Node, FakeQuantize]) -> dict[Node, Node]:
        """Each node's counterpart in the quantised graph, before its own rounding."""
        new: dict[Node, Node] = {}
        rounded: dict[Node, Node] = {}
        biases: dict[Node, Node] = {}
        for node in self.graph.nodes:
            inside = node in self._inside or node in biases
            operands = [rounded.get(x, new[x]) if inside else new[x] for x in node.inputs]
            if node in self.layers:
                pair = operands[0].op
                assert isinstance(pair, FakeQuantize)
                operands[1], bias = _parameters(node, self.layers[node], pair.scale)
                biases |= {self.layers[node]: bias} if bias else {}
            elif node in biases:
                operands = [*(x for x in operands if not isinstance(x.op, Constant)), biases[node]]
            new[node] = node.with_inputs(operands)
            if node in self._rounded:
                op = operands[0].op if self._shares(node) else levels[node]
                rounded[node] = replace(op(new[node]), sources=node.sources)
        return new

    def _biased(self, node: Node) -> Node:
        match self.graph.users[node]:
            case [Node(Map("add"), [_, _]) as user] if node not in self.graph.outputs.values():
                bias = value_of(user.inputs[user.inputs[0] is node])
                fits = bias is not None and bias.size in (1, *bias.shape[-1:])
                if fits and user.shape == node.shape and np.isfinite(bias).all():  # type: ignore[arg-type]
                    return user
        return node

    def _shares(self, node: Node) -> bool:
        return node in self._inside and _moves(node) and not isinstance(node.op, Concat)

    def _feed(self, node: Node) -> None:
        """Decide, for each operand, between rounding it and computing `node` straight from it."""
        for x in _variables(node):
            if node not in self._argument:
                direct = False
            elif _is_linear(node) or _is_clamp(node):
                direct = x in self._reachable and not _moves(x)
            else:  # A curve becomes a table, of the rounded result of the layer before it.
                direct = x in self._argument and x not in self.layers.values()
                direct = direct and x in self._reachable
            (self._inside if direct else self._rounded).add(x)


def _is_layer(node: Node) -> bool:
    if not isinstance(node.op, Conv | MatMul) or node.dtype != FLOAT32:
        return False
    w = value_of(node.inputs[1])
    if w is None or not w.size or isinstance(node.inputs[0].op, Constant):
        return False
    return (isinstance(node.op, Conv) or w.ndim == 2) and bool(np.isfinite(w).all())


def _variables(node: Node) -> list[Node]:
    return [x for x in node.inputs if not isinstance(x.op, Constant)]


def _moves(node: Node) -> bool:
    """Whether every value of `node` is one of its operands' values, or zero."""
    match node.op:
        case Pool("max" | "min") | Reduce("max" | "min"):
            return True
        case Pad():
            return is_all(node.inputs[1], 0)
        case Gather():
            return _variables(node) == [node.inputs[0]]
        case Concat():
            return len(_variables(node)) == len(node.inputs)
    return node.op.is_view


def _joins(node: Node) -> bool:
    """Whether `node` is a sum, or a product such as a gate's."""
    match node.op:
        case Pool("add") | Reduce("add") | Map("add" | "mul"):
            return True
    return False


def _is_linear(node: Node) -> bool:
    function, variables = getattr(node.op, "function", ""), _variables(node)
    scaled = function == "div" and variables == [node.inputs[0]]
    return scaled or (function in _LINEAR and len(variables) == 1)


def _is_clamp(node: Node) -> bool:
    return node.op in (Map("max"), Map("min")) and len(_variables(node)) == 1


def _parameters(product: Node, biased: Node, input_scale: float) -> tuple[Node, Node | None]:
    """A layer's weights, with a scale an output channel, and its bias in steps of its sums."""
    w = value_of(product.inputs[1])
    assert w is not None
    scale = abs(w).reshape(-1, w.shape[-1]).max(0).astype(np.float64) / _LARGEST_WEIGHT
    bias: Array | None = None
    if biased is not product:
        [given] = (x for x in map(value_of, biased.inputs) if x is not None)
        bias = np.broadcast_to(given.reshape(-1), scale.shape).astype(np.float64)
        # A channel that is all but dead would need a bias of more steps than there are.
        scale = np.maximum(scale, abs(bias) / (input_scale * _LARGEST_BIAS))
    tiny = np.finfo(FLOAT32).smallest_normal / min(input_scale, 1)
    scale = np.where(scale > 0, np.maximum(scale, tiny), 1).astype(FLOAT32)
    levels = np.rint(w / scale).clip(-_LARGEST_WEIGHT, _LARGEST_WEIGHT)
    weights = Dequantize()(build.constant(levels, np.int8), build.constant(scale))
    if bias is None:
        return weights, None
    step = scale * np.float32(input_scale)
    return weights, Dequantize()(build.constant(np.rint(bias / step), INT32), build.constant(step))
