"""A graph's kernels as a tree: loops and branches hold the kernels of their bodies.

A body's `input` and `output` buffers are whatever its loop or branch passes to it, always dense.
All bodies share the one arena and the one list of sizes.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TypeAlias

from netkiln.codegen.fusion import Schedule, fuse
from netkiln.codegen.places import Buffer, Place
from netkiln.codegen.scalar import Frame
from netkiln.ir import Graph, Measure, Node, dims
from netkiln.ir.conditions import Condition
from netkiln.ops import Loop
from netkiln.ops.control import Control


@dataclass(frozen=True)
class Check:
    """What the sizes must satisfy here. If `measure` is given, the kernel before has just written
    that size, which must be checked against 0 and its bound first."""

    conditions: tuple[Condition, ...]
    measure: Measure | None = None


@dataclass(frozen=True)
class Nested:
    """An `If` or a `Loop`. A loop's states alternate between their `results` and their `spares`."""

    node: Node
    operands: list[Place]
    results: list[Place]
    spares: list[Place]
    bodies: list[list[Item]]

    @property
    def buffers(self) -> list[Buffer]:
        """These live from its start to its end."""
        return [place.buffer for place in (*self.operands, *self.results, *self.spares)]


Item: TypeAlias = Frame | Check | Nested


def items(
    graph: Graph, arrange: Callable[[Graph], Schedule] = fuse, owner: Control | None = None
) -> list[Item]:
    """What running `graph`, a body of `owner`, takes, in order. With no owner it is a whole model,
    whose open sizes the caller checks."""
    schedule, result = arrange(graph), list[Item]()
    is_body, trip = owner is not None, owner.counter if isinstance(owner, Loop) else None
    due: dict[int, list[Condition]] = {i: [] for i in range(-1, len(graph.measures))}
    for condition in graph.conditions:
        named = {symbol.name for symbol in dims.symbols(condition.left, condition.right)}
        numbers = (i for i, measure in enumerate(graph.measures) if measure.name in named)
        due[max(numbers, default=-1)] += [condition] * (not condition.proven)
    if is_body and due[-1]:
        result.append(Check(tuple(due[-1])))
    for kernel in schedule.kernels:
        node, op, buffer = kernel.root, kernel.root.op, kernel.place.buffer
        if isinstance(op, Control):
            states = op.results[: op.states] if isinstance(op, Loop) else ()
            operands = [schedule.places[x] for x in node.inputs]
            spares = [Place.whole(Buffer("arena", x.nbytes), x) for x in states]
            bodies = [items(body, arrange, op) for body in op.bodies]
            result.append(Nested(node, operands, schedule.results[node], spares, bodies))
            continue
        result.append(Frame(kernel, schedule.places, in_body=is_body, trip=trip))
        if buffer.space == "size":
            result.append(Check(tuple(due[buffer.number]), graph.measures[buffer.number]))
    return result


def flattened(tree: list[Item]) -> Iterator[Item]:
    """Every item in order. A loop or a branch comes both before and after its bodies' items."""
    for item in tree:
        yield item
        if isinstance(item, Nested):
            for body in item.bodies:
                yield from flattened(body)
            yield item
