"""Check vectors: what they reach, how large they are, and that C and Python judge them alike."""

import subprocess

import numpy as np
import pytest

import netkiln
from netkiln.api.program import verify_build
from netkiln.verification import samples
from tests.layers import two_layers
from tests.onnx_models import make_model, node, normal
from tests.targets.cuda.conftest import emulation, gpu  # noqa: F401
from tests.verification.test_verification import parse


def verdicts(folder, *variables):
    """Whether `make check` passes and whether `verify` does, and what the first prints."""
    made = subprocess.run(["make", "-sC", folder, "check", *variables], capture_output=True)
    return made.returncode == 0, verify_build(netkiln.load(folder)).ok, made.stdout.decode()


def change_weight(folder, old, new):
    weights = np.fromfile(folder / "weights.bin", np.float32)
    assert (weights == old).any()
    np.where(weights == old, np.float32(new), weights).tofile(folder / "weights.bin")


def dense(bias, batch="n"):
    nodes = [node("MatMul", ["x", "w"], ["sums"]), node("Add", ["sums", "bias"], ["y"])]
    return make_model(nodes, {"x": [batch, 7]}, ["y"], {"w": normal(7, len(bias)), "bias": bias})


def test_a_masked_logit_excuses_no_other_error(tmp_path):
    netkiln.compile(dense(np.float32([0.375, 1, -1e9, 2, 3])), threads=1).save(tmp_path)
    change_weight(tmp_path, 0.375, 0.385)
    assert verdicts(tmp_path)[:2] == (False, False)
    assert verdicts(tmp_path, "TOLERANCE=0.1")[0]


@pytest.mark.parametrize("target", ["cpu", pytest.param("cuda", marks=pytest.mark.slow)])
def test_the_scores_before_a_ranking_are_checked_but_not_shown(target, tmp_path, request):
    if target == "cuda":
        request.getfixturevalue("gpu")
    program = netkiln.compile(dense(np.float32([0.375, 1, 1000, 2, 3])), target, top_k=1)
    program.save(tmp_path)
    assert verdicts(tmp_path)[:2] == (True, True)
    change_weight(tmp_path, 0.375, 0.385)
    loaded = netkiln.load(tmp_path)
    assert list(loaded.outputs) == ["y"] and loaded(normal(3, 7)).tolist() == [[2]] * 3
    assert verdicts(tmp_path)[:2] == (False, False)


@pytest.mark.slow
@pytest.mark.parametrize("target", ["dataflow", "accel"])
def test_hardware_checks_the_scores_before_a_ranking(target, tmp_path):
    netkiln.compile(two_layers(), target, top_k=1).save(tmp_path)
    assert verdicts(tmp_path)[:2] == (True, True)
    assert netkiln.verify(two_layers(), target, top_k=1).ok
    if target == "dataflow":
        scores = tmp_path / "check/probe_0.bin"
        scores.write_bytes(scores.read_bytes()[:-1] + b"\x55")
        assert not verdicts(tmp_path)[0]


def test_large_tensors_make_small_vectors_that_still_see_every_column(tmp_path):
    bias = np.arange(1, 2001, dtype=np.float32) / 1024
    netkiln.compile(dense(bias, 5000), threads=1).save(tmp_path)
    assert (tmp_path / "check/vectors.bin").stat().st_size < 2 << 20  # The output has 40 MB.
    assert verdicts(tmp_path)[:2] == (True, True)
    change_weight(tmp_path, bias[1234], 1.25)
    assert verdicts(tmp_path)[:2] == (False, False)


def test_samples_reach_every_row_of_a_table_and_far_positions():
    table, positions = normal(700, 16), normal(40, 16)
    steps = [
        node("Gather", ["table", "ids"], ["words"]),
        node("Shape", ["ids"], ["length"]),
        node("Slice", ["positions", "zero", "length"], ["places"]),
        node("Add", ["words", "places"], ["y"]),
    ]
    weights = {"table": table, "positions": positions, "zero": np.int64([0])}
    graph = netkiln.read(make_model(steps, {"ids": (np.int64, ["n"])}, ["y"], weights))
    ids = [sample.feed["ids"] for sample in samples.seeded(graph, 1e-4)]
    assert set(np.concatenate(ids).tolist()) == set(range(700))
    assert max(map(len, ids)) > 32


def test_samples_take_both_branches():
    model = parse("""(float[3] x, int64 rate) => (float[3] y) <int64 usual = {16000}> {
        is_usual = Equal(rate, usual)
        y = If(is_usual) <then_branch = a () => (float[3] z) { z = Sin(x) },
                          else_branch = b () => (float[3] z) { z = Cos(x) }>
    }""")
    taken = samples.seeded(netkiln.read(model), 1e-4)
    assert {sample.feed["rate"] == 16000 for sample in taken} == {True, False}


def test_damaged_vectors_get_a_message(tmp_path):
    netkiln.compile(dense(np.float32([1, 2])), "reference").save(tmp_path)
    path = tmp_path / "check/vectors.bin"
    path.write_bytes(b"\x7f" * path.stat().st_size)
    with pytest.raises(netkiln.Error, match=r"vectors\.bin is damaged"):
        verify_build(netkiln.load(tmp_path))
