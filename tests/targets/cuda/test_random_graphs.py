import pytest

import netkiln
from netkiln import reference
from tests.random_graphs import assert_close, random_graph

HEAVY = ["conv", "matmul", "pool", "composite", "activation", "arithmetic", "concat", "transpose"]


def check(seed, precision="f32"):
    steps = HEAVY if seed % 3 == 0 else None
    graph, feed = random_graph(seed, open_sizes=seed % 2 == 1, steps=steps)
    program = netkiln.compile(graph, "cuda", precision=precision)
    expected = reference.run(graph, feed)
    for _ in range(2):  # Plain launches, then the graph.
        assert_close(program.run(feed), expected, 1e-4 if precision == "f32" else 2e-2)


@pytest.mark.parametrize("seed", range(6))
def test_cuda_equals_the_reference(device, seed):
    check(seed)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3000, 3200))
def test_cuda_equals_the_reference_on_many_graphs(gpu, seed):
    check(seed)


def test_f16_stays_near_the_reference(device):
    check(9003, "f16")
