import gc
import json
import os
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from netkiln.ir import Graph, conditions, dims
from netkiln.ir.errors import BuildError, InputError
from netkiln.ops import build
from netkiln.targets.cpu import export
from netkiln.targets.cpu.isa import GENERIC

TABLE = np.random.default_rng(0).standard_normal((7, 3), np.float32)


def write(folder, threads):
    x = build.placeholder("x", np.float32, ["n", 3])
    index = build.placeholder("index", np.int64, ["n"])
    limit = conditions.at_most(dims.size("n"), 500_000, "positions (Slice): the table is short")
    files, recipe = export.export(
        Graph({"x": x, "index": index}, {"y": build.add(x, 1)}, [limit], "lookup"),
        {GENERIC: {"plan.c": Path(__file__).with_name("lookup_plan.c").read_text()}},
        TABLE.tobytes(),
        threads=threads,
        statuses=["embed (Gather): an index is out of range", "memory is misaligned"],
        kernels=1,
    )
    for name, data in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_bytes(data.encode() if isinstance(data, str) else data)
    return json.loads(json.dumps(recipe))


def opened(folder, threads):
    return export.open(folder, write(folder, threads), ["-O1"])


@pytest.fixture(scope="module", params=[1, 3])
def runner(request, tmp_path_factory):
    return opened(tmp_path_factory.mktemp("lookup"), request.param)


def sample(*shape, seed=0):
    rng = np.random.default_rng(seed)
    return {"x": rng.standard_normal((*shape, 3), np.float32), "index": rng.integers(7, size=shape)}


def right(feed, outputs):
    expected = TABLE[feed["index"]] + np.asarray(feed["x"], np.float32)
    return list(outputs) == ["y"] and np.array_equal(outputs["y"], expected)


def test_sizes_may_change_from_call_to_call_and_results_are_kept(runner):
    feeds = [sample(n, seed=i) for i, n in enumerate([5, 5, 1, 100_003, 5, 37])]
    assert all(map(right, feeds, [runner.run(feed) for feed in feeds]))


@pytest.mark.parametrize(
    "change",
    [
        np.asfortranarray,
        np.ndarray.tolist,
        lambda x: x[::-1],
        lambda x: x.astype(np.float64),
        lambda x: x.astype(">f4"),
        lambda x: np.frombuffer(x.tobytes(), x.dtype).reshape(x.shape),
        lambda x: np.frombuffer(b"0" + x.tobytes(), x.dtype, offset=1).reshape(x.shape),
    ],
)
def test_an_input_may_lie_in_memory_in_any_way(runner, change):
    feed = sample(5)
    runner.run(feed)
    feed["x"] = change(feed["x"])
    assert right(feed, runner.run(feed))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"z": 1}, "no input 'z'"),
        ({"x": np.ones((5, 4), np.float32)}, r"shape \[5, 4\], but the model takes \[n, 3\]"),
        ({"index": np.ones(6, np.int64)}, "'x' has n = 5"),
        ({"index": np.ones(5)}, "is float64, but the model takes int64"),
        ({"index": np.arange(3, 8)}, r"embed \(Gather\): an index is out of range"),
        (sample(0), "n is from 1"),
        (sample(500_001), "the table is short: n must be at most 500000, but n = 500001"),
    ],
)
def test_a_wrong_feed_is_named_and_does_no_harm(runner, change, message):
    feed = sample(5)
    runner.run(feed)
    with pytest.raises(InputError, match=message):
        runner.run(feed | change)
    assert right(feed, runner.run(feed))


@pytest.mark.parametrize("count", [0, 1, 103])
def test_run_many_takes_a_leading_axis(runner, count):
    feed = sample(count, 5)
    assert right(feed, runner.run_many(feed))


def test_run_many_names_the_sample_that_fails(runner):
    feed = sample(30, 5)
    feed["index"][17, 2] = 7
    with pytest.raises(InputError, match="out of range, in sample 17"):
        runner.run_many(feed)
    with pytest.raises(InputError, match="one number of samples"):
        runner.run_many(feed | {"index": feed["index"][1:]})


def test_profile_times_each_kernel(runner):
    (seconds,) = runner.profile(sample(1001))
    assert seconds > 0


def test_eight_threads_share_a_runner(runner):
    feeds = [sample(2000 + i % 7, seed=i) for i in range(200)]
    with ThreadPoolExecutor(8) as pool:
        assert all(map(right, feeds, pool.map(runner.run, feeds)))


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_goes_on_calling(runner):
    feed = sample(1001)
    runner.run(feed)
    if (child := os.fork()) == 0:
        try:
            os._exit(not all(right(feed, runner.run(feed)) for _ in range(50)))
        finally:
            os._exit(2)
    assert os.waitpid(child, 0)[1] == 0


def test_calls_leak_nothing(runner):
    feed = sample(5)
    runner.run(feed)
    tracemalloc.start()
    for _ in range(5000):
        runner.run(feed)
    kept, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert kept < 5000


@pytest.mark.skipif(not Path("/proc/self/task").is_dir(), reason="needs /proc")
def test_the_pool_starts_on_first_use_and_ends_with_the_library(tmp_path):
    def threads():
        return set(Path("/proc/self/task").iterdir())

    before = threads()
    runner = opened(tmp_path, 4)
    assert not threads() - before
    runner.run(sample(5))
    workers = threads() - before
    assert len(workers) == 3
    del runner
    gc.collect()
    assert any(not workers & threads() for _ in range(10_000))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda folder: (folder / "weights.bin").write_bytes(b"short"), "weights.bin is damaged"),
        (lambda folder: (folder / "weights.bin").unlink(), "cannot read .*weights.bin"),
        (lambda folder: (folder / "plan.c").unlink(), "plan.c is gone"),
    ],
)
def test_a_damaged_build_is_refused(tmp_path, damage, message):
    recipe = write(tmp_path, 1)
    damage(tmp_path)
    with pytest.raises(BuildError, match=message):
        export.open(tmp_path, recipe, ["-O1"])


def test_an_edited_plan_is_compiled_again(tmp_path):
    recipe, feed, plan = write(tmp_path, 1), sample(5), tmp_path / "plan.c"
    export.open(tmp_path, recipe, ["-O1"])
    plan.write_text(plan.read_text().replace("rows[i] + x[i]", "x[i]"))
    assert np.array_equal(export.open(tmp_path, recipe, ["-O1"]).run(feed)["y"], feed["x"])
