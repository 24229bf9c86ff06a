"""The steps that grow a random graph. Each takes a `Grower`, and gives a new tensor or None."""

import numpy as np

from netkiln import ops
from netkiln.ir import dims
from netkiln.ir.types import is_float
from netkiln.ops import build
from netkiln.ops.shapes import replaced

SMALL = (1, 2, 3, 4, 5, 7, 9, 11, 13)
WIDE = (1, 2, 3, 5, 7, 8, 9, 15, 16, 17, 23, 31, 32, 33, 63, 64, 65)
DTYPES = (np.float32, np.int8, np.uint8, np.int16, np.int32, np.int64, np.bool_)
ANY = "fiub"
STEPS = {}


def step(weight):
    def register(function):
        STEPS[function.__name__] = function, weight
        return function

    return register


@step(3)
def activation(g):
    x = g.tensor()
    if g.chance(0.4):
        return build.minimum(build.maximum(x, 0), 1.5) if g.chance(0.3) else build.maximum(x, 0)
    return build.apply(g.pick(("sigmoid", "tanh", "erf", "exp", "neg", "abs")), x)


@step(1)
def smooth(g):
    x = g.tensor()
    above_one, inside_one = build.add(build.apply("abs", x), 1.25), build.apply("tanh", x)
    names, argument = g.pick(
        (
            ("expm1 sin cos atan sinh cosh asinh", x),
            ("sqrt log log1p acosh", above_one),
            ("tan asin acos atanh", build.mul(inside_one, 0.75)),
        )
    )
    if g.chance(0.2):
        return build.apply("pow", above_one, g.pick((2, 3, 0.5, -0.5, 1.7, inside_one)))
    return build.apply(g.pick(names.split()), argument)


@step(4)
def arithmetic(g):
    x = g.tensor()
    y, function = g.partner(x), g.pick(("add", "add", "sub", "mul", "mul", "div", "min", "max"))
    if function == "div":
        return build.div(x, build.add(build.apply("abs", y), 0.5))
    return build.apply(function, *((x, y) if g.chance(0.7) else (y, x)))


@step(1)
def discontinuous(g):
    x = g.tensor(exact=True)
    if g.chance(0.3):
        return build.apply(g.pick(("rem", "mod")), x, g.pick((0.75, -0.5)))
    return build.apply(g.pick(("floor", "ceil", "trunc", "round", "sign")), x)


@step(1)
def select(g):
    x = g.tensor("fiu", exact=True)
    test = build.apply(g.pick(("eq", "lt", "le")), x, g.partner(x, exact=True))
    return test if g.chance(0.4) else build.where(test, g.partner(x), g.partner(x))


@step(2)
def integer(g):
    x = g.tensor("iub")
    functions = ["not", "and", "or", "xor", "min", "max"]
    if x.dtype != np.bool_:
        functions += ["add", "sub", "mul", "div", "rem", "mod", "neg", "abs", "sign"]
        functions += ["shl", "shr", "pow"]
    function = g.pick(functions)
    if function in ("not", "neg", "abs", "sign"):
        return build.apply(function, x)
    small = function in ("shl", "shr", "pow")
    return build.apply(function, x, g.pick((0, 1, 2, 3)) if small else g.partner(x))


@step(2)
def cast(g):
    x = g.tensor(ANY, exact=True)
    return ops.Cast(np.dtype(g.pick(DTYPES) if g.chance(0.5) else np.float32))(x)


@step(1)
def from_sizes(g):
    x = g.tensor()
    axis = g.axis(x)
    numbers = build.positions(x.shape, axis) if g.chance(0.6) else ops.Sizes((x.shape[axis],), ())()
    return build.add(x, build.mul(build.cast(numbers, x.dtype), 0.125))


@step(3)
def reshape(g):
    x = g.tensor(ANY)
    axis, shape = g.axis(x), x.shape
    dim = shape[axis]
    factors = [n for n in range(2, dim) if dim % n == 0] if isinstance(dim, int) else []
    if g.chance(0.45):
        end = axis + g.pick((2, 2, 3))
        return ops.Reshape((*shape[:axis], dims.product(shape[axis:end]), *shape[end:]))(x)
    factor = g.pick(factors or [1])
    return ops.Reshape((*shape[:axis], factor, dim // factor, *shape[axis + 1 :]))(x)


@step(3)
def transpose(g):
    x = g.tensor(ANY)
    return ops.Transpose(tuple(g.rng.permutation(x.rank).tolist()))(x)


@step(1)
def broadcast(g):
    x = g.tensor(ANY)
    shape = tuple(g.pick(SMALL[:4]) if dim == 1 else dim for dim in x.shape)
    return ops.Broadcast((2,) * g.chance(0.3) + shape)(x)


@step(2)
def cut(g):
    x = g.tensor(ANY)
    for axis in g.axes(x):
        (length,), stride = g.bound([x.shape[axis]]), g.pick((1, 1, 2, 3))
        start = int(g.rng.integers((length + 1) // 2))
        count = dims.ceil_div(x.shape[axis] - start - g.chance(0.4), stride)
        backward = g.chance(0.2)
        first = x.shape[axis] - 1 - start if backward else start
        x = build.narrow(x, axis, first, count, -stride if backward else stride)
    return x


@step(1)
def pad(g):
    x = g.tensor(ANY)
    before, after = (g.some((0, 0, 1, 2), x.rank) for _ in range(2))
    return ops.Pad(before, after)(x, build.like(0, x) if g.chance(0.5) else g.fresh((), x.dtype))


@step(2)
def concat(g):
    x = g.tensor(ANY)
    axis = g.axis(x)
    outline = (x.dtype, x.rank, replaced(x.shape, axis, 0))
    pieces = [y for y in g.pool if (y.dtype, y.rank, replaced(y.shape, axis, 0)) == outline]
    pieces.append(g.fresh(replaced(x.shape, axis, g.pick(SMALL)), x.dtype))
    return ops.Concat(axis)(*g.some(pieces, g.pick((0, 1))), x, g.pick(pieces))


@step(2)
def reduce(g):
    x = g.tensor(ANY)
    if is_float(x.dtype) and g.chance(0.4):
        return build.mean(x, g.axes(x))
    combine = g.pick(("add", "mul", "min", "max"))
    return (
        ops.Cumulative(combine, g.axis(x))(x)
        if g.chance(0.25)
        else ops.Reduce(combine, g.axes(x))(x)
    )


@step(1)
def rank(g):
    x = g.tensor("fiu", exact=True)
    if g.chance(0.5):
        return ops.ArgReduce(g.pick(("min", "max")), g.axis(x))(x)
    return ops.TopK(g.pick((1, 2, 3, 5)), g.axis(x), g.chance(0.6))(x)


def _indices(g, x):
    axis, shape = g.axis(x), g.some(SMALL[:5], g.pick((0, 1, 1, 1, 2)))
    indices = []
    for dim in x.shape[axis : axis + g.pick((1, 1, 1, 2))]:
        index = build.apply("mod", g.fresh(shape, g.pick((np.int32, np.int64))), dim)
        indices.append(build.sub(index, dim) if g.chance(0.25) else index)
    return axis, indices


@step(2)
def gather(g):
    x = g.tensor(ANY)
    axis, indices = _indices(g, x)
    return ops.Gather(axis)(x, *indices)


@step(1)
def scatter(g):
    x = g.tensor("fiu")
    axis, indices = _indices(g, x)
    updates = g.fresh(ops.Gather(axis)(x, *indices).shape, x.dtype)
    return ops.Scatter(axis, g.pick(("set", "add", "mul", "min", "max")))(x, updates, *indices)


@step(2)
def composite(g):
    x = g.tensor()
    op = ops.Softmax(g.pick((g.axis(x), x.rank - 1)))
    op = ops.Normalize(g.pick((g.axes(x), (x.rank - 1,))), 1e-3) if g.chance(0.5) else op
    return op.expand(x) if g.chance(0.2) else op(x)


def _weights(g, x, shape, terms):
    scale = float(np.prod(g.bound(terms))) ** -0.5 if is_float(x.dtype) else None
    return g.fresh(shape, x.dtype, scale)


def _epilogue(g, y):
    for function in ("mul", "add"):
        if is_float(y.dtype) and isinstance(y.shape[-1], int) and g.chance(0.4):
            y = build.apply(function, y, g.draw(y.shape[-1:], y.dtype))
    return y


@step(4)
def matmul(g):
    x = g.tensor("f" if g.chance(0.85) else "iu")
    if x.rank < 2:
        return None
    if is_float(x.dtype) and g.chance(0.15):
        return build.mul(ops.MatMul()(x, build.move_axis(x, -1, -2)), 0.125)
    batch = [dim if g.chance(0.7) else g.pick((1, dim, 2)) for dim in x.shape[:-2]]
    batch = batch[g.rng.integers(len(batch) + 1) :] if g.chance(0.5) else []
    if g.chance(0.15):
        return ops.MatMul()(_weights(g, x, (*batch, g.pick(WIDE), x.shape[-2]), x.shape[-2:-1]), x)
    weights = _weights(g, x, (*batch, x.shape[-1], g.pick(WIDE)), x.shape[-1:])
    return _epilogue(g, ops.MatMul()(x, weights))


def _windowed(g, apply):
    """`apply` on an image, which half the time is taken as channels-first."""
    x = g.tensor("f" if g.chance(0.9) else "iu")
    if not 3 <= x.rank <= 5:
        return None
    space, first = x.rank - 2, g.chance(0.5)
    size = (1,) * space if g.chance(0.2) else g.some((1, 2, 3, 3, 3, 5), space)
    pads = [tuple(g.pick((0, n // 2, n // 2, n - 1)) for n in size) for _ in range(2)]
    strides, dilations = g.some((1, 1, 1, 2, 3), space), g.some((1, 1, 1, 2), space)
    y = apply(
        build.move_axis(x, 1, -1) if first else x, ops.Window(size, strides, dilations, *pads)
    )
    return build.move_axis(y, -1, 1) if y and first else y


@step(6)
def conv(g):
    def apply(x, window):
        if not isinstance(channels := x.shape[-1], int):
            return None
        divisors = [n for n in range(1, channels + 1) if channels % n == 0]
        groups = g.pick((1, 1, channels, g.pick(divisors)))
        filters = g.pick(WIDE) if groups == 1 else groups * g.pick((1, 1, 1, 2, 3, 9))
        taps = (*window.size, channels // groups)
        return _epilogue(g, ops.Conv(window, groups)(x, _weights(g, x, (*taps, filters), taps)))

    return _windowed(g, apply)


@step(2)
def pool(g):
    return _windowed(g, lambda x, window: ops.Pool(g.pick(("add", "min", "max")), window)(x))
