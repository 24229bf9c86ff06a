"""Building loops and branches from nodes that read the enclosing graph directly."""

from collections.abc import Callable, Container, Iterable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field, replace

from netkiln.ir import Dim, Graph, Measure, Node, Op, Shape, TensorType, conditions, dims, walk
from netkiln.ir.conditions import Condition
from netkiln.ir.errors import UnsupportedError
from netkiln.ir.sizes import largest
from netkiln.ops import If, Input, Iota, Loop, Result, Sizes, build
from netkiln.ops.control import Control, counter

#: How many loops are being built around this point. It keeps their sizes and inputs apart.
_depth = ContextVar("depth", default=0)


@dataclass
class Block:
    """What a body computes, with the sizes that it measures and what it requires of sizes."""

    outputs: Sequence[Node] = ()
    measures: list[Measure] = field(default_factory=list)
    conditions: list[Condition] = field(default_factory=list)

    @property
    def roots(self) -> list[Node]:
        return [*(measure.node for measure in self.measures), *self.outputs]

    def varies(self, shape: Shape) -> bool:
        """Whether `shape` depends on a size that is measured inside."""
        own = {measure.name for measure in self.measures}
        return any(symbol.name in own for symbol in dims.symbols(*shape))

    def largest(self, dim: Dim) -> Dim:
        """An upper bound of `dim`, without those of the sizes measured inside that have one."""
        for measure in reversed(self.measures):
            if measure.bound is not None:
                dim = largest(dim, {measure.name: measure.bound})
        return dim


def loop(
    trips: Dim,
    states: Sequence[Node],
    step: Callable[[Dim, list[Node]], Sequence[Node] | Block],
    conditional: bool = False,
) -> list[Node]:
    """The last states, then the stacks, of `ops.Loop`.

    `step` is called once, with the trip's number and the states. It gives the next states, and
    then a row for each stack. Whatever it computes that is the same on every trip is computed
    once, before the loop.
    """
    name = f"#trip{_depth.get()}"
    current = [Input(f"{name}.{i}", TensorType(x.dtype, x.shape))() for i, x in enumerate(states)]
    token = _depth.set(_depth.get() + 1)
    try:
        made = step(counter(name, trips), current)
    finally:
        _depth.reset(token)
    block = made if isinstance(made, Block) else Block(made)
    rows = [tuple(dims.substitute(n, {name: 0}) for n in x.shape) for x in block.outputs]
    shapes = [x.shape for x in states] + rows[len(states) :]
    changed = any(x.dtype != y.dtype for x, y in zip(states, block.outputs, strict=False))
    if changed or any(map(block.varies, shapes)):
        raise UnsupportedError("a tensor changes its type or shape from trip to trip")
    block = _with_shapes(block, shapes)

    own = {name, *(measure.name for measure in block.measures)}
    parameters = {x.op for x in current}
    varying: set[Node] = set()
    for node in walk(block.roots):
        is_state = isinstance(node.op, Input) and node.op in parameters
        if is_state or not varying.isdisjoint(node.inputs) or own & node.op.size_names:
            varying.add(node)
    captured = _captured([block], lambda node: node not in varying)
    types = [x.type for x in current]
    types += (x.type.with_shape((trips, *x.shape)) for x in block.outputs[len(states) :])
    body = _body(block, [*current, *captured], "body")
    return _results(
        Loop(tuple(types), body, name, trips, len(states), conditional), *states, *captured
    )


def branch(test: Node, then: Block, otherwise: Block, outside: Container[Node]) -> list[Node]:
    """The outputs of one block or the other. Only the nodes in `outside` are always computed."""
    shapes = [x.shape for x in then.outputs]
    otherwise = _with_shapes(otherwise, shapes)
    captured = _captured([then, otherwise], lambda x: x in outside or isinstance(x.op, Input))
    types = tuple(
        TensorType(a.dtype, a.shape, a.type.range and a.range | b.range)
        for a, b in zip(then.outputs, otherwise.outputs, strict=True)
    )
    bodies = _body(then, captured, "then"), _body(otherwise, captured, "else")
    return _results(If(types, *bodies), test, *captured)


def _with_shapes(block: Block, shapes: Sequence[Shape]) -> Block:
    """`block`, required to give these shapes."""
    needed = []
    for x, shape in zip(block.outputs, shapes, strict=True):
        reason = f"{x.label} must keep its shape"
        needed += [conditions.equal(a, b, reason) for a, b in zip(x.shape, shape, strict=False)]
        if x.rank != len(shape) or any(condition.refuted for condition in needed):
            raise UnsupportedError(f"a tensor of shape {list(shape)} turns into {x.type}")
    outputs = list(map(build.reshape, block.outputs, shapes))
    return Block(outputs, block.measures, block.conditions + [c for c in needed if not c.proven])


def _captured(blocks: Iterable[Block], is_outside: Callable[[Node], bool]) -> list[Node]:
    """The outer tensors that `blocks` read. Constants and sizes are simply copied in."""
    roots = [root for block in blocks for root in block.roots]
    constant: set[Node] = set()
    for node in walk(roots):
        if constant.issuperset(node.inputs) and not (isinstance(node.op, Input) or node.op.is_open):
            constant.add(node)

    def passed(node: Node) -> bool:
        return node not in constant and not isinstance(node.op, Sizes | Iota) and is_outside(node)

    read = (x for node in walk(roots, passed) for x in node.inputs)
    return list(filter(passed, dict.fromkeys([*roots, *read])))


def _body(block: Block, operands: Sequence[Node], name: str) -> Graph:
    inputs = {f"in{i}": Input(f"in{i}", x.type)() for i, x in enumerate(operands)}
    new = dict(zip(operands, inputs.values(), strict=True))
    twins: dict[Op, Node] = {x.op: own for x, own in new.items() if isinstance(x.op, Input)}
    for node in walk(block.roots, new.__contains__):
        is_input = isinstance(node.op, Input)
        new[node] = twins[node.op] if is_input else node.with_inputs(new[x] for x in node.inputs)
    outputs = {f"out{i}": new[x] for i, x in enumerate(block.outputs)}
    measures = (replace(measure, node=new[measure.node]) for measure in block.measures)
    return Graph(inputs, outputs, block.conditions, name, measures=measures)


def _results(op: Control, *operands: Node) -> list[Node]:
    node = op(*operands)
    return [Result(number)(node) for number in range(len(op.results))]
