"""Finding composites that an exporter spelled out in primitives."""

from netkiln.ir import Node, Shared, dims
from netkiln.ir.types import is_float
from netkiln.ops import Cast, Constant, Map, Mean, Normalize, Reduce, Sizes, Softmax
from netkiln.passes.patterns import is_all


def softmax(node: Node, shared: Shared) -> Node | None:
    """Only the form that subtracts the maximum: the plain one overflows where softmax does not."""
    match node:
        case Node(Map("div"), [powers, Node(Reduce("add", [axis]), [summed])]) if summed is powers:
            match powers:
                case Node(Map("exp"), [Node(Map("sub"), [x, top])]):
                    if top.op == Reduce("max", (axis,)) and top.inputs[0] is x:
                        return Softmax(axis)(x)
    return None


def normalize(node: Node, shared: Shared) -> Node | None:
    """`(x - mean) / sqrt(variance + epsilon)`, or the product with the reciprocal root."""
    match node:
        case Node(Map("div"), [centred, root]) if guarded := _under_root(root):
            return _normalized(centred, guarded)
        case Node(Map("mul"), [a, b]):
            for centred, factor in ((a, b), (b, a)):
                if other := _under_reciprocal_root(factor):
                    found = _normalized(centred, other)
                    return found if found and found.shape == node.shape else None
    return None


def _under_root(node: Node) -> Node | None:
    is_root = node.op == Map("sqrt") or (node.op == Map("pow") and is_all(node.inputs[1], 0.5))
    return node.inputs[0] if is_root else None


def _under_reciprocal_root(node: Node) -> Node | None:
    match node:
        case Node(Map("div"), [one, root]) if is_all(one, 1):
            return _under_root(root)
        case Node(Map("pow"), [x, power]) if is_all(power, -0.5):
            return x
    return None


def _normalized(centred: Node, guarded: Node) -> Node | None:
    match centred, guarded:
        case Node(Map("sub"), [x, mean]), Node(Map("add"), [variance, Node(Constant(epsilon))]):
            first, second = _averaged(mean), _averaged(variance)
            if first and second and epsilon.size == 1 and guarded.rank == x.rank:
                (data, axes), (squares, other_axes) = first, second
                squared = squares.op == Map("mul") and squares.inputs == (centred, centred)
                if data is x and squared and axes == other_axes:
                    return Normalize(axes, float(epsilon.flat[0]))(x)
    return None


def _averaged(node: Node) -> tuple[Node, tuple[int, ...]] | None:
    """The tensor and the axes that `node` is the mean of."""
    match node:
        case Node(Mean(axes), [x]):
            return x, axes
        case Node(Map("div" | "mul" as function), [Node(Reduce("add", axes), [x]) as total, by]):
            count = dims.product(x.shape[axis] for axis in axes)
            if not is_float(x.dtype) or count == 0 or total.shape != node.shape:
                return None
            if isinstance(count, int):
                fits = is_all(by, count if function == "div" else 1 / count)
            else:
                is_count = isinstance(by.op, Cast) and by.inputs[0].op == Sizes((count,), ())
                fits = function == "div" and is_count
            return (x, axes) if fits else None
    return None


RULES = (softmax, normalize)
