"""Constant and shape folding."""

import math
import operator
from collections.abc import Callable, Sequence
from fractions import Fraction
from functools import partial
from typing import Any

import numpy as np

from netkiln import reference
from netkiln.ir import Array, Dim, Nested, Node, Rewriter, Shared, dims, limits, walk
from netkiln.ir.errors import InputError, ModelError
from netkiln.ir.types import BOOL, INT64, is_float
from netkiln.ops import (
    BlockDequantize,
    Broadcast,
    Cast,
    Concat,
    Constant,
    Dequantize,
    Gather,
    Input,
    Map,
    Reduce,
    Sizes,
    build,
)
from netkiln.passes import levels
from netkiln.runtime import spill

_NEVER_FOLDED = Input | Constant | Dequantize | BlockDequantize | Nested
#: A fold may add this many elements to its operands'. Larger results are computed at run time.
_MAX_GROWTH = 1 << 20
_MAX_SYMBOLIC = 64
_MAX_STEPS = 32
#: The types in which exporters compute with sizes, and how many bits of an integer each holds.
_SIZE_TYPES = {"int64": 63, "int32": 31, "float32": 24, "float64": 53}
#: The limit on the numerator and the denominator of a float that takes part in that.
_MAX_TERM = 1 << 12


def fold_constants(node: Node, shared: Shared) -> Node | None:
    if isinstance(node.op, _NEVER_FOLDED) or not dims.is_static(node.shape):
        return None
    values = [x.op.value for x in node.inputs if isinstance(x.op, Constant)]
    if len(values) < len(node.inputs) or node.conditions or node.op.is_open:
        return None
    if dims.estimate(*node.shape) > 2 * sum(value.size for value in values) + _MAX_GROWTH:
        return None
    try:
        return build.constant(_evaluated(node, values))
    except InputError as error:
        raise ModelError(str(error)) from None


def _evaluated(node: Node, operands: list[Array]) -> Array:
    """Only added elements count towards the limit: unpacking a model's weights adds none."""
    given = sum(dims.estimate(*x.shape) for x in set(node.inputs))
    added = 0 if isinstance(node.op, Constant) else max(dims.estimate(*node.shape) - given, 0)
    added *= node.dtype.itemsize
    limits.spend("folded_bytes", added, "folding would add at least {} bytes of constants")
    value = spill.folded(reference.evaluate(node, operands, {}))
    if any(np.asarray(x).nbytes >= spill.LARGE_CONSTANT for x in operands):
        spill.release()
    return value


def folded(root: Node) -> Node:
    """`root` as a constant, if a few steps compute it from constants; else as it is."""
    steps, seen = [root], {root}
    for node in steps:
        if isinstance(node.op, Input) or node.op.is_open or len(steps) > _MAX_STEPS:
            return root
        steps += (x for x in dict.fromkeys(node.inputs) if x not in seen)
        seen.update(node.inputs)
    values: dict[Node, Array] = {}
    for node in walk([root]):
        values[node] = _evaluated(node, [values[x] for x in node.inputs])
    return build.constant(values[root]) if root.inputs else root


def as_shape(root: Node) -> Node:
    """`root`, folded for use as a shape or an index: its arithmetic on sizes is taken to be exact.

    As data, that arithmetic may wrap or round, so `RULES` fold only what can be proved not to.
    """
    steps = walk([root], lambda node: not _is_small(node) or isinstance(node.op, Input))
    from_sizes = set(steps).issuperset(x for node in steps for x in node.inputs)
    if not (root.inputs and steps and from_sizes):
        return root
    return Rewriter((fold_constants, _fold_sizes, _round_scaled_sizes)).add(root)


def _is_small(node: Node) -> bool:
    return dims.is_static(node.shape) and dims.estimate(*node.shape) <= _MAX_SYMBOLIC


def symbolic_value(node: Node) -> Array | None:
    """A shape or an index known at build time, as an object array of dimensions (or bools)."""
    return _symbolic(as_shape(node))


def _symbolic(node: Node) -> Array | None:
    match node.op:
        case Sizes(values, shape):
            result = np.empty(len(values), object)
            result[:] = values
            return result.reshape(shape)
        case Constant(value) if value.dtype.kind in "iub" and value.size <= _MAX_SYMBOLIC:
            return value.astype(object)
        case Constant(value) if value.dtype.kind == "f" and value.size <= _MAX_SYMBOLIC:
            if (abs(value) <= _MAX_TERM).all() and (value == np.rint(value)).all():
                return value.astype(INT64).astype(object)
        case Cast(dtype) if dtype.name in _SIZE_TYPES and isinstance(node.inputs[0].op, Sizes):
            return _symbolic(node.inputs[0])
    return None


def _decide(holds: bool, fails: bool) -> bool | None:
    return True if holds else False if fails else None


def _truncated(a: Dim, b: Dim) -> Dim:
    """`a / b` rounded toward zero, for a positive `b`."""
    return dims.maximum(a, 0) // b - dims.maximum(-a, 0) // b


def _exact_quotient(a: Dim, b: Dim) -> Dim | None:
    return a // b if dims.at_most(1, b) and a % b == 0 else None


_ARITHMETIC: dict[str, Callable[..., Dim | None]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "neg": operator.neg,
    "min": dims.minimum,
    "max": dims.maximum,
    "abs": lambda a: dims.maximum(a, -a),
    "div": lambda a, b: _truncated(a, b) if dims.at_most(1, b) else None,
    "rem": lambda a, b: a - _truncated(a, b) * b if dims.at_most(1, b) else None,
    **dict.fromkeys(("floor", "ceil", "round"), lambda a: a),
    "mod": lambda a, b: a % b if dims.at_most(1, b) else None,
    "eq": lambda a, b: _decide(a == b, dims.at_most(a + 1, b) or dims.at_most(b + 1, a)),
    "lt": lambda a, b: _decide(dims.at_most(a + 1, b), dims.at_most(b, a)),
    "le": lambda a, b: _decide(dims.at_most(a, b), dims.at_most(b + 1, a)),
    "where": lambda condition, a, b: a if condition else b,
}


def fold_exact_sizes(node: Node, shared: Shared) -> Node | None:
    """Shape arithmetic becomes expressions over the open sizes, unless it may wrap or round."""
    result = _fold_sizes(node, shared)
    if result is None or not isinstance(node.op, Map | Reduce | Cast):
        return result
    casts = (x for x in node.inputs if isinstance(x.op, Cast))
    return result if all(map(_is_exact, (result, *casts))) else None


def _is_exact(x: Node) -> bool:
    """Whether the type of `x` holds every value that its sizes can take."""
    sizes = x.inputs[0].op if isinstance(x.op, Cast) else x.op
    values = sizes.values if isinstance(sizes, Sizes) else ()
    return all(abs(end) < 1 << _SIZE_TYPES[x.dtype.name] for n in values for end in dims.bounds(n))


def _fold_sizes(node: Node, shared: Shared) -> Node | None:
    if not all(isinstance(x.op, Constant | Sizes | Cast) for x in node.inputs):
        return None
    if node.dtype.name not in (*_SIZE_TYPES, "bool") or node.conditions or not _is_small(node):
        return None
    values = [value for x in node.inputs if (value := _symbolic(x)) is not None]
    if len(values) < len(node.inputs) or all(dims.is_static(value.flat) for value in values):
        return None
    result: Any
    match node.op:
        case Map("div") if is_float(node.dtype):
            result = np.frompyfunc(_exact_quotient, 2, 1)(*values)
        case Map(function) if function in _ARITHMETIC:
            result = np.frompyfunc(_ARITHMETIC[function], len(values), 1)(*values)
        case Reduce("add" | "mul" as combine, axes):
            result = (np.sum if combine == "add" else np.prod)(values[0], axes, keepdims=True)
        case Gather() if all(dims.is_static(index.flat) for index in values[1:]):
            indices = [index.astype(INT64) for index in values[1:]]
            result = reference.evaluate(node, [values[0], *indices], {})
        case Cast(dtype) if dtype != BOOL and isinstance(node.inputs[0].op, Cast):
            result = values[0]
        case op if (op.is_view or isinstance(op, Concat | Broadcast)) and not op.is_open:
            result = op.evaluate(*values)
        case _:
            return None
    return _from_symbolic(result, node)


def _round_scaled_sizes(node: Node, shared: Shared) -> Node | None:
    """`int(height * 1.5)`, `ceil((length - 7) / 3 + 1)` and the like."""
    rounded: Callable[[Dim, Dim], Dim]
    match node.op:
        case Map("floor"):
            rounded = operator.floordiv
        case Map("ceil"):
            rounded = dims.ceil_div
        case Cast(dtype) if dtype.name in ("int64", "int32"):
            rounded = _truncated
        case _:
            return None
    x, steps = node.inputs[0], list[tuple[str, Array]]()
    while len(steps) < _MAX_STEPS and is_float(x.dtype):
        match x:
            case Node(Map("add" | "sub" | "mul" | "div" as function), [x, Node(Constant(value))]):
                steps.append((function, value))
            case Node(Map("add" | "mul" as function), [Node(Constant(value)), x]):
                steps.append((function, value))
            case Node(Cast()) if steps and (sizes := _symbolic(x)) is not None:
                functions, constants = zip(*reversed(steps), strict=True)
                each = np.frompyfunc(partial(_scaled, rounded, functions), 1 + len(steps), 1)
                return _from_symbolic(each(sizes, *constants), node)
            case _:
                break
    return None


def _scaled(
    rounded: Callable[[Dim, Dim], Dim], functions: Sequence[str], size: Dim, *constants: float
) -> Dim | None:
    """None where floats might fall on the other side of a whole number than fractions do."""
    slope, offset = Fraction(1), Fraction(0)
    for function, constant in zip(functions, constants, strict=True):
        if not 0 < abs(constant) <= _MAX_TERM:
            return None
        value = Fraction(float(constant))
        was_rounded = (slope.denominator * offset.denominator).bit_count() > 1
        if value.denominator > _MAX_TERM or (function == "mul" and was_rounded):
            return None
        step = operator.truediv if function == "div" else getattr(operator, function)
        slope = step(slope, value) if function in ("mul", "div") else slope
        offset = step(offset, value)
    common = math.lcm(slope.denominator, offset.denominator)
    return rounded(size * int(slope * common) + int(offset * common), common)


def _from_symbolic(result: Any, node: Node) -> Node | None:
    """`result` with the type of `node`, if every element of it is known."""
    items, shape = list(np.asarray(result, object).flat), dims.static(node.shape)
    if any(item is None for item in items):
        return None
    if node.dtype == BOOL:
        return build.constant(np.array(items, BOOL).reshape(shape))
    return build.cast(build.sizes(items, shape), node.dtype)


RULES = (fold_constants, fold_exact_sizes, *levels.RULES)
