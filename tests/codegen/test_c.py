import ctypes
import itertools
import re
import shutil
import subprocess

import ml_dtypes
import numpy as np
import pytest

from netkiln import ops
from netkiln.codegen import c
from netkiln.ir import Range, dims
from netkiln.ir.errors import UnsupportedError
from netkiln.ir.types import is_float
from netkiln.ops.elementwise import FUNCTIONS
from tests.codegen.conftest import FLAGS

NAMES = (
    "bool int8 uint8 int16 uint16 int32 uint32 int64 uint64 float16 float32 float64 bfloat16 "
    "int4 uint4 int2 uint2 float8_e4m3fn float8_e4m3fnuz float8_e5m2 float8_e5m2fnuz "
    "float8_e8m0fnu float6_e2m3fn float6_e3m2fn float4_e2m1fn"
)
DTYPES = [np.dtype(name) for name in NAMES.split()]
NARROW = [dtype for dtype in DTYPES if is_float(dtype) and dtype.itemsize < 4]
FLOAT32 = np.dtype(np.float32)
TRAP = ["-fsanitize=undefined,float-cast-overflow", "-fsanitize-undefined-trap-on-error"]
HOSTILE = ['a"b\\', "*/ #error /*", "??/\n#error", "*\\\n/", "é中\x01" + "7", "%s", "", "9lives"]


@pytest.fixture(autouse=True)
def quiet():
    with np.errstate(all="ignore"):
        yield


def values(dtype):
    """The edge cases of `dtype`, and some seeded values."""
    rng = np.random.default_rng(0)
    if dtype == np.bool_:
        return np.array([False, True])
    if is_float(dtype):
        edges = [0, 0.5, 1, 1.5, 2, 2.5, 3, 127.5, 256, 2**31, 2**32, 2**63, 2**64, np.inf]
        return np.array(
            [*edges, *(-float(x) for x in edges), np.nan, *rng.normal(0, 3, 9)], float
        ).astype(dtype)
    whole = Range.of_type(dtype)
    edges = [whole.low, whole.low + 1, whole.high, whole.high // 3, *range(-3, 9), 31, 32, 63, 64]
    return np.array([n for n in edges if whole.low <= n <= whole.high], dtype)


def loop(name, sources, target, expression):
    """A C function that computes `expression`, over x0, x1 and so on, for each element."""
    parameters = "".join(f"const {c.storage(t)} *a{i}, " for i, t in enumerate(sources))
    loads = "".join(f"{c.ctype(t)} x{i} = {c.load(t, f'a{i}[i]')};" for i, t in enumerate(sources))
    return (
        f"void f_{name}({parameters}{c.storage(target)} *restrict y, int n) {{"
        f"for (int i = 0; i < n; i++) {{ {loads} y[i] = {c.store(target, expression)}; }} }}\n"
    )


def call(library, name, operands, target):
    y = np.empty(len(operands[0]), target)
    library[f"f_{name}"](*(x.ctypes for x in (*operands, y)), len(y))
    return y


def assert_same(actual, expected, message, steps=0):
    if is_float(expected.dtype):
        limits = ml_dtypes.finfo(expected.dtype)
        allowed = steps * float(limits.eps), steps * float(limits.smallest_subnormal)
        actual, expected = actual.astype(float), expected.astype(float)
        np.testing.assert_allclose(actual, expected, *allowed, err_msg=message)
    else:
        assert actual.tolist() == expected.tolist(), message


@pytest.mark.parametrize("dtype", DTYPES[:15], ids=str)
def test_every_function_means_what_it_does_in_numpy(compiled, dtype):
    barred = {"float": not is_float(dtype), "number": dtype == np.bool_, "bits": is_float(dtype)}
    cases, text = {}, ""
    for name, function in FUNCTIONS.items():
        if barred.get(function.domain):
            continue
        types = [np.dtype(bool), dtype, dtype] if name == "where" else [dtype] * function.arity
        target = np.dtype(bool) if function.is_test else dtype
        cases[name] = [x.flatten() for x in np.meshgrid(*map(values, types))], target
        text += loop(name, types, target, c.function(name, dtype, ["x0", "x1", "x2"][: len(types)]))
    library = compiled(text, *TRAP)
    for name, (operands, target) in cases.items():
        # NumPy computes few functions in 4 bits, and would round each step of a sigmoid.
        wide = "int8" if "int4" in dtype.name else "f8" if name == "sigmoid" else None
        given = [x.astype(wide) if wide and x.dtype == dtype else x for x in operands]
        expected = np.asarray(FUNCTIONS[name].numpy(*given)).astype(target)
        inexact = name == "pow" or (FUNCTIONS[name].domain == "float" and name != "round")
        steps = inexact * (4 if dtype.itemsize >= 4 else 1)
        assert_same(call(library, name, operands, target), expected, name, steps)


def test_literal_operands_change_no_result(compiled):
    x = values(FLOAT32)
    literals = [-2, -0.5, 0, 0.5, 2, 3, np.inf, np.nan]
    cases = list(itertools.product(["min", "max", "pow", "sub"], literals, [1, -1]))
    text = "".join(
        loop(i, [FLOAT32], FLOAT32, c.function(f, FLOAT32, ["x0", c.literal(k, FLOAT32)][::order]))
        for i, (f, k, order) in enumerate(cases)
    )
    library = compiled(text)
    for i, (f, k, order) in enumerate(cases):
        expected = FUNCTIONS[f].numpy(*[x, np.full_like(x, k)][::order])
        assert_same(call(library, i, [x], FLOAT32), expected, f"{f} {k}", steps=2)


def test_casts_match_the_reference(compiled):
    some = [np.dtype(name) for name in ("bool", "int32", "float32")]
    pairs = [*itertools.product(DTYPES[:12], DTYPES[:12])]
    pairs += [(a, b)[::order] for a in DTYPES[12:] for b in some for order in (1, -1)]
    text = "".join(loop(f"{a}_{b}", [a], b, c.cast(a, b, "x0")) for a, b in pairs)
    library = compiled(text, *TRAP)
    for a, b in pairs:
        actual = call(library, f"{a}_{b}", [values(a)], b)
        assert_same(actual, ops.Cast(b).evaluate(values(a)), f"{a} to {b}")


def test_a_double_is_rounded_to_half_only_once(compiled):
    x, half = 1 + 2.0**-11 + np.array([-1e-12, 0, 1e-12]), np.dtype(np.float16)
    library = compiled(loop("cast", [x.dtype], half, c.cast(x.dtype, half, "x0")))
    assert call(library, "cast", [x], half).tolist() == [1, 1, 1 + 2.0**-10]


@pytest.mark.parametrize("dtype", NARROW, ids=str)
def test_narrow_floats_convert_at_every_code_and_every_tie(compiled, dtype):
    library = compiled(loop("load", [dtype], FLOAT32, "x0") + loop("store", [FLOAT32], dtype, "x0"))
    codes = np.arange(2 ** ml_dtypes.finfo(dtype).bits, dtype=f"u{dtype.itemsize}").view(dtype)
    assert_same(call(library, "load", [codes], FLOAT32), codes.astype(FLOAT32), "load")
    exact = np.unique(codes.astype(float))
    exact = exact[np.isfinite(exact)]
    exact = np.append(exact, 2 * exact[-1] - exact[-2])
    ties = ((exact[1:] + exact[:-1]) / 2).astype(FLOAT32)
    near = [np.nextafter(ties, FLOAT32.type(side)) for side in (-np.inf, np.inf)]
    x = np.concatenate([ties, *near, codes.astype(FLOAT32), values(FLOAT32)])
    expected = x.astype(dtype)
    if dtype.name == "float8_e8m0fnu":  # Before 0.7, ml_dtypes rounds these denormals up.
        expected[(x > 0) & (x < 1.5 * 2.0**-127)] = 2.0**-127
    assert_same(call(library, "store", [x], dtype), expected, "store")


def test_literals_are_exact(compiled):
    cases = {dtype: values(dtype) for dtype in DTYPES}
    for dtype in map(np.dtype, ("f4", "f8")):
        noise = np.frombuffer(np.random.default_rng(0).bytes(800), dtype)
        cases[dtype] = np.concatenate([cases[dtype], noise, [np.finfo(dtype).smallest_subnormal]])
    text = "".join(
        f"const {c.ctype(t)} table_{t}[] = {{{', '.join(c.literal(v, t) for v in x)}}};\n"
        for t, x in cases.items()
    )
    library = compiled(text, "-Werror")
    for dtype, x in cases.items():
        computed = np.dtype({"float": "f4"}.get(c.ctype(dtype), c.ctype(dtype).removesuffix("_t")))
        table = (ctypes.c_char * (computed.itemsize * len(x))).in_dll(library, f"table_{dtype}")
        assert_same(np.frombuffer(table, computed), x.astype(computed), dtype.name)


@pytest.mark.parametrize(
    "name",
    [
        "exp",
        "expm1",
        "log",
        "log1p",
        "sin",
        "cos",
        "asin",
        "acos",
        "atan",
        "tanh",
        "erf",
        "sigmoid",
    ],
)
def test_fast_functions_are_within_a_few_units_in_the_last_place(compiled, name):
    rng = np.random.default_rng(0)
    every_scale = np.frombuffer(rng.bytes(200_000), FLOAT32)
    ordinary, underflowing = rng.normal(0, 3, 50_000), rng.uniform(-110, 110, 50_000)
    x = np.concatenate([every_scale, ordinary, underflowing, values(FLOAT32)], dtype="f4")
    text = loop(name, [FLOAT32], FLOAT32, c.function(name, FLOAT32, ["x0"]))
    actual = call(compiled(text, "-O3", "-march=native"), name, [x], FLOAT32)
    expected = FUNCTIONS[name].numpy(x.astype(float)).astype(FLOAT32)
    assert_same(actual, expected, name, steps=5)
    assert (np.signbit(actual) == np.signbit(expected))[expected == 0].all()
    if name in ("tanh", "erf"):
        assert np.nanmax(abs(actual)) == 1 == abs(actual[abs(x) > 9]).min()


def test_erf_is_within_one_unit_in_the_last_place_near_one(compiled):
    x = np.linspace(2.5, 5, 10_000, dtype=FLOAT32)
    text = loop("erf", [FLOAT32], FLOAT32, c.function("erf", FLOAT32, ["x0"]))
    actual = call(compiled(text, "-O3", "-march=native"), "erf", [x], FLOAT32)
    np.testing.assert_allclose(actual, FUNCTIONS["erf"].numpy(x.astype(float)), 0, 2**-24)


def test_a_power_is_within_one_unit_in_the_last_place_and_exact_where_it_can_be(compiled):
    rng = np.random.default_rng(0)
    text = loop("pow", [FLOAT32] * 2, FLOAT32, c.function("pow", FLOAT32, ["x0", "x1"]))
    library = compiled(text, "-O3", "-march=native")

    def check(x, y, steps):
        x, y = (np.array(a, FLOAT32).ravel() for a in np.broadcast_arrays(x, y))
        expected = (x.astype(float) ** y.astype(float)).astype(FLOAT32)
        assert_same(call(library, "pow", [x, y], FLOAT32), expected, "pow", steps=steps)

    every_scale = np.frombuffer(rng.bytes(400_000), FLOAT32)
    check(every_scale, rng.normal(0, 1, len(every_scale)), 1)
    check(rng.normal(1, 0.01, 50_000), rng.normal(0, 5000, 50_000), 1)
    check(np.arange(-10, 11)[:, None], np.arange(8), 0)
    check(np.arange(4096) ** 2, 0.5, 0)
    check(2, np.arange(-149, 129), 0)


@pytest.mark.parametrize(
    "compiler",
    [
        "x86_64-linux-gnu-gcc -march=haswell",
        "x86_64-linux-gnu-gcc -march=skylake-avx512",
        "aarch64-linux-gnu-gcc",
    ],
)
def test_activations_vectorise(tmp_path, compiler):
    if not shutil.which(compiler.split()[0]):
        pytest.skip(f"needs {compiler}")
    names = ["exp", "log", "tanh", "erf", "sigmoid", "round", "floor", "ceil", "sqrt", "sign"]
    names += ["expm1", "log1p", "sin", "cos", "atan"]
    bodies = [c.function(name, FLOAT32, ["x0"]) for name in names]
    bodies += [c.function("pow", FLOAT32, ["x0", other]) for other in ("x1", "0.75f")]
    bodies += [c.function("max", FLOAT32, ["x0", other]) for other in ("x1", "0.0f")]
    bodies += [c.cast(FLOAT32, np.dtype(name), "x0") for name in ("int8", "float16", "bfloat16")]
    text = "".join(loop(i, [FLOAT32] * 2, FLOAT32, body) for i, body in enumerate(bodies))
    for name, content in (c.MATH_HEADER | {"loops.c": text}).items():
        (tmp_path / name).write_text(content)
    options = ["-O2", "-ftree-vectorize", "-fopt-info-vec", "-include", "nk_math.h", "-S"]
    said = subprocess.run(
        [*compiler.split(), *FLAGS, *options, "loops.c"],
        cwd=tmp_path,
        capture_output=True,
        text=True,
    ).stderr
    lines = {int(n) for n in re.findall(r"loops.c:(\d+):.*loop vectorized", said)}
    assert [body for n, body in enumerate(bodies, 1) if n not in lines] == []


def test_dimensions_are_computed_as_in_python(compiled):
    rng, m, n = np.random.default_rng(0), dims.size("m"), dims.size("n")
    pool = [m, n, m - 7, 3 - n, 2, -3, 5]
    steps = [lambda a, b: a - b, lambda a, b: a * b, lambda a, b: a // (b or 1)] * 2
    steps += [dims.minimum, dims.maximum]
    for _ in range(120):
        a, b = pool[rng.integers(len(pool))], pool[rng.integers(7)]
        pool.append(steps[rng.integers(len(steps))](a, b))
    body = "".join(f"*y++ = 1 - {c.dim(d, str)};" for d in pool)
    library = compiled(f"void f(int64_t m, int64_t n, int64_t *y) {{ {body} }}", *TRAP)
    y = np.empty(len(pool), np.int64)
    for sizes in itertools.product([1, 7, 12], [2, 3, 29]):
        library.f(*map(ctypes.c_int64, sizes), y.ctypes)
        assert y.tolist() == [
            1 - dims.substitute(d, dict(zip("mn", sizes, strict=True))) for d in pool
        ]


def test_hostile_text_stays_text(compiled):
    text = "".join(
        f"{c.comment(text)} const char *{c.identifier(text)}_{i} = {c.string(text)};\n"
        for i, text in enumerate(HOSTILE)
    )
    library = compiled(text, "-std=c11", "-Wall", "-Werror")
    for i, text in enumerate(HOSTILE):
        assert ctypes.c_char_p.in_dll(library, f"{c.identifier(text)}_{i}").value == text.encode()


def test_a_type_that_c_cannot_hold_is_refused_by_name():
    with pytest.raises(UnsupportedError, match="complex64"):
        c.ctype(np.dtype(np.complex64))
