"""The position of a long row's best element, as two reductions, each of which vectorises."""

from netkiln.ir import Node, dims
from netkiln.ir.types import FLOAT32, INT32
from netkiln.ops import ArgReduce, Slice, build
from netkiln.ops.build import apply
from netkiln.targets.cpu.machine import Machine

_LONG_ROW = 16


def lower(node: Node, machine: Machine) -> Node | None:
    match node:
        case Node(ArgReduce(combine, axis), [x]) if x.dtype == FLOAT32:
            count = x.shape[axis]
            is_long = dims.estimate(count) >= max(_LONG_ROW, 2 * machine.lanes)
            if dims.product(x.shape[axis + 1 :]) == 1 and is_long:
                places = build.cast(build.positions(x.shape, axis), INT32)
                if isinstance(x.op, Slice) and x.op.steps[axis] == -1:  # Memory is read forwards.
                    x, places = build.flip(x, axis), build.sub(count - 1, places)
                best = build.reduce(combine, x, [axis])
                wins = apply("or", apply("eq", x, best), apply("not", apply("eq", x, x)))
                first = build.reduce("min", build.where(wins, places, count - 1), [axis])
                return build.cast(first, node.dtype)
    return None
