"""One program in many threads, processes and machines."""

import multiprocessing
import pickle
import resource
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnx
import pytest

import netkiln
from netkiln.runtime import toolchain
from netkiln.targets import cpu
from tests.example import MODEL, assert_right, pictures
from tests.layers import two_layers
from tests.onnx_models import assert_close, make_model, node, normal, run_onnxruntime

pytestmark = pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")

TARGETS = ["cpu", "accel", pytest.param("dataflow", marks=pytest.mark.slow)]
SAMPLES = normal(16, 1, 16)


@pytest.fixture(scope="module")
def expected():
    return np.stack([run_onnxruntime(two_layers(), {"x": x})["y"] for x in SAMPLES])


def in_children(count, work):
    """Whether `work` returns true in each of some forked processes, which start together."""
    context = multiprocessing.get_context("fork")
    barrier = context.Barrier(count)

    def child():
        barrier.wait()
        assert work()

    children = [context.Process(target=child, daemon=True) for _ in range(count)]
    for process in children:
        process.start()
    for process in children:
        process.join(300)
    return all(process.exitcode == 0 for process in children)


@pytest.mark.parametrize("target", TARGETS)
def test_eight_threads_and_then_a_child_share_a_program(target, expected):
    program = netkiln.compile(two_layers(), target)
    with ThreadPoolExecutor(8) as pool:
        assert_close(np.stack(list(pool.map(program, SAMPLES))), expected, 0)
    assert in_children(1, lambda: (program.run_many({"x": SAMPLES})["y"] == expected).all())


@pytest.mark.parametrize("target", TARGETS)
def test_eight_processes_share_a_cold_cache(target, expected, empty_cache):
    def work():
        return (netkiln.compile(two_layers(), target)(SAMPLES[0]) == expected[0]).all()

    assert in_children(8, work)


@pytest.mark.slow
def test_a_million_calls_leak_nothing():
    def resident():
        return int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize()

    program, seen = netkiln.compile(two_layers()), []
    for count in (10_000, 1_000_000):
        for _ in range(count):
            program(SAMPLES[0])
        seen.append(resident())
    assert seen[1] - seen[0] < 500_000


@pytest.mark.parametrize("model", [MODEL, two_layers()], ids=["float", "int8"])
def test_a_pickle_runs_on_a_cpu_with_no_vector_unit(model, tmp_path, monkeypatch):
    pickled, commands = pickle.dumps(netkiln.compile(model)), []
    monkeypatch.setenv("NETKILN_CACHE", str(tmp_path))
    for module in (toolchain, cpu, cpu.isa):
        monkeypatch.setattr(module, "cpu_features", frozenset)
    start = toolchain._Job
    monkeypatch.setattr(toolchain, "_Job", lambda *a: commands.extend(a[0]) or start(*a))
    feed = {"image": pictures(3)} if model is MODEL else {"x": SAMPLES[0]}
    assert_close(pickle.loads(pickled).run(feed), run_onnxruntime(model, feed))
    assert "-shared" in commands and not any(str(word).startswith("-m") for word in commands)


def test_a_pickle_carries_a_model_that_is_built_for_each_value(tmp_path):
    inputs = {"x": [2, 3], "axes": (np.int64, [1])}
    model = make_model([node("ReduceSum", ["x", "axes"], ["y"])], inputs)
    onnx.save(model, tmp_path / "sum.onnx")
    pickled = pickle.dumps(netkiln.compile(tmp_path / "sum.onnx", "reference"))
    (tmp_path / "sum.onnx").unlink()
    feed = {"x": normal(2, 3), "axes": np.array([1])}
    assert_close(pickle.loads(pickled).run(feed), run_onnxruntime(model, feed))


def test_a_dask_cluster_with_an_empty_cache_scores_a_file(tmp_path, monkeypatch):
    from dask.distributed import Client, LocalCluster

    from examples import score_with_dask

    monkeypatch.setattr(score_with_dask, "CHUNK_BYTES", 50_000)
    np.save(tmp_path / "x.npy", pictures(500)[:, None])
    settings = {"n_workers": 2, "threads_per_worker": 2, "host": "127.0.0.1"}
    elsewhere = {"env": {"NETKILN_CACHE": str(tmp_path / "cache")}, "local_directory": tmp_path}
    with (
        LocalCluster(dashboard_address=None, **settings, **elsewhere) as cluster,
        Client(cluster) as client,
    ):
        score_with_dask.score(client, MODEL, tmp_path / "x.npy", tmp_path / "y.npy")
    assert_right(np.load(tmp_path / "y.npy")[:, 0], pictures(500))
    assert list((tmp_path / "cache").rglob("library.so"))
