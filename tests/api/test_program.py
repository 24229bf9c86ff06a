import pickle
import shutil
import struct
import weakref

import numpy as np
import onnx
import onnx.parser
import pytest

import netkiln
from netkiln.driver import targets
from netkiln.runtime import cache
from tests.example import MODEL, assert_right, pictures

TWO_WAYS = onnx.parser.parse_model("""
    <ir_version: 8, opset_import: ["" : 17]>
    two_ways (float[n, 3] b, float[n, 3] a) => (float[n, 3] z, float[n, 3] y) {
        z = Sub(b, a)
        y = Mul(b, a)
    }
""")


@pytest.fixture(params=["cpu", "reference"])
def target(request):
    return request.param


def test_one_program_runs_any_batch(target):
    program = netkiln.compile(MODEL, target)
    assert str(program.inputs["image"]) == "float32[batch, 1, 16, 16]"
    for count in (1, 7):
        assert_right(program.run({"image": pictures(count)})["probabilities"], pictures(count))


def test_run_many_adds_an_axis(target):
    program = netkiln.compile(MODEL, target, shapes={"image": (1, 1, 16, 16)})
    outputs = program.run_many({"image": pictures(5)[:, None]})["probabilities"]
    assert outputs.shape == (5, 1, 4)
    assert_right(outputs[:, 0], pictures(5))


def test_positions_follow_the_models_order(target):
    program = netkiln.compile(TWO_WAYS, target)
    b, a = np.random.default_rng(0).random((2, 5, 3), np.float32)
    assert (list(program.inputs), list(program.outputs)) == (["b", "a"], ["z", "y"])
    np.testing.assert_array_equal(program(b, a), (b - a, b * a))
    with pytest.raises(netkiln.Error, match="input 'a' is missing"):
        program(b)
    with pytest.raises(netkiln.Error):
        program.run_many({"b": np.stack([b, b]), "a": a[None]})


def test_a_loaded_build_outlives_its_folder_and_saves_the_same(target, tmp_path):
    netkiln.compile(MODEL, target).save(tmp_path / "first")
    program = netkiln.load(tmp_path / "first")
    manifest = (tmp_path / "first" / "manifest.json").read_text()
    shutil.rmtree(tmp_path / "first")
    assert_right(program(pictures(3)), pictures(3))
    program.save(tmp_path / "second")
    assert (tmp_path / "second" / "manifest.json").read_text() == manifest


def test_a_pickle_needs_no_cache(target, tmp_path, monkeypatch):
    original = netkiln.compile(MODEL, target)
    pickled = pickle.dumps(original)
    monkeypatch.setenv("NETKILN_CACHE", str(tmp_path))
    program = pickle.loads(pickled)
    assert (program.report, program.outputs) == (original.report, original.outputs)
    assert_right(program(pictures(3)), pictures(3))


def test_a_program_survives_the_clearing_of_the_cache(empty_cache, tmp_path):
    program = netkiln.compile(MODEL)
    cache.clear()
    assert_right(program(pictures(3)), pictures(3))
    program.save(tmp_path / "out")


def test_a_dropped_program_is_freed_at_once(target):
    program = netkiln.compile(MODEL, target)
    program(pictures(1))
    watched = weakref.ref(program.runner)
    del program
    assert watched() is None


def test_check_vectors_are_sizes_then_counted_inputs_and_outputs(tmp_path):
    b, a = np.random.default_rng(0).random((2, 5, 3), np.float32)
    netkiln.compile(TWO_WAYS).save(tmp_path, {"a": a, "b": b})
    arrays = (struct.pack("<q", 60) + x.tobytes() for x in (b, a, b - a, b * a))
    expected = struct.pack("<q", 5) + b"".join(arrays)
    assert (tmp_path / "check" / "vectors.bin").read_bytes().startswith(expected)


def test_only_a_change_of_model_shape_or_option_compiles_again(empty_cache, monkeypatch):
    cpu, calls = targets.find("cpu"), []
    original = cpu.compile
    monkeypatch.setattr(cpu, "compile", lambda *given: calls.append(given) or original(*given))
    model = onnx.load(MODEL)
    netkiln.compile(model)
    netkiln.compile(model)
    assert len(calls) == 1
    netkiln.compile(model, threads=1)
    netkiln.compile(model, shapes={"image": (2, 1, 16, 16)})
    weight = model.graph.initializer[0]
    weight.raw_data = bytes(4) + weight.raw_data[4:]
    netkiln.compile(model)
    assert len(calls) == 4


def test_every_dumped_stage_reads_back_with_the_same_answers(tmp_path):
    netkiln.compile(MODEL, "reference")
    netkiln.compile(MODEL, "reference", dump_stages=tmp_path)
    stages = sorted(tmp_path.glob("*.onnx"))
    assert stages[0].name == "00-read.onnx" and len(stages) > 1
    for stage in stages:
        assert "output 'probabilities'" in stage.with_suffix(".txt").read_text()
        assert_right(netkiln.compile(stage, "reference")(pictures(2)), pictures(2))


def test_an_unknown_target_or_option_lists_the_valid_ones():
    with pytest.raises(netkiln.Error, match=r"no target 'gpu'.*cpu, .*reference"):
        netkiln.compile(MODEL, "gpu")
    with pytest.raises(netkiln.Error, match=r"no option 'thread'.*threads.*isa"):
        netkiln.compile(MODEL, thread=1)


def test_every_node_that_a_target_declines_is_named(empty_cache, monkeypatch):
    def supports(node):
        return "too hard" if node.inputs else None

    monkeypatch.setattr(targets.find("cpu"), "supports", supports)
    with pytest.raises(netkiln.Error, match=r"(?s)Sub\): too hard.*Mul\): too hard"):
        netkiln.compile(TWO_WAYS)
