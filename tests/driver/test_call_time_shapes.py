"""Shapes that only a call shows, against ONNX Runtime."""

import json
import pickle
import random
import re

import numpy as np
import onnx
import pytest

import netkiln
from netkiln.cli.main import main
from netkiln.driver.origin import Origin
from tests.onnx_models import assert_close, make_model, node, normal, run_onnxruntime

CONSTANTS = """
    nought = Constant <value_float = 0.0> ()
    zero = Constant <value_int = 0> ()
    at0 = Constant <value_ints = [0]> ()
    at1 = Constant <value_ints = [1]> ()
    at2 = Constant <value_ints = [2]> ()
    back = Constant <value_ints = [-1]> ()
    end = Constant <value_ints = [99]> ()
    start = Constant <value_ints = [-99]> ()
    yes = Constant <value = bool {1}> ()
"""
HITS = "positive = Greater(x, nought) hits = NonZero(positive) places = Squeeze(hits, at0) "
FOUND = HITS + "found = Gather(x, places) "
BRANCHES = """<then_branch = then () => (float[] a) { a = ReduceSum <keepdims = 0> (t, at0) },
    else_branch = else () => (float[] b) { b = Neg(t) }>"""


def parse(inputs, body, outputs="float[] y"):
    header = '<ir_version: 10, opset_import: ["" : 20]>'
    return onnx.parser.parse_model(f"{header} m ({inputs}) => ({outputs}) {{{CONSTANTS} {body}}}")


def hits(count, size=7):
    """A vector with `count` positive elements."""
    signs = np.random.default_rng(count).permutation(np.arange(size) < count) * 2 - 1
    return np.float32(abs(normal(size)) * signs)


def assert_agrees(program, model, feed):
    expected, actual = run_onnxruntime(model, feed), program.run(feed)
    assert list(actual) == list(expected) == list(program.outputs)
    for name, wanted in expected.items():
        assert type(actual[name]) is type(wanted)
        pairs = zip(actual[name], wanted, strict=True) if isinstance(wanted, list) else ()
        for pair in [(actual[name], wanted)] if isinstance(wanted, np.ndarray) else pairs:
            assert_close(*pair)


def overridable():
    nodes = [node("MatMul", ["x", "w"], ["t"]), node("Add", ["t", "bias"], ["y"])]
    inputs = {"x": [2, 4], "w": [4, 3], "bias": [3]}
    return make_model(nodes, inputs, weights={"w": normal(4, 3), "bias": normal(3)})


def loop(trips, test, body, row="float[] row"):
    return f"""y, rows = Loop({trips}, {test}, first) <body = body (int64 i, bool go, float[] s)
        => (bool again, float[] next, {row}) {{ again = Identity(go) {body} }}>"""


def each_row(steps):
    """A loop that sums what `steps` make of each row's hits, and calls with unlike rows."""
    body = f"x = Gather(m, i) {FOUND} {steps} row = ReduceSum <keepdims = 0> (q) next = Add(s, row)"
    trips = "shape = Shape(m) n = Gather(shape, zero) "
    inputs = "float[k, 7] m, float first, float[4] o"
    model = parse(inputs, trips + loop("n", '""', body, "float row"), ROWS)
    rows = (np.stack([*map(hits, counts)]) for counts in [(1, 1), (4, 1, 4), (1, 4, 4), (4, 1, 4)])
    return model, [{"m": m, "first": normal(), "o": normal(4)} for m in rows]


TABLE, ROWS = {"t": normal(7, 3)}, "float[] y, float[] rows"
KINDS = {
    "no rank": (
        parse("float[] x, float[4] w", "y = MatMul(x, w)"),
        [{"x": normal(*s, 4), "w": normal(4)} for s in [(2, 5), (3, 1), (), (0,)]],
    ),
    "one name for two sizes": (
        parse("float[n, 3] a, float[n, 3] b", "y = Gemm <transB = 1> (a, b)"),
        [{"a": normal(m, 3), "b": normal(n, 3, seed=1)} for m, n in [(2, 2), (3, 5), (0, 2)]],
    ),
    "one name for a size that broadcasts": (
        parse("float[n, 3] a, float[n, 3] b", "y = Sub(a, b)"),
        [{"a": normal(4, 3), "b": normal(1, 3)}],
    ),
    "an input with an initialiser": (
        overridable(),
        [
            {"x": normal(2, 4)} | more
            for more in ({}, {"bias": normal(3, seed=1)}, {"w": normal(4, 3, seed=1)}, {})
        ],
    ),
    "branches of different rank": (
        parse(
            "float[7, 3] t",
            "sum = ReduceSum <keepdims = 0> (t) test = Less(sum, nought) "
            f"z = If(test) {BRANCHES} y = Tanh(z)",
        ),
        [{"t": sign * TABLE["t"]} for sign in (1, -1, 1, -1)],
    ),
    "a branch that suits only one hit": (
        parse(
            "float[7] x, float[7, 3] t, bool test",
            f"""y = If(test) <else_branch = else () => (float[] b) {{ b = Gather(t, zero) }},
            then_branch = then () => (float[] a) {{ {HITS} place = Squeeze(places)
            row = Gather(t, place) top = Gather(t, zero) a = Concat <axis = 0> (row, top) }}>""",
        ),
        [TABLE | {"x": hits(1), "test": np.array(test)} for test in (True, False)],
    ),
    "a branch on the number of hits": (
        parse(
            "float[7] x",
            FOUND + f"t = Exp(found) n = Shape(t) test = Equal(n, at1) y = If(test) {BRANCHES}",
        ),
        [{"x": hits(n)} for n in (3, 1, 0, 5)],
    ),
    "a loop over an empty axis": (
        parse(
            "float[n, 3] x, float[3] first",
            "shape = Shape(x) n = Gather(shape, zero) "
            + loop("n", '""', "row = Gather(x, i) next = Add(s, row)"),
            ROWS,
        ),
        [{"x": normal(n, 3), "first": normal(3)} for n in (0, 2)],
    ),
    "no trip of a loop that adds axes": (
        parse(
            "float[2] first, int64 n, bool test",
            loop(
                "n",
                "test",
                "next = Unsqueeze(s, at0) row = ReduceSum <keepdims = 0> (s)",
                "float row",
            ),
            ROWS,
        ),
        [
            {"first": normal(2), "n": np.array(n), "test": np.array(test)}
            for n, test in [(0, True), (2, False), (2, True)]
        ],
    ),
    "a trip that adds an axis for each hit": (
        parse(
            "float[7] x, float[2] first",
            FOUND
            + "n = Size(found) "
            + loop(
                "n",
                '""',
                "next = Unsqueeze(s, at0) row = ReduceMax <keepdims = 0> (s)",
                "float row",
            ),
            ROWS,
        ),
        [{"x": hits(n), "first": normal(2)} for n in (0, 2, 3, 0)],
    ),
    "a computed 0 or -1 in a shape": (
        parse("float[2, 3, 4] x, float[3] f", "s = Cast <to = 7> (f) y = Reshape(x, s)"),
        [
            {"x": normal(2, 3, 4), "f": np.float32(shape)}
            for shape in [(0, 12, 1), (4, 0, 2), (0, -1, 2), (-1, 0, 0), (1, 6, 4)]
        ],
    ),
    "a squeeze of the hits": (
        parse("float[7] x, float[7, 3] t", HITS + "i = Squeeze(hits) y = Gather(t, i)"),
        [{"x": hits(n), **TABLE} for n in (1, 3, 0, 1)],
    ),
    "a squeeze that only one hit suits": (
        parse(
            "float[7] x, float[7, 3] t",
            HITS + "i = Squeeze(hits) r = Gather(t, i) y = Concat <axis = 0> (r, x)",
        ),
        [{"x": hits(1), **TABLE}],
    ),
    "a hit that broadcasts": (
        parse(
            "float[7] x, float[7, 3] t, float[4, 3] o", HITS + "r = Gather(t, places) y = Sub(o, r)"
        ),
        [{"x": hits(n), "o": normal(4, 3), **TABLE} for n in (1, 4, 1)],
    ),
    "the first of the hits": (
        parse("float[7] x", FOUND + "first = Slice(found, at0, at1) y = Sub(found, first)"),
        [{"x": hits(n)} for n in (0, 1, 4)],
    ),
    "two counts that broadcast": (
        parse(
            "float[7] x, float[7] z",
            FOUND + "also = Greater(z, nought) more = Compress(z, also) y = Add(found, more)",
        ),
        [{"x": hits(m), "z": hits(n)} for m, n in [(1, 3), (3, 1), (0, 1), (1, 3)]],
    ),
    "a squeeze of one hit on some trips": each_row("q = Squeeze(found)"),
    "a hit that broadcasts on some trips": each_row("q = Sub(o, found)"),
    "an optional that the data fills": (
        parse(
            "float f, float[2] w",
            """test = Less(f, nought) y = If(test) <
            then_branch = then () => (optional(float[2]) a) { a = Optional(w) },
            else_branch = else () => (optional(float[2]) b) { b = Optional <type = float[2]> () }>
            """,
            "optional(float[2]) y",
        ),
        [{"f": np.array(f, np.float32), "w": normal(2)} for f in (1, -1)],
    ),
    "the boxes that are kept": (
        parse(
            "float[1, 7, 4] boxes, float[1, 1, 7] scores",
            """kept = NonMaxSuppression(boxes, scores, end, nought, nought)
            column = Slice(kept, at2, end, at1) i = Squeeze(column)
            y = Gather <axis = 1> (boxes, i)""",
        ),
        [
            {
                "boxes": np.float32([[[2 * i, 0, 2 * i + 1, 1] for i in range(7)]]),
                "scores": hits(n).reshape(1, 1, 7),
            }
            for n in (3, 1, 0)
        ],
    ),
    "a sequence in and out": (
        parse(
            "seq(float[n]) xs, float[2] more",
            "all = SequenceInsert(xs, more) y = ConcatFromSequence <axis = 0> (all)",
            "seq(float[]) all, float[] y",
        ),
        [{"xs": [*map(normal, sizes)], "more": normal(2)} for sizes in [(3, 1), (2, 5), (), (0,)]],
    ),
    "sequences of an open length": (
        parse(
            "float[n, 5] x",
            """rows = SplitToSequence <keepdims = 0> (x) two = Squeeze(at2)
            pieces = SplitToSequence(x, two) none = SequenceEmpty()""",
            "seq(float[]) rows, seq(float[]) pieces, seq(float[]) none",
        ),
        [{"x": normal(n, 5)} for n in (5, 2)],
    ),
    "an optional in and out": (
        parse(
            "optional(float[n]) x, float[3] w",
            """given = OptionalHasElement(x) same = Identity(x) y = If(given) <
            then_branch = then () => (float[] a) { a = OptionalGetElement(x) },
            else_branch = else () => (float[] b) { b = Neg(w) }>""",
            "float[] y, optional(float[n]) same",
        ),
        [{"w": normal(3)} | more for more in ({"x": normal(2)}, {"x": None})],
    ),
}


@pytest.mark.parametrize("target", ["reference", pytest.param("cpu", marks=pytest.mark.slow)])
@pytest.mark.parametrize("kind", KINDS)
def test_a_program_takes_every_call_that_the_model_does(kind, target):
    model, feeds = KINDS[kind]
    program = netkiln.compile(model, target)
    copy = pickle.loads(pickle.dumps(program))
    for feed in feeds:
        assert_agrees(program, model, feed)
        assert_agrees(copy, model, feed)
        assert netkiln.verify(model, target, feed).ok


STEPS = [
    "Squeeze({0})",
    "Unsqueeze({0}, at0)",
    "Unsqueeze({0}, back)",
    "Transpose({0})",
    "Slice({0}, at0, at1)",
    "Slice({0}, at1, end)",
    "Slice({0}, back, end, back)",
    "Slice({0}, back, start, at0, back)",
    "Slice({0}, at0, back, at0, at2)",
    "Sub({0}, {1})",
    "Mul({0}, found)",
    "Add({0}, three)",
    "Concat <axis = 0> ({0}, {0})",
    "Flatten({0})",
    "ReduceSum({0})",
]


@pytest.mark.parametrize(
    ("target", "seeds"),
    [("reference", range(25)), pytest.param("cpu", range(25, 50), marks=pytest.mark.slow)],
)
def test_random_steps_after_any_number_of_hits(target, seeds):
    compared = 0
    for seed in seeds:
        rng, names, body = random.Random(seed), ["found"], FOUND
        for name in ("a", "b", "c", "y"):
            body += f"{name} = {rng.choice(STEPS).format(names[-1], rng.choice(names))} "
            names.append(name)
        model, program = parse("float[7] x, float[3] three", body), None
        for count in range(5):
            feed = {"x": hits(count), "three": normal(3)}
            try:
                expected = run_onnxruntime(model, feed)
            except Exception:  # These steps do not suit this count.
                continue
            program = program or netkiln.compile(model, target)
            assert_close(program.run(feed), expected)
            compared += 1
    assert compared > 2 * len(seeds)


@pytest.mark.parametrize(
    ("kind", "feeds"),
    [
        ("no rank", [{"x": normal(n, 4), "w": normal(4)} for n in (2, 3, 9)]),
        ("one name for two sizes", [{"a": normal(2, 3), "b": normal(n, 3)} for n in (3, 4, 5)]),
        ("a branch on the number of hits", [{"x": hits(n)} for n in (1, 2, 3, 1, 4)]),
    ],
)
def test_one_more_build_serves_every_such_call(kind, feeds, monkeypatch):
    program, finish, built = netkiln.compile(KINDS[kind][0], "reference"), Origin.finish, []
    monkeypatch.setattr(Origin, "finish", lambda *given: built.append(0) or finish(*given))
    for feed in feeds:
        assert_agrees(program, KINDS[kind][0], feed)
    assert len(built) == 1


@pytest.mark.parametrize(
    ("kind", "feed", "message"),
    [
        ("no rank", {"x": normal(2, 5), "w": normal(4)}, r"y \(MatMul\)"),
        ("no rank", {"w": normal(4)}, "input 'x' is missing"),
        ("one name for a size that broadcasts", {"a": normal(4, 3), "b": normal(2, 3)}, "n = 4"),
        ("an input with an initialiser", {"x": normal(2, 4), "bias": normal(2)}, r"takes \[3\]"),
        (
            "two counts that broadcast",
            {"x": hits(2), "z": hits(3)},
            r"y \(Add\): the shapes must broadcast",
        ),
        ("a hit that broadcasts", {"x": hits(2), "o": normal(4, 3), **TABLE}, "must broadcast"),
        ("a sequence in and out", {"xs": normal(2, 2), "more": normal(2)}, "takes a list"),
    ],
)
def test_a_call_that_the_model_cannot_take_builds_nothing(kind, feed, message, monkeypatch):
    program = netkiln.compile(KINDS[kind][0], "reference")
    monkeypatch.delattr(Origin, "finish")
    with pytest.raises(netkiln.Error, match=message):
        program.run(feed)


@pytest.mark.parametrize(
    ("kind", "number", "pins"),
    [
        ("no rank", 0, {"shapes": {"x": (2, 5, 4)}}),
        ("one name for two sizes", 1, {"shapes": {"a": (3, 3), "b": (5, 3)}}),
        ("an input with an initialiser", 1, {"shapes": {"bias": (3,)}}),
        ("a hit that broadcasts", 0, {"values": {"#count_hits": 1}}),
        ("a branch on the number of hits", 1, {"values": {"#branch_y": 1}}),
    ],
)
def test_a_pin_gives_a_build_that_needs_no_other(kind, number, pins):
    model, feed = KINDS[kind][0], KINDS[kind][1][number]
    graph = netkiln.read(model, **pins)
    assert_agrees(netkiln.compile(graph, "reference"), model, feed)


def test_a_pinned_size_is_checked_and_must_exist():
    model, (_, four, _) = KINDS["a hit that broadcasts"]
    with pytest.raises(netkiln.Error, match="#count_hits must equal 1"):
        netkiln.compile(model, "reference", values={"#count_hits": 1}).run(four)
    with pytest.raises(netkiln.Error, match=r"no size #count_x; .* decides: #count_hits"):
        netkiln.read(model, values={"#count_x": 1})


def test_exported_c_names_the_flag(tmp_path):
    model = parse("float[n] x", HITS + "y = Squeeze(hits)", "int64[] y")
    netkiln.compile(model, threads=1).save(tmp_path)
    texts = (tmp_path / "nk_public.c").read_text()
    assert re.search(r"y \(Squeeze\).*--value '#count_hits=N'", texts)
    assert re.search(r"size.*--shape", texts)


def test_pins_fix_a_sequence_or_an_optional():
    model = KINDS["a sequence in and out"][0]
    with pytest.raises(netkiln.Error, match=r"(?s)'xs\[0\]'.*--shape"):
        netkiln.compile(model, "reference").save("unused")
    assert list(netkiln.read(model, {"xs[0]": (3,), "xs[1]": (1,)}).inputs) == [
        "xs[0]",
        "xs[1]",
        "more",
    ]
    assert list(netkiln.read(model, values={"xs": [normal(2)]}).inputs) == ["more"]
    model = KINDS["an optional in and out"][0]
    assert list(netkiln.read(model, values={"x": None}).inputs) == ["w"]


@pytest.mark.parametrize(
    "kind", ["no rank", "an input with an initialiser", "a sequence in and out"]
)
def test_the_command_line_takes_such_calls(kind, tmp_path):
    def flat(values):
        lists = {k: x for k, x in values.items() if isinstance(x, list)}
        items = {f"{k}[{i}]": x for k, xs in lists.items() for i, x in enumerate(xs)}
        return items | {k: x for k, x in values.items() if k not in lists}

    model, feed = KINDS[kind][0], KINDS[kind][1][1]
    onnx.save(model, tmp_path / "m.onnx")
    np.savez(tmp_path / "in.npz", **flat(feed))
    files = [f"{tmp_path}/m.onnx", f"{tmp_path}/in.npz", "-o", f"{tmp_path}/out.npz"]
    with pytest.raises(SystemExit, match="0"):
        main(["run", *files, "--target", "reference"])
    assert_close(dict(np.load(tmp_path / "out.npz")), flat(run_onnxruntime(model, feed)))
    with pytest.raises(SystemExit, match="0"):
        main(["verify", *files[:2], "--target", "reference"])


def test_a_json_file_gives_items_and_overrides(tmp_path, capsys):
    body = "c = ConcatFromSequence <axis = 0> (s) y = Mul(c, w)"
    model = parse("seq(float[n]) s, float[1] x, float[1] w", body)
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.float32([1]), "w"))
    onnx.save(model, tmp_path / "m.onnx")
    (tmp_path / "in.json").write_text('{"s[0]": [1.0], "s[1]": [2.0], "x": [0.0], "w": [5.0]}')
    with pytest.raises(SystemExit, match="0"):
        main(
            ["run", f"{tmp_path}/m.onnx", f"{tmp_path}/in.json", "--json", "--target", "reference"]
        )
    assert json.loads(capsys.readouterr().out) == {"y": [5, 10]}


def test_a_call_that_needs_the_models_file_says_that_it_has_changed(tmp_path):
    onnx.save(parse("float[n] x", "y = Neg(x)"), path := tmp_path / "m.onnx")
    program = netkiln.compile(path, "reference")
    path.unlink()
    with pytest.raises(netkiln.Error, match=r"m\.onnx has changed"):
        program(normal(0))


def test_every_shared_case_that_was_refused_is_right(shared):
    folders = sorted((shared / "cases").iterdir())
    cases = {folder: json.loads((folder / "case.json").read_text()) for folder in folders}
    refused = {folder: case for folder, case in cases.items() if case["fault"] == "refused"}
    assert refused
    for folder, case in refused.items():
        program = netkiln.compile(folder / "model.onnx", threads=1)
        outputs = program.run(dict(np.load(folder / "inputs.npz")))
        for name, expected in np.load(folder / "expected.npz").items():
            np.testing.assert_allclose(
                outputs[name],
                expected,
                case["rtol"],
                case["atol"],
                err_msg=folder.name,
                strict=True,
            )
