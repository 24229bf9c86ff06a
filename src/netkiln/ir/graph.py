"""Graphs: named inputs and outputs over immutable nodes."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from functools import cached_property
from os import PathLike
from typing import Any

from netkiln.ir import dims
from netkiln.ir.conditions import Condition
from netkiln.ir.dims import Dim
from netkiln.ir.errors import InputError, ModelError
from netkiln.ir.features import PLAIN, Features
from netkiln.ir.feeds import check_sizes
from netkiln.ir.node import Measure, Node, Op, size_names
from netkiln.ir.sources import Constant, Input
from netkiln.ir.types import TensorType


def walk(roots: Iterable[Node], stop: Callable[[Node], bool] = lambda _: False) -> list[Node]:
    """Every node that `roots` need, inputs first, leaving out those for which `stop` holds."""
    order: list[Node] = []
    seen: set[Node] = set()
    stack = [(root, False) for root in reversed(list(roots))]
    while stack:
        node, expanded = stack.pop()
        if expanded:
            order.append(node)
        elif node not in seen and not stop(node):
            seen.add(node)
            stack.append((node, True))
            stack.extend((operand, False) for operand in reversed(node.inputs))
    return order


class Nested(Op):
    """An operator that runs graphs of its own, as a branch or a loop does."""

    @property
    def bodies(self) -> tuple[Graph, ...]:
        raise NotImplementedError

    @property
    def counters(self) -> Mapping[str, Dim]:
        """The sizes that it counts up for its bodies, each with the number of values it takes."""
        return {}

    @cached_property
    def size_names(self) -> frozenset[str]:
        """Those that its bodies mention too, less those that it counts."""
        inner = (node.op.size_names for body in self.bodies for node in body.nodes)
        required = (size_names(body.conditions) for body in self.bodies)
        return size_names(self).union(*inner, *required).difference(self.counters)


def _bodies(node: Node) -> tuple[Graph, ...]:
    return node.op.bodies if isinstance(node.op, Nested) else ()


class Graph:
    """A model: `inputs` and `outputs` map its own names to nodes, in its own order.

    `conditions` outlive the nodes that raised them, so a rewrite cannot widen what a model accepts.
    `measures` define the sizes that depend on data. Each is computed before any node that names it.
    """

    def __init__(
        self,
        inputs: Mapping[str, Node],
        outputs: Mapping[str, Node],
        conditions: Iterable[Condition] = (),
        name: str = "model",
        features: Features = PLAIN,
        measures: Iterable[Measure] = (),
    ) -> None:
        self.features = features
        self.inputs, self.outputs, self.name = dict(inputs), dict(outputs), name
        self.measures = tuple(measures)
        measured = (measure.node for measure in self.measures)
        self.nodes = tuple(walk([*self.inputs.values(), *measured, *self.outputs.values()]))
        own = (
            replace(c, reason=f"{n.label}: {c.reason}") for n in self.nodes for c in n.conditions
        )
        self.conditions = tuple(dict.fromkeys((*conditions, *own)))
        declared = set(self.inputs.values())
        for node in self.nodes:
            if isinstance(node.op, Input) and node not in declared:
                raise ModelError(f"the outputs depend on {node.op.name!r}, which is not an input")

    @cached_property
    def users(self) -> Mapping[Node, list[Node]]:
        """For each node, the distinct nodes that read it."""
        users: dict[Node, list[Node]] = {node: [] for node in self.nodes}
        for node in self.nodes:
            for operand in dict.fromkeys(node.inputs):
                users[operand].append(node)
        return users

    @cached_property
    def tensors(self) -> Mapping[str, Node]:
        """Every tensor that has a name from the model."""
        return {node.name: node for node in self.nodes if node.name} | self.inputs | self.outputs

    @property
    def input_types(self) -> dict[str, TensorType]:
        return {name: node.type for name, node in self.inputs.items()}

    @property
    def output_types(self) -> dict[str, TensorType]:
        return {name: node.type for name, node in self.outputs.items()}

    @cached_property
    def sizes(self) -> tuple[str, ...]:
        """The names of the open sizes, in the order that the inputs bring them in."""
        found = (dims.as_symbol(dim) for node in self.inputs.values() for dim in node.shape)
        return tuple(dict.fromkeys(symbol.name for symbol in found if symbol))

    @cached_property
    def digest(self) -> str:
        """A hash of everything in the graph, weights included."""
        digest = hashlib.sha256(f"{self}{self.features}".encode())
        for node in (node for graph in self.nested() for node in graph.nodes):
            if isinstance(node.op, Constant):
                digest.update(node.op.digest)
        return digest.hexdigest()

    def nested(self) -> Iterator[Graph]:
        """This graph, and the bodies of its loops and branches at any depth."""
        graphs = [self]
        for graph in graphs:
            yield graph
            graphs += (body for node in graph.nodes for body in _bodies(node))

    def with_outputs(self, outputs: Mapping[str, Node]) -> Graph:
        return Graph(self.inputs, outputs, self.conditions, self.name, self.features, self.measures)

    def mapped(self, new: Mapping[Node, Node]) -> Graph:
        """The graph whose inputs and outputs are the counterparts of this one's."""
        inputs = {name: new[node] for name, node in self.inputs.items()}
        outputs = {name: new[node] for name, node in self.outputs.items()}
        measures = (replace(measure, node=new[measure.node]) for measure in self.measures)
        return Graph(inputs, outputs, self.conditions, self.name, self.features, measures)

    def bind(self, sizes: Mapping[str, int]) -> Graph:
        """The graph with these open sizes pinned."""
        check_sizes(self.conditions, sizes)
        return self.substituted(sizes)

    def substituted(self, sizes: Mapping[str, Dim]) -> Graph:
        conditions = [condition.bind(sizes) for condition in self.conditions]
        new: dict[Node, Node] = {}
        for node in self.nodes:
            new[node] = node.with_inputs((new[x] for x in node.inputs), node.op.bind(sizes))
        pinned = self.mapped(new)
        undecided = (condition for condition in conditions if not condition.proven)
        measures = (
            replace(m, bound=m.bound and dims.substitute(m.bound, sizes)) for m in pinned.measures
        )
        return Graph(pinned.inputs, pinned.outputs, undecided, self.name, self.features, measures)

    def between(self, inputs: Iterable[str], outputs: Iterable[str]) -> Graph:
        """The part of the graph that computes the named `outputs` from the named `inputs`."""
        starts, ends = ({name: self._tensor(name) for name in names} for names in (inputs, outputs))
        new = {node: replace(Input(name, node.type)(), name=name) for name, node in starts.items()}
        measures: list[Measure] = []
        for measure in reversed(self.measures):
            roots = [*ends.values(), *(later.node for later in measures)]
            if any(measure.name in node.op.size_names for node in walk(roots, new.__contains__)):
                measures.insert(0, measure)
        for node in walk([*(m.node for m in measures), *ends.values()], new.__contains__):
            new[node] = node.with_inputs(new[x] for x in node.inputs)
        starts, ends = ({name: new[node] for name, node in part.items()} for part in (starts, ends))
        measured = (replace(measure, node=new[measure.node]) for measure in measures)
        return Graph(starts, ends, name=self.name, measures=measured)

    def _tensor(self, name: str) -> Node:
        if name not in self.tensors:
            raise InputError(f"{self.name} has no tensor named {name!r}")
        return self.tensors[name]

    def save(self, path: str | PathLike[str]) -> None:
        """Write a stage file, which Netron and `netkiln.read` both open."""
        from netkiln.ir import stage_file

        stage_file.write(self, path)

    def __reduce__(self) -> tuple[Any, ...]:
        number = {node: i for i, node in enumerate(self.nodes)}
        rows = [(n.op, [number[x] for x in n.inputs], n.name, n.sources) for n in self.nodes]
        ends = [{k: number[n] for k, n in part.items()} for part in (self.inputs, self.outputs)]
        measures = [(m.name, number[m.node], m.bound) for m in self.measures]
        return _unpickle, (rows, ends, self.conditions, self.name, self.features, measures)

    def __str__(self) -> str:
        """The text form: one line a node."""
        ref = {node: f"%{i}" for i, node in enumerate(self.nodes)}
        lines = [f"graph {self.name!r}", *(f"  require {c}" for c in self.conditions)]
        for node in self.nodes:
            operands = "".join(f" {ref[x]}" for x in node.inputs)
            notes = [repr(node.name)] * bool(node.name) + [str(source) for source in node.sources]
            comment = "  # " + " ".join(", ".join(notes).split()) if notes else ""
            lines.append(f"  {ref[node]}: {node.type} = {node.op}{operands}{comment}")
            lines += (f"    {line}" for body in _bodies(node) for line in str(body).splitlines())
        for measure in self.measures:
            limit = "" if measure.bound is None else f", at most {measure.bound}"
            lines.append(f"  size {measure.name} = {ref[measure.node]}{limit}")
        lines += (f"  output {name!r} = {ref[node]}" for name, node in self.outputs.items())
        return "\n".join(lines) + "\n"

    def __repr__(self) -> str:
        return f"<Graph {self.name!r}: {len(self.nodes)} nodes>"


def _unpickle(
    rows: Any, ends: Any, conditions: Any, name: str, features: Features, measures: Any
) -> Graph:
    nodes: list[Node] = []
    for op, operands, tensor, sources in rows:
        nodes.append(replace(op(*(nodes[i] for i in operands)), name=tensor, sources=sources))
    inputs, outputs = ({key: nodes[i] for key, i in part.items()} for part in ends)
    measured = (Measure(size, nodes[i], bound) for size, i, bound in measures)
    return Graph(inputs, outputs, conditions, name, features, measured)
