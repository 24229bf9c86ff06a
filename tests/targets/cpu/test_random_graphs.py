import subprocess

import pytest

import netkiln
from netkiln import reference
from netkiln.targets.cpu.isa import INSTRUCTION_SETS, runnable
from tests.random_graphs import assert_close, random_graph
from tests.targets.cpu.lowering import lowered
from tests.targets.cpu.toolchains import ARM

HEAVY = ["conv", "matmul", "pool", "composite", "activation", "arithmetic", "concat", "transpose"]
ISAS = runnable()


def case(seed):
    steps = HEAVY if seed % 3 == 0 else None
    return random_graph(seed, open_sizes=seed % 2 == 1, steps=steps)


def check(seed, **options):
    graph, feed = case(seed)
    expected = reference.run(graph, feed)
    assert_close(netkiln.compile(graph, **options).run(feed), expected)
    assert_close(reference.run(lowered(graph, **options), feed), expected)


def make_check(seed, folder, *variables, **options):
    netkiln.compile(case(seed)[0], **options).save(folder)
    done = subprocess.run(
        ["make", "-C", folder, "check", *variables], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.parametrize("seed", range(9))
@pytest.mark.parametrize("isa", ISAS)
def test_cpu_equals_the_reference(isa, seed):
    check(100 * ISAS.index(isa) + seed, isa=isa, threads=1 + seed % 3)


@pytest.mark.parametrize("seed", range(1000, 1004))
@pytest.mark.parametrize("isa", sorted(set(INSTRUCTION_SETS) - set(ISAS)))
def test_a_build_for_another_processor_still_runs(isa, seed):
    check(seed, isa=isa)


@pytest.mark.parametrize("seed", range(2000, 2003))
def test_nothing_is_read_or_written_out_of_bounds(seed, tmp_path):
    make_check(seed, tmp_path / "build", "CFLAGS=-fsanitize=address", threads=2)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3000, 3400))
def test_cpu_equals_the_reference_on_many_graphs(seed):
    check(seed, isa=ISAS[seed // 6 % len(ISAS)])


@pytest.mark.neon
@pytest.mark.parametrize("seed", range(4000, 4030))
def test_neon_equals_the_reference(seed, tmp_path):
    make_check(seed, tmp_path / "build", *ARM, isa="neon", threads=1 + seed % 2)
