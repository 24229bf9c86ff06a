"""The fast kernels on data that their shortcuts do not suit. The oracle is a plain float64 sum."""

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view

import netkiln
from netkiln import reference
from netkiln.targets.cpu.isa import runnable
from netkiln.targets.cpu.kernels import block_sparse, planar_lowering, selection, winograd_tiling
from tests.onnx_models import assert_close, normal, one_operator
from tests.targets.cpu.lowering import lowered
from tests.targets.cpu.test_fast_products import favouring, kinds, pruned

ISAS = runnable()


def convolved(x, w, stride=1, dilation=1, groups=1):
    rank = x.ndim - 2
    spans = [(n - 1) * dilation + 1 for n in w.shape[2:]]
    windows = sliding_window_view(x.astype(np.float64), spans, range(2, x.ndim))
    windows = windows[:, :, *[np.s_[::stride]] * rank, *[np.s_[::dilation]] * rank]
    space, taps = "xyz"[:rank], "uvw"[:rank]
    form = f"nc{space}{taps},fc{taps}->nf{space}"
    parts = zip(np.split(windows, groups, 1), np.split(w.astype(np.float64), groups), strict=True)
    with np.errstate(all="ignore"):
        return np.concatenate([np.einsum(form, *part) for part in parts], 1).astype(np.float32)


def spoiled(shape, seed):
    """Inputs with a few elements that are far from the rest."""
    rng = np.random.default_rng(seed)
    for value in (np.nan, np.inf, -np.inf, 9.97e36, -1e9, 1e6, 2e4):
        x = normal(*shape, seed=seed)
        x.flat[rng.choice(x.size, 3)] = value
        yield x
    yield x * np.float32(1e-30)


@pytest.fixture(params=["transformed", "late", "staged"])
def winograd(request, monkeypatch):
    monkeypatch.setattr(selection, "_MARGIN", np.inf)
    monkeypatch.setattr(planar_lowering, "offers", lambda node, machine: ())
    if request.param != "transformed":
        monkeypatch.setattr(winograd_tiling, "best", winograd_tiling.best.__wrapped__)
        monkeypatch.setattr(winograd_tiling, "_LEAST_STAGED", 1)
        cycles = favouring(request.param, winograd_tiling._cycles)
        monkeypatch.setattr(winograd_tiling, "_cycles", cycles)
    return request.param


@pytest.mark.parametrize(
    ("number", "x", "w", "stride", "dilation"),
    [
        (0, (1, 19, 15, 14), (37, 19, 3, 3), 1, 1),
        (1, (2, 5, 29, 31), (20, 5, 7, 5), 2, 1),
        pytest.param(2, (1, 16, 5, 19, 17), (16, 16, 2, 3, 3), 1, 2, marks=pytest.mark.slow),
        pytest.param(3, (2, 24, 150), (40, 24, 4), 1, 3, marks=pytest.mark.slow),
    ],
)
def test_winograd_keeps_an_outlier_to_the_results_that_see_it(
    winograd, number, x, w, stride, dilation, empty_cache
):
    w, rank = normal(*w) / 8, len(x) - 2
    model = one_operator(
        "Conv", normal(*x), w, strides=[stride] * rank, dilations=[dilation] * rank
    )
    options = {"isa": ISAS[(number + len(winograd)) % len(ISAS)], "threads": 1 + number % 2}
    program = netkiln.compile(model, **options)
    assert "winograd" in kinds(program)
    for data in spoiled(x, number):
        assert_close(program(data), convolved(data, w, stride, dilation))
    meaning = reference.run(lowered(netkiln.read(model), **options), {"x": data})
    assert_close(meaning["y"], convolved(data, w, stride, dilation))


@pytest.mark.parametrize("axis", [1, (2, 3)], ids=["over channels", "over taps"])
def test_winograd_loses_no_digits_to_an_offset_that_cancels(axis):
    w = np.rint(normal(32, 16, 3, 3) * 2)
    w[(slice(None), 0) if axis == 1 else (..., 0, 0)] -= w.sum(axis)
    program = netkiln.compile(one_operator("Conv", normal(1, 16, 18, 18), w))
    assert "winograd" in kinds(program)
    for offset in (2000, 40_000):
        x = np.rint(normal(1, 16, 18, 18) * 2) + np.float32(offset)
        assert_close(program(x), convolved(x, w))


@pytest.mark.parametrize("other", [block_sparse, planar_lowering], ids=["nchw", "nhwc"])
@pytest.mark.parametrize(("size", "stride", "block"), [(1, 1, 4), (3, 1, 8), (3, 2, 16)])
def test_a_skipped_zero_still_meets_nan_and_infinity(other, size, stride, block, monkeypatch):
    monkeypatch.setattr(other, "offers", lambda node, machine: ())
    w, shape = pruned((44, 21, size, size), block, 0.1), (2, 21, 13, 19)
    model = one_operator("Conv", normal(*shape), w, strides=[stride] * 2)
    options = {"sparse": f"{block}x1:0", "isa": ISAS[block // 8 % len(ISAS)]}
    program = netkiln.compile(model, **options)
    assert "sparse" in kinds(program)
    meaning = lowered(netkiln.read(model), **options)
    for x in spoiled(shape, block):
        assert_close(program(x), convolved(x, w, stride))
        assert_close(reference.run(meaning, {"x": x})["y"], convolved(x, w, stride))


@pytest.mark.parametrize(
    ("kind", "w", "groups", "options"),
    [
        ("conv", (24, 32, 1, 1), 1, {}),
        ("winograd", (32, 32, 3, 3), 1, {}),
        ("depthwise", (32, 1, 3, 3), 32, {}),
        ("sparse", (40, 32, 3, 3), 1, {"sparse": "8x1:0"}),
    ],
)
def test_denormal_weights_keep_their_values(kind, w, groups, options):
    """Some filters are tiny throughout, and in the others one tap is."""
    w = normal(*w) / 16
    w[::4] *= np.float32(1e-39)
    w[:, 0, 0, 0] = 3e-41
    x = normal(1, 32, 16, 16)
    program = netkiln.compile(one_operator("Conv", x, w, group=groups), **options)
    assert kind in kinds(program)
    filled, infinite = x.copy(), x.copy()
    filled[0, 0, 0, 0], infinite[0, 0, 0, 0] = 3e38, np.inf
    for data in (x * np.float32(1e12), x * np.float32(1e30), filled, infinite):
        got, expected = program(data), convolved(data, w, groups=groups)
        for tiny in (True, False):
            filters = (np.arange(len(w)) % 4 == 0) == tiny
            assert_close(got[:, filters], expected[:, filters])


@pytest.mark.parametrize(("operator", "shape"), [("MatMul", (8, 1)), ("Mul", (8,))])
def test_denormal_factors_keep_their_values(operator, shape):
    x, w = normal(3, 8) * np.float32(1e30), normal(*shape) * np.float32(1e-40)
    function = np.matmul if operator == "MatMul" else np.multiply
    expected = function(x.astype(np.float64), w).astype(np.float32)
    assert_close(netkiln.compile(one_operator(operator, x, w))(x), expected)


@pytest.mark.parametrize("isa", ISAS)
def test_a_layer_norm_takes_rows_of_any_size_and_offset(isa):
    x = normal(8, 250)
    x[0], x[1], x[2] = 0.1, 1234567.8, -3e38
    x[3] += 1e4
    x[4, 17], x[5, 0] = 1e37, -9.97e36
    x[6] *= 1e25
    y = netkiln.compile(one_operator("LayerNormalization", x, np.ones(250, "f4")), isa=isa)(x)
    centred = x - x.mean(1, np.float64, keepdims=True)
    expected = centred / np.sqrt(centred.var(1, keepdims=True) + 1e-5)
    for row in range(len(x)):
        assert_close(y[row], expected[row].astype(np.float32))
