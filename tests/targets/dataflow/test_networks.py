"""Whole networks under random foldings: values, predicted cycles, and no deadlock at any fork."""

import pytest

import netkiln
from netkiln import passes
from netkiln.driver.partition import partition
from tests.random_quantized import random_network
from tests.targets.dataflow.bench import Bench

NETWORKS = 2


def parted(seed):
    return partition(passes.optimize(netkiln.read(random_network(seed))), "dataflow")


@pytest.mark.parametrize(
    "seed", [0, *(pytest.param(n, marks=pytest.mark.slow) for n in range(1, 18))]
)
def test_random_networks_stream_at_the_predicted_rate(tmp_path, seed):
    bench = Bench(seed)
    for i in range(NETWORKS):
        bench.add(*parted(NETWORKS * seed + i).cores)
    bench.check(tmp_path, widest=8)
