"""Operators that run graphs of their own. Each has several results, which `Result` picks.

A body reads nothing but its inputs, its constants and the sizes. Its conditions are checked when it
starts, so a branch that is not taken need not suit the sizes.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self, TypeAlias

import numpy as np

from netkiln.ir import Array, Dim, Expr, Graph, Nested, Node, Op, TensorType, dims
from netkiln.ir.dims import Symbol
from netkiln.ir.types import BOOL
from netkiln.ops.shapes import expect

#: Runs a body on these inputs, with these sizes besides those already known.
Execute: TypeAlias = Callable[[Graph, Sequence[Array], Mapping[str, int]], list[Array]]


@dataclass(frozen=True)
class Control(Nested):
    """Its own node stands for the work, and holds no tensor."""

    results: tuple[TensorType, ...]

    def run(self, execute: Execute, sizes: Mapping[str, int], *inputs: Array) -> list[Array]:
        """Every result, as `evaluate` gives the one result of other operators."""
        raise NotImplementedError

    def with_bodies(self, change: Callable[[Graph], Graph]) -> Self:
        raise NotImplementedError

    def bind(self, sizes: Mapping[str, Dim]) -> Self:
        return super().bind(sizes).with_bodies(lambda body: body.substituted(sizes))

    def _expect_operands(self, body: Graph, operands: Sequence[Node]) -> None:
        wanted = [(x.dtype, x.rank) for x in body.inputs.values()]
        fits = wanted == [(x.dtype, x.rank) for x in operands]
        expect(fits, "the operands must suit the body's inputs", *operands)


@dataclass(frozen=True)
class If(Control):
    """Inputs: a bool scalar, then the inputs of both branches."""

    then: Graph
    otherwise: Graph

    @property
    def bodies(self) -> tuple[Graph, ...]:
        return self.then, self.otherwise

    def with_bodies(self, change: Callable[[Graph], Graph]) -> Self:
        return replace(self, then=change(self.then), otherwise=change(self.otherwise))

    def infer(self, *inputs: Node) -> TensorType:
        test, *operands = inputs
        expect((test.dtype, test.rank) == (BOOL, 0), "the condition must be one bool", test)
        for body in self.bodies:
            self._expect_operands(body, operands)
        return TensorType(BOOL, ())

    def run(self, execute: Execute, sizes: Mapping[str, int], *inputs: Array) -> list[Array]:
        return execute(self.then if inputs[0] else self.otherwise, inputs[1:], {})


@dataclass(frozen=True)
class Loop(Control):
    """Inputs, and those of the body: `states` tensors, then whatever else the body reads.

    The body gives the next states, then rows to be stacked; the results are the last states and
    the stacks. The size `counter` numbers the trips. If `conditional`, the first state is a bool,
    the loop ends early once it is false, and the rows not reached are undefined.
    """

    body: Graph
    counter: str
    trips: Dim
    states: int
    conditional: bool = False

    @property
    def bodies(self) -> tuple[Graph, ...]:
        return (self.body,)

    @property
    def counters(self) -> Mapping[str, Dim]:
        return {self.counter: self.trips}

    def with_bodies(self, change: Callable[[Graph], Graph]) -> Self:
        return replace(self, body=change(self.body))

    def bind(self, sizes: Mapping[str, Dim]) -> Self:
        trip = counter(self.counter, dims.substitute(self.trips, sizes))
        return super().bind({**sizes, self.counter: trip})

    def infer(self, *inputs: Node) -> TensorType:
        self._expect_operands(self.body, inputs)
        return TensorType(BOOL, ())

    def run(self, execute: Execute, sizes: Mapping[str, int], *inputs: Array) -> list[Array]:
        def fixed(*shape: Dim) -> tuple[int, ...]:
            return dims.static(dims.substitute(dim, sizes) for dim in shape)

        states = list(inputs[: self.states])
        stacks = [np.zeros(fixed(*x.shape), x.dtype) for x in self.results[self.states :]]
        for trip in range(*fixed(self.trips)):
            if self.conditional and not states[0]:
                break
            made = execute(self.body, [*states, *inputs[self.states :]], {self.counter: trip})
            states = made[: self.states]
            for stack, row in zip(stacks, made[self.states :], strict=True):
                stack[trip] = row
        return states + stacks


def counter(name: str, trips: Dim) -> Expr:
    return dims.of(Symbol(name, 0, dims.maximum(trips - 1, 0)))


@dataclass(frozen=True)
class Result(Op):
    number: int

    def infer(self, *inputs: Node) -> TensorType:
        op = inputs[0].op
        assert isinstance(op, Control)
        return op.results[self.number]

    def evaluate(self, *inputs: Any) -> Array:
        return np.asarray(inputs[0][self.number])


def within_bodies(graph: Graph, change: Callable[[Graph], Graph]) -> Graph:
    """`change` applied to every body in `graph`, innermost first, and then to `graph` itself."""
    if any(isinstance(node.op, Control) for node in graph.nodes):
        new: dict[Node, Node] = {}
        for node in graph.nodes:
            op = node.op
            if isinstance(op, Control):
                op = op.with_bodies(lambda body: within_bodies(body, change))
            new[node] = node.with_inputs((new[x] for x in node.inputs), op)
        graph = graph.mapped(new)
    return change(graph)
