"""A live, a loaded and an unpickled program take the same calls."""

import pickle

import numpy as np
import onnx
import pytest

import netkiln
from netkiln.cli.main import main
from tests.coreml_models import builder
from tests.onnx_models import assert_close, make_model, node, normal, run_onnxruntime

W, V = normal(200, 300), normal(300, 40)
DENSE = [node("MatMul", ["x", "w"], ["h"]), node("Relu", ["h"], ["r"])]


def three_forms(model, folder, target="reference", **options):
    live = netkiln.compile(model, target, **options)
    live.save(folder)
    loaded = netkiln.load(folder)
    return live, loaded, pickle.loads(pickle.dumps(live)), pickle.loads(pickle.dumps(loaded))


def carried(folder):
    return sum(path.stat().st_size for path in (folder / "origin").glob("*"))


def assert_all_agree(programs, model, feed):
    for program in programs:
        assert_close(program.run(feed), run_onnxruntime(model, feed))


@pytest.mark.parametrize("target", ["reference", "cpu"])
def test_an_empty_batch_needs_no_second_copy_of_the_weights(target, tmp_path):
    model = make_model(DENSE, {"x": ["n", 200]}, ["r"], {"w": W})
    programs = three_forms(model, tmp_path, target)
    assert_all_agree(programs, model, {"x": normal(0, 200)})
    assert carried(tmp_path) < W.nbytes / 100


def test_an_empty_sequence_takes_only_the_weights_after_its_sum(tmp_path):
    ending = [node("ReduceSum", ["r", "axis"], ["s"], keepdims=0), node("Exp", ["s"], ["e"])]
    ending.append(node("MatMul", ["e", "v"], ["y"]))
    weights = {"w": W / 99, "v": V, "axis": [1]}
    model = make_model(DENSE + ending, {"x": ["n", "t", 200]}, weights=weights)
    programs = three_forms(model, tmp_path)
    for shape in [(2, 0), (0, 3), (0, 0)]:
        assert_all_agree(programs, model, {"x": normal(*shape, 200)})
    assert V.nbytes < carried(tmp_path) < V.nbytes + W.nbytes / 100


@pytest.mark.parametrize("target", ["reference", "cpu"])
def test_a_size_of_1_broadcasts_after_the_models_files_have_gone(target, tmp_path):
    nodes = [*DENSE, node("Mul", ["r", "s"], ["y"])]
    model = make_model(nodes, {"x": ["n", 200], "s": ["m", 300]}, weights={"w": W})
    feed = {"x": normal(3, 200), "s": normal(1, 300)}
    expected = run_onnxruntime(model, feed)
    onnx.save(model, tmp_path / "m.onnx", save_as_external_data=True, location="m.data")
    _, *copies = three_forms(tmp_path / "m.onnx", tmp_path / "build", target)
    for name in ("m.onnx", "m.data"):
        (tmp_path / name).unlink()
    for program in copies:
        assert_close(program.run(feed), expected)
        with pytest.raises(netkiln.Error, match="must broadcast"):
            program.run(feed | {"s": normal(2, 300)})


def test_a_size_of_1_changes_a_rank(tmp_path):
    nodes = [*DENSE, node("Squeeze", ["r"], ["y"])]
    model = make_model(nodes, {"x": ["n", 200]}, weights={"w": W})
    assert_all_agree(three_forms(model, tmp_path), model, {"x": normal(1, 200)})


def test_a_build_keeps_its_options_and_pins_for_later_builds(tmp_path):
    nodes = [node("Add", ["x", "ids"], ["a"]), node("Mul", ["a", "gain"], ["y"])]
    nodes.insert(0, node("Cast", ["i"], ["ids"], to=onnx.TensorProto.FLOAT))
    model = make_model(nodes, {"x": ["n", 3], "i": (np.int32, ["m", 3]), "gain": [3]})
    gain, mean = np.float32([2, -1, 3]), np.float32([1, 20, 300])
    feed = {"x": np.uint8([[9, 200, 7], [250, 0, 1]]), "i": np.int32([[1, 2, 300]])}
    scores = (feed["x"] / 2 - mean + feed["i"]) * gain
    options = {"values": {"gain": gain}, "divide": np.float32(2), "mean": mean, "top_k": 2}
    for program in three_forms(model, tmp_path, **options):
        np.testing.assert_array_equal(program(**feed), np.argsort(-scores)[:, :2])


def test_a_core_ml_array_takes_sequence_and_batch_axes(tmp_path):
    net = builder({"x": (3,)})
    net.add_activation("relu", "RELU", "x", "y")
    x = normal(4, 2, 3)
    for program in three_forms(net.spec, tmp_path):
        np.testing.assert_array_equal(program(x).reshape(x.shape), np.maximum(x, 0))


def test_the_command_builds_a_folder_that_takes_an_empty_batch(tmp_path):
    onnx.save(make_model(DENSE, {"x": ["n", 200]}, ["r"], {"w": W}), tmp_path / "m.onnx")
    with pytest.raises(SystemExit, match="0"):
        main(["build", f"{tmp_path}/m.onnx", "--target", "reference", "-o", f"{tmp_path}/out"])
    assert netkiln.load(tmp_path / "out")(normal(0, 200)).shape == (0, 300)


def test_an_empty_tensor_of_external_data_is_saved_within_the_model(tmp_path):
    nodes = [node("Resize", ["x", "roi", "scales"], ["y"])]
    weights = {"roi": np.float32([]), "scales": np.float32([1, 2])}
    model, path = make_model(nodes, {"x": ["n", 3]}, weights=weights), tmp_path / "m.onnx"
    onnx.save(model, path, save_as_external_data=True, size_threshold=0)
    assert_all_agree(three_forms(path, tmp_path / "out"), onnx.load(path), {"x": normal(0, 3)})
    saved = onnx.load(tmp_path / "out/origin/model.onnx", load_external_data=False)
    assert [bool(x.external_data) for x in saved.graph.initializer] == [False, True]


def test_a_weight_that_only_an_empty_batch_shows_to_be_needed_is_kept(tmp_path):
    """`max(n, 1)` is `n` in the general build, so nothing seems to survive an empty batch."""
    nodes = [node("Shape", ["x"], ["n"]), node("Max", ["n", "one"], ["rows"])]
    nodes.append(node("Slice", ["w", "zero", "rows"], ["y"]))
    model = make_model(nodes, {"x": ["n"]}, weights={"w": W, "one": [1], "zero": [0]})
    assert_all_agree(three_forms(model, tmp_path), model, {"x": normal(0)})


def test_a_weight_that_was_left_out_never_reaches_an_answer(tmp_path):
    model = make_model(DENSE, {"x": ["n", 200], "z": ["n", 300]}, ["r", "z"], {"w": W})
    feed = {"x": normal(3, 200), "z": normal(2, 300)}
    live, loaded, *_ = three_forms(model, tmp_path)
    assert_all_agree([live], model, feed)
    with pytest.raises(netkiln.Error, match=r"'x' has n = 3.*--shape"):
        loaded.run(feed)


def test_a_program_whose_model_has_gone_is_still_saved(tmp_path):
    model = make_model(DENSE, {"x": ["n", 200]}, ["r"], {"w": W})
    onnx.save(model, tmp_path / "m.onnx")
    program = netkiln.compile(tmp_path / "m.onnx", "reference")
    (tmp_path / "m.onnx").unlink()
    program.save(tmp_path / "out")
    assert_all_agree([netkiln.load(tmp_path / "out")], model, {"x": normal(2, 200)})
