"""Random operators, against the distributions that they name."""

from statistics import NormalDist

import numpy as np
import pytest
from onnx import TensorProto, helper

import netkiln
from tests.onnx_models import assert_close, make_model, node

SEED, COUNT = "netkiln_seed", 20_000
CHANCES = np.float32([0.1, 0, 0.6, 0.3, 0])
NODES = [
    node("RandomUniformLike", ["x"], ["uniform"], low=-1.0, high=3.0),
    node("RandomUniformLike", ["x"], ["twin"], low=-1.0, high=3.0),
    node("RandomNormal", [], ["normal"], shape=[COUNT], mean=2.0, scale=0.5),
    node("Bernoulli", ["x"], ["flags"], dtype=TensorProto.BOOL),
    node("Log", ["chances"], ["logits"]),
    node("Multinomial", ["logits"], ["classes"], sample_size=COUNT),
]
NAMES = ["uniform", "twin", "normal", "flags", "classes"]
MODEL = make_model(NODES, {"x": ["n"], "chances": [1, 5]}, NAMES)
FEED = {"x": np.full(COUNT, 0.2, np.float32), "chances": CHANCES[None]}


@pytest.fixture(scope="module")
def program():
    return netkiln.compile(MODEL, "reference")


def test_draws_follow_their_distributions(program):
    y, shares = program.run(FEED | {SEED: 0}), np.linspace(0.05, 0.95, 19)
    np.testing.assert_allclose(np.quantile(y["uniform"], shares), 4 * shares - 1, atol=0.05)
    normal = [*map(NormalDist(2, 0.5).inv_cdf, shares)]
    np.testing.assert_allclose(np.quantile(y["normal"], shares), normal, atol=0.03)
    assert y["flags"].mean() == pytest.approx(0.2, abs=0.01)
    counts = np.bincount(y["classes"][0], minlength=5)
    np.testing.assert_allclose(counts / COUNT, CHANCES, rtol=0.07)


def test_nodes_seeds_and_neighbours_are_independent(program):
    a, b = (program.run(FEED | {SEED: seed}) for seed in (0, 1))
    rows = [a["uniform"], a["twin"], a["normal"], b["uniform"], np.roll(a["uniform"], 1)]
    np.testing.assert_allclose(np.corrcoef(rows), np.eye(5), atol=0.03)


def test_compiled_code_and_a_pinned_seed_draw_the_same(program):
    expected = program.run(FEED | {SEED: -7})
    assert_close(netkiln.compile(MODEL, threads=1).run(FEED | {SEED: -7}), expected)
    assert_close(netkiln.compile(MODEL, "reference", values={SEED: -7}).run(FEED), expected)


def test_each_trip_of_a_loop_draws_anew():
    steps = [node("RandomUniform", [], ["row"], shape=[3]), node("Identity", ["go"], ["on"])]
    inputs, outputs = (
        [*map(helper.make_empty_tensor_value_info, names)] for names in (["i", "go"], ["on", "row"])
    )
    loop = node(
        "Loop", ["trips", ""], ["y"], body=helper.make_graph(steps, "body", inputs, outputs)
    )
    rows = netkiln.compile(make_model([loop], {}, weights={"trips": 4}), "reference")(np.int64(1))
    assert len(np.unique(rows)) == 12
