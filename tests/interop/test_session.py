"""`InferenceSession`, with ONNX Runtime's own as the oracle."""

import numpy as np
import onnx.parser
import onnxruntime
import pytest

import netkiln
from tests.example import MODEL
from tests.onnx_models import assert_close, normal, one_operator
from tests.targets.cuda.conftest import emulation, gpu  # noqa: F401


def serialized(text, header=""):
    opsets = '["" : 20, "ai.onnx.ml" : 3]'
    model = onnx.parser.parse_model(f"<ir_version: 10, opset_import: {opsets}{header}>{text}")
    return model.SerializeToString()


SMALL = serialized(
    """small (float[n, 2] x, int32[?] i) => (float[] y, int32[?] j, float[m, k] z, bool[n, ?] b) {
        y = Exp(x)  j = Neg(i)  z = Neg(x)  b = Less(y, z)
    }""",
    ', producer_name: "me", doc_string: "about", metadata_props: ["character": "a b"]',
)
FEED = {"x": normal(3, 2), "i": np.int32([4, -7])}
BOTH_PROVIDERS = [("CUDAExecutionProvider", {"device_id": 0}), "CPUExecutionProvider"]


def both(model, **options):
    return netkiln.InferenceSession(model, **options), onnxruntime.InferenceSession(model)


def signature(session):
    sides = session.get_inputs(), session.get_outputs(), session.get_overridable_initializers()
    return [[(x.name, x.type, x.shape) for x in side] for side in sides]


def assert_same(actual, expected):
    assert type(actual) is type(expected)
    if isinstance(expected, dict):
        assert_same([*actual], [*expected])
        assert_same([*actual.values()], [*expected.values()])
    elif isinstance(expected, list):
        for pair in zip(actual, expected, strict=True):
            assert_same(*pair)
    elif isinstance(expected, np.ndarray) and expected.dtype.kind == "f":
        assert actual.dtype == expected.dtype
        assert_close(actual, expected)
    elif isinstance(expected, np.ndarray):
        np.testing.assert_array_equal(actual, expected, strict=True)
    else:
        assert actual == (pytest.approx(expected, rel=1e-4) if type(actual) is float else expected)


@pytest.fixture(scope="module")
def sessions():
    return both(SMALL)


def test_it_describes_the_model_as_onnx_runtime_does(sessions):
    ours, theirs = sessions
    assert signature(ours) == signature(theirs)
    assert ours.get_providers() == theirs.get_providers()
    fields = [name for name in dir(theirs.get_modelmeta()) if not name.startswith("_")]
    for name in fields:
        assert getattr(ours.get_modelmeta(), name) == getattr(theirs.get_modelmeta(), name)


@pytest.mark.parametrize("names", [None, [], ["z", "j"], ("y", "y")])
def test_it_gives_the_outputs_that_are_asked_for(sessions, names):
    assert_same(*(x.run(names, FEED, onnxruntime.RunOptions()) for x in sessions))


@pytest.mark.parametrize(
    "feed",
    [
        {"x": [[1, 2]], "i": [1.5, True]},
        {"x": list(FEED["x"]), "i": [3]},
        {"x": normal(2, 5).T, "i": onnxruntime.OrtValue.ortvalue_from_numpy(FEED["i"])},
    ],
)
def test_it_takes_lists_views_and_ort_values(sessions, feed):
    assert_same(*(x.run(output_names=None, input_feed=feed) for x in sessions))


def test_mistakes_are_named(sessions):
    session, stopped = sessions[0], onnxruntime.RunOptions()
    stopped.terminate = True
    with pytest.raises(ValueError, match=r"\['i'\] are missing"):
        session.run(None, {"x": FEED["x"]})
    for message, call in {
        "no output 'w'": lambda: session.run(["w"], FEED),
        "no input 'w'": lambda: session.run(None, FEED | {"w": [1]}),
        "'x' is not an array": lambda: session.run(None, FEED | {"x": [[1], [2, 3]]}),
        "terminate": lambda: session.run(None, FEED, stopped),
        "path or bytes, not int": lambda: netkiln.InferenceSession(3),
        "byte string is truncated": lambda: netkiln.InferenceSession(SMALL[:-30]),
        "byte string is empty": lambda: netkiln.compile(b""),
        "cannot read absent.onnx": lambda: netkiln.InferenceSession("absent.onnx"),
    }.items():
        with pytest.raises(netkiln.Error, match=message):
            call()


def test_session_options_set_the_threads_and_a_missing_gpu_gives_way(tmp_path, monkeypatch):
    monkeypatch.setenv("NVCC", str(tmp_path / "absent"))
    (path := tmp_path / "small.onnx").write_bytes(SMALL)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 3
    with pytest.warns(UserWarning, match="CUDAExecutionProvider is not available"):
        session = netkiln.InferenceSession(path, options, BOTH_PROVIDERS, enable_fallback=False)
    assert session.get_providers() == ["CPUExecutionProvider"]
    assert session.program.report["threads"] == 3


@pytest.mark.slow
def test_the_cuda_provider_is_the_cuda_target(sessions, gpu):  # noqa: F811
    session = netkiln.InferenceSession(SMALL, providers=BOTH_PROVIDERS)
    assert session.get_providers()[0] == "CUDAExecutionProvider"
    assert_same(session.run(None, FEED), sessions[1].run(None, FEED))


def test_a_shape_that_an_input_decides():
    model = serialized("g (float[6] x, int64[2] s) => (float[?, ?] y) { y = Reshape(x, s) }")
    pair = both(model, target="reference")
    assert signature(pair[0]) == signature(pair[1])
    assert_same(*(x.run(None, {"x": normal(6), "s": [2, 3]}) for x in pair))


@pytest.mark.parametrize(
    ("labels", "element", "keys"),
    [('strings = ["no", "yes"]', "string", "strings"), ("ints = [7, 3]", "int64", "int64s")],
)
def test_a_classifier_gives_labels_and_dictionaries(labels, element, keys):
    model = serialized(f"""
        g (string[n, 1] colour) => ({element}[n] label, seq(map({element}, float)) chances) {{
            x = ai.onnx.ml.LabelEncoder<keys_strings = ["red"], values_floats = [2.0]>(colour)
            label, scores = ai.onnx.ml.LinearClassifier<classlabels_{labels},
                coefficients = [1.0, -0.5], intercepts = [0.0, 1.0], post_transform = "SOFTMAX">(x)
            chances = ai.onnx.ml.ZipMap<classlabels_{keys} = {labels.partition("=")[2]}>(scores)
        }}""")
    pair = both(model, target="reference")
    assert signature(pair[0]) == signature(pair[1])
    for colours in ([["red"], ["blue"]], np.array([["red"]], object)):
        assert_same(*(x.run(None, {"colour": colours}) for x in pair))


def test_sequences_optionals_overrides_and_inputs_of_any_rank():
    model = serialized("""
        g (seq(float[?]) items, optional(float[2]) maybe, float[] x, float[1] w)
            => (seq(float[?]) more, bool has, float[] y, optional(float[2]) same)
            <float[1] w = {3}> {
            more = SequenceInsert(items, w)  has = OptionalHasElement(maybe)
            y = Mul(x, w)  same = Identity(maybe)
        }""")
    pair = both(model, target="reference")
    assert signature(pair[0]) == signature(pair[1])
    for feed in (
        {"items": [normal(2), normal(3)], "maybe": normal(2), "x": [[1, 2]]},
        {"items": [normal(4)], "maybe": None, "x": normal(3), "w": np.float32([5])},
    ):
        assert_same(*(x.run(None, feed) for x in pair))


def test_an_output_of_no_declared_type():
    pair = both(one_operator("Shape", ["n", 3]).SerializeToString(), target="reference")
    assert signature(pair[0]) == signature(pair[1])


def test_a_random_model_needs_no_seed_and_draws_anew():
    model = serialized("g (float[9] x) => (float[9] y) { y = RandomNormalLike(x) }")
    ours, theirs = both(model, target="reference")
    assert signature(ours) == signature(theirs)
    (first,), (second,) = (ours.run(None, {"x": normal(9)}) for _ in range(2))
    assert (first != second).all()


def test_the_other_entry_points_take_bytes():
    data, images = MODEL.read_bytes(), {"image": abs(normal(8, 1, 1, 16, 16))}
    assert netkiln.read(data).input_types == netkiln.read(MODEL).input_types
    assert netkiln.verify(SMALL, "reference").ok
    assert netkiln.quantize(data, images).outputs.keys() == {"probabilities"}


def test_repeated_outputs_objects_for_strings_and_none_for_a_weight():
    model = serialized("""m (string[n] x, int64[1] w) => (int64[n] y, int64[n] y, int64[n] z)
        <int64[1] w = {2}> {
        y = ai.onnx.ml.LabelEncoder <keys_strings = ["3", "1"], values_int64s = [5, 7]> (x)
        z = Mul(y, w)
    }""")
    ours, theirs = both(model, target="reference")
    for feed in ({"x": [1, 3, 0]}, {"x": np.array([1, "3", np.nan], object), "w": None}):
        assert_same(ours.run(None, feed), theirs.run(None, feed))
    with pytest.raises(netkiln.Error, match="takes strings"):
        ours.run(None, {"x": np.array([1, 3])})
