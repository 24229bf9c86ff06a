"""Checking the values that a user expects, which come from their own framework."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from netkiln import reference
from netkiln.ir import Graph
from netkiln.ir.errors import InputError
from netkiln.ir.feeds import as_array
from netkiln.verification import tie_search, tolerances
from netkiln.verification.oracle import Oracle, like
from netkiln.verification.results import Row, Tensors, compared

_STAGE = "expected"


def by_sample(graph: Graph, expected: Mapping[str, Any] | None, count: int) -> list[Tensors]:
    """`expected` for each of `count` samples."""
    if expected is None:
        return []
    if not isinstance(expected, Mapping) or not expected:
        raise InputError("expected values are a mapping from tensors' names to arrays")
    arrays = {}
    for name, value in expected.items():
        if name not in graph.tensors:
            outputs = ", ".join(map(repr, graph.outputs))
            raise InputError(f"{graph.name} has no tensor named {name!r}; its outputs: {outputs}")
        if (array := as_array(name, value)).dtype.kind in "OSU":
            raise InputError(f"the expected {name!r} holds {array.dtype}, not numbers")
        if count > 1 and array.shape[:1] != (count,):
            raise InputError(f"the expected {name!r} is {list(array.shape)}, for {count} samples")
        arrays[name] = array if count > 1 else array[None]
    return [{name: np.asarray(y[i]) for name, y in arrays.items()} for i in range(count)]


def row(oracle: Oracle, wanted: Sequence[Tensors], results: Sequence[Tensors]) -> Row:
    """The user's values must be the model's as read, or else the program's own `results`."""
    tolerance, oracle = oracle.tolerance, replace(oracle, tie_tolerance=oracle.tolerance)
    error, count, ill_conditioned, explained = 0.0, 0, False, []
    for sample, given, result in zip(oracle.samples, wanted, results, strict=True):
        own = reference.intermediates(oracle.graph, sample.feed)
        given = {name: like(y, own[name]) for name, y in given.items()}
        explained.append({name: given.get(name, y) for name, y in sample.outputs.items()})
        plain = compared(_STAGE, own, given, tolerance)
        error = max(error, plain.error)
        if plain.ok or (
            given.keys() <= result.keys() and compared("", result, given, tolerance).ok
        ):
            continue
        shaped = {name: y for name, y in given.items() if y.shape == own[name].shape}
        found, ties = (
            oracle.explain(_STAGE, sample.feed, shaped) if len(shaped) == len(given) else (plain, 0)
        )
        if wrong := found.difference:
            hidden = tie_search.count_ties(oracle.graph, sample.feed, given, tolerance)
            if hidden is None:
                if (name := wrong.tensor) in given:  # In these words, the user's value is right.
                    wrong = replace(
                        wrong,
                        detail=tolerances.compare(own[name], given[name], tolerance).detail
                        or wrong.detail,
                    )
                return Row(_STAGE, error, wrong)
            ties = hidden
        count, ill_conditioned = count + ties, ill_conditioned or found.ill_conditioned
    return Row(_STAGE, error, None, oracle.effect(count, explained), ill_conditioned)
