import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest

import netkiln
from netkiln import ops
from netkiln.ir import Graph
from netkiln.ops import build

RNG = np.random.default_rng(0)
FIRST, SECOND, TABLE, MIX = (
    RNG.standard_normal(shape, np.float32) / 4 for shape in [(13, 21), (21, 7), (50, 61), (61, 67)]
)
STRICT = "CFLAGS=-std=c11 -Wall -Werror -Wno-unused -Wno-unknown-pragmas"


def dense(name="model", x_name="x", y_name="y"):
    x = build.placeholder(x_name, np.float32, [5, 13])
    hidden = build.apply("tanh", ops.MatMul()(x, build.constant(FIRST)))
    return Graph({x_name: x}, {y_name: ops.MatMul()(hidden, build.constant(SECOND))}, name=name)


def lookup():
    ids = build.placeholder("ids", np.int64, ["n"])
    rows = ops.Gather(0)(build.constant(TABLE), ids)
    return Graph({"ids": ids}, {"y": ops.MatMul()(rows, build.constant(MIX))})


def saved(graph, folder, **options):
    netkiln.compile(graph, target="cpu", **options).save(folder)
    return folder


def make(folder, *arguments, ok=True):
    done = subprocess.run(["make", "-C", folder, *arguments], capture_output=True, text=True)
    assert (done.returncode == 0) == ok, done.stdout + done.stderr
    return done.stdout + done.stderr


def needs(*tools):
    return pytest.mark.skipif(not all(map(shutil.which, tools)), reason=f"needs {tools}")


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    root = tmp_path_factory.mktemp("a folder")
    for name, graph, threads in (("dense", dense(), 1), ("lookup", lookup(), 2)):
        make(saved(graph, root / name, threads=threads, name=name), STRICT)
    return root


@pytest.mark.parametrize("name", ["dense", "lookup"])
def test_make_check_passes(built, name):
    assert "ok y" in make(built / name, "check", STRICT)


def with_last_output(data, value):
    """After it come 32 bytes of limits, and an empty block of margins."""
    return data[:-44] + np.float32(value).tobytes() + data[-40:]


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda data: with_last_output(data, 9), "FAILED y"),
        (lambda data: with_last_output(data, np.nan), "1 values are wrong"),
        (lambda data: data[:-1], "cut short"),
        (lambda data: data[8:], "do not fit"),
    ],
)
def test_make_check_fails_on_other_vectors(built, tmp_path, spoil, message):
    folder = shutil.copytree(built / "dense", tmp_path / "dense")
    vectors = folder / "check/vectors.bin"
    vectors.write_bytes(spoil(vectors.read_bytes()))
    assert message in make(folder, "check", ok=False)


def test_a_build_survives_link_time_optimisation(tmp_path):
    assert "ok y" in make(saved(dense(), tmp_path / "dense"), "check", "CFLAGS=-flto")


@needs("c++")
def test_two_models_serve_concurrent_callers_in_one_cpp_program(built, tmp_path):
    command = ["c++", "-std=c++11", "-Wall", "-Wextra", "-pedantic", "-Werror", "-pthread"]
    command += [Path(__file__).with_name("two_models.cpp"), "-o", tmp_path / "program"]
    command += ["-Idense", "-Ilookup", "dense/libdense.a", "lookup/liblookup.a"]
    subprocess.run(command, cwd=built, check=True)
    rng = np.random.default_rng(1)
    x, ids = rng.standard_normal((5, 13), np.float32), rng.integers(50, size=1001)
    printed = subprocess.check_output([tmp_path / "program"], input=x.tobytes() + ids.tobytes())
    expected = np.append(np.tanh(x @ FIRST) @ SECOND, TABLE[ids] @ MIX)
    np.testing.assert_allclose(np.frombuffer(printed, np.float32), expected, atol=1e-5)


@needs("nm")
@pytest.mark.parametrize("name", ["dense", "lookup"])
def test_a_library_allocates_nothing_and_names_all_that_it_defines(built, name):
    def symbols(*options):
        listed = subprocess.check_output(["nm", *options, built / name / f"lib{name}.a"], text=True)
        rows = [line.split()[-2:] for line in listed.splitlines() if line[:1] in " 0" and line]
        return {symbol.lstrip("_") for kind, symbol in rows if kind not in "WV"}

    defined = symbols("-g", "--defined-only")
    assert f"{name}_run" in defined
    assert all(symbol.startswith(f"{name}_") for symbol in defined)
    needed = " ".join(symbols("-u") - defined)
    assert not any(word in needed for word in ("alloc", "memalign", "mmap", "brk"))
    assert name == "lookup" or "pthread" not in needed


def test_weights_can_be_a_c_array_and_clean_leaves_the_build_as_it_was(tmp_path):
    folder = saved(dense(), tmp_path / "dense")
    before = set(folder.rglob("*"))
    assert "ok y" in make(folder, "check", "WEIGHTS=array")
    assert (folder / "obj/weights.inc").read_text().count(",") == len(
        (folder / "weights.bin").read_bytes()
    )
    make(folder, "clean")
    assert set(folder.rglob("*")) == before


@pytest.mark.parametrize("name", ['*/ "$(error no)" ??/\n#error é', "math", "nk_model", "3"])
def test_any_names_stay_text(tmp_path, name):
    folder = saved(dense(name, name, name.upper()), tmp_path / "build")
    assert "largest error" in make(folder, "check", STRICT + " -O0")
    x = np.random.default_rng(1).standard_normal((5, 13), np.float32)
    y = netkiln.load(folder).run({name: x})[name.upper()]
    np.testing.assert_allclose(y, np.tanh(x @ FIRST) @ SECOND, atol=1e-5)


@pytest.mark.parametrize("name", ["", "Net", "my net", "2nd", "a__b", "a\n", 3])
def test_a_name_that_c_cannot_take_as_it_is_is_refused(name):
    with pytest.raises(netkiln.Error, match="name must be"):
        netkiln.compile(dense(), name=name)


def test_a_name_without_latin_letters_gives_a_header_that_suits_unistd(tmp_path):
    folder = saved(dense("模型"), tmp_path / "build")
    command = ["cc", "-fsyntax-only", "-include", "unistd.h", folder / "model_x.h"]
    subprocess.run(command, check=True)


def test_a_softmax_over_a_row_that_turns_out_empty_reads_nothing(tmp_path):
    x = build.placeholder("x", np.float32, [3, "n"])
    rest = ops.Slice((0, 1), (1, 1), (3, x.shape[1] - 1))(x)
    program = netkiln.compile(Graph({"x": x}, {"y": ops.Softmax(1)(rest)}), threads=1)
    program.save(tmp_path / "build", {"x": FIRST[:3, :1]})
    assert "ok y" in make(tmp_path / "build", "check", "CFLAGS=-O1 -fsanitize=address")


@pytest.mark.parametrize("scatter", [False, True])
def test_an_index_into_a_tensor_that_turns_out_empty_touches_no_memory(tmp_path, scatter):
    x = build.placeholder("x", np.float32, ["n"])
    rest = ops.Slice((1,), (1,), (x.shape[0] - 1,))(x)
    index, update = build.constant(np.array([3, 0, 2])), build.constant(SECOND[0, :3])
    y = ops.Scatter(0, "set")(rest, update, index) if scatter else ops.Gather(0)(rest, index)
    netkiln.compile(Graph({"x": x}, {"y": y}), threads=1).save(tmp_path / "b", {"x": FIRST[0]})
    assert "ok y" in make(tmp_path / "b", "check", "CFLAGS=-O1 -fsanitize=address")
    # The size, the input's bytes, and the input.
    vectors = np.int64([1, 4]).tobytes() + np.float32(1).tobytes()
    (tmp_path / "b/check/vectors.bin").write_bytes(vectors)
    printed = make(tmp_path / "b", "check", "CFLAGS=-O1 -fsanitize=address", ok=False)
    assert "an index is out of range" in printed


def test_scalars_empty_tensors_narrow_types_and_names_that_look_alike(tmp_path):
    types = {"a.b": ("f2", [3, "t"]), "A/B": ("i1", []), "int": ("?", ["T"]), "": ("f4", [0, 2])}
    inputs = {name: build.placeholder(name, *described) for name, described in types.items()}
    outputs = {f"{name}!": build.cast(x, "bfloat16") for name, x in inputs.items()}
    folder = saved(Graph(inputs, outputs | {"same": inputs["A/B"]}), tmp_path / "build")
    assert make(folder, "check", STRICT).count("largest error 0 ") == 5


def test_sizes_that_would_overflow_are_refused():
    inputs = {name: build.placeholder(name, np.uint8, [name]) for name in "abc"}
    a, b, c = (build.reshape(x, (x.shape[0], *[1] * i)) for i, x in enumerate(inputs.values()))
    program = netkiln.compile(Graph(inputs, {"y": build.add(build.add(a, b), c)}), target="cpu")
    with pytest.raises(netkiln.Error, match="too large to address, but a = 4194304"):
        program.run({name: np.zeros(1 << 22, np.uint8) for name in inputs})
