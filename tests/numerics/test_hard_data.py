"""Random graphs on hard data. `make test-hard-data` runs the long form."""

import numpy as np
import pytest

from netkiln.verification.tolerances import compare
from tests.numerics.hard_graphs import HardGraph
from tests.onnx_models import assert_close, normal, run_onnxruntime, side_by_side

#: One build holds this many graphs, and each is run on this many inputs.
GRAPHS, INPUTS = 10, 6
LONG_RUN = 2000


def faults(build, first):
    """Every tenth build is of float16 graphs."""
    half = first // GRAPHS % 10 == 9
    seeds = range(first, first + GRAPHS)
    graphs = [HardGraph(seed, np.float16 if half else np.float32) for seed in seeds]
    program = build(side_by_side([graph.model for graph in graphs]))
    for _ in range(INPUTS):
        inputs = [graph.hard_input() for graph in graphs]
        outputs = program.run({f"{i}/x": x for i, x in enumerate(inputs)}).values()
        for seed, graph, x, y in zip(seeds, graphs, inputs, outputs, strict=True):
            expected, margin = graph.oracle(x)
            if not (distance := compare(y, expected, 2e-2 if half else 1e-4, margin)).ok:
                kinds = " ".join(node.op_type for node in graph.nodes)
                yield f"seed {seed} ({kinds}) {distance.detail}"


def test_random_graphs_keep_the_contract(build):
    assert list(faults(build, 0)) == []


@pytest.mark.hard_data
@pytest.mark.parametrize("first", range(0, LONG_RUN, GRAPHS))
def test_many_random_graphs_keep_the_contract(build, first):
    assert list(faults(build, first)) == []


def test_the_oracle_agrees_with_onnx_runtime_on_tame_data():
    for seed in range(100):
        graph = HardGraph(seed)
        x = normal(*graph.shapes["x"])
        (actual,), (expected, margin) = (
            run_onnxruntime(graph.model, {"x": x}).values(),
            graph.oracle(x),
        )
        # Its pools drop NaN, and its means are summed in float32.
        if np.isfinite(expected).all() and (margin < 1e-4 * abs(expected).max()).all():
            assert_close(actual, expected, 1e-2)


def test_the_oracle_s_allowance_leaves_most_elements_to_the_tolerance():
    shares = []
    for graph in map(HardGraph, range(100)):
        expected, margin = graph.oracle(graph.hard_input())
        shares.append(np.mean(margin <= 1e-4 * np.nan_to_num(abs(expected.astype(float)))))
    assert np.mean(shares) > 0.8
