import mmap
import pickle

import numpy as np

import netkiln
from netkiln.ir import Graph
from netkiln.ops import MatMul, build
from netkiln.runtime import spill
from tests.onnx_models import assert_close, normal


def test_spilled_constants_keep_their_values_strides_and_sharing(monkeypatch):
    monkeypatch.setattr(spill, "_LARGE_MODEL", 1)
    w = normal(300, 301)
    views = [w, w.T, w[::-1, 7:200], w[100:], normal(129, 257).astype(np.float16)]
    graph = Graph({}, {str(i): build.constant(view) for i, view in enumerate(views)})
    digest = pickle.loads(pickle.dumps(graph)).outputs["0"].op.digest
    spill.spill(graph)
    moved = [y.op.value for y in graph.outputs.values()]
    for view, now in zip(views, moved, strict=True):
        assert isinstance(now.base, mmap.mmap) and now.strides == view.strides
        np.testing.assert_array_equal(now, view)
    assert moved[0].ctypes.data == moved[1].ctypes.data and len(moved[0].base) < 1.3 * w.nbytes
    assert graph.outputs["0"].op.digest == digest


def test_a_spilled_model_compiles_and_saves(monkeypatch, tmp_path):
    monkeypatch.setattr(spill, "_LARGE_MODEL", 1)
    x, w = build.placeholder("x", np.float32, [1, 301]), normal(301, 200)
    netkiln.compile(Graph({"x": x}, {"y": MatMul()(x, build.constant(w))})).save(tmp_path / "b")
    assert_close(netkiln.load(tmp_path / "b")(normal(1, 301)), normal(1, 301) @ w)
