"""One small model for each way in which a result can go wrong on hard data, on every target.

The expected values are the operators' formulas in float64.
"""

import ml_dtypes
import numpy as np
import pytest
from onnx import TensorProto

from tests.numerics import formulas
from tests.onnx_models import assert_close, make_model, node, normal, side_by_side

INF, NAN, FILL = np.inf, np.nan, 9.97e36
CASES = {}


def case(function):
    CASES[function.__name__] = function
    return function


def f32(*values):
    return np.array(values, np.float32)


def chain(x, *steps, shape=None):
    """Each step is an operator, its constant operands and perhaps its attributes.

    The operand "x" is the input again. Python floats take the type of `x`.
    """
    nodes, weights, last = [], {}, "x"
    for i, (kind, *operands) in enumerate(steps):
        attributes = operands.pop() if operands and isinstance(operands[-1], dict) else {}
        names = [c if isinstance(c, str) else f"c{i}.{k}" for k, c in enumerate(operands)]
        for name, c in zip(names, operands, strict=True):
            if not isinstance(c, str):
                weights[name] = np.asarray(c, x.dtype if isinstance(c, float) else None)
        nodes.append(node(kind, [last, *names], [last := f"t{i}"], **attributes))
    return make_model(nodes, {"x": (x.dtype, shape or x.shape)}, [last], weights), x


def hard_rows():
    x = normal(6, 250)
    x[:2] = [[1234.567], [-40000.7]]
    x[2] += 40000
    x[3, 7], x[4] = FILL, FILL
    return x


@case
def guard_after_a_cancellation():
    x = f32(0, 0.5, 1)
    return chain(x, ["Neg"], ["Add", 1.0], ["Add", 1e-8], ["Log"]), np.log(1.0 - x + f32(1e-8))


@case
def guard_after_a_bias():
    x, w = np.eye(3, dtype=np.float32), -np.eye(3, dtype=np.float32)
    model = chain(x, ["MatMul", w], ["Add", 1.0], ["Add", 1e-8], ["Log"])
    return model, np.log(1.0 - x + f32(1e-8))


@case
def guard_on_quantised_values():
    x, scale, none = f32(0, 0.5, 1), np.float32(2**-4), np.int64([0, 0])
    steps = ["QuantizeLinear", scale], ["DequantizeLinear", scale], ["Neg"], ["Add", 1.0]
    model = chain(x, *steps, ["Add", 1e-8], ["Concat", "t4", {"axis": 0}], ["Pad", none], ["Log"])
    return model, np.log(1.0 - np.tile(x, 2) + f32(1e-8))


@case
def scale_after_an_exact_cancellation():
    x = (100.25 + np.arange(-3, 4) / 2**17).astype(np.float32)
    return chain(x, ["Sub", 100.25], ["Mul", 0.9]), (x - 100.25) * 0.9


@case
def batch_norm_of_a_large_offset():
    x, one = 1013.25 + normal(2, 1, 9) / 100, f32(1)
    model = chain(x, ["BatchNormalization", one, 0 * one, 1013.25 * one, 1e-4 * one])
    return model, (x.astype(float) - 1013.25) / np.sqrt(1.1e-4)


@case
def overflow_between_two_scales():
    return chain(f32(FILL, 1), ["Mul", 100.0], ["Mul", 0.01]), f32(INF, 1)


@case
def adding_zero_to_minus_zero():
    return chain(f32(-0.0, 0), ["Add", 0.0], ["Reciprocal"]), f32(INF, INF)


@case
def subtracting_minus_zero():
    return chain(f32(-0.0, 0), ["Sub", -0.0], ["Reciprocal"]), f32(INF, INF)


@case
def negative_scale_of_a_zero_product():
    x, w = np.zeros((1, 2), np.float32), abs(normal(2, 2))
    return chain(x, ["MatMul", w], ["Mul", -2.0], ["Reciprocal"]), f32([-INF, -INF])


@case
def half_powers():
    return chain(f32(-0.0, -INF, -1, 4), ["Pow", -0.5]), f32(INF, 0, NAN, 0.5)


@case
def negative_power_that_underflows():
    return chain(f32(2e19, 3e19), ["Pow", -2.0]), np.array([2e19, 3e19]) ** -2


def size_arithmetic(*steps):
    return chain(normal(5, 3), ["Shape"], *steps, shape=["rows", "columns"])


@case
def size_that_wraps_in_int32():
    steps = ["Mul", 10**9], ["Cast", {"to": TensorProto.INT32}], ["Div", np.int32(7)]
    return size_arithmetic(*steps), np.int32([(5 * 10**9 - 2**32) / 7, (3 * 10**9 - 2**32) / 7])


@case
def size_that_wraps_in_int64():
    return size_arithmetic(["Mul", 2**62], ["Less", 0]), np.array([False, True])


@case
def size_that_rounds_in_float32():
    casts = (["Cast", {"to": to}] for to in (TensorProto.FLOAT, TensorProto.INT64))
    return size_arithmetic(["Mul", 10**9 + 7], *casts), f32(5e9 + 35, 3e9 + 21).astype(np.int64)


@case
def exp_that_underflows_gradually():
    x = f32(-88, -89, -90, -91)
    return chain(x, ["Exp"], ["Mul", 1e38]), np.exp(x.astype(float)) * 1e38


@case
def sigmoid_that_underflows_gradually():
    x = f32(-88, -90, -92)
    return chain(x, ["Sigmoid"], ["Log"]), x


@case
def thresholded_relu_of_nan():
    return chain(f32(NAN, 1, 2), ["ThresholdedRelu"]), f32(0, 0, 2)


@case
def product_that_overflows_on_its_way():
    return chain(f32(1e30, 1e30, 1e-30), ["ReduceProd"]), f32(1e30)


@case
def mean_of_constant_and_filled_rows():
    x = hard_rows()[[0, 1, 4]]
    return chain(x, ["ReduceMean", [1]], ["Sub", "x"]), np.zeros(x.shape)


@case
def layer_norm_of_constant_offset_and_filled_rows():
    x = hard_rows()
    model = chain(x, ["LayerNormalization", np.ones(250, np.float32)])
    return model, formulas.normalized(x.astype(float), (1,))


@case
def layer_norm_of_rows_that_start_with_an_outlier():
    x = np.zeros((4, 4099), np.float32)
    x[:, :2] = f32([-4.2183638, 0], [3000.7, 0], [-4.2183638, 4], [777.7, -700])
    model = chain(x, ["LayerNormalization", np.ones(4099, np.float32)])
    return model, formulas.normalized(x.astype(float), (1,))


@case
def norm_across_rows_that_start_with_an_outlier():
    x = np.zeros((4099, 3), np.float32)
    x[:2] = f32([3000.7, -4.2183638, 777.7], [0, 4, -700])
    model = chain(x, ["MeanVarianceNormalization", {"axes": [0]}])
    return model, formulas.normalized(x.astype(float), (0,), 1e-18)


@case
def spelled_out_layer_norm():
    x, last = hard_rows()[:2], [1]
    steps = ["ReduceMean", last], ["Neg"], ["Add", "x"], ["Pow", 2.0], ["ReduceMean", last]
    return chain(x, *steps, ["Add", 1e-5], ["Pow", -0.5], ["Mul", "t2"]), np.zeros(x.shape)


@case
def norm_across_rows():
    x = hard_rows().T.copy()
    model = chain(x, ["MeanVarianceNormalization", {"axes": [0]}])
    return model, formulas.normalized(x.astype(float), (0,), 1e-18)


@case
def instance_norm_after_a_pool():
    x, ones = hard_rows()[None], np.ones(6, np.float32)
    model = chain(x, ["MaxPool", {"kernel_shape": [1]}], ["InstanceNormalization", ones, 0 * ones])
    return model, formulas.normalized(x.astype(float), (2,))


@case
def lp_norm_of_huge_and_tiny_rows():
    x = normal(3, 9) * f32([1e30], [1], [1e-30])
    wide = x.astype(float)
    return chain(x, ["LpNormalization"]), wide / np.linalg.norm(wide, axis=1, keepdims=True)


@case
def float16_batch_norm_past_its_range():
    x, one = (400 + normal(2, 1, 9)).astype(np.float16), np.ones(1, np.float16)
    model = chain(x, ["BatchNormalization", one, 0 * one, 400 * one, 0 * one])
    return model, (x.astype(float) - 400) / np.sqrt(1e-5)


@case
def float16_norm_past_its_range():
    x = np.full((2, 16), 30000, np.float16)
    return chain(x, ["ReduceL2", [1]], ["Reciprocal"], ["Mul", "x"]), np.full(x.shape, 0.25)


@case
def float16_product_past_its_range():
    x, w = np.full((2, 8), 300, np.float16), np.full((8, 3), 100, np.float16)
    model = chain(x, ["MatMul", w], ["Transpose"], ["Div", 1000.0])
    return model, np.full((3, 2), 240.0)


@case
def bfloat16_sum_finer_than_its_digits():
    x = f32(1, 2).astype(ml_dtypes.bfloat16)
    return chain(x, ["Add", 4096.0], ["Sub", 4096.0]), x


@case
def cast_to_float16_rounds_and_overflows():
    half, single = ({"to": to} for to in (TensorProto.FLOAT16, TensorProto.FLOAT))
    model = chain(f32(2049, 1e5), ["Cast", half], ["Sub", np.float16(2040)], ["Cast", single])
    return model, f32(8, INF)


def with_one_infinity(*shape):
    x = normal(*shape)
    x[0, 0, 2, 2] = INF
    return x


@case
def conv_transpose_of_an_infinity():
    x, w = with_one_infinity(1, 2, 4, 5), normal(2, 3, 3, 1)
    model = chain(x, ["ConvTranspose", w, {"strides": [2, 2]}])
    return model, formulas.conv_transpose(x, w, 2, 1)


@case
def dilated_conv_transpose_of_an_infinity():
    x, w = with_one_infinity(1, 2, 4, 5), normal(2, 3, 2, 1)
    model = chain(x, ["ConvTranspose", w, {"strides": [2, 2], "dilations": [4, 4]}])
    return model, formulas.conv_transpose(x, w, 2, 4)


@case
def linear_resize_beside_an_infinity():
    x = f32([1, 2, INF, 4])
    how = {"mode": "linear", "coordinate_transformation_mode": "align_corners"}
    return chain(x, ["Resize", "", "", [1, 7], how]), f32([1, 1.5, 2, INF, INF, INF, 4])


@case
def grid_sample_beyond_an_infinite_edge():
    x, grid = f32([[[INF, 2], [3, 4]]]), f32([[[-5, -5], [1, 1]]])
    return chain(x, ["GridSample", grid, {"align_corners": 1}]), f32([[[0, 4]]])


@pytest.fixture(scope="module")
def results(build):
    """Each case's output, from one build of them all."""
    models, inputs = zip(*(make()[0] for make in CASES.values()), strict=True)
    outputs = build(side_by_side(models)).run({f"{i}/x": x for i, x in enumerate(inputs)})
    return dict(zip(CASES, outputs.values(), strict=True))


@pytest.mark.parametrize("name", CASES)
def test_the_result_is_the_formula_s(results, name):
    actual, (_, expected) = results[name], CASES[name]()
    assert_close(actual, expected.astype(actual.dtype), 2e-2 if actual.itemsize == 2 else 1e-4)
