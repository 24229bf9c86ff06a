"""`netkiln verify A --against B`."""

import json

import onnx
import pytest
from onnx import helper, numpy_helper

from netkiln.cli.main import main
from tests.coreml_models import builder, random

W = random(2, 3, 4, 5)


@pytest.fixture
def compare(tmp_path, monkeypatch, capsys):
    """Writes the ONNX original, of any batch size; a call converts it and compares the two."""
    monkeypatch.chdir(tmp_path)
    nodes = [
        helper.make_node("Conv", ["input", "w"], ["sums"]),
        helper.make_node("Relu", ["sums"], ["output"]),
    ]
    x = helper.make_tensor_value_info("input", onnx.TensorProto.FLOAT, ["n", 3, 4, 5])
    ys = [helper.make_empty_tensor_value_info(name) for name in ("output", "sums")]
    graph = helper.make_graph(nodes, "original", [x], ys, [numpy_helper.from_array(W, "w")])
    onnx.save(helper.make_model(graph), "original.onnx")

    def run(w=W, shape=(3, 4, 5), image=False, files=("new.mlmodel", "original.onnx"), flags=()):
        net = builder({"x": shape}, ["a", "b"])
        net.add_inner_product("dense", w, None, 60, 2, False, "x", "a")
        net.add_activation("relu", "RELU", "a", "b")
        if image:
            net.set_pre_processing_parameters(["x"], red_bias=-1, image_scale=1 / 128)
        (tmp_path / "new.mlmodel").write_bytes(net.spec.SerializeToString())
        with pytest.raises(SystemExit) as stop:
            main(["verify", files[0], "--against", files[1], "--target", "reference", *flags])
        return stop.value.code, "".join(capsys.readouterr())

    return run


@pytest.mark.parametrize("image", [False, True])
@pytest.mark.parametrize(
    "files", [("new.mlmodel", "original.onnx"), ("original.onnx", "new.mlmodel")]
)
def test_names_unit_axes_and_a_pictures_scaling_are_no_difference(compare, image, files):
    status, printed = compare(image=image, files=files)
    assert status == 0 and f"agree with {files[1]}" in printed


def test_a_changed_weight_fails_unless_the_tolerance_allows_it(compare):
    status, printed = compare(W * 1.01, flags=["--json"])
    assert status == 1 and 0.005 < json.loads(printed)["rows"][0]["error"] < 0.01
    assert compare(W * 1.01, flags=["--tolerance", "0.02"])[0] == 0


def test_inputs_that_cannot_be_the_same_are_named(compare):
    status, printed = compare(shape=(4, 5, 3))
    assert status == 2 and "input 'input' float32[n, 3, 4, 5] of original has no match" in printed
