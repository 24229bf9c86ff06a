import numpy as np

from netkiln import ops
from netkiln.codegen.fusion import fuse
from netkiln.ir import Graph
from netkiln.ops import build


def schedule(inputs, *outputs):
    return fuse(Graph({x.name: x for x in inputs}, {f"y{i}": y for i, y in enumerate(outputs)}))


def matrix(name, *shape):
    return build.placeholder(name, np.float32, shape)


def test_a_product_takes_its_bias_residual_and_transpose():
    x, w, skip = matrix("x", 5, 7), matrix("w", 7, 3), matrix("skip", 5, 3)
    product = ops.MatMul()(x, w)
    y = build.transpose(build.maximum(build.add(build.add(product, 1), skip), 0), (1, 0))
    (kernel,) = schedule([x, w, skip], y).kernels
    assert kernel.anchor is product
    assert kernel.place.buffer.space == "output"


def test_what_is_read_many_times_is_computed_once():
    x, scale = matrix("x", 5, 7), matrix("scale", 7)
    costly = build.apply("exp", scale)
    first, second = schedule([x, scale], build.mul(x, costly)).kernels
    assert first.root is costly
    assert costly not in second.members


def test_a_stored_piece_is_written_straight_into_its_concatenation():
    x = matrix("x", 5, 7)
    piece = build.apply("exp", x)
    result = schedule([x], build.concat([piece, build.apply("sqrt", piece)], 1))
    assert [kernel.place.buffer.space for kernel in result.kernels] == ["output", "output"]
    assert result.places[piece].strides == (14, 1)


def test_a_scatter_does_not_overwrite_what_others_read():
    x, updates = matrix("x", 5, 7), matrix("updates", 2, 7)
    data = build.apply("exp", x)
    changed = ops.Scatter(0)(data, updates, build.constant([1, 3]))
    result = schedule([x, updates], build.add(changed, data))
    assert result.places[data].buffer is not result.places[changed].buffer


def test_a_long_chain_is_cut_into_kernels_of_bounded_size():
    y = x = matrix("x", 9)
    for _ in range(3000):
        y = build.apply("tanh", y)
    kernels = schedule([x], y).kernels
    assert max(len(kernel.members) for kernel in kernels) <= 64
    assert sum(len(kernel.members) for kernel in kernels) == 3000
