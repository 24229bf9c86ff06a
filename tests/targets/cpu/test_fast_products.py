"""The kernels that do less work than a direct product: Winograd, sparse and bfloat16."""

import subprocess

import numpy as np
import pytest

import netkiln
from netkiln.runtime.toolchain import cpu_features
from netkiln.targets.cpu.isa import runnable
from netkiln.targets.cpu.kernels import (
    block_sparse,
    planar_lowering,
    selection,
    winograd_tiling,
)
from tests.onnx_models import (
    assert_close,
    assert_close_to_largest,
    make_model,
    node,
    normal,
    one_operator,
    run_onnxruntime,
)

ISAS = runnable()


def kinds(program):
    return [row["kind"].split()[0] for row in program.report["layers"]]


def pruned(shape, block, share, seed=0):
    """Filters first, with a `share` of the blocks of `block` filters kept."""
    kept = np.random.default_rng(seed).random((-(-shape[0] // block), *shape[1:])) < share
    return normal(*shape, seed=seed) * np.repeat(kept, block, 0)[: shape[0]]


def between_relus(x, w, channels_last=False, **attributes):
    inward, outward = [0, len(x) - 1, *range(1, len(x) - 1)], [0, *range(2, len(x)), 1]
    turn = "Transpose" if channels_last else "Identity"
    nodes = [
        node("Relu", ["x"], ["a"]),
        node(turn, ["a"], ["b"], **({"perm": inward} if channels_last else {})),
        node("Conv", ["b", "w", "bias"], ["c"], **attributes),
        node(turn, ["c"], ["d"], **({"perm": outward} if channels_last else {})),
        node("Relu", ["d"], ["y"]),
    ]
    shape = [x[axis] for axis in outward] if channels_last else list(x)
    return make_model(nodes, {"x": shape}, weights={"w": w, "bias": normal(len(w))}), shape


@pytest.mark.parametrize(
    ("x", "w", "attributes", "isa"),
    [
        *(((2, 37, 23, 18), (45, 37, 3, 3), {"pads": [1, 0, 2, 1]}, isa) for isa in ISAS),
        ((1, 48, 21, 22), (64, 48, 5, 5), {"pads": [2, 2, 2, 2]}, "native"),
        ((1, 96, 17, 17), (96, 96, 2, 2), {}, "native"),
        ((1, 24, 7, 12, 13), (32, 24, 3, 3, 3), {"pads": [1] * 6, "strides": [2, 1, 1]}, "native"),
        ((2, 40, 23, 30), (33, 40, 3, 3), {"dilations": [2, 3], "pads": [2, 3, 0, 1]}, "native"),
        ((1, 64, 203), (64, 64, 3), {"dilations": [4], "pads": [8, 0]}, "native"),
        ((1, 3, 101, 90), (64, 3, 7, 7), {"strides": [2, 2], "pads": [3, 3, 2, 3]}, "native"),
        ((1, 33, 60, 61), (64, 33, 5, 3), {"strides": [3, 1], "pads": [1, 1, 0, 1]}, "native"),
        ((1, 32, 900), (64, 32, 9), {"strides": [3]}, "native"),
        ((3, 128, 101), (128, 128, 3), {"pads": [1, 1]}, "native"),
    ],
)
def test_winograd_equals_onnx_runtime(x, w, attributes, isa):
    data = normal(*x)
    model = one_operator("Conv", data, normal(*w, seed=1), normal(w[0], seed=2), **attributes)
    program = netkiln.compile(model, isa=isa, threads=2)
    assert "winograd" in kinds(program)
    actual, expected = program.run({"x": data}), run_onnxruntime(model, {"x": data})
    assert_close(actual, expected)
    assert_close_to_largest(actual, expected, 1e-5)


@pytest.mark.parametrize(
    ("share", "size", "kind"), [(1, 3, "winograd"), (0.05, 3, "sparse"), (0.05, 1, "sparse")]
)
def test_one_build_takes_every_size(share, size, kind):
    w, channels_last = pruned((48, 32, size, size), 16 // size, share), size == 1
    model, _ = between_relus(("n", 32, "h", "w"), w, channels_last, pads=[size // 2] * 4)
    program = netkiln.compile(model, threads=2)
    assert kind in kinds(program)
    for shape in [(1, 32, 1, 1), (2, 32, 5, 67), (3, 32, 30, 9)]:
        x = normal(*shape)
        feed = {"x": np.moveaxis(x, 1, -1).copy() if channels_last else x}
        assert_close(program.run(feed), run_onnxruntime(model, feed), 1e-5)


def test_an_open_batch_gets_the_kernel_of_one_image():
    model, _ = between_relus(("n", 40, 9, 14), normal(48, 40, 3, 3), pads=[1] * 4)
    free, pinned = (netkiln.compile(model, shapes=x) for x in (None, {"x": (1, 40, 9, 14)}))
    chosen = [
        [row["kind"] for row in program.report["layers"] if "winograd" in row["kind"]]
        for program in (free, pinned)
    ]
    assert chosen[0] == chosen[1] != []
    feed = {"x": normal(3, 40, 9, 14)}
    assert_close(free.run(feed), run_onnxruntime(model, feed), 1e-5)


def favouring(way, cycles):
    return lambda scheme, *sizes: cycles(scheme, *sizes) * (1 if getattr(scheme, way) else 1000)


def random_winograd_convolution(seed):
    rng = np.random.default_rng(seed)
    rank = int(rng.choice([1, 2, 2, 2, 3]))
    size, steps = rng.integers(2, 6, rank), rng.integers(1, 4, rank)
    is_stride = rng.random(rank) < 0.5
    strides, dilations = np.where(is_stride, steps, 1), np.where(is_stride, 1, steps)
    size[-1] += strides[-1] - 1
    channels, filters = rng.integers(4, 40, 2).tolist()
    x = (int(rng.integers(1, 3)), channels, *rng.integers(13, 30, rank).tolist())
    window = {"strides": strides, "dilations": dilations, "pads": rng.integers(0, 4, 2 * rank)}
    window = {name: values.tolist() for name, values in window.items()}
    w, is_open = normal(filters, channels, *size), seed % 4 == 3
    declared = ("n", channels, *"dhw"[-rank:]) if is_open else x
    return between_relus(declared, w, **window)[0], {"x": normal(*x)}


@pytest.mark.parametrize(
    "seed", [*range(4), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(4, 40))]
)
def test_winograd_of_any_window_equals_onnx_runtime(seed, monkeypatch):
    monkeypatch.setattr(selection, "_MARGIN", np.inf)
    monkeypatch.setattr(planar_lowering, "offers", lambda node, machine: ())
    model, feed = random_winograd_convolution(seed)
    program = netkiln.compile(model, isa=ISAS[seed % len(ISAS)], threads=1 + seed % 2)
    assert "winograd" in kinds(program)
    assert_close(program.run(feed), run_onnxruntime(model, feed), 2e-5)


@pytest.mark.parametrize(
    "seed", [*range(40, 43), *(pytest.param(n, marks=pytest.mark.slow) for n in range(43, 70))]
)
@pytest.mark.parametrize("way", ["late", "staged"])
def test_winograd_on_plain_weights_equals_onnx_runtime(seed, way, monkeypatch):
    monkeypatch.setattr(selection, "_MARGIN", np.inf)
    monkeypatch.setattr(planar_lowering, "offers", lambda node, machine: ())
    monkeypatch.setattr(winograd_tiling, "best", winograd_tiling.best.__wrapped__)
    monkeypatch.setattr(winograd_tiling, "_LEAST_STAGED", 1)
    monkeypatch.setattr(winograd_tiling, "_cycles", favouring(way, winograd_tiling._cycles))
    model, feed = random_winograd_convolution(seed + 100 * (way == "staged"))
    program = netkiln.compile(model, isa=ISAS[seed % len(ISAS)], threads=1 + seed // 2 % 2)
    assert "plain" in [row.get("weights") for row in program.report["layers"]]
    assert_close(program.run(feed), run_onnxruntime(model, feed), 2e-5)


def test_transformed_weights_grow_only_so_far(monkeypatch):
    monkeypatch.setattr(selection, "_GROWTH_BYTES", 1 << 20)
    weights = {name: normal(128, 128, 3, 3, seed=seed) / 32 for seed, name in enumerate("uvw")}
    nodes = [node("Conv", [x, w], [y], pads=[1] * 4) for x, w, y in ("xua", "avb", "bwy")]
    feed = {"x": normal(1, 128, 24, 24)}
    model = make_model(nodes, feed, weights=weights)
    program = netkiln.compile(model)
    assert kinds(program).count("winograd") == 3
    plain = sum(w.nbytes for w in weights.values())
    assert program.report["weight_bytes"] <= 4 / 3 * plain + (1 << 20)
    assert_close(program.run(feed), run_onnxruntime(model, feed), 2e-5)


def test_winograd_interleaves_the_phases_of_a_transposed_convolution():
    x, window = normal(1, 64, 14, 14), {"strides": [2, 2], "pads": [2] * 4}
    w = normal(64, 16, 5, 5)
    model = one_operator("ConvTranspose", x, w, output_padding=[1, 1], **window)
    program = netkiln.compile(model, sparse="off")
    assert "winograd" in kinds(program)
    assert_close(program.run({"x": x}), run_onnxruntime(model, {"x": x}), 1e-5)


def test_a_convolution_that_is_then_rounded_stays_exact():
    x, w = np.sign(normal(1, 32, 16, 16)), np.sign(normal(32, 32, 3, 3))
    nodes = [node("Conv", ["x", "w"], ["c"]), node("Floor", ["c"], ["y"])]
    model = make_model(nodes, {"x": x}, weights={"w": w})
    np.testing.assert_array_equal(netkiln.compile(model)(x), run_onnxruntime(model, {"x": x})["y"])


@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize(("size", "block"), [(1, 8), (3, 16)])
def test_pruned_blocks_are_found_and_equal_the_dense_result(size, block, channels_last):
    w = pruned((128, 64, size, size), block, 0.1)
    model, shape = between_relus((1, 64, 32, 32), w, channels_last, pads=[size // 2] * 4)
    found, dense = (netkiln.compile(model, threads=1, sparse=mode) for mode in ("auto", "off"))
    assert "sparse" in kinds(found)
    assert "sparse" not in kinds(dense)
    (density,) = (row["density"] for row in found.report["layers"] if "density" in row)
    assert density == pytest.approx(np.mean(w != 0), abs=1e-4)
    assert found.report["weight_bytes"] < w.nbytes / 4
    feed = {"x": normal(*shape)}
    assert_close(found.run(feed), dense.run(feed), 1e-5)
    assert_close(found.run(feed), run_onnxruntime(model, feed), 1e-5)


def random_sparse_convolution(seed, most_axes=2):
    rng = np.random.default_rng(seed)
    rank, block = int(rng.integers(most_axes)) + 1, int(rng.choice([1, 2, 3, 4, 8, 16]))
    size, strides, dilations = (rng.integers(1, top, rank).tolist() for top in (5, 4, 3))
    channels, filters = rng.integers(1, 40, 2).tolist()
    x = (int(rng.integers(1, 3)), channels, *rng.integers(7, 45, rank).tolist())
    w, pads = pruned((filters, channels, *size), block, 0.3, seed), rng.integers(0, 4, 2 * rank)
    attributes = {"strides": strides, "dilations": dilations, "pads": pads.tolist()}
    model, shape = between_relus(x, w, seed % 2 == 1, **attributes)
    options = {"isa": ISAS[seed // 2 % len(ISAS)], "threads": 1 + seed % 3}
    return model, {"x": normal(*shape)}, options | {"sparse": f"{block}x1:0"}


@pytest.mark.parametrize(
    "seed", [*range(6), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(6, 60))]
)
@pytest.mark.parametrize(
    ("other", "most_axes"), [(block_sparse, 2), (planar_lowering, 3)], ids=["nchw", "nhwc"]
)
def test_sparse_convolutions_of_any_window_equal_onnx_runtime(seed, other, most_axes, monkeypatch):
    monkeypatch.setattr(other, "offers", lambda node, machine: ())
    model, feed, options = random_sparse_convolution(seed + 1000 * most_axes, most_axes)
    program = netkiln.compile(model, **options)
    assert "sparse" in kinds(program)
    assert_close(program.run(feed), run_onnxruntime(model, feed), 1e-5)


@pytest.mark.parametrize("seed", [100, 101, pytest.param(None, marks=pytest.mark.slow)])
def test_nothing_is_read_or_written_out_of_bounds(seed, tmp_path):
    if seed is None:
        model, options = between_relus((1, 3, 91, 84), normal(64, 3, 7, 7), strides=[2, 2])[0], {}
    else:
        model, _, options = random_sparse_convolution(seed)
    netkiln.compile(model, **options).save(tmp_path / "build")
    command = ["make", "-C", tmp_path / "build", "check", "CFLAGS=-O1 -fsanitize=address"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.parametrize(
    ("x", "block", "on_left"),
    [
        ((2, 50, 300), 1, False),
        ((1, 300), 16, False),
        ((3, 300), 4, False),
        ((2, 37, 300), 16, False),
        ((2, 300, 70), 2, True),
    ],
)
def test_sparse_matrix_products_equal_onnx_runtime(x, block, on_left):
    w, feed = pruned((200, 300), block, 0.03), {"x": normal(*x)}
    nodes = [node("MatMul", ["w", "x"] if on_left else ["x", "w"], ["y"])]
    model = make_model(nodes, feed, weights={"w": w if on_left else w.T})
    program = netkiln.compile(model)
    assert "sparse" in kinds(program)
    assert_close(program.run(feed), run_onnxruntime(model, feed), 1e-5)


def test_sparse_layers_hand_on_their_results_without_a_copy():
    nodes = [
        node("Conv", ["x", "u"], ["a"], pads=[1] * 4),
        node("Relu", ["a"], ["b"]),
        node("Conv", ["b", "v"], ["c"]),
        node("Add", ["c", "x"], ["d"]),
        node("Conv", ["d", "zeros"], ["e"]),
        node("Add", ["e", "b"], ["y"]),
    ]
    weights = {"u": pruned((32, 32, 3, 3), 1, 0.05), "v": pruned((32, 32, 1, 1), 4, 0.1)}
    feed = {"x": normal(1, 32, 20, 20)}
    model = make_model(nodes, feed, weights=weights | {"zeros": 0 * weights["v"]})
    program = netkiln.compile(model, sparse="1x1")
    assert kinds(program) == ["sparse"] * 3
    assert_close(program.run(feed), run_onnxruntime(model, feed), 1e-5)


@pytest.mark.parametrize(("option", "is_sparse"), [("4x1:0.4", True), ("4x1:0.6", False)])
def test_a_forced_threshold_decides(option, is_sparse):
    model, _ = between_relus((1, 64, 8, 8), pruned((64, 64, 1, 1), 4, 0.5))
    assert ("sparse" in kinds(netkiln.compile(model, sparse=option))) == is_sparse


@pytest.mark.parametrize("option", ["4", "0x1", "4x1:2", 0.5])
def test_a_bad_sparse_option_shows_the_good_ones(option):
    with pytest.raises(netkiln.Error, match="auto, off, a block such as 4x1"):
        netkiln.compile(one_operator("Relu", normal(3)), sparse=option)


def test_a_convolution_with_few_filters_keeps_pixels_in_the_vector():
    x = normal(1, 8, 40, 130)
    model = one_operator("Conv", x, normal(1, 8, 5, 5), pads=[2] * 4, strides=[1, 2])
    program = netkiln.compile(model)
    assert "planar" in kinds(program)
    assert_close(program.run({"x": x}), run_onnxruntime(model, {"x": x}), 1e-5)


def test_bfloat16_is_used_where_the_processor_has_it_and_verify_shows_its_error():
    model, _ = between_relus((1, 70, 9, 9), normal(50, 70, 3, 3), strides=[2, 2], pads=[1] * 4)
    report = netkiln.compile(model, precision="bf16").report
    result = netkiln.verify(model, precision="bf16")
    has_it = "avx512_bf16" in cpu_features()
    assert report["precision"] == ("bf16" if has_it else "f32")
    assert result.ok
    assert (result.rows[-1].error > 1e-4) == has_it


@pytest.mark.parametrize("depth", [25_088, "k"])
def test_a_deep_product_of_like_terms_keeps_the_contract(depth):
    feed = {"x": np.full((3, 25_088), 0.1, np.float32), "w": np.full((25_088, 20), 0.7, np.float32)}
    model = make_model([node("MatMul", ["x", "w"], ["y"])], {"x": [3, depth], "w": [depth, 20]})
    np.testing.assert_allclose(netkiln.compile(model).run(feed)["y"], 0.07 * 25_088, rtol=3e-5)


@pytest.mark.parametrize(
    ("x", "w", "attributes", "kind"),
    [
        ((1, 4001, 14, 14), (16, 4001, 3, 3), {}, "winograd"),
        ((1, 1501, 7, 9), (33, 1501, 5, 3), {"strides": [2, 2]}, "conv"),
        ((1, 3, 18_100), (32, 3, 9001), {"dilations": [2]}, "conv"),
        ((1, 300, 12, 72), (2, 300, 9, 9), {}, "planar"),
        ((1, 16, 30_003), (16, 1, 30_001), {"group": 16}, "conv"),
    ],
)
def test_a_deep_convolution_of_like_terms_keeps_the_contract(x, w, attributes, kind):
    x, w = np.full(x, 0.1, np.float32), np.full(w, 0.7, np.float32)
    program = netkiln.compile(one_operator("Conv", x, w, **attributes), threads=2)
    assert kind in kinds(program)
    for value in np.float32([0.1, 0.37, 0.9]):
        y = program(np.full_like(x, value))
        np.testing.assert_allclose(y, 0.7 * value * w[0].size, rtol=5e-5)


def test_a_float16_model_runs_in_the_float32_kernels():
    x, w = (normal(*shape).astype(np.float16) for shape in [(1, 32, 16, 16), (32, 32, 3, 3)])
    nodes = [node("Conv", ["x", "w"], ["a"]), node("Relu", ["a"], ["y"])]
    model = make_model(nodes, {"x": x}, weights={"w": w})
    program = netkiln.compile(model)
    assert "winograd" in kinds(program)
    assert_close(program.run({"x": x}), run_onnxruntime(model, {"x": x}), 2e-3)
