"""The node cases that come with onnx, run through the backend interface."""

import warnings
from functools import cache
from pathlib import Path

import numpy as np
import onnx
from onnx.backend.test.loader import load_model_tests

from netkiln import backend
from netkiln.ir.errors import UnsupportedError
from tests.onnx_models import assert_close

PASSES = ("passed within their own tolerance", "passed by the contract alone")
#: One name a line. The list may only shrink: a case on it that passes fails the run.
REFUSED = frozenset(Path(__file__).with_name("refused.txt").read_text().split())


@cache
def node_cases():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return {case.name: case for case in load_model_tests(kind="node")}


def as_array(value):
    return onnx.numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else value


def is_within_case_tolerance(actual, expected, case):
    """Whether each element is as close as onnx's runner asks. If not, the numerical contract must
    hold: some stored outputs carry their maker's rounding, or ask more than their own graph gives.
    """
    if expected is None or isinstance(expected, list):
        assert type(actual) is type(expected)
        items = zip(actual or (), expected or (), strict=True)
        return all([is_within_case_tolerance(*pair, case) for pair in items])  # noqa: C419
    expected = np.asarray(as_array(expected))
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    if "float" not in expected.dtype.name:
        np.testing.assert_array_equal(actual, expected)
        return True
    rtol = max(case.rtol, 2**-6) if expected.dtype.name == "bfloat16" else case.rtol
    if np.allclose(actual.astype(float), expected.astype(float), rtol, case.atol, equal_nan=True):
        return True
    assert_close(actual, expected, 2e-2 if expected.dtype.itemsize == 2 else 1e-4)
    return False


def outcome(case, target):
    """One of `PASSES`, "refused", or else what went wrong."""
    close = True
    try:
        # No case is large enough for threads to be worth compiling their pool.
        options = {"threads": 1} if target == "cpu" else {}
        prepared = backend.prepare(case.model, target=target, **options)
        for inputs, stored in case.data_sets:
            for actual, expected in zip(prepared.run(inputs), stored, strict=True):
                close &= is_within_case_tolerance(actual, expected, case)
    except UnsupportedError:
        return "refused"
    except Exception as error:
        return " ".join(f"{type(error).__name__}: {error}".split())[:400]
    return PASSES[not close]


def is_expected(name, found):
    return found == "refused" if name in REFUSED else found in PASSES
