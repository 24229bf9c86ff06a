"""The operators of `ai.onnx.ml`, against ONNX Runtime."""

import json
import pickle
from itertools import takewhile
from operator import eq, ge, gt, le, lt, ne

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

import netkiln
from netkiln import reference
from netkiln.passes.expand import expand
from netkiln.targets import cpu
from tests.frontends.draws import Draw, check_compiled, check_on_the_reference
from tests.onnx_models import assert_close, make_model, node, normal, run_onnxruntime, side_by_side
from tests.targets.cuda.conftest import emulated_nvcc, emulation  # noqa: F401

ML = {"domain": "ai.onnx.ml"}
#: Thresholds and features are both drawn from these, so that they often tie.
HARD = [-np.inf, -3e38, -2, -1e-45, -0.0, 0.0, 1e-45, 0.1, 1, 2, 3, 3e38, np.inf]
ORDERED = ["BRANCH_LEQ", "BRANCH_LT", "BRANCH_GTE", "BRANCH_GT"]


def finish(d, op_type, inputs, outputs="y", **attributes):
    model = d.finish(op_type, inputs, outputs, **{k: [x] for k, x in attributes.items()}, **ML)
    model.opset_import[1].version = 5 if op_type == "TreeEnsemble" else 4
    return model


def floats(d, *shape):
    return d.numbers.normal(size=shape).ravel().tolist()


def hard_rows(d, dtype=np.float32):
    d.sizes["rows"] = 300
    values = np.array([*HARD, np.nan, -np.nan, np.float32(0.1)], dtype)
    return d.given("rows", 4, make=lambda shape: d.numbers.choice(values, shape))


def numbered_trees(d, prefix, targets, dtype=np.float32, lowest=-1):
    """The attributes of the older operators. Some trees have LightGBM's chains of equalities."""
    rng, nodes, votes = d.rng, [], []
    by_tree, deepest = rng.random() < 0.5, rng.choice([0, 3, 12, 12])

    def grow(tree, depth, chain=None):
        own = len(nodes)
        nodes.append([tree, own, 0, "LEAF", 0.0, 0, 0, 0])
        if chain or (depth and rng.random() < 0.65):
            mode = "BRANCH_EQ" if chain else rng.choice([*ORDERED, "BRANCH_EQ", "BRANCH_NEQ"])
            feature, passed = chain or (rng.randrange(4), grow(tree, depth - 1))
            goes_on = mode == "BRANCH_EQ" and rng.random() < 0.6
            failed = grow(tree, max(depth - 1, 0), (feature, passed) if goes_on else None)
            missing = int(not (chain or goes_on) and rng.random() < 0.5)
            nodes[own][2:] = feature, mode, float(rng.choice(HARD)), missing, passed, failed
        else:
            voted = [tree % targets] if by_tree else range(targets)
            votes.extend((tree, own, target, rng.uniform(lowest, 1)) for target in voted)
        return own

    for tree in range(rng.randint(3, 20)):
        grow(tree, deepest)
    names = "treeids nodeids featureids modes values missing_value_tracks_true truenodeids"
    found = dict(zip([*names.split(), "falsenodeids"], zip(*nodes, strict=True), strict=True))
    found = {f"nodes_{name}": values for name, values in found.items()}
    for name, values in zip(
        ("treeids", "nodeids", "ids", "weights"), zip(*votes, strict=True), strict=True
    ):
        found[f"{prefix}_{name}"] = values
    for name in ("nodes_values", f"{prefix}_weights") * (dtype == np.float64):
        found[f"{name}_as_tensor"] = numpy_helper.from_array(np.array(found.pop(name)))
    return found


def tree_regressor(d, dtype=np.float32):
    targets = d.rng.choice([1, 3])
    attributes = numbered_trees(d, "target", targets, dtype)
    if dtype == np.float32 and d.rng.random() < 0.5:  # Every vote comes twice.
        attributes |= {k: x * 2 for k, x in attributes.items() if k.startswith("target_")}
    attributes["aggregate_function"] = d.rng.choice(["SUM", "AVERAGE", "MIN", "MAX"])
    attributes["base_values"] = d.rng.choice([None, floats(d, targets)])
    return finish(
        d, "TreeEnsembleRegressor", [hard_rows(d, dtype)], n_targets=targets, **attributes
    )


def float64_trees(d):
    return tree_regressor(d, np.float64)


def tree_classifier(d):
    attributes = numbered_trees(d, "class", 3) | {"classlabels_int64s": [7, -2, 30]}
    attributes["post_transform"] = d.rng.choice(["NONE", "SOFTMAX", "LOGISTIC", "SOFTMAX_ZERO"])
    attributes["base_values"] = d.rng.choice([None, floats(d, 3)])
    return finish(d, "TreeEnsembleClassifier", [hard_rows(d)], "ly", **attributes)


def two_class_trees(d):
    transform, lowest = d.rng.choice([("NONE", 0), ("NONE", -1), ("LOGISTIC", -1)])
    attributes = numbered_trees(d, "class", 1, lowest=lowest) | {"classlabels_int64s": [3, 7]}
    attributes |= {"post_transform": transform, "base_values": floats(d, 1)}
    return finish(d, "TreeEnsembleClassifier", [hard_rows(d)], "ly", **attributes)


def trees_with_sets(d):
    """Three full trees of seven splits."""
    modes, place = (
        d.numbers.choice([0, 1, 2, 3, 4, 5, 6, 6], 21).astype(np.uint8),
        np.arange(21) % 7,
    )
    left = np.where(place < 3, np.arange(21) + place + 1, np.arange(21) // 7 * 8 + 2 * place - 6)
    sets = [[*d.rng.sample(HARD, d.rng.randint(1, 4)), np.nan] for _ in modes[modes == 6]]
    return finish(
        d,
        "TreeEnsemble",
        [hard_rows(d)],
        tree_roots=[0, 7, 14],
        nodes_modes=numpy_helper.from_array(modes),
        nodes_featureids=d.numbers.integers(0, 4, 21),
        nodes_splits=numpy_helper.from_array(d.numbers.choice(np.float32(HARD), 21)),
        nodes_missing_value_tracks_true=d.numbers.integers(0, 2, 21),
        nodes_truenodeids=left,
        nodes_falsenodeids=left + 1,
        **dict.fromkeys(("nodes_trueleafs", "nodes_falseleafs"), (place >= 3) * 1),
        membership_values=numpy_helper.from_array(np.concatenate(sets, dtype=np.float32)),
        leaf_targetids=d.numbers.integers(0, 2, 24),
        leaf_weights=numpy_helper.from_array(normal(24)),
        n_targets=2,
        aggregate_function=d.rng.randrange(4),
        post_transform=d.rng.randrange(3),
    )


def linear_regressor(d):
    count = d.rng.choice([1, 3])
    weights = {"coefficients": floats(d, count, 5), "intercepts": floats(d, count)}
    return finish(d, "LinearRegressor", [d.given("rows", 5)], targets=count, **weights)


def linear_classifier(d):
    count = d.rng.choice([1, 2, 4])
    attributes = {"coefficients": floats(d, count, 5), "intercepts": floats(d, count)}
    attributes["classlabels_ints"] = [9, 4, 6, 1][: max(count, 2)]
    transform = d.rng.choice(["NONE", "LOGISTIC", "SOFTMAX"]) if count > 1 else "NONE"
    x = d.rng.choice([lambda: d.given("rows", 5), lambda: d.integers(-3, 3, 5)])()
    return finish(d, "LinearClassifier", [x], "ly", post_transform=transform, **attributes)


def support_vectors(d, count):
    kind = d.rng.choice(["LINEAR", "POLY", "RBF", "SIGMOID"])
    return {
        "kernel_type": kind,
        "kernel_params": [0.2, 0.5, 3.0],
        "support_vectors": floats(d, count, 5),
    }


def svm_regressor(d):
    attributes = support_vectors(d, 9) | {"coefficients": floats(d, 9), "rho": floats(d, 1)}
    return finish(
        d,
        "SVMRegressor",
        [d.given("rows", 5)],
        n_supports=9,
        one_class=d.rng.randint(0, 1),
        **attributes,
    )


def svm_classifier(d, has_probabilities=False):
    counts = [d.rng.randint(1, 4) for _ in range(d.rng.choice([2, 3, 5]))]
    pairs = len(counts) * (len(counts) - 1) // 2
    attributes = support_vectors(d, sum(counts)) | {"vectors_per_class": counts}
    attributes |= {"coefficients": floats(d, len(counts) - 1, sum(counts)), "rho": floats(d, pairs)}
    attributes |= {name: floats(d, pairs) for name in ("prob_a", "prob_b") if has_probabilities}
    labels = [5, 3, 8, 1, 0][: len(counts)]
    return finish(
        d, "SVMClassifier", [d.given("rows", 5)], "ly", classlabels_ints=labels, **attributes
    )


def svm_probabilities(d):
    return svm_classifier(d, has_probabilities=True)


def imputer(d):
    if d.rng.random() < 0.3:
        x = d.integers(0, 3, "rows", 4)
        return finish(d, "Imputer", [x], imputed_value_int64s=[7, 8, 9, 6], replaced_value_int64=1)
    new, old = floats(d, d.rng.choice([1, 4])), d.rng.choice([np.nan, 0.0, 2.0])
    return finish(d, "Imputer", [hard_rows(d)], imputed_value_floats=new, replaced_value_float=old)


def label_encoder(d):
    keys = d.rng.sample(range(-9, 9), count := d.rng.randint(1, 13))
    if d.rng.random() < 0.5:
        x = d.integers(-10, 10, "rows", 9)
        return finish(d, "LabelEncoder", [x], keys_int64s=keys, values_floats=floats(d, count))
    attributes = {"keys_floats": [np.nan, *map(float, keys)], "values_int64s": range(count + 1)}
    return finish(d, "LabelEncoder", [hard_rows(d)], default_int64=-5, **attributes)


def one_hot(d):
    x, zeros = d.integers(0, 4, "rows", 2), d.rng.randint(0, 1)
    return finish(d, "OneHotEncoder", [x], cats_int64s=[3, 0, 8, 1, 2][: 5 - zeros], zeros=zeros)


def vectorizer(d):
    inputs = [d.given("rows", 3), d.given("rows", 2)]
    return finish(d, "FeatureVectorizer", inputs, inputdimensions=[d.rng.randint(2, 4), 2])


TREES = [tree_regressor, float64_trees, tree_classifier, two_class_trees]
OTHERS = [linear_regressor, linear_classifier, svm_regressor, svm_classifier, svm_probabilities]
OTHERS += [imputer, label_encoder, one_hot, vectorizer]


@pytest.mark.parametrize("family", TREES + OTHERS)
def test_one_graph_serves_any_number_of_rows(family):
    check_on_the_reference(family)


def by_the_standard(model, x):
    """ONNX Runtime takes only sets of integers, and numbers the transforms otherwise."""
    given = {a.name: onnx.helper.get_attribute_value(a) for a in model.graph.node[0].attribute}
    a = {k: numpy_helper.to_array(v) if hasattr(v, "dims") else v for k, v in given.items()}
    members = iter(a["membership_values"])
    sets = {
        i: [*takewhile(lambda v: v == v, members)] for i in np.flatnonzero(a["nodes_modes"] == 6)
    }
    tests = (le, lt, ge, gt, eq, ne, lambda value, some: value in some)
    y = np.zeros((len(x), 2))
    for row, scores in zip(x, y, strict=True):
        votes = [], []
        for at in a["tree_roots"]:
            for _ in range(3):
                value = row[a["nodes_featureids"][at]]
                holds = tests[a["nodes_modes"][at]](value, sets.get(at, a["nodes_splits"][at]))
                holds |= np.isnan(value) and a["nodes_missing_value_tracks_true"][at]
                at = a["nodes_truenodeids" if holds else "nodes_falsenodeids"][at]
            votes[a["leaf_targetids"][at]].append(a["leaf_weights"][at])
        aggregate = (lambda some: sum(some) / 3, sum, min, max)[a["aggregate_function"]]
        scores[:] = [aggregate(some or [0]) for some in votes]
    softmax, logistic = np.exp(y) / np.exp(y).sum(1, keepdims=True), 1 / (1 + np.exp(-y))
    return np.float32((y, softmax, logistic)[a["post_transform"]])


def test_trees_with_sets_of_values():
    for draw in (Draw(trees_with_sets, number) for number in range(8)):
        actual = reference.run(netkiln.read(draw.model), draw.feed)
        assert_close(actual["y"], by_the_standard(draw.model, draw.feed["x0"]))


def test_the_tree_kernel():
    check_compiled(TREES * 2)


@pytest.mark.parametrize("family", TREES)
def test_trees_in_primitives_and_lowered(family):
    for draw in (Draw(family, number) for number in range(3)):
        graph, expected = netkiln.read(draw.model), run_onnxruntime(draw.model, draw.feed)
        assert_close(reference.run(expand(graph, lambda _: False), draw.feed), expected)
        assert_close(reference.run(cpu.lower(graph, cpu.Options()), draw.feed), expected)


@pytest.mark.slow
def test_compiled_for_the_cpu():
    check_compiled(OTHERS)


@pytest.mark.slow
def test_compiled_for_cuda(emulation):  # noqa: F811
    draws = [Draw(family, number) for number, family in enumerate(TREES + OTHERS)]
    model = side_by_side(draw.model for draw in draws)
    feed = {f"{i}/{name}": x for i, draw in enumerate(draws) for name, x in draw.feed.items()}
    with emulated_nvcc(emulation):
        assert_close(netkiln.compile(model, "cuda").run(feed), run_onnxruntime(model, feed))


@pytest.mark.parametrize("target", ["reference", pytest.param("cpu", marks=pytest.mark.slow)])
def test_the_third_party_cases(shared, target):
    folders = [
        x.parent for x in shared.glob("cases/*/model.onnx") if b"ai.onnx.ml" in x.read_bytes()
    ]
    assert len(folders) >= 6
    for folder in folders:
        case = json.loads((folder / "case.json").read_text())
        outputs = netkiln.compile(folder / "model.onnx", target).run(
            {**np.load(folder / "inputs.npz")}
        )
        for name, expected in np.load(folder / "expected.npz").items():
            np.testing.assert_allclose(
                outputs[name], expected, case["rtol"], case["atol"], strict=True
            )


def words_in_and_out():
    """Two columns of words are imputed, encoded, and classified as words."""
    weights = {"coefficients": normal(3, 6).ravel().tolist(), "intercepts": [0.0, 0.1, -0.2]}
    labels = {"classlabels_strings": ["cat", "dög", "eel"], **ML}
    missing = {"keys_strings": [""], "values_int64s": [1], "default_int64": 0, **ML}
    nodes = [
        node("LabelEncoder", ["x"], ["code"], **missing),
        node("Cast", ["code"], ["is_missing"], to=onnx.TensorProto.BOOL),
        node("Where", ["is_missing", "usual", "x"], ["whole"]),
        node("OneHotEncoder", ["whole"], ["hot"], cats_strings=["red", "green", "blue"], **ML),
        node("Flatten", ["hot"], ["row"]),
        node("LinearClassifier", ["row"], ["best", "scores"], **weights, **labels),
        node("Identity", ["best"], ["label"]),
        node("ZipMap", ["scores"], ["maps"], **labels),
        node("ArgMin", ["scores"], ["worst"], axis=1, keepdims=0),
        node("ArrayFeatureExtractor", ["names", "worst"], ["picked"], **ML),
        node("Reshape", ["picked", "flat"], ["other"]),
        node("Concat", ["other", "label"], ["both"], axis=0),
    ]
    stored = {"names": np.array(["eel", "x", "cat"], object), "flat": [-1]}
    stored["usual"] = np.array(["blue", "green"], object)
    model = make_model(nodes, {"x": (object, ("n", 2))}, ["label", "maps", "both"], stored)
    model.opset_import[1].version = 4
    return model


def test_words_go_in_and_labels_come_out():
    model = words_in_and_out()
    x = np.random.default_rng(0).choice(["red", "green", "blue", "?", ""], (20, 2))
    expected = run_onnxruntime(model, {"x": x.astype(object)})
    program = pickle.loads(pickle.dumps(netkiln.compile(model, "reference")))
    label, scores, both = program(x)
    assert (label.tolist(), both.tolist()) == (
        expected["label"].tolist(),
        expected["both"].tolist(),
    )
    assert_close(scores, np.float32([[row[k] for k in program.labels] for row in expected["maps"]]))
    with pytest.raises(netkiln.Error, match="input 'x' takes strings, not float32"):
        program(normal(1, 2))


def parse(text):
    header = '<ir_version: 10, opset_import: ["" : 21, "ai.onnx.ml" : 4, "own" : 1]>'
    return onnx.parser.parse_model(header + text.replace("ml.", "ai.onnx.ml."))


ENCODER = 'ml.LabelEncoder <keys_strings = ["3", "1", "a b"], values_int64s = [5, 7, 9]> (x)'
HEAD = "m (string[n] x) => (int64[n] y)"
FUNCTION = '<domain: "own", opset_import: ["ai.onnx.ml" : 4]> F'
BY_REFERENCE = ENCODER.replace(' = ["3", "1", "a b"]', ": strings = @words")
WORDS = np.array(["1", "a b", "3", "2"], object)


@pytest.mark.parametrize(
    ("text", "x"),
    [
        (
            f"""{HEAD} <bool yes = {{1}}> {{ y = If(yes) <
                then_branch = a () => (int64[n] p) {{ p = {ENCODER} }},
                else_branch = b () => (int64[n] q) {{ q = {ENCODER} }}> }}""",
            WORDS,
        ),
        (f"{HEAD} {{ y = own.F(x) }} {FUNCTION} (x) => (y) {{ y = {ENCODER} }}", WORDS),
        (
            f"""{HEAD} {{ y = own.F <words = ["3", "1", "2"]> (x) }}
            {FUNCTION} <words> (x) => (y) {{ y = {BY_REFERENCE} }}""",
            WORDS,
        ),
        (
            "m (float[n] x) => (float[n, 2] y) { y = ml.OneHotEncoder <cats_int64s = [0, 1]> (x) }",
            np.float32([0, 1, 1.5, np.nan, np.inf, 7]),
        ),
        (
            """m (double[n, 1] x) => (float[n, 1] y) {
                y = ml.Scaler <offset = [1600000000.0], scale = [0.001]> (x) }""",
            np.array([[1600000033.0], [1600000090.0]]),
        ),
    ],
    ids=["in a branch", "in a function", "keys from the caller", "NaN", "times in float64"],
)
def test_encoders_and_scalers_lose_nothing_of_their_input(text, x):
    model = parse(text)
    outputs = netkiln.compile(model, "reference").run({"x": x})
    assert_close(outputs, run_onnxruntime(model, {"x": x}))


def test_strings_are_strings_wherever_they_are_given():
    model = parse(f"{HEAD} {{ y = {ENCODER} }}")
    with pytest.raises(netkiln.Error, match="'x' takes strings, not int64"):
        netkiln.compile(model, "reference")(np.array([1, 3]))
    assert netkiln.compile(model, "reference", values={"x": ["1", "3"]})().tolist() == [7, 5]
    model, feed = words_in_and_out(), {"x": np.array([["red", "blue"], ["?", "green"]], object)}
    name, labels = next(iter(run_onnxruntime(model, feed).items()))
    assert netkiln.verify(model, "reference", feed, expected={name: labels}).ok
    assert not netkiln.verify(model, "reference", feed, expected={name: labels + "s"}).ok


def test_a_pickled_encoder_with_many_keys_takes_an_empty_batch():
    keys = numpy_helper.from_array(np.arange(300).astype(str).astype(object))
    model = parse(f"{HEAD} {{ y = {ENCODER} }}")
    encoder = node("LabelEncoder", ["x"], ["y"], keys_tensor=keys, values_int64s=range(300), **ML)
    model.graph.node[0].CopyFrom(encoder)
    program = pickle.loads(pickle.dumps(netkiln.compile(model, "reference")))
    assert program(["17"]).tolist() == [17]
    assert program(np.array([], str)).shape == (0,)


def test_an_unknown_category_is_an_error_where_the_encoder_says_so():
    nodes = [node("OneHotEncoder", ["x"], ["y"], cats_int64s=[4, 2], zeros=0, **ML)]
    program = netkiln.compile(make_model(nodes, {"x": (np.int64, ("n",))}), "reference")
    with pytest.raises(
        netkiln.Error, match=r"OneHotEncoder.*a category that the encoder does not know"
    ):
        program(np.array([2, 3]))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"nodes_truenodeids": [0, 0, 0]}, "has a cycle"),
        ({"nodes_truenodeids": [9, 0, 0]}, "tree 0 has no node 9"),
        ({"nodes_featureids": [-1, 0, 0]}, "a feature that the input lacks"),
        ({"nodes_featureids": [2, 0, 0]}, "a feature that the input lacks"),
        ({"nodes_values": [0.0]}, r"nodes_\* differ in length"),
        ({"nodes_modes": ["BRANCH", "LEAF", "LEAF"]}, "no mode 'BRANCH'"),
        ({"target_ids": [0, 1]}, "vote for its 1 targets"),
        ({"post_transform": "PROBIT"}, "'PROBIT' is not supported"),
    ],
)
def test_a_damaged_tree_is_refused(change, message):
    stump = {"nodes_treeids": [0] * 3, "nodes_nodeids": [0, 1, 2], "nodes_featureids": [1, 0, 0]}
    stump |= {"nodes_modes": ["BRANCH_LT", "LEAF", "LEAF"], "nodes_values": [0.0] * 3}
    stump |= {"nodes_truenodeids": [1, 0, 0], "nodes_falsenodeids": [2, 0, 0], "target_ids": [0, 0]}
    stump |= {"target_treeids": [0, 0], "target_nodeids": [1, 2], "target_weights": [1.0, 2.0]}
    nodes = [node("TreeEnsembleRegressor", ["x"], ["y"], **stump | change, **ML)]
    with pytest.raises(netkiln.Error, match=message):
        netkiln.read(make_model(nodes, {"x": (1, 2)}))
