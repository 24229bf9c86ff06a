"""Files, shapes and refusals."""

import numpy as np
import onnx
import pytest

from netkiln import reference
from netkiln.frontends import read
from netkiln.ir.errors import InputError, ModelError, UnsupportedError
from tests.onnx_models import assert_close, make_model, node, normal, one_operator, run_onnxruntime


def dense():
    return one_operator("MatMul", ["batch", 33], normal(33, 17))


def saved_apart(folder):
    folder.mkdir(exist_ok=True)
    onnx.save(dense(), folder / "net.onnx", save_as_external_data=True, location="net.data")
    return folder / "net.onnx"


def test_an_invalid_export_is_refused(shared):
    with pytest.raises(ModelError, match=r"\(Gemm\): it does not take int8"):
        read(shared / "models" / "onnx" / "invalid_int8_gemm.onnx")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "No such file"),
        (b"", "is empty"),
        (dense().SerializeToString()[:1000], "is truncated"),
        (dense().SerializeToString().replace(b"MatMul", b"Mat\xfful"), "is not text"),
        (b"\x08\x0a", "holds no graph"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:0\n", "Git LFS pointer"),
        (b"<!DOCTYPE html><html></html>", "not an ONNX model"),
    ],
    ids=["missing", "empty", "truncated", "garbled", "header", "lfs", "html"],
)
def test_a_bad_file_is_named_with_the_cause(tmp_path, content, message):
    path = tmp_path / "net.onnx"
    if content is not None:
        path.write_bytes(content)
    with pytest.raises(ModelError, match=rf"\bnet\b.*{message}"):
        read(path)


def test_other_things_are_not_models(tmp_path):
    with pytest.raises(ModelError, match="directory"):
        read(tmp_path)
    with pytest.raises(ModelError, match="not int"):
        read(3)


def test_external_data_is_read(tmp_path):
    feed = {"x": normal(3, 33)}
    assert_close(reference.run(read(saved_apart(tmp_path)), feed), run_onnxruntime(dense(), feed))


def test_external_data_is_found_through_a_download_cache_s_links(tmp_path):
    saved_apart(tmp_path / "blobs")
    for name in ("net.onnx", "net.data"):
        (tmp_path / "snapshot").mkdir(exist_ok=True)
        (tmp_path / "snapshot" / name).symlink_to(tmp_path / "blobs" / name)
    assert read(tmp_path / "snapshot" / "net.onnx").outputs["y"].shape[1] == 17


def test_missing_or_short_external_data_is_named(tmp_path):
    path, data = saved_apart(tmp_path), tmp_path / "net.data"
    with pytest.raises(ModelError, match="give the model's path"):
        read(onnx.load(path, load_external_data=False))
    data.write_bytes(data.read_bytes()[:-1])
    with pytest.raises(ModelError, match=r"'net\.data', which is truncated"):
        read(path)
    data.unlink()
    with pytest.raises(ModelError, match=r"'net\.data', which is missing"):
        read(path)


@pytest.mark.parametrize("way", ["relative", "absolute", "link"])
def test_external_data_outside_the_folder_is_refused(tmp_path, way):
    path = saved_apart(tmp_path / "model")
    outside = (tmp_path / "model" / "net.data").rename(tmp_path / "net.data")
    (tmp_path / "model" / "link").symlink_to(outside)
    model = onnx.load(path, load_external_data=False)
    location = {"relative": "../net.data", "absolute": str(outside), "link": "link"}[way]
    model.graph.initializer[0].external_data[0].value = location
    path.write_bytes(model.SerializeToString())
    with pytest.raises(ModelError, match="outside the model's folder"):
        read(path)


def two_inputs(a, b):
    return make_model([node("Add", ["a", "b"], ["y"], name="sum")], {"a": a, "b": b})


@pytest.mark.parametrize("form", [lambda model: model, read], ids=["onnx", "graph"])
def test_shapes_pin_open_sizes(form):
    model = form(two_inputs(["n", 3], ["n", 3]))
    assert read(model).sizes == ("n",)
    assert read(model, {"a": (5, 3)}).inputs["b"].shape == (5, 3)
    for shapes, message in [
        ({"c": (5, 3)}, "given for 'c', but the model's inputs are: 'a', 'b'"),
        ({"a": (5, 4)}, r"takes \[n, 3\]"),
        ({"a": (5,)}, r"takes \[n, 3\]"),
        ({"a": (-1, 3)}, "where n is from"),
        ({"a": (5.0, 3)}, "must list integers"),
        ((5, 3), "must map input names"),
    ]:
        with pytest.raises(InputError, match=message):
            read(model, shapes)
    with pytest.raises((InputError, ModelError), match=r"'a' has n = 5|must broadcast"):
        read(model, {"a": (5, 3), "b": (6, 3)})


def test_unnamed_and_compound_dimensions_are_sizes_of_their_own():
    graph = read(two_inputs([None, "4*batch", -1, "a_0"], ["?", "4*batch", "?", "a_0"]))
    assert graph.sizes == ("a_0_", "a_1", "a_2", "a_0", "b_0", "b_2")
    with pytest.raises(InputError, match=r"sum \(Add\): the shapes must broadcast"):
        reference.run(graph, {"a": normal(2, 4, 3, 1), "b": normal(3, 4, 3, 1)})


def test_an_input_of_unknown_rank_needs_a_shape():
    model = one_operator("Relu", [1])
    model.graph.input[0].type.tensor_type.ClearField("shape")
    with pytest.raises(UnsupportedError, match="input 'x' has no declared shape"):
        read(model)
    assert read(model, {"x": (2, 3)}).outputs["y"].shape == (2, 3)


def test_clashing_shapes_name_the_node():
    with pytest.raises(ModelError, match=r"sum \(Add\).*float32\[2, 3\], float32\[4\]"):
        read(two_inputs([2, 3], [4]))


@pytest.mark.parametrize(
    ("nodes", "message"),
    [
        ([node("Add", ["x", "y"], ["t"]), node("Relu", ["t"], ["y"])], "has a cycle"),
        ([node("Add", ["x", "t"], ["y"])], r"y \(Add\) needs the tensor 't'"),
        ([node("Relu", ["x"], ["t"])], "outputs needs the tensor 'y'"),
        ([node("Relu", ["x"], ["y"]), node("Neg", ["x"], ["y"])], "both .* compute 'y'"),
        ([node("Conv", ["x", ""], ["y"])], "'w' is missing"),
        ([node("Relu", ["x"], ["t", "y"])], "has 1 results, not 2"),
        ([node("Softmax", ["x"], ["y"], axis=2)], "no axis 2"),
        ([node("Softmax", ["x"], ["y"], axis="1")], "'axis' must have the type int"),
    ],
)
def test_a_malformed_graph_is_explained(nodes, message):
    with pytest.raises(ModelError, match=message):
        read(make_model(nodes, {"x": [2, 3]}))


def test_one_error_lists_every_unsupported_operator():
    nodes = [
        node("Relu", ["x"], ["a"], flavour=1),
        node("Fold", ["x"], ["b"], name="first", domain="acme"),
        node("Add", ["a", "b"], ["c"]),
        node("Fold", ["c"], ["d"], domain="acme"),
        node("Spindle", ["d"], ["y"]),
        node("Unused", ["x"], ["z"]),
    ]
    with pytest.raises(UnsupportedError) as caught:
        read(make_model(nodes, {"x": [2, 3]}))
    assert str(caught.value).splitlines()[1:] == [
        "  Relu: the attribute 'flavour' is not supported, at a (Relu)",
        "  Spindle, at y (Spindle)",
        "  acme.Fold, at first (Fold) and 1 more",
        "Export the model without them, or with operators that the manual lists.",
    ]


def test_an_input_that_decides_a_shape_is_named():
    model = make_model([node("Reshape", ["x", "to"], ["y"])], {"x": [6], "to": (np.int64, [2])})
    with pytest.raises(UnsupportedError, match="depends on the values of input 'to'"):
        read(model)


def test_an_opset_from_the_future_is_refused():
    with pytest.raises(UnsupportedError, match="opset 999 is newer"):
        read(one_operator("Relu", [2], opset=999))
