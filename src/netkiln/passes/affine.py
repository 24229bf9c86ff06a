"""Folding constant scales and offsets into a convolution or matrix product, as for batch norm.

A product's sum is rounded anyway, so these rules change its rounding and not its conditioning.
The same algebra on any other tensor could move a constant across an exact cancellation, so
elementwise steps stay as the model has them. No rule duplicates work or weights.
"""

from math import prod

import numpy as np

from netkiln.ir import Array, Graph, Node, Shared, dims
from netkiln.ir.arrays import BFLOAT16, FLOAT16, exact_type
from netkiln.ir.types import is_float, is_half
from netkiln.ops import (
    Bits,
    Cast,
    Concat,
    Constant,
    Conv,
    Gather,
    Map,
    MatMul,
    Pad,
    Quantize,
    Resize,
    Threshold,
    build,
)
from netkiln.ops.quantized import LARGE_MATRIX, scales_at_run_time
from netkiln.passes.patterns import is_all, is_guard, value_of

#: Scaling a larger bias apart from its sums could cancel the digits that matter.
_MAX_BIAS = 2.0**8
#: A factor beyond this, or below its reciprocal, may be there to overflow or to vanish.
_MAX_FACTOR = 2.0**40
#: Beside a weight of this size, what the others lose to underflow does not count.
_LEAST_WEIGHT = 2.0**-80

_JUMPS = frozenset({"floor", "ceil", "trunc", "round", "sign", "rem", "mod", "eq"})


def before_jumps(graph: Graph) -> set[Node]:
    """The nodes whose last bit can decide a rounding or a test, as in `floor((i + 1) / 3)`.

    With scales found at run time, one other rounding changes every later one, so all nodes count.
    """
    if scales_at_run_time(graph.nodes):
        return set(graph.nodes)
    found: set[Node] = set()
    for node in reversed(graph.nodes):
        match node.op:
            case Map("lt" | "le"):
                jumps = not any(is_all(x, 0) for x in node.inputs)
            case Map(function):
                jumps = function in _JUMPS
            case Quantize() | Threshold():
                jumps = True
            case Bits(dtype) | Cast(dtype):
                jumps = not is_float(dtype)
            case op if op.is_view or isinstance(op, Concat | Gather | Pad | Resize):
                jumps = False
            case _:
                continue
        if jumps or (node in found and is_float(node.dtype)):
            found.update(node.inputs)
    return found


def _step(node: Node, function: str) -> tuple[Node, Array] | None:
    """The `x` and `c` of `function(x, c)`, for a float constant `c` of ordinary size."""
    match node:
        case Node(Map(found), [x, Node(Constant(c))]) if found == function:
            if c.dtype in (np.float32, np.float64) and c.size:
                least = 0 if function == "add" else 1 / _MAX_FACTOR
                return (x, c) if least <= np.abs(c).max() <= _MAX_FACTOR else None
    return None


def _scale(node: Node) -> tuple[Node, Array] | None:
    """`node` as a tensor times a constant, which has one value or one for each channel."""
    if not (step := _step(node, "mul") or _step(node, "div")):
        return None
    x, c = step
    if c.ndim > x.rank or not (c.size == 1 or c.size == c.shape[-1] == x.shape[-1]):
        return None
    if node.op == Map("mul"):
        return x, c.reshape(-1)
    return (x, 1 / c.reshape(-1)) if np.abs(c).min() >= 1 / _MAX_FACTOR else None


def _biased_product(node: Node, shared: Shared) -> tuple[Node, Array | None] | None:
    """`node` as a product and perhaps a small bias, if nothing else reads either."""
    product, bias = _step(node, "add") or (node, None)
    if not isinstance(product.op, Conv | MatMul) or shared(node) or shared(product):
        return None
    fits = bias is None or (product.shape == node.shape and np.abs(bias).max() <= _MAX_BIAS)
    return (product, bias) if fits else None


def _with_scaled_weights(product: Node, x: Node, scale: Array, shared: Shared) -> Node | None:
    """`product` of `x` and its own constant weights times `scale`, if those keep their range."""
    weights = value_of(product.inputs[1])
    if weights is None or shared(product.inputs[1]):
        return None
    is_large = isinstance(product.op, MatMul) and weights.size >= LARGE_MATRIX
    if is_large and is_half(exact_type(weights, BFLOAT16, FLOAT16)):
        return None  # As they are, a target can store them in 16 bits.
    with np.errstate(all="ignore"):
        scaled = weights * scale
    largest = max(scaled.max(initial=0), -scaled.min(initial=0))
    in_range = _LEAST_WEIGHT <= largest < np.inf or not scale.any()
    return product.op(x, build.constant(scaled)) if in_range else None


def merge_biases(node: Node, shared: Shared) -> Node | None:
    """A product's bias takes in the offset after it."""
    if not (step := _step(node, "add")) or not (found := _biased_product(step[0], shared)):
        return None
    (product, bias), offset = found, step[1]
    if bias is None or is_guard(offset, bias):
        return None
    grows = prod(np.broadcast_shapes(bias.shape, offset.shape)) > max(bias.size, offset.size)
    return None if grows else build.add(product, bias + offset)


def scale_after_product(node: Node, shared: Shared) -> Node | None:
    """A scale goes into the weights and the bias before it.

    Unless the scale is positive, that changes the sign of a zero, which an offset must then hide.
    """
    scaled, offset = _step(node, "add") or (node, None)
    if not (step := _scale(scaled)) or not (found := _biased_product(step[0], shared)):
        return None
    (product, bias), scale = found, step[1]
    if offset is None:
        allowed = bool((scale > 0).all())
    else:
        allowed = not shared(scaled) and not np.signbit(offset[offset == 0]).any()
    if not allowed or (bias is not None and bias.size not in (1, *bias.shape[-1:])):
        return None
    if (y := _with_scaled_weights(product, product.inputs[0], scale, shared)) is None:
        return None
    y = y if bias is None else build.add(y, bias * scale)
    return y if offset is None else build.add(y, offset)


def scale_before_product(node: Node, shared: Shared) -> Node | None:
    """A scale of the input channels goes into the weights, unless it could overflow the input.

    This holds under padding too, which scales to itself.
    """
    if not isinstance(node.op, Conv | MatMul) or shared(node.inputs[0]):
        return None
    if not (step := _scale(node.inputs[0])) or np.abs(step[1]).max() > 1:
        return None
    x, scale = step
    if scale.size > 1:
        groups = node.op.groups if isinstance(node.op, Conv) else 1
        scale = scale.reshape(groups, -1).T
        scale = scale.repeat(dims.estimate(node.shape[-1]) // groups, 1) if groups > 1 else scale
    return _with_scaled_weights(node, x, scale, shared)


RULES = (merge_biases, scale_after_product, scale_before_product)
