"""Which nodes the accelerator computes, and why it leaves the others to the host."""

from math import prod

from netkiln import ops
from netkiln.ir import Node, Range, base_of, dims
from netkiln.ir.types import is_integer
from netkiln.targets.accel import pools, stages
from netkiln.targets.accel.layers import Axes, Axis, Image, element, is_bytes

#: A weight past int8, as taking out a zero point leaves it, is the sum of up to three tiles.
_WEIGHTS = Range(-3 * 128, 3 * 127)


def supports(node: Node) -> str | None:
    tensors = [node, *stages.terms(node)]
    if not all(is_integer(x.dtype) and element(x.range) for x in tensors):
        return "it needs more than integers of up to 32 bits"
    if len(tensors) == 1 or any(0 in x.shape for x in tensors):
        return "it has nothing to compute"
    x = node.inputs[0]
    match node.op:
        case ops.Conv() | ops.MatMul():
            return _product(node)
        case ops.Requantize() | ops.Threshold():
            return _elementwise(node)
        case ops.Map("add" | "sub" | "mul" | "neg" | "max" | "min" | "shr"):
            return _elementwise(node)
        case ops.Cast():
            return None if x.range.within(Range.of_type(node.dtype)) else "the cast wraps around"
        case ops.Pool("max" | "add") | ops.Reduce("max" | "add"):
            return _narrow(x) or _pool(node)
        case ops.Pad(before, after):
            if x.rank not in (3, 4) or any(pads[i] for pads in (before, after) for i in (0, -1)):
                return "only the rows and columns of an image can be padded"
            return _narrow(node) if tensors == [node, x] else "its fill is not a constant"
        case ops.Reshape() if isinstance(x.op, ops.Input) or node.shape[-1:] == x.shape[-1:]:
            return None
        case ops.Reshape() | ops.Transpose() if _is_pooled_sum(x) and not is_bytes(x.range):
            return (
                "the core scales a pool's sums channel by channel, and these are scaled otherwise, "
                "as when an average leaves out its padding"
            )
        case ops.Reshape():
            flattens = Image.of(node).channels % Image.of(x).channels == 0
            return _narrow(x) if flattens else "a reshape must keep a pixel's channels together"
        case ops.Concat(axis):
            joins = axis == x.rank - 1 and len(tensors) == len(node.inputs) + 1
            return _narrow(node) if joins else "only computed channels can be joined"
        case ops.Slice(_, steps):
            cuts = node.shape[:-1] == x.shape[:-1] and set(steps) == {1}
            return _narrow(x) if cuts else "only a run of channels can be cut out"
        case ops.Map(kind) | ops.Pool(kind) | ops.Reduce(kind):
            return f"the core has no {kind!r}"
    return f"the core has no instruction for a {type(node.op).__name__}"


def axes_of(node: Node) -> Axes:
    """The window of a convolution, a pool, a reduction or a pad, over two axes."""
    x = node.inputs[0]
    match node.op:
        case ops.Conv(w) | ops.Pool(_, w):
            pads = dims.static(w.before), dims.static(w.after)
            found = list(map(Axis, w.size, w.strides, w.dilations, *pads))
        case ops.Reduce(_, axes):
            space = enumerate(dims.static(x.shape[1:-1]), 1)
            found = [Axis(size if i in axes else 1) for i, size in space]
        case ops.Pad(before, after):
            pairs = zip(dims.static(before[1:-1]), dims.static(after[1:-1]), strict=True)
            found = [Axis(before=a, after=b) for a, b in pairs]
        case _:
            found = []
    rows, columns = [Axis(), Axis(), *found][-2:]
    return rows, columns


def _narrow(x: Node) -> str | None:
    return None if is_bytes(x.range) else f"it takes values of {x.range}, which fit no byte"


def _is_pooled_sum(x: Node) -> bool:
    """Streamlining turns such sums around if their divisor differs from pixel to pixel."""
    x = base_of(x)
    return isinstance(x.op, ops.Pool) and x.op.combine == "add"


def _product(node: Node) -> str | None:
    x, w = node.inputs
    if not isinstance(w.op, ops.Constant):
        return "its weights are not constants"
    if isinstance(node.op, ops.MatMul) and (set(w.shape[:-2]) - {1} or w.rank > x.rank):
        return "it has a batch of weight matrices"
    if isinstance(node.op, ops.Conv) and x.rank not in (3, 4):
        return f"it slides over {x.rank - 2} axes, and the core over one or two"
    if not w.range.within(_WEIGHTS):
        return f"its weights reach {w.range}, which is too far past int8"
    if node.range == Range.of_type(node.dtype):
        return "its sums may overflow 32 bits"
    return _narrow(x)


def _pool(node: Node) -> str | None:
    assert isinstance(node.op, ops.Pool | ops.Reduce)
    x = node.inputs[0]
    reduced = node.op.axes if isinstance(node.op, ops.Reduce) else ()
    if x.rank not in (3, 4) or not set(reduced) <= set(range(1, x.rank - 1)):
        return "only the rows and columns of an image can be pooled"
    axes = axes_of(node)
    if node.op.combine == "add":
        count = prod(axis.size for axis in axes)
        sums = Range(min(x.range.low, 0) * count, max(x.range.high, 0) * count)
        return None if sums.within(Range.of_type(node.dtype)) else "its sums wrap around"
    sides = zip(axes, Image.of(x)[1:3], strict=True)
    if all(pools.fits(axis) or pools.is_whole(axis, length) for axis, length in sides):
        return None
    return (
        f"the core's max pools have windows up to {pools.SIZE}, strides up to {pools.STRIDE}, "
        f"padding up to {pools.PADDING} and no dilation"
    )


def _elementwise(node: Node) -> str | None:
    terms = stages.terms(node)
    if len(terms) > 2:
        return f"it sums {len(terms)} tensors, and the core two"
    if isinstance(node.op, ops.Map):
        constants = (dims.static(x.shape) for x in node.inputs if x not in terms)
        if any(x.shape != node.shape for x in terms) or any(prod(s[:-1]) > 1 for s in constants):
            return "it broadcasts other than a constant for each channel"
    elif any(isinstance(x.op, ops.Constant) for x in node.inputs[: len(node.inputs) - 3]):
        return "one of its terms is a constant tensor"
    stage = stages.stage_of(node)
    if stage is None and isinstance(node.op, ops.Threshold):
        return (
            "its thresholds are unevenly spaced, and the core's activations are a multiply, "
            "a shift and a clamp"
        )
    if stage is None:
        if node.op == ops.Map("mul") and len(terms) == 2:
            return "it multiplies two tensors, and the core only by constants"
        return "it is no sum of tensors times constants that the core's multipliers hold"
    if is_bytes(stage.levels):
        return None
    if stage.reach([x.range for x in terms]).within(stage.levels or Range.of_type(node.dtype)):
        return None
    if stage.levels:
        return f"it clamps to {node.range}, and the core only to a byte"
    return "its result wraps around"
