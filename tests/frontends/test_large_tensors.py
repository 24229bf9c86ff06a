"""Large tensors, which are read from where they lie in a model's file."""

import os
import pickle
import threading

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper
from onnx.helper import make_node as node

import netkiln
from netkiln.frontends.onnx import files
from netkiln.ir.errors import ModelError
from tests.onnx_models import assert_close, make_model, normal, run_onnxruntime

COUNT = 140_001


def tensors():
    """In every form that a writer may choose, the last two of which cannot stay in the file."""
    values = np.random.default_rng(0).integers(0, 8, COUNT)
    kinds = (np.float32, np.float16, np.int8, np.int64, bool, ml_dtypes.uint4)
    found = [numpy_helper.from_array(values.astype(kind), np.dtype(kind).name) for kind in kinds]
    found += [helper.make_tensor("listed", TensorProto.FLOAT, [COUNT], normal(COUNT))]
    found[0].doc_string, found[1].data_location = "follows the data", TensorProto.DEFAULT
    found += [helper.make_tensor("varints", TensorProto.INT32, [COUNT], values * 1000)]
    return [*found, numpy_helper.from_array(normal(5), "small")]


def test_tensors_read_as_onnx_reads_them(tmp_path):
    stored = tensors()
    constants = [node("Constant", [], [x.name], value=x) for x in stored]
    branch = helper.make_graph(constants, "branch", [], [], stored)
    graph = helper.make_graph([node("If", ["c"], [], then_branch=branch)], "main", [], [], stored)
    onnx.save(helper.make_model(graph), path := tmp_path / "model.onnx")
    model = files.load(path)
    assert model.ByteSize() < 3 * stored[-2].ByteSize() + 10_000
    inner = model.graph.node[0].attribute[0].g
    for place in (
        model.graph.initializer,
        inner.initializer,
        [x.attribute[0].t for x in inner.node],
    ):
        for found, x in zip(place, stored, strict=True):
            expected = numpy_helper.to_array(x)
            np.testing.assert_array_equal(files.TensorReader(path)(found), expected, strict=True)


@pytest.fixture
def product(tmp_path):
    """An empty `past` needs the weights, so a saved build carries them."""
    nodes = [node("Concat", ["past", "x"], ["rows"], axis=0), node("MatMul", ["rows", "w"], ["y"])]
    inputs = {"past": ("n", 130), "x": (1, 130)}
    onnx.save(make_model(nodes, inputs, weights={"w": normal(130, 131)}), tmp_path / "model.onnx")
    return tmp_path / "model.onnx"


def test_a_saved_build_outlives_the_file_that_held_its_weights(product, tmp_path):
    feed = {"past": normal(0, 130), "x": normal(1, 130)}
    expected, program = run_onnxruntime(onnx.load(product), feed), netkiln.compile(product)
    program.save(tmp_path / "build")
    pickled = pickle.dumps(program)
    product.unlink()
    for copy in (netkiln.load(tmp_path / "build"), pickle.loads(pickled)):
        assert_close(copy.run(feed), expected)


def test_a_file_that_changes_meanwhile_is_refused(product):
    model = files.load(product)
    os.utime(product, (1, 1))
    with pytest.raises(ModelError, match="changed while it was being read"):
        files.TensorReader(product)(model.graph.initializer[0])


def test_a_truncated_file_is_named(product):
    product.write_bytes(product.read_bytes()[:-1000])
    with pytest.raises(ModelError, match=r"model\.onnx is truncated"):
        netkiln.read(product)


def test_a_pipe_is_read_whole(product, tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    threading.Thread(target=pipe.write_bytes, args=[product.read_bytes()], daemon=True).start()
    assert files.load(pipe) == onnx.load(product)
