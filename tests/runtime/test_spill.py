import gc
import mmap
import pickle
import resource
import sys
from pathlib import Path

import numpy as np
import pytest

import netkiln
from netkiln.ir import Graph
from netkiln.ir.errors import BuildError
from netkiln.ops import MatMul, build
from netkiln.runtime import cache, spill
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


def test_arrays_that_are_spilled_in_turn_keep_their_values(monkeypatch):
    monkeypatch.setattr(spill, "_LARGE_MODEL", 200_000)
    sizes = np.random.default_rng(0).integers(1 << 16, 1 << 17, 40)
    arrays = [np.int8(40 * normal(size, seed=size)) for size in sizes]
    moved = [*map(spill.Spiller(), arrays)]
    gc.collect()
    assert moved[0] is arrays[0] and 2 < len({id(x.base) for x in moved[3:]}) < 9
    for x, now in zip(arrays, moved, strict=True):
        np.testing.assert_array_equal(now, x)


def test_a_spilled_model_compiles_and_saves(monkeypatch, tmp_path):
    monkeypatch.setattr(spill, "_LARGE_MODEL", 1)
    x, w = build.placeholder("x", np.float32, [1, 301]), normal(301, 200)
    netkiln.compile(Graph({"x": x}, {"y": MatMul()(x, build.constant(w))})).save(tmp_path / "b")
    assert_close(netkiln.load(tmp_path / "b")(normal(1, 301)), normal(1, 301) @ w)


@pytest.fixture
def large(monkeypatch, tmp_path):
    """A graph that is spilled, to a cache of its own."""
    monkeypatch.setattr(spill, "_LARGE_MODEL", 1)
    monkeypatch.setenv("NETKILN_CACHE", str(tmp_path))
    return lambda: Graph({}, {"w": build.constant(normal(300, 301))})


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_a_spill_file_has_no_name_and_goes_with_its_graph(large, tmp_path):
    spill.spill(graph := large())
    assert not any(cache.root().iterdir())
    assert str(tmp_path) in Path("/proc/self/maps").read_text()
    del graph
    gc.collect()
    assert str(tmp_path) not in Path("/proc/self/maps").read_text()


@pytest.mark.parametrize("move", [spill.spill, lambda _: spill.Spiller()(normal(300, 301))])
def test_a_disk_with_no_room_is_named_and_leaves_the_graph_whole(large, move):
    graph, before = large(), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, before[1]))
    try:
        with pytest.raises(BuildError, match=r"cache at .*: File too large\. NETKILN_CACHE names"):
            move(graph)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
    assert not any(cache.root().iterdir())
    np.testing.assert_array_equal(graph.outputs["w"].op.value, normal(300, 301))
