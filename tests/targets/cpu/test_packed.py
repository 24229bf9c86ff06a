"""Weights of 2 to 16 bits, which stay packed."""

import platform
import subprocess
from functools import partial

import ml_dtypes
import numpy as np
import pytest
from onnx import numpy_helper
from onnx.helper import make_node as node

import netkiln
from netkiln import passes, reference
from netkiln.ir import Graph
from netkiln.ir.errors import InputError
from netkiln.ops import MatMul, build
from netkiln.ops.quantized import unscaled
from netkiln.passes import split_products
from netkiln.targets.cpu import machine
from netkiln.targets.cpu.isa import INSTRUCTION_SETS, runnable
from netkiln.targets.cpu.kernels import selection
from netkiln.verification import conditioning
from tests.onnx_models import (
    assert_close,
    assert_close_to_largest,
    make_model,
    normal,
    one_operator,
    run_onnxruntime,
    side_by_side,
)
from tests.targets.cpu.lowering import lowered
from tests.targets.cpu.toolchains import ARM

MICROSOFT = {"domain": "com.microsoft"}
ISAS = [runnable()[0], *(pytest.param(x, marks=pytest.mark.slow) for x in runnable()[1:])]


def n_bits(depth, columns, bits=4, block=32, zeros=None, level=0, rows="rows", seed=0):
    """A MatMulNBits, and its weights as `[depth, columns]` by the operator's specification."""
    rng, blocks = np.random.default_rng([seed, depth, columns]), -(-depth // block)

    def packed(levels):
        levels = np.pad(levels, [(0, 0), (0, -levels.shape[1] % (8 // bits))])
        fields = levels.reshape(columns, -1, 8 // bits) << np.arange(0, 8, bits)
        return fields.sum(-1).astype(np.uint8)

    levels, points = (rng.integers(0, 1 << bits, (columns, n)) for n in (blocks * block, blocks))
    scales = normal(columns, blocks, seed=seed) / np.float32(1 << bits)
    weights = {"w": packed(levels).reshape(columns, blocks, -1), "scales": scales}
    if zeros is None:
        points = np.full_like(points, 1 << bits - 1)
    elif zeros == "packed":
        weights["zeros"] = packed(points)
    else:
        weights["zeros"] = points = (points + rng.random(points.shape)).astype(np.float32)
    sizes = {"K": depth, "N": columns, "bits": bits, "block_size": block, "accuracy_level": level}
    product = node("MatMulNBits", ["x", *weights], ["y"], **sizes, **MICROSOFT)
    w = np.float32(levels - points.repeat(block, 1)) * scales.repeat(block, 1)
    return make_model([product], {"x": (rows, depth)}, weights=weights), w[:, :depth].T


def blocked(depth, columns, dtype, block):
    """The same with DequantizeLinear."""
    rng, limits = np.random.default_rng(depth), ml_dtypes.iinfo(dtype)
    shapes = ((depth, columns), (-(-depth // block), columns))
    levels, points = (rng.integers(limits.min, limits.max + 1, shape) for shape in shapes)
    scales = normal(*points.shape).astype(np.float16).astype(np.float32)
    nodes = [
        node("DequantizeLinear", ["levels", "scales", "zeros"], ["w"], axis=0, block_size=block),
        node("MatMul", ["x", "w"], ["y"]),
    ]
    weights = {"levels": levels.astype(dtype), "scales": scales, "zeros": points.astype(dtype)}
    w = np.float32(levels - points.repeat(block, 0)[:depth]) * scales.repeat(block, 0)[:depth]
    return make_model(nodes, {"x": ("rows", depth)}, weights=weights, opset=23), w


def widened(depth, columns, dtype):
    """A float32 product whose weights were once of `dtype`."""
    w = normal(depth, columns).astype(dtype).astype(np.float32)
    product = node("MatMul", ["x", "w"], ["y"])
    return make_model([product], {"x": ("rows", depth)}, weights={"w": w}), w


def together(cases):
    for model, _ in cases:
        del model.opset_import[:]
        model.opset_import.add(domain="", version=23)
        model.opset_import.add(domain="com.microsoft", version=1)
    return side_by_side([model for model, _ in cases]), [w for _, w in cases]


def kinds(program):
    return [row["kind"] for row in program.report["layers"]]


def assert_products(run, feed, weights):
    """Each row is judged by its own typical size."""
    for y, x, w in zip(run(feed).values(), feed.values(), weights, strict=True):
        with np.errstate(all="ignore"):
            expected = (x.astype(np.float64) @ w).astype(np.float32)
        for got, want in zip(y, expected, strict=True):
            assert_close(got, want)


def with_hard_rows(x):
    x[1, 3], x[2, -1], x[4, :2] = np.nan, np.inf, (np.inf, -np.inf)
    x[5], x[6], x[7] = 0, x[6] * 1e-36, x[7] * 1e33
    return x


def whole_steps(rows, depth):
    """Rows that int8 holds exactly: every 16 terms reach 127 steps, of a size of the row's own."""
    x = np.random.default_rng(rows).integers(-127, 128, (rows, depth))
    x[:, ::16], x[0] = -127, 127
    return np.float32(x * 2.0 ** (np.arange(rows) % 9 - 8)[:, None])


def float_cases():
    return together([
        n_bits(104, 37),
        n_bits(80, 19, bits=2, block=16, zeros="packed"),
        n_bits(2500, 9, bits=8, block=512, zeros="float"),
        blocked(72, 21, ml_dtypes.int4, 24),
        widened(130, 131, np.float16),
        widened(134, 125, ml_dtypes.bfloat16),
    ])  # fmt: skip


def int8_cases():
    return together([
        n_bits(104, 37, level=4),
        n_bits(80, 19, bits=2, block=16, zeros="packed", level=4),
        n_bits(4700, 9, bits=8, block=128, zeros="packed", level=4),
    ])  # fmt: skip


@pytest.mark.parametrize("isa", ISAS)
def test_packed_products_keep_the_float32_contract(isa):
    model, weights = float_cases()
    program = netkiln.compile(model, isa=isa, threads=2)
    names = ["4-bit", "2-bit", "8-bit", "4-bit", "float16", "bfloat16"]
    assert [kind.split()[-1] for kind in kinds(program)] == names
    assert (program.report["precision"], program.report["tolerance"]) == ("f32", 1e-4)
    for rows in (1, 3, 5, 157):
        feed = {f"{i}/x": normal(rows, len(w)) for i, w in enumerate(weights)}
        feed = {k: with_hard_rows(x) if rows > 8 else x for k, x in feed.items()}
        assert_products(program.run, feed, weights)
    assert_products(partial(reference.run, lowered(netkiln.read(model), isa=isa)), feed, weights)


@pytest.mark.parametrize("isa", ISAS)
def test_int8_products_are_exact_where_int8_holds_the_rows(isa):
    model, weights = int8_cases()
    program = netkiln.compile(model, isa=isa, threads=2)
    assert sum(kind.endswith("by int8") for kind in kinds(program)) == len(weights)
    assert (program.report["precision"], program.report["tolerance"]) == ("int8", 2e-2)
    for rows in (1, 3, 47):
        feed = {f"{i}/x": whole_steps(rows, len(w)) for i, w in enumerate(weights)}
        feed = {k: with_hard_rows(x) if rows > 8 else x for k, x in feed.items()}
        assert_products(program.run, feed, weights)
    assert_products(partial(reference.run, lowered(netkiln.read(model), isa=isa)), feed, weights)


def test_int8_rows_are_as_near_as_onnxruntimes_and_verify():
    model, w = n_bits(256, 40, level=4, rows=9)
    x = normal(9, 256) * np.where(np.arange(256) == 7, 50, 1).astype(np.float32)
    ours, theirs = netkiln.compile(model)(x), run_onnxruntime(model, {"x": x})["y"]
    assert 0 < np.std(ours - x @ w) <= 1.1 * np.std(theirs - x @ w)
    assert netkiln.verify(model, feed={"x": x}).ok


def test_a_float16_model_with_int8_rows_verifies():
    model, _ = n_bits(256, 40, level=4, rows=9)
    scales, x = model.graph.initializer[1], np.float16(normal(9, 256))
    scales.CopyFrom(numpy_helper.from_array(np.float16(numpy_helper.to_array(scales)), "scales"))
    model.graph.input[0].type.tensor_type.elem_type = scales.data_type
    assert_close_to_largest(
        netkiln.compile(model).run({"x": x}), run_onnxruntime(model, {"x": x}), 2e-2
    )
    assert netkiln.verify(model).ok


def test_the_margins_allow_for_small_values_that_an_outlier_clears():
    """Rounding takes each of them down, so that their errors add up where noise would cancel."""
    model, _ = n_bits(2048, 4, level=4, rows=1)
    weights, scales = model.graph.initializer
    weights.raw_data, scales.raw_data = b"\xff" * 4096, np.ones(256, np.float32).tobytes()
    x = np.float32(np.tile([127, -127, *[0.49] * 30], (1, 64)))
    (margin,) = conditioning.margins(netkiln.read(model), {"x": x}, "int8").values()
    assert (margin >= 3 * 7 * x.sum()).all()


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(12))
def test_random_packed_products_with_fixed_rows(seed):
    rng, cases = np.random.default_rng(seed), []
    for _ in range(4):
        depth, columns, rows = (int(rng.integers(1, most)) for most in (900, 70, 30))
        bits, block, level = (int(rng.choice(x)) for x in ([2, 4, 8], [16, 32, 128], [0, 4]))
        zeros = rng.choice([None, "packed", "float"])
        cases.append(n_bits(depth * 4, columns, bits, block, zeros, level, rows, seed))
    model, weights = together(cases)
    program = netkiln.compile(model)
    feed = {name: whole_steps(*x.shape) for name, x in program.inputs.items()}
    assert_products(program.run, feed, weights)


@pytest.mark.parametrize("bits", [2, 4, 8])
def test_the_reference_unpacks_large_weights_in_parts(bits, monkeypatch):
    monkeypatch.setattr(split_products, "_PART", 300_000)
    model, w = n_bits(608, 1001, bits, zeros="packed", rows=3)
    graph, feed = netkiln.read(model), {"x": normal(3, 608)}
    parts = split_products.split_products(graph)
    assert sum(x.op == MatMul() for x in parts.nodes) == 3
    for form in (graph, parts):
        assert_close(reference.run(form, feed)["y"], np.float32(np.float64(feed["x"]) @ w), 1e-6)


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_the_reference_unpacks_only_the_rows_that_it_looks_up(dtype, monkeypatch):
    monkeypatch.setattr(split_products, "_PART", 1000)
    rng, how = np.random.default_rng(0), {"block_size": 32, **MICROSOFT}
    levels, zeros = (rng.integers(0, 256, (101, n), np.uint8) for n in (32, 1))
    weights = {"w": levels, "scales": normal(101, 2).astype(dtype), "zeros": zeros}
    lookup = node("GatherBlockQuantized", ["w", "i", "scales", "zeros"], ["y"], **how)
    model = make_model([lookup], {"i": (np.int64, ("batch", 3))}, weights=weights)
    graph = split_products.split_products(netkiln.read(model))
    feed = {"i": np.int64([[0, 100, -1], [17, -101, 40]])}
    trace = list(reference.trace(graph, feed))
    assert max(y.size for _, y in trace) == levels.size
    assert_close(reference.run(graph, feed), run_onnxruntime(model, feed), 1e-3)


@pytest.mark.parametrize("dtype", [np.int8, np.uint8])
def test_bytes_with_a_scale_for_each_channel_stay_bytes(dtype, monkeypatch, tmp_path):
    monkeypatch.setattr(passes.levels, "_STAYS_QUANTIZED", 1000)
    monkeypatch.setattr(split_products, "_PART", 5000)
    rng, limits, weights = np.random.default_rng(0), np.iinfo(dtype), {}
    for name, shape, count in (("table", (21, 256), 21), ("w", (256, 96), 96), ("v", (64, 96), 64)):
        levels, zeros = (rng.integers(limits.min, limits.max + 1, n, dtype) for n in (shape, count))
        zeros *= dtype == np.uint8
        weights |= {f"{name}0": levels, f"{name}1": normal(count) / 100, f"{name}2": zeros}
    nodes = [
        node("DequantizeLinear", [f"{name}{i}" for i in range(3)], [name], axis=axis)
        for name, axis in (("table", 0), ("w", 1), ("v", 0))
    ]
    nodes += [
        node("Gather", ["table", "i"], ["x"]),
        node("MatMul", ["x", "w"], ["y"]),
        node("Gemm", ["y", "v"], ["z"], transB=1),
    ]
    model = make_model(nodes, {"i": (np.int64, ("rows",))}, ["x", "y", "z"], weights)
    program, feed = netkiln.compile(model), {"i": np.int64([3, 20, 0, -1, -21, 7, 7])}
    assert program.report["weight_bytes"] < 1.3 * model.ByteSize()
    assert_close(program.run(feed), run_onnxruntime(model, feed))
    assert netkiln.verify(model, feed=feed).ok
    program.save(tmp_path / "build")


def convolution(shape, size, dtype=np.float16, filters=531, **attributes):
    """A float32 convolution whose weights were once of `dtype`."""
    w = normal(filters, shape[1], *size).astype(dtype).astype(np.float32)
    return one_operator("Conv", normal(*shape), w, normal(filters), **attributes)


@pytest.mark.parametrize("isa", ISAS)
def test_convolutions_of_a_few_pixels_keep_their_weights_in_16_bits(isa):
    model = side_by_side([
        convolution((1, 96, 2, 2), (3, 3), pads=[1, 1, 1, 1]),
        convolution((1, 288, 3, 7), (2, 3), strides=[2, 1], dilations=[1, 2], filters=77),
        convolution((2, 2080, 3), (1,), ml_dtypes.bfloat16, strides=[2]),
        convolution((1, 64, 1, 1), (1, 1)),
        convolution((1, 64, 3, 3), (1, 1)),
    ])  # fmt: skip
    program = netkiln.compile(model, isa=isa, threads=2)
    assert sum(kind.endswith("float16") for kind in kinds(program)) == 4
    feed = {name: normal(*x.shape) for name, x in program.inputs.items()}
    feed["1/x"][0, 5, 0, 0], feed["1/x"][0, 7, 2, 1], feed["2/x"][1, 9, 2] = np.inf, np.nan, np.nan
    expected = run_onnxruntime(model, feed)
    assert_close(program.run(feed), expected)
    assert_close(reference.run(lowered(netkiln.read(model), isa=isa), feed), expected)


def test_a_large_models_weights_at_most_double(monkeypatch):
    """Each of these grows more for Winograd, where that is allowed."""
    w = np.random.default_rng(0).integers(-127, 128, (64, 64, 3, 3), np.int8)
    image, pads = (1, 64, 28, 28), [1, 1, 1, 1]
    floats = convolution(image, (3, 3), filters=64, pads=pads)
    integers = one_operator("ConvInteger", np.ones(image, np.uint8), w, pads=pads)

    def growth(model, stored):
        graph = lowered(netkiln.read(model), isa="avx2")
        return machine.weight_bytes(graph) / stored

    assert growth(floats, 2 * w.size) > 3 and growth(integers, w.size) > 3
    for module in (machine, selection):
        monkeypatch.setattr(module, "LARGE_MODEL", 1000)
    assert growth(floats, 2 * w.size) < 2.1 and growth(integers, w.size) < 2.1


def test_repeated_layers_share_their_code(tmp_path):
    def kernels(layers):
        model, weights = together([n_bits(64, 48, level=4, seed=i) for i in range(layers)])
        (program := netkiln.compile(model, threads=1)).save(folder := tmp_path / str(layers))
        assert_products(program.run, {f"{i}/x": whole_steps(3, 64) for i in range(layers)}, weights)
        return sum(x.read_text().count("(const void *launch") for x in folder.glob("nk_*.c"))

    assert 0 < kernels(2) == kernels(5)


DOT_PRODUCTS = {"avx2": "vpmaddubsw", "avx_vnni": "vpdpbusd", "avx512_vnni": "vpdpbusd"}


@pytest.mark.slow
@pytest.mark.skipif(platform.machine() != "x86_64", reason="the compiler must write x86 code")
@pytest.mark.parametrize("isa", DOT_PRODUCTS)
def test_accuracy_level_4_uses_the_dot_product_instructions(isa, tmp_path):
    for level in (0, 4):
        model, _ = n_bits(64, 48, level=level, rows=1)
        netkiln.compile(model, isa=isa, threads=1).save(folder := tmp_path / str(level))
        flags = [*INSTRUCTION_SETS[isa].flags, "-S", "-o-", "-I.", "nk_plan.c"]
        code = subprocess.check_output(["cc", *flags], cwd=folder, text=True)
        assert (DOT_PRODUCTS[isa] in code) == (level == 4)


def test_a_four_bit_build_is_no_larger_than_its_file():
    model, _ = n_bits(576, 192, zeros="packed", level=4, rows=1)
    assert netkiln.compile(model).report["weight_bytes"] <= 1.05 * model.ByteSize()


def test_a_table_that_a_product_shares_is_stored_once():
    model, w = n_bits(64, 96, rows=2)
    extra = make_model(
        [
            node("Reshape", ["w", "shape"], ["table"]),
            node(
                "GatherBlockQuantized", ["table", "i", "scales"], ["z"], block_size=32, **MICROSOFT
            ),
        ],
        {"i": (np.int64, ("batch", 3))},
        ["z"],
        {"shape": np.int64([96, 32])},
    )
    model.graph.MergeFrom(extra.graph)
    program, picks = netkiln.compile(model), np.int64([[0, 95, -1], [17, -96, 40]])
    assert program.report["weight_bytes"] == 96 * (32 + 2 * 4)
    np.testing.assert_array_equal(program(normal(2, 64), picks)[1], w.T[picks])
    with pytest.raises(InputError, match="out of range"):
        program(normal(2, 64), picks + 1)


def test_float16_weights_take_two_bytes_each():
    w, picks = normal(200, 96).astype(np.float16), np.int64([3, 199, 0, 77, 5])
    nodes = [
        node("Gather", ["w", "i"], ["x"]),
        node("Gemm", ["x", "w"], ["y"], transB=1),
    ]
    program = netkiln.compile(make_model(nodes, {"i": picks}, weights={"w": w}))
    assert program.report["weight_bytes"] < 1.15 * w.nbytes
    assert_close(program(picks), np.float16(np.float64(w[picks]) @ w.T), 1e-3)


def palettes():
    """Palettes of several sizes: one for all, one for each 16 columns, and one for each 3."""
    rng, x, outputs, weights = (
        np.random.default_rng(0),
        build.placeholder("x", "f", ["n", 48]),
        {},
        {},
    )
    for name, groups, entries in (("all", 1, 4), ("wide", 3, 16), ("narrow", 16, 64)):
        picks, table = rng.integers(0, entries, (48, 48), np.uint8), normal(groups, 1, entries)
        w = unscaled(build.constant(picks), build.constant(table))
        outputs[name] = MatMul()(x, build.transpose(w, (1, 0)))
        weights[name] = np.take_along_axis(table[:, 0].repeat(48 // groups, 0), picks, 1).T
    return Graph({"x": x}, outputs), weights


@pytest.mark.parametrize("isa", ISAS)
def test_palettes_are_looked_up_by_the_kernel(isa):
    graph, weights = palettes()
    program = netkiln.compile(graph, isa=isa)
    assert all(kind.endswith("palette") for kind in kinds(program))
    for x in (normal(1, 48), normal(15, 48)):
        expected = {name: x @ w for name, w in weights.items()}
        assert_close(program.run({"x": x}), expected)
        assert_close(reference.run(lowered(graph, isa=isa), {"x": x}), expected)


def elsewhere():
    """Arm under emulation, and the widest layout in this machine's narrower vectors."""
    own = " ".join(INSTRUCTION_SETS[runnable()[0]].flags)
    yield pytest.param("avx512_vnni", [f"MODEL_FLAGS={own}", "CC=clang"], marks=pytest.mark.slow)
    yield from (pytest.param(isa, ARM, marks=pytest.mark.neon) for isa in ("neon", "neon_dot"))


@pytest.mark.parametrize("make", [float_cases, int8_cases, palettes])
@pytest.mark.parametrize(("isa", "settings"), list(elsewhere()))
def test_packed_products_pass_their_check_on_other_processors(make, isa, settings, tmp_path):
    netkiln.compile(make()[0], isa=isa, threads=1).save(tmp_path / "build")
    done = subprocess.run(
        ["make", "-C", tmp_path / "build", "check", *settings], capture_output=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
