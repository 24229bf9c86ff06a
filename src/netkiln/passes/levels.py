"""Folding around quantisers, in ways that keep their integer levels in sight."""

from dataclasses import replace

import numpy as np

from netkiln.ir import Graph, Node, Range, Shared, dims, rewrite
from netkiln.ir.types import is_float
from netkiln.ops import Cast, Constant, Conv, Dequantize, Map, MatMul, Pad, Quantize, build
from netkiln.ops.quantized import Rounding
from netkiln.passes import broadcasting
from netkiln.passes.patterns import is_all, value_of

_BYTES = (np.dtype(np.int8), np.dtype(np.uint8))
_ROUNDINGS: dict[str, Rounding] = {"round": "even", "floor": "down", "ceil": "up", "trunc": "in"}
_SPELLING = ("min", "max", *_ROUNDINGS)


def _as_float(node: Node) -> Node:
    if not isinstance(node.op, Dequantize):
        return node
    return build.constant(node.op.evaluate(*(np.asarray(value_of(x)) for x in node.inputs)))


def as_floats(graph: Graph) -> Graph:
    """The graph with plain constants for the quantised weights of floating-point layers."""

    def rule(node: Node, shared: Shared) -> Node | None:
        return _as_float(node) if isinstance(node.op, Dequantize) else None

    quantised = any(isinstance(node.op, Dequantize) for node in graph.nodes)
    return rewrite(graph, [rule]) if quantised else graph


def fold_weights(node: Node, shared: Shared) -> Node | None:
    """Quantised constants stay integers on their way to a product. Other readers get floats."""
    if isinstance(node.op, Conv | MatMul):
        return None
    match node:
        case Node(op, [Node(Dequantize(), [levels, Node(Constant(scale))]), *fill]):
            static = dims.is_static(node.shape) and not op.is_open
            if op.is_view and static:
                moved = broadcasting.viewed(scale, levels.shape, op)
                whole = op.evaluate(np.asarray(value_of(levels)))
                return Dequantize()(build.constant(whole), build.constant(moved))
            kept = isinstance(op, Pad) and all(
                node.shape[i] == levels.shape[i] for i in broadcasting.varying(node.rank, scale)
            )
            if kept and static and is_all(fill[0], 0):
                whole = op.evaluate(np.asarray(value_of(levels)), np.zeros((), levels.dtype))
                return Dequantize()(
                    build.constant(whole), build.constant(broadcasting.compact(scale))
                )
    if any(isinstance(x.op, Dequantize) for x in node.inputs):
        return node.with_inputs(map(_as_float, node.inputs))
    return None


def clip_levels(node: Node, shared: Shared) -> Node | None:
    """A clip of a quantiser's integers, which is how QCDQ spells fewer than eight bits."""
    match node:
        case Node(Map("min" | "max" as function), [x, Node(Constant(bound))]) if bound.size == 1:
            inner = x.inputs[0] if isinstance(x.op, Cast) else x
            if not isinstance(inner.op, Quantize) or x.type.range != inner.range:
                return None
            low, high, limit = inner.range.low, inner.range.high, int(bound.item())
            if inner.range.bipolar or x.shape != node.shape or not low <= limit <= high:
                return None
            levels = Range(low, limit) if function == "min" else Range(limit, high)
            clipped = replace(inner.op, levels=levels)(*inner.inputs)
            sources = tuple(dict.fromkeys(inner.sources + node.sources))
            return build.cast(replace(clipped, sources=sources), node.dtype)
    return None


def cast_to_levels(node: Node, shared: Shared) -> Node | None:
    """A quantiser spelt as a rounding, a clip and a cast, after an integer product.

    It is for importers alone, since it would undo a quantiser's expansion.
    """
    if not isinstance(node.op, Cast) or node.dtype not in _BYTES:
        return None
    x, steps = node.inputs[0], []
    while is_float(x.dtype) and isinstance(x.op, Map) and x.op.function in _SPELLING:
        if not all(isinstance(c.op, Constant) and c.type.size == 1 for c in x.inputs[1:]):
            break
        steps.append(x)
        x = x.inputs[0]
    if not steps or x.shape != node.shape or not _scales_a_product(x):
        return None
    ends, roundings = np.array([-np.inf, np.inf], x.dtype), []
    for step in reversed(steps):
        assert isinstance(step.op, Map)
        ends = step.op.evaluate(ends, *(np.asarray(value_of(c)).ravel() for c in step.inputs[1:]))
        roundings += [_ROUNDINGS[step.op.function]] if len(step.inputs) == 1 else []
    if not np.isfinite(ends).all():
        return None
    levels = Range(int(ends[0]), int(ends[1]))
    if not levels.within(Range.of_type(node.dtype)):
        return None
    return build.cast(Quantize(levels, roundings[0] if roundings else "in")(x), node.dtype)


def _scales_a_product(x: Node) -> bool:
    """Whether `x` comes from an integer product alone, element by element."""
    while x.op.is_view or isinstance(x.op, Map | Cast):
        variables = [y for y in x.inputs if not isinstance(y.op, Constant)]
        if len(variables) != 1:
            return False
        (x,) = variables
    return isinstance(x.op, Conv | MatMul) and not is_float(x.dtype)


RULES = (fold_weights, clip_levels)
