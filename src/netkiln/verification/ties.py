"""Telling a rounding tie from a bug.

One level that falls the other way changes everything after it, so outputs alone cannot tell the
two apart. The reference is therefore run again and given, at each quantiser, the other side's
levels. Every one that differs must lie within float32's error of a step, and the outputs must then
agree.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from netkiln import reference
from netkiln.driver import precision
from netkiln.ir import Array, Graph, Node, walk
from netkiln.ir.types import is_float
from netkiln.ops import ArgReduce, Cast, Constant, Map, Quantize, TopK
from netkiln.passes.streamline import is_quantized, is_quantizer
from netkiln.verification import tolerances

#: However large a value, no more than this share of a step makes it a tie.
_MAX_SLACK = 0.25


def decisions(graph: Graph) -> dict[str, Node]:
    """The quantisers and rankings of a quantised model, under keys that no output has."""
    ranks = (n for n in graph.nodes if isinstance(n.op, TopK | ArgReduce))
    ranked = {node for node in ranks if is_float(node.inputs[0].dtype)}
    found = (
        (n for n in graph.nodes if is_quantizer(n) or n in ranked) if is_quantized(graph) else ()
    )
    prefix = "_" * max(map(len, graph.outputs))
    return {f"{prefix}{i}": node for i, node in enumerate(found)}


def exposing(graph: Graph) -> Graph:
    """The graph with its `decisions` as further outputs."""
    return graph.with_outputs(graph.outputs | decisions(graph))


@dataclass
class Replay:
    """The model's named tensors, as far as the run got, and how many ties fell the other way.

    `wrong` is the decision that ended it, being no tie.
    """

    tensors: dict[str, Array] = field(default_factory=dict)
    ties: int = 0
    wrong: tuple[Node, str] | None = None


def replay(graph: Graph, feed: Mapping[str, Array], theirs: Mapping[str, Array]) -> Replay:
    """Run `graph` with the decisions in `theirs`.

    It holds them under the keys of `decisions`, or as named tensors that only scale one.
    """
    keys = {node: key for key, node in decisions(graph).items()}
    scaled = _scaled_levels(graph, theirs)
    names: dict[Node, list[str]] = {}
    for name, node in graph.tensors.items():
        names.setdefault(node, []).append(name)
    result, values = Replay(), {}
    for node, value in reference.trace(graph, feed):
        values[node] = value
        if node in keys and (keys[node] in theirs or node in scaled):
            operands = operands_of(node, values)
            if keys[node] in theirs:
                given = theirs[keys[node]]
            else:
                given = _nearest(node, operands, value, *scaled[node])
            if detail := _beyond_ties(node, operands, value, given):
                result.wrong = node, detail
                break
            result.ties += int(np.count_nonzero(given != value))
            value[...] = given  # The trace goes on from this very array.
        result.tensors |= dict.fromkeys(names.get(node, ()), value)
    return result


def operands_of(node: Node, values: Mapping[Node, Array]) -> list[Array]:
    """What a decision reads. A zero point that varies is added after a rounding of its own, which
    is left out here, since that is where the ties are."""
    match node:
        case Node(Quantize(), [Node(Map("add"), [Node(Map("round"), [x]), zero_point])]):
            return [np.asarray(values[x] + values[zero_point])]
    return [values[x] for x in node.inputs]


def _slack(x: Array) -> float:
    largest = np.max(abs(x.astype(np.float64)), where=np.isfinite(x), initial=0)
    return float(largest * precision.tolerance([x.dtype], None))


def around(node: Node, operands: list[Array], share: float = 1) -> tuple[Array, Array]:
    """A quantiser's levels for less and for more, by a `share` of what counts as a tie."""
    x, *tables = operands
    slack = _slack(x)
    if isinstance(node.op, Quantize) and not node.range.bipolar:
        span = 1 << node.range.bits + 1
        slack = min(_slack(np.clip(x, -span, span)), _MAX_SLACK)
    with np.errstate(all="ignore"):
        less, more = (np.asarray(x + way * share * slack, x.dtype) for way in (-1, 1))
        return node.op.evaluate(less, *tables), node.op.evaluate(more, *tables)


def _beyond_ties(node: Node, operands: list[Array], own: Array, given: Array) -> str:
    """How `given` differs from `own` by more than ties, if it does."""
    if given.shape != own.shape:
        return tolerances.compare(given, own, 0).detail
    if isinstance(node.op, TopK | ArgReduce):
        (x,), axis = operands, node.op.axis
        ours, others = (np.take_along_axis(x, i % x.shape[axis], axis) for i in (own, given))
        tied = abs(ours - others) <= _slack(x)
    else:
        less, more = around(node, operands)
        tied = (np.minimum(less, more) <= given) & (given <= np.maximum(less, more))
    found = tolerances.compare(np.where(tied, own, given.astype(own.dtype)), own, 0)
    return "" if found.ok else f"{found.detail}, and that is no tie"


def _scaled_levels(graph: Graph, theirs: Mapping[str, Array]) -> dict[Node, tuple[Node, Array]]:
    """For each quantiser, a tensor in `theirs` that is an elementwise function of it alone."""
    found = {}
    for name in theirs.keys() & graph.tensors.keys():
        x = root = graph.tensors[name]
        while not is_quantizer(x) and x.shape == root.shape and not x.op.is_view:
            variables = [y for y in x.inputs if not isinstance(y.op, Constant)]
            if len(variables) != 1 or not isinstance(x.op, Map | Cast):
                break
            (x,) = variables
        if is_quantizer(x) and x.shape == root.shape:
            found[x] = root, theirs[name]
    return found


def _nearest(node: Node, operands: list[Array], own: Array, root: Node, wanted: Array) -> Array:
    """Of the levels that a tie allows, those that bring `root` nearest to `wanted`."""
    if wanted.shape != own.shape:
        return own
    choices, errors = [own, *around(node, operands)], []
    for levels in choices:
        values = {node: levels}
        for step in walk([root], values.__contains__):
            values[step] = reference.evaluate(step, [values[x] for x in step.inputs], {})
        errors.append(abs(values[root].astype(np.float64) - wanted))
    return np.asarray(np.choose(np.argmin(errors, 0), choices))
