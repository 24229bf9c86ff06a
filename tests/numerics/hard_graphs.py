"""Seeded random ONNX models, hard data for them, and an oracle that owes nothing to netkiln.

The oracle computes each operator's formula in float64, and rounds once. It then runs again with
noise wherever an honest float32 evaluation may differ: in sums, by their terms' magnitudes, and in
functions that are not correctly rounded. How far those runs move an element is the allowance for
its conditioning. Plain arithmetic gets no noise, so a rewrite that reorders it has no excuse.
"""

import math
from typing import NamedTuple

import numpy as np

from tests.numerics import formulas
from tests.onnx_models import make_model, node

FILL, MASK = 9.97e36, -1e9
OFFSETS = (1, 100.25, 1013.25, -40000)
#: A few units in float32's last place, and the step of its denormals.
ROUNDING, DENORMAL = 2.0**-22, 2.0**-149
NOISY_RUNS, MARGIN = 8, 4
FOLDED = ("Add", "Sub", "Mul", "Div", "BatchNormalization")
STEPS = {}


class Step(NamedTuple):
    """`error` gives the size to which an honest error is proportional, if there can be one."""

    kind: str
    inputs: list
    formula: object
    error: object


def own_size(y, *operands):
    return abs(y)


def no_size(y, *operands):
    """Exact, but for the sign of a zero."""
    return np.zeros(y.shape)


class HardGraph:
    def __init__(self, seed, dtype=np.float32):
        self.rng, self.dtype = np.random.default_rng(seed), np.dtype(dtype)
        self.offset = self.pick(OFFSETS)
        self.nodes, self.weights, self.steps = [], {}, {}
        wide = self.chance(0.3)  # Enough channels and pixels for Winograd and the sparse kernels.
        space = self.rng.integers(12, 17, 2) if wide else self.rng.integers(3, 10, 2)
        channels = self.pick((16, 32) if wide else (1, 3, 4, 7))
        self.shapes = {"x": (1 if wide else self.pick((1, 2)), channels, *space.tolist())}
        names = list(STEPS)
        odds = np.array([STEPS[name][1] for name in names], float)
        self.last = "x"
        for name in self.rng.choice(names, self.rng.integers(1, 5), p=odds / odds.sum()):
            self.last = STEPS[name][0](self, self.last)
        declared = {"x": (self.dtype, self.shapes["x"])}
        self.model = make_model(self.nodes, declared, [self.last], self.weights)

    def pick(self, options):
        return options[self.rng.integers(len(options))]

    def chance(self, probability):
        return self.rng.random() < probability

    def constant(self, value, dtype=None):
        self.weights[name := f"c{len(self.weights)}"] = np.asarray(value, dtype or self.dtype)
        return name

    def add(self, kind, inputs, formula, error=None, **attributes):
        name = f"t{len(self.steps)}"
        self.nodes.append(node(kind, inputs, [name], **attributes))
        self.steps[name] = Step(kind, [x for x in inputs if x], formula, error)
        known = {key: np.ones(shape) for key, shape in self.shapes.items()} | self.weights
        with np.errstate(all="ignore"):
            self.shapes[name] = formula(*(known[x] for x in inputs if x)).shape
        return name

    def hard_input(self):
        rng, shape = self.rng, self.shapes["x"]
        x = rng.standard_normal(shape)
        match self.pick(("tame", "tame", "offset", "offset", "rows", "unit", "tiny", "negative")):
            case "offset":
                x = self.offset + x * self.pick((1, 2**-7))
            case "rows":
                x = np.broadcast_to(x[..., :1] * self.pick((1, 1e5)), shape).copy()
            case "unit":
                x = np.clip(x + 0.5, 0, 1)
            case "tiny":
                x *= self.pick((1e-20, 1e-39))
            case "negative":
                x -= 90
        for _ in range(self.pick((0, 1, 1, 2))):
            special = self.pick((np.nan, np.inf, -np.inf, FILL, MASK, 0.0, -0.0, 1e-40))
            count = self.pick((1, 1, 3, x.size // 4 if np.isfinite(special) else 1))
            x.flat[rng.integers(x.size, size=count)] = special
        with np.errstate(over="ignore"):
            return x.astype(self.dtype)

    def run(self, x, noise=None):
        values = {name: w.astype(float) for name, w in (self.weights | {"x": x}).items()}
        sums = {}  # The magnitudes of products' terms, times the scales that fold into them.
        for name, step in self.steps.items():
            operands = [values[key] for key in step.inputs]
            y = step.formula(*operands)
            if noise and step.error:
                y = noise(y, size := step.error(y, *operands))
            if noise and step.kind in ("Conv", "MatMul"):
                sums[name] = size
            elif step.kind in FOLDED and step.inputs[0] in sums and step.inputs[1] in self.weights:
                size, constants = sums[step.inputs[0]], operands[1:]
                sums[name] = abs(step.formula(size, *constants) - step.formula(0, *constants))
                y = noise(y, sums[name])
            values[name] = y.astype(np.float32).astype(float)
        return values[self.last].astype(self.dtype)

    def oracle(self, x):
        """The output, and each element's allowance. That is infinite where it is undetermined."""
        with np.errstate(all="ignore"):
            expected = self.run(x)
            want, spread = expected.astype(float), np.zeros(expected.shape)
            for run in range(NOISY_RUNS):
                got = self.run(x, _Noise(run)).astype(float)
                same = (got == want) | (np.isnan(got) & np.isnan(want))
                gap = np.nan_to_num(abs(got - want), nan=np.inf, posinf=np.inf)
                spread = np.maximum(spread, np.where(same, 0, gap))
        return expected, MARGIN * spread


class _Noise:
    """Runs come in pairs with opposite signs, so that both sides of every value are tried."""

    def __init__(self, run):
        self.rng, self.sign = np.random.default_rng(run // 2), (-1) ** run

    def __call__(self, y, size):
        shares = self.sign * self.rng.choice((-1, 1), y.shape) * self.rng.uniform(0.5, 1.5, y.shape)
        error = np.where((size > 0) & np.isfinite(y), ROUNDING * size + 2 * DENORMAL, 0)
        moved = np.where(error > 0, y + shares * error, np.where(y == 0, shares * 0.0, y))
        # Partial sums this large may overflow, in an order that nothing fixes.
        return np.where(np.isfinite(size) & (size > 3e38), self.sign * np.inf, moved)


def step(odds):
    def register(function):
        STEPS[function.__name__] = function, odds
        return function

    return register


def _linear(formula):
    """The error of a sum of products follows the magnitudes of its finite terms."""
    return lambda y, *operands: formula(
        *(abs(np.nan_to_num(x, posinf=0, neginf=0)) for x in operands)
    )


_ARITHMETIC = {"Add": np.add, "Sub": np.subtract, "Mul": np.multiply, "Div": np.divide}
_FUNCTIONS = {
    "Exp": np.exp,
    "Log": np.log,
    "Tanh": np.tanh,
    "Sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "Erf": np.vectorize(math.erf),
    "Softplus": lambda x: np.logaddexp(x, 0),
    "Elu": lambda x: np.where(x < 0, np.expm1(x), x),
}
_EXACT = {"Neg": np.negative, "Abs": np.abs, "Sqrt": np.sqrt, "Reciprocal": np.reciprocal}


def _apply(g, kind, x, value):
    return g.add(kind, [x, g.constant(value)], _ARITHMETIC[kind])


def _per_channel(g, x):
    return g.rng.standard_normal((g.shapes[x][1], 1, 1))


@step(5)
def arithmetic(g, x):
    for _ in range(g.pick((1, 2, 3))):
        kind = g.pick(list(_ARITHMETIC))
        offsets, factors = (g.offset, g.offset, 1, 1e-8, 0.0, -0.0), (0.9, -1, 100, 0.01, 0.0, 1)
        constants = offsets if kind in ("Add", "Sub") else factors[: 4 if kind == "Div" else None]
        x = _apply(g, kind, x, g.pick((*constants, _per_channel(g, x))))
    return x


@step(1)
def guarded_log(g, x):
    x = _apply(g, "Add", _apply(g, "Add", g.add("Neg", [x], np.negative), 1), 1e-7)
    return g.add("Log", [x], np.log, own_size)


@step(4)
def function(g, x):
    kind = g.pick([*_FUNCTIONS, *_EXACT, "Relu", "Pow"])
    if kind == "Relu":
        return g.add(kind, [x], lambda x: np.maximum(x, 0), no_size)
    if kind == "Pow":
        exponent = g.constant(g.pick((2, 3, 0.5, -0.5, -2, 1.5)))
        return g.add(kind, [x, exponent], lambda x, n: x ** np.full(x.shape, n), own_size)
    return g.add(kind, [x], (_FUNCTIONS | _EXACT)[kind], own_size if kind in _FUNCTIONS else None)


@step(1)
def residual(g, x):
    other = g.pick([name for name, shape in g.shapes.items() if shape == g.shapes[x]])
    kind = g.pick(("Add", "Sub", "Mul"))
    return g.add(kind, [x, other], _ARITHMETIC[kind])


def _weights(g, shape, terms):
    w = g.rng.standard_normal(shape) / np.sqrt(terms)
    if g.chance(0.3):
        w *= g.rng.random(shape) < 0.04
    elif g.chance(0.2):
        w[g.rng.random(shape) < 0.1] = 1e-41
    return g.constant(w)


@step(5)
def conv(g, x):
    _, channels, *space = g.shapes[x]
    size, stride, groups = g.pick((1, 3, 3)), g.pick((1, 1, 1, 2)), g.pick((1, 1, 1, channels))
    pad = size // 2 if g.chance(0.7) or min(space) < size else 0
    filters = channels if groups > 1 or channels >= 16 else g.pick((1, 5, 16))
    w = _weights(g, (filters, channels // groups, size, size), channels // groups * size**2)

    def formula(x, w, bias):
        return formulas.conv(x, w, stride, pad, groups) + bias[:, None, None]

    bias = g.constant(g.rng.standard_normal(filters) * g.pick((0, 1, 1)))
    settings = {"strides": [stride] * 2, "pads": [pad] * 4, "group": groups}
    y = g.add("Conv", [x, w, bias], formula, _linear(formula), **settings)
    return batch_norm(g, y) if g.chance(0.4) else y


@step(1)
def conv_transpose(g, x):
    channels, size, dilation = g.shapes[x][1], g.pick((1, 2, 3, 4)), g.pick((1, 1, 1, 2))

    def formula(x, w):
        return formulas.conv_transpose(x, w, 2, dilation)

    w = _weights(g, (channels, 3, size, size), channels)
    settings = {"strides": [2, 2], "dilations": [dilation] * 2}
    return g.add("ConvTranspose", [x, w], formula, _linear(formula), **settings)


@step(2)
def matmul(g, x):
    def formula(x, w):
        return np.einsum("...k,kn->...n", x, w)

    depth = g.shapes[x][-1]
    w = _weights(g, (depth, g.pick((3, 8, 33))), depth)
    return g.add("MatMul", [x, w], formula, _linear(formula))


@step(1)
def batch_norm(g, x):
    def formula(x, *statistics):
        gain, bias, mean, variance = (p[:, None, None] for p in statistics)
        return (x - mean) / np.sqrt(variance + 1e-5) * gain + bias

    def error(y, x, gain, bias, mean, variance):
        return abs(y - bias[:, None, None]) + abs(bias[:, None, None])

    gain, bias, mean, variance = g.rng.standard_normal((4, g.shapes[x][1]))
    statistics = gain, bias, mean + g.pick((0, 0, g.offset)), variance**2 * g.pick((1, 1e-4))
    return g.add("BatchNormalization", [x, *map(g.constant, statistics)], formula, error)


@step(2)
def norm(g, x):
    def error(y, *operands):
        return np.where(y == 0, 0, abs(y) + 1)

    if g.chance(0.25):
        return g.add(
            "LpNormalization",
            [x],
            lambda x: np.where(
                x.any(-1, keepdims=True), x / np.sqrt((x * x).sum(-1))[..., None], 0
            ),
            own_size,
        )
    kind, axes = g.pick((("LayerNormalization", (3,)), ("InstanceNormalization", (2, 3))))
    count = g.shapes[x][3 if len(axes) == 1 else 1]
    inputs = [x, g.constant(np.ones(count)), g.constant(np.zeros(count))]
    return g.add(kind, inputs, lambda x, *_: formulas.normalized(x, axes), error)


@step(2)
def softmax(g, x):
    if g.chance(0.5):
        mask = MASK if g.dtype.itemsize > 2 else -6e4
        hidden = g.rng.random(g.shapes[x][-1]) < 0.3
        x = _apply(g, "Add", x, np.where(hidden, g.pick((mask, -np.inf)), 0))
    axis = g.pick((1, 3, 3))

    def error(y, x):
        """`x - max` is rounded before it is an exponent."""
        return y * (1 - np.log(np.maximum(y, DENORMAL)))

    return g.add("Softmax", [x], lambda x: formulas.softmax(x, axis), error, axis=axis)


@step(2)
def reduce(g, x):
    kind, axes = g.pick(("Mean", "Sum", "Max")), g.pick(((1,), (3,), (2, 3)))

    def formula(x, _):
        return getattr(np, kind.lower())(x, axes, keepdims=True)

    def exact_but_for_cancellation(y, x, _):
        return 2.0**-26 * _linear(formula)(y, x, _)

    error = {"Mean": exact_but_for_cancellation, "Sum": _linear(formula), "Max": no_size}[kind]
    y = g.add(f"Reduce{kind}", [x, g.constant(axes, np.int64)], formula, error)
    return g.add("Sub", [x, y], np.subtract) if g.chance(0.5) else y


@step(1)
def pool(g, x):
    stride = g.pick((1, 2))
    settings = {"kernel_shape": [3, 3], "strides": [stride] * 2, "pads": [1] * 4}

    def greatest(x):
        return formulas.windows(x, 3, stride, 1, -np.inf).max((4, 5))

    def average(x):
        sums, counts = (
            formulas.windows(a, 3, stride, 1).sum((4, 5)) for a in (x, np.ones(x.shape))
        )
        return sums / counts

    if g.chance(0.5):
        return g.add("MaxPool", [x], greatest, no_size, **settings)
    return g.add("AveragePool", [x], average, lambda y, x: 9 * _linear(average)(y, x), **settings)


@step(1)
def resize(g, x):
    def formula(x, _):
        return formulas.doubled(formulas.doubled(x, 2), 3)

    scales = g.constant([1, 1, 2, 2], np.float32)
    how = {"mode": "linear", "coordinate_transformation_mode": "asymmetric"}
    return g.add("Resize", [x, "", scales], formula, _linear(formula), **how)


@step(1)
def transpose(g, x):
    order = g.pick(((0, 2, 3, 1), (0, 3, 1, 2), (0, 1, 3, 2)))
    return g.add("Transpose", [x], lambda x: x.transpose(order), perm=order)
