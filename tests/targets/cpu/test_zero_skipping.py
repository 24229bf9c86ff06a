"""Products after a ReLU. They are built for x86, and run as plain C on any other processor."""

import numpy as np
import pytest

import netkiln
from netkiln import reference
from netkiln.targets.cpu.kernels import selection, winograd
from tests.onnx_models import assert_close, make_model, node, normal, run_onnxruntime, side_by_side
from tests.targets.cpu.lowering import lowered
from tests.targets.cpu.test_export import make, saved
from tests.targets.cpu.test_fast_products import kinds


def after_relu(kind, shape, w, **attributes):
    nodes = [node("Relu", ["x"], ["a"]), node(kind, ["a", "w"], ["y"], **attributes)]
    return make_model(nodes, {"x": shape}, weights={"w": w})


def random_layers(seed):
    """Convolutions and a product with open sizes, on inputs from nearly all zero to none."""
    rng, models, feed = np.random.default_rng(seed), [], {}
    for i in range(4):
        channels, filters = int(rng.choice([32, 48, 96, 128, 240])), int(rng.integers(40, 200))
        shape = (1 + seed % 2, channels, *rng.integers(5, 14, 2).tolist())
        size, stride, dilation = rng.integers(1, [4, 3, 3]).tolist()
        if i < 3:
            w, declared = normal(filters, channels, size, size), ("n", *shape[1:]) if i else shape
            slide = {"strides": [stride] * 2, "dilations": [dilation] * 2}
            models.append(after_relu("Conv", declared, w, pads=[1, 0, 2, 1], **slide))
        else:
            shape = (int(rng.integers(1, 200)), 5 * channels)
            models.append(after_relu("MatMul", ("rows", shape[1]), normal(shape[1], filters)))
        feed[f"{i}/x"] = normal(*shape, seed=seed) + np.float32(rng.choice([-2, 0, 0.5, 5]))
    return side_by_side(models), feed


@pytest.fixture
def always(monkeypatch):
    monkeypatch.setattr(selection, "_MARGIN", np.inf)
    monkeypatch.setattr(winograd, "offers", lambda node, machine: ())


@pytest.mark.usefixtures("always")
@pytest.mark.parametrize(
    "seed", [0, 1, *(pytest.param(n, marks=pytest.mark.slow) for n in range(2, 20))]
)
def test_random_layers_equal_onnx_runtime(seed):
    model, feed = random_layers(seed)
    options = {"isa": ("avx2", "avx512")[seed % 2], "threads": 1 + seed % 3}
    program, expected = netkiln.compile(model, **options), run_onnxruntime(model, feed)
    assert kinds(program).count("skipping") == 4
    assert_close(program.run(feed), expected)
    assert_close(reference.run(lowered(netkiln.read(model), **options), feed), expected)


def test_a_row_depends_on_nothing_but_itself():
    w = normal(128, 192)
    program, x = netkiln.compile(after_relu("MatMul", (30, 128), w), isa="avx2"), normal(30, 128)
    assert "skipping" in kinds(program)
    crowded = np.abs(x)  # Its tiles are dense.
    crowded[::6] = x[::6]
    crowded[1, 5], crowded[2, 70], crowded[3, 127], crowded[4] = np.nan, np.inf, -np.nan, 0
    for rows in (crowded, crowded[[1, 2, 3, 4, 4, 4] * 5]):
        assert_close(program(rows), np.float32(np.maximum(np.float64(rows), 0) @ w))
    np.testing.assert_array_equal(program(crowded)[::6], program(x)[::6])


def test_zero_times_an_infinite_or_nan_weight_is_still_nan():
    weights = [np.where(np.eye(128, 192, 191), x, normal(128, 192)) for x in (np.inf, np.nan)]
    model = side_by_side([after_relu("MatMul", (30, 128), w) for w in weights])
    feed = {f"{i}/x": -np.abs(normal(30, 128)) for i in range(2)}
    for y in netkiln.compile(model, isa="avx2").run(feed).values():
        np.testing.assert_array_equal(y, np.tile([0] * 191 + [np.nan], (30, 1)))


def test_sparse_off_keeps_the_time_from_depending_on_the_data():
    graph = netkiln.read(after_relu("MatMul", (30, 128), normal(128, 192)))
    nodes = lowered(graph, isa="avx2", sparse="off").nodes
    assert "Dense" in [type(x.op).__name__ for x in nodes]


@pytest.mark.slow
@pytest.mark.usefixtures("always")
@pytest.mark.parametrize("compiler", ["cc", "clang"])
def test_it_keeps_in_bounds_without_a_warning(compiler, tmp_path):
    folder = saved(random_layers(3)[0], tmp_path / "build", threads=2)
    checks = " -fsanitize=address" * (compiler == "cc")
    make(folder, "check", f"CC={compiler}", f"CFLAGS=-O1 -Wall -Wextra -Werror{checks}")
