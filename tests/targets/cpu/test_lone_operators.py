"""The kernels for pools, resampling, rows, rankings and other operators without weights.

Sizes are drawn large enough to reach those kernels. ONNX Runtime judges ordinary data. It has no
one rule for NaN, and overflows in float32, so the NumPy reference judges hard data.
"""

import random

import numpy as np
import pytest
from onnx import TensorProto

import netkiln
from netkiln import reference
from netkiln.targets.cpu.isa import runnable
from tests.onnx_models import assert_close, make_model, node, normal, run_onnxruntime, side_by_side
from tests.targets.cpu.test_export import make, saved
from tests.targets.cpu.test_toolchains import WARNINGS
from tests.targets.cpu.toolchains import ARM

HARD_VALUES = (np.nan, np.inf, -np.inf, 9.97e36, -1e9, 1e-42, -0.0)


class Cases:
    """Small models, which become one. With `is_open`, the axes of a drawn size are left open."""

    def __init__(self, family, seed, is_open=False):
        self.rng, self.is_open = random.Random(seed), is_open
        self.models, self.feed = [], {}
        family(self)
        self.model = side_by_side(self.models)

    def add(self, op_type, inputs, *constants, outputs="y", after=(), **attributes):
        """An input is an array or a shape, in which a `range` is a size to draw."""
        number, declared = len(self.models), {}
        for i, given in enumerate(inputs):
            if isinstance(given, np.ndarray):
                x = declared[f"x{i}"] = given
            else:
                sizes = [self.rng.choice(n) if isinstance(n, range) else n for n in given]
                x = normal(*sizes, seed=i)
                names = [
                    f"n{number}_{i}_{k}" if isinstance(n, range) else n for k, n in enumerate(given)
                ]
                declared[f"x{i}"] = (x.dtype, names) if self.is_open else x
            self.feed[f"{number}/x{i}"] = x
        names = ["" if x is None else f"c{i}" for i, x in enumerate(constants)]
        weights = {name: x for name, x in zip(names, constants, strict=True) if name}
        nodes = [node(op_type, [*declared, *names], list(outputs), **attributes), *after]
        self.models.append(make_model(nodes, declared, nodes[-1].output, weights))

    def spoiled(self, value):
        rng, feed = np.random.default_rng(0), {name: x.copy() for name, x in self.feed.items()}
        for x in feed.values():
            if x.dtype.kind == "f" and x.size:
                x.flat[rng.choice(x.size, 3)] = value
        return feed

    def changed(self, change):
        return {k: change(x) if x.dtype.kind == "f" else x for k, x in self.feed.items()}


def images(cases):
    rng, image = cases.rng, (2, 3, range(9, 20), range(66, 90))
    for op_type, stride in (
        ("MaxPool", 1),
        ("MaxPool", rng.randint(2, 5)),
        ("AveragePool", rng.randint(1, 5)),
    ):
        size = [rng.randint(2, 4) for _ in range(2)]
        cases.add(
            op_type,
            [image],
            kernel_shape=size,
            pads=[rng.randrange(n) for n in size * 2],
            strides=[rng.randint(1, 3), stride],
            dilations=[rng.randint(1, 2), rng.randint(1, 2)],
            ceil_mode=rng.randint(0, 1),
        )
    pads = np.int64([0, 0, rng.randint(0, 3), rng.randint(1, 3), 0, 0, 2, rng.randint(0, 3)])
    cases.add("Pad", [image], pads, mode=rng.choice(["reflect", "edge", "wrap"]))
    for mode, scales in (("nearest", [1.5, 2.5]), ("linear", [2, 2]), ("linear", [0.5, 0.5])):
        cases.add("Resize", [image], None, np.float32([1, 1, *scales]), mode=mode)
    cases.add("DepthToSpace", [(1, 16, 9, range(17, 40))], blocksize=rng.choice([2, 4]), mode="CRD")
    cases.add("InstanceNormalization", [image], normal(3), normal(3, seed=1))


def rows(cases):
    rng, matrix = cases.rng, (range(33, 40), range(260, 330))
    for op_type in ("Softmax", "LogSoftmax", "ArgMax", "ReduceMax"):
        for axis in (0, 1):
            if op_type == "ReduceMax":
                cases.add(op_type, [matrix], np.int64([axis]))
            else:
                cases.add(op_type, [matrix], axis=axis)
    cases.add("LogSoftmax", [(range(2, 40), range(1, 20))])
    cases.add("Hardmax", [(range(2, 40), range(16, 64))])
    cases.add("CumSum", [(range(33, 40), range(1030, 1100))], np.int64(0))
    for axis, exclusive in enumerate(rng.sample([0, 1], 2)):
        cases.add("CumSum", [matrix], np.int64(axis), exclusive=exclusive, reverse=1)
    cases.add("ArgMin", [matrix], axis=1, select_last_index=1)
    cases.add("ReduceSum", [(range(33, 40), range(1030, 1100))], np.int64([0]))
    left, right = (
        np.float64(normal(*x)) for x in ((2, rng.randint(1, 20), 37), (37, rng.randint(2, 30)))
    )
    cases.add("MatMul", [left, right])


def selections(cases):
    """Some results go straight into a concatenation, where their rows are not dense."""
    rng, matrix = cases.rng, (5, range(500, 700))
    joined = [node("Neg", ["y"], ["n"]), node("Concat", ["n", "y"], ["z"], axis=1)]
    for axis, k in ((1, rng.randint(16, 200)), (0, 16)):
        shape, largest = matrix if axis else (range(16, 40), 3), rng.randint(0, 1)
        cases.add(
            "TopK", [shape], np.int64([k]), outputs="vy", after=joined, axis=axis, largest=largest
        )
    cases.add("Cast", [matrix], after=joined, to=TensorProto.FLOAT16)
    cases.add("Cast", [np.float16(normal(3, 701))], after=joined, to=TensorProto.FLOAT)
    count, numbers = rng.randint(100, 200), np.random.default_rng(0)
    for dtype, side in (("i1", 100), ("u1", 67), ("u2", rng.randint(32, 99)), ("u4", 21)):
        every_value = numbers.integers(0, 1 << 32, (2, side, 37)).astype(dtype)
        cases.add("Transpose", [every_value], perm=[0, 2, 1])
    # Rows of 68 bytes, of which the transpose's start at odd addresses.
    beside = [node("ReduceMax", ["y", "last"], ["n"]), node("Concat", ["n", "y"], ["z"], axis=1)]
    beside.insert(0, node("Constant", [], ["last"], value_ints=[1]))
    cases.add("Transpose", [numbers.integers(0, 256, (67, 37), np.uint8)], after=beside)
    low = numbers.uniform(0, 6, (2, count, 2))
    boxes = np.float32(np.dstack([low, low + numbers.uniform(-3, 3, low.shape)]))
    limits = np.int64([rng.choice([7, 1000])]), np.float32([0.3]), np.float32([-1])
    cases.add("NonMaxSuppression", [boxes, normal(2, 3, count)], *limits)
    rois = np.float32([[1, 0, 2, 11, 8], [0, 3, 3, 4, 4], [0, 9, 5, 30, 20]])
    cases.add("MaxRoiPool", [(2, 3, range(9, 12), range(12, 15))], rois, pooled_shape=[3, 4])


def determinants(cases):
    n = cases.rng.randint(25, 45)
    cases.add("Det", [normal(3, n, n) / 50 + np.eye(n, dtype=np.float32)[::-1]])


def empty_inputs(cases):
    cases.add("MaxPool", [(0, 3, 9, 70)], kernel_shape=[3, 3], pads=[1] * 4)
    cases.add("Resize", [(0, 3, 9, 70)], None, np.float32([1, 1, 1.5, 1.5]), mode="linear")
    cases.add("Pad", [(0, 70)], np.int64([0, 2, 0, 2]), mode="reflect")
    for shape in ((0, 40), (40, 0)):
        cases.add("LogSoftmax", [shape])
        cases.add("CumSum", [shape], np.int64(0), exclusive=1, reverse=1)
        cases.add("MatMul", [np.zeros(shape), np.ones((shape[1], 9))])
        cases.add("Transpose", [np.zeros((*shape, 70), np.int8)])
    cases.add("ArgMax", [(0, 40)], axis=1)
    cases.add("TopK", [(0, 40)], np.int64([20]), outputs="vy")
    cases.add("NonMaxSuppression", [(1, 0, 4), (1, 2, 0)], np.int64([5]))


FAMILIES = {
    images: {"pool planar", "normalize"},
    rows: {"softmax", "log_softmax"},
    selections: {"topk sorted", "suppress", "transpose"},
}


def check(cases, **options):
    program, graph = netkiln.compile(cases.model, **options), netkiln.read(cases.model)
    assert_close(program.run(cases.feed), run_onnxruntime(cases.model, cases.feed))
    tied, tiny = cases.changed(np.round), cases.changed(lambda x: x * 2.0**-100)
    for feed in (tied, tiny, *map(cases.spoiled, HARD_VALUES)):
        assert_close(program.run(feed), reference.run(graph, feed))
    return {row["kind"] for row in program.report["layers"]}


pytestmark = pytest.mark.filterwarnings("ignore:overflow encountered in cast")


@pytest.mark.parametrize("family", FAMILIES)
def test_ordinary_and_hard_data_give_the_right_results(family):
    assert check(Cases(family, 0), threads=1) >= FAMILIES[family]


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("isa", runnable())
@pytest.mark.parametrize("is_open", [False, True])
def test_each_instruction_set_takes_fixed_and_open_sizes(family, isa, is_open):
    check(Cases(family, f"{isa} {is_open}", is_open), isa=isa, threads=2)


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize(("isa", "tools"), [("neon", ARM), ("native", ["CC=clang"])])
def test_other_toolchains_pass_the_check(family, isa, tools, tmp_path):
    folder = saved(Cases(family, isa).model, tmp_path / "build", isa=isa, threads=1)
    assert "largest error" in make(folder, "check", WARNINGS, *tools)


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
def test_the_sanitisers_find_nothing(family, tmp_path):
    folder = saved(Cases(family, 0).model, tmp_path / "build", threads=2)
    flags = "CFLAGS=-O1 -fsanitize=address,undefined -fno-sanitize-recover"
    assert "largest error" in make(folder, "check", flags)


@pytest.mark.slow
@pytest.mark.parametrize("family", [determinants, empty_inputs])
def test_large_determinants_and_empty_inputs_equal_onnx_runtime(family):
    cases = Cases(family, 0)
    actual = netkiln.compile(cases.model).run(cases.feed)
    assert_close(actual, run_onnxruntime(cases.model, cases.feed))
