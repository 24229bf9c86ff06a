"""Chains of kernels that run a band of lines at a time."""

import subprocess

import numpy as np
import pytest

import netkiln
from netkiln.targets.cpu.isa import runnable
from tests.onnx_models import assert_close, make_model, node, normal, one_operator, run_onnxruntime

ISAS = runnable()


def kinds(program):
    return [row["kind"].split()[0] for row in program.report["layers"]]


def inverted_residual(shape, size=3, stride=1, dilation=1, pads=(1, 1, 1, 1), also=()):
    window = {"strides": [stride] * 2, "dilations": [dilation] * 2, "pads": pads}
    nodes = [
        node("Conv", ["x", "expand", "bias"], ["a"]),
        node("Relu", ["a"], ["b"]),
        node("Conv", ["b", "depthwise", "bias"], ["c"], group=72, **window),
        node("Relu", ["c"], ["d"]),
        node("Conv", ["d", "project"], ["y"]),
    ]
    sizes = {"expand": (72, 18, 1, 1), "depthwise": (72, 1, size, size), "project": (18, 72, 1, 1)}
    weights = {name: normal(*x) for name, x in (sizes | {"bias": (72,)}).items()}
    return make_model(nodes, {"x": shape}, ("y", *also), weights)


@pytest.mark.parametrize(
    ("window", "isa", "threads"),
    [
        ({}, "native", 1),
        ({"stride": 2, "pads": (0, 0, 1, 1)}, ISAS[1 % len(ISAS)], 2),
        ({"size": 5, "dilation": 2, "pads": (9, 0, 11, 4)}, "native", 3),
        ({"size": 2, "stride": 3, "pads": (0, 0, 0, 0)}, "native", 2),
    ],
)
def test_a_depthwise_convolution_joins_its_neighbours(window, isa, threads):
    feed = {"x": normal(2, 18, 131, 37)}
    model = inverted_residual(feed["x"].shape, **window)
    program = netkiln.compile(model, isa=isa, threads=threads)
    assert any(kind.startswith("conv+depthwise") for kind in kinds(program))
    assert_close(program.run(feed), run_onnxruntime(model, feed))


def test_a_chain_takes_every_size():
    model = inverted_residual(("n", 18, "h", "w"))
    program = netkiln.compile(model, threads=2)
    assert "conv+depthwise+conv" in kinds(program)
    for shape in [(1, 18, 1, 1), (3, 18, 2, 150), (1, 18, 77, 13)]:
        feed = {"x": normal(*shape)}
        assert_close(program.run(feed), run_onnxruntime(model, feed))


def test_a_tensor_with_another_reader_is_stored_whole():
    feed = {"x": normal(1, 18, 131, 37)}
    model = inverted_residual(feed["x"].shape, also=["b"])
    assert_close(netkiln.compile(model).run(feed), run_onnxruntime(model, feed))


def test_a_padded_tensor_that_is_also_copied_is_stored_whole():
    nodes = [
        node("Conv", ["x", "expand"], ["a"]),
        node("Concat", ["a", "x"], ["joined"], axis=1),
        node("Conv", ["joined", "mix"], ["b"]),
        node("Conv", ["a", "depthwise"], ["c"], group=72, pads=[1] * 4),
        node("Add", ["b", "c"], ["y"]),
    ]
    sizes = {"expand": (72, 18, 1, 1), "mix": (72, 90, 1, 1), "depthwise": (72, 1, 3, 3)}
    feed = {"x": normal(1, 18, 131, 37)}
    model = make_model(nodes, feed, weights={name: normal(*x) for name, x in sizes.items()})
    assert_close(netkiln.compile(model).run(feed), run_onnxruntime(model, feed))


@pytest.mark.parametrize(("pool", "rank"), [("MaxPool", 2), ("AveragePool", 2), ("MaxPool", 3)])
def test_a_convolution_joins_its_pool_and_stays_in_bounds(pool, rank, tmp_path):
    window = {"kernel_shape": [3] * rank, "strides": [2] * rank, "pads": [1] * 2 * rank}
    nodes = [node("Conv", ["x", "w"], ["a"]), node(pool, ["a"], ["y"], **window)]
    feed = {"x": normal(1, 3, *{2: (140, 45), 3: (70, 10, 11)}[rank])}
    model = make_model(nodes, feed, weights={"w": normal(37, 3, *[3] * rank)})
    program = netkiln.compile(model, threads=2)
    assert "conv+pool" in kinds(program)
    assert_close(program.run(feed), run_onnxruntime(model, feed))
    program.save(tmp_path / "build")
    command = ["make", "-C", tmp_path / "build", "check", "CFLAGS=-O1 -fsanitize=address"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def test_a_max_pool_passes_nan_on():
    x = normal(1, 19, 6, 6)
    x[0, 3, 0, 0] = x[0, 18, 3, 3] = np.nan
    pool = one_operator("MaxPool", x, kernel_shape=[2, 2], strides=[2, 2])
    np.testing.assert_array_equal(
        netkiln.compile(pool)(x), x.reshape(1, 19, 3, 2, 3, 2).max((3, 5))
    )


@pytest.mark.parametrize(("batch", "length"), [(2, 150), (1, 4100), ("n", "t")])
def test_a_softmax_between_products_is_one_kernel(batch, length):
    nodes = [
        node("MatMul", ["q", "k"], ["a"]),
        node("Mul", ["a", "mask"], ["b"]),
        node("Softmax", ["b"], ["c"]),
        node("MatMul", ["c", "v"], ["d"]),
        node("Transpose", ["d"], ["y"], perm=[0, 2, 1, 3]),
    ]

    def shapes(n, t):
        return {"q": (n, 3, t, 20), "k": (n, 3, 20, t), "v": (n, 3, t, 24), "mask": (n, 1, 1, t)}

    model = make_model(nodes, shapes(batch, length))
    program = netkiln.compile(model, threads=2)
    assert "matmul+softmax+matmul" in kinds(program)
    for n, t in [(2, 150), (1, 1), (3, 49)] if length == "t" else [(batch, length)]:
        feed = {name: normal(*shape) for name, shape in shapes(n, t).items()}
        assert_close(program.run(feed), run_onnxruntime(model, feed))
