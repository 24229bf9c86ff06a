"""Classifiers and encoders of `ai.onnx.ml` on the command line."""

import json
from pathlib import Path

import numpy as np
import onnx
import pytest

from tests.cli.test_commands import netkiln
from tests.frontends.test_classical import ENCODER, parse
from tests.onnx_models import normal, run_onnxruntime

# ruff: noqa: F401, F811

REFERENCE = ("--target", "reference")


@pytest.fixture
def encoder(netkiln):
    text = f"m (string[n] x, int64[n] k) => (int64[n] y) {{ e = {ENCODER} y = Add(e, k) }}"
    onnx.save(parse(text), "m.onnx")

    def run(file, text, status=0):
        Path(file).write_text(text)
        return netkiln("run", "m.onnx", file, "--json", *REFERENCE, status=status)

    return run


@pytest.mark.parametrize(
    ("file", "text", "expected"),
    [
        ("numerals.csv", "x,k\n1,0\n3,10\n", [7, 15]),
        ("words.csv", "k;note;x\n0;#;a b\n10;;#b\n", [9, 9]),
        ("words.json", '{"x": ["1", "a b"], "k": [0, 10]}', [7, 19]),
    ],
)
def test_a_file_gives_strings_as_they_are_written(encoder, file, text, expected):
    assert np.ravel(json.loads(encoder(file, text))["y"]).tolist() == expected


@pytest.mark.parametrize(
    ("file", "text", "message"),
    [
        ("x.csv", "1,0\n3,10\n", "must head one column 'x'"),
        ("x.csv", "x,k\na,b,0\n", "line 2 has 3 cells"),
        ("x.json", '{"x": [1, 3], "k": [0, 0]}', "where a string should be"),
    ],
)
def test_a_file_that_does_not_hold_the_strings_is_refused(encoder, file, text, message):
    assert message in encoder(file, text, status=2)


def test_bench_makes_up_strings(netkiln, encoder):
    assert "A call takes" in netkiln("bench", "m.onnx", "--seconds", 0, *REFERENCE)


@pytest.mark.parametrize("options", [(), ("--scores", "label")])
@pytest.mark.parametrize(("kind", "labels"), [("int64", "[1, 2]"), ("string", '["1", "0"]')])
def test_eval_judges_a_classifiers_own_label(netkiln, kind, labels, options):
    """This SVM's greater score is for the class that it does not choose."""
    own, zipped = ("ints", "int64s") if kind == "int64" else ("strings", "strings")
    model = parse(f"""m (float[n, 2] x) => ({kind}[n] label, seq(map({kind}, float)) scores) {{
        label, s = ml.SVMClassifier <coefficients = [1.0, -1.0], rho = [0.0],
            support_vectors = [1.0, 0.0, 0.0, 1.0], vectors_per_class = [1, 1],
            kernel_params = [1.0, 0.0, 0.0], classlabels_{own} = {labels}> (x)
        scores = ml.ZipMap <classlabels_{zipped} = {labels}> (s) }}""")
    onnx.save(model, "m.onnx")
    y = run_onnxruntime(model, {"x": normal(20, 2)})["label"].astype(int)
    np.savez("set.npz", x=normal(20, 2), y=y)
    assert "top-1: 100.00%" in netkiln("eval", "m.onnx", "set.npz", *options, *REFERENCE)
