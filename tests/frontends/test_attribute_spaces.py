"""Seeded draws from whole attribute spaces, with fixed and with open sizes.

The oracle is ONNX Runtime. Where it declines a draw or differs from us, onnx's evaluator decides.
`NETKILN_DRAWS` sets how many there are for each operator.
"""

import os
import random
import warnings
from functools import partial

import numpy as np
import pytest
from onnx.reference import ReferenceEvaluator

import netkiln
from netkiln import reference
from netkiln.frontends.static import ValueNeededError
from tests.onnx_models import assert_close, normal, one_operator, run_onnxruntime, side_by_side

DRAWS = int(os.environ.get("NETKILN_DRAWS", "40"))
COORDINATES = (
    "half_pixel half_pixel_symmetric pytorch_half_pixel asymmetric align_corners tf_crop_and_resize"
)


def ints(rng, low, high, count):
    return [rng.randint(low, high) for _ in range(count)]


def window(rng, overpadded=False):
    """Attributes, and a spatial shape that the window fits."""
    rank = rng.choice([1, 2, 2, 3])
    size, dilations = ints(rng, 1, 4, rank), ints(rng, 1, rng.choice([1, 3]), rank)
    drawn = {"kernel_shape": size, "strides": ints(rng, 1, 3, rank), "dilations": dilations}
    if rng.random() < 0.3:
        drawn["auto_pad"] = rng.choice(["SAME_UPPER", "SAME_LOWER", "VALID"])
    else:
        drawn["pads"] = [rng.randrange(n + 2 * overpadded) for n in size * 2]
    return drawn, [(n - 1) * d + rng.randint(1, 6) for n, d in zip(size, dilations, strict=True)]


def conv(rng):
    (drawn, space), (groups, channels, filters) = window(rng, True), ints(rng, 1, 3, 3)
    w = normal(groups * filters, channels, *drawn["kernel_shape"])
    bias = rng.choice([None, normal(groups * filters)])
    return normal(2, groups * channels, *space), [w, bias], drawn | {"group": groups}


def conv_transpose(rng):
    (drawn, space), (groups, channels, filters) = window(rng), ints(rng, 1, 3, 3)
    size, strides = drawn["kernel_shape"], drawn["strides"]
    if rng.random() < 0.5:
        drawn["output_padding"] = [rng.randrange(s) for s in strides]
    if rng.random() < 0.3:
        drawn.pop("pads", None)
        axes = zip(space, strides, size, drawn["dilations"], strict=True)
        full = ((n - 1) * s + (k - 1) * d + 1 + rng.randint(-3, s - 1) for n, s, k, d in axes)
        drawn["output_shape"] = [max(n, 1) for n in full]
    w, bias = normal(groups * channels, filters, *size), normal(groups * filters)
    operands = [w, rng.choice([None, bias])]
    return normal(2, groups * channels, *space), operands, drawn | {"group": groups}


def pool(rng, **choices):
    """Neither oracle follows the standard where automatic padding meets gaps in the windows."""
    drawn, space = window(rng)
    drawn |= {name: rng.choice(options) for name, options in choices.items()}
    if "auto_pad" in drawn:
        drawn["strides"] = list(map(min, drawn["strides"], drawn["kernel_shape"]))
        del drawn["dilations"]
    return normal(2, 3, *space), [], drawn | {"ceil_mode": rng.randint(0, 1)}


def resize(rng, mode):
    """ONNX Runtime is cubic on images alone, and the evaluator slips at whole positions."""
    count = 2 if mode == "cubic" else rng.choice([1, 2, 2, 2, 3])
    x, filtered = normal(2, 3, *ints(rng, 1, 9, count)), mode != "nearest" and rng.random() < 0.3
    drawn = {
        "mode": mode,
        "coordinate_transformation_mode": rng.choice(COORDINATES.split()),
        "nearest_mode": rng.choice(["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"]),
        "antialias": int(filtered),
        "exclude_outside": int((mode == "cubic" or filtered) and rng.random() < 0.5),
        "cubic_coeff_a": rng.choice([-0.75, -0.5]),
        "extrapolation_value": 2.5,
    }
    if listed := rng.random() < 0.3:
        drawn["axes"] = rng.sample(range(2, x.ndim), count)
    others, region = 0 if listed else 2, None
    if drawn["coordinate_transformation_mode"] == "tf_crop_and_resize":
        starts, ends = ([rng.uniform(a, a + 0.6) for _ in range(count)] for a in (-0.2, 0.6))
        region = np.float32([0] * others + starts + [1] * others + ends)
    if rng.random() < 0.5:
        least = 1 / min(x.shape[2:])
        scales = [s for s in (0.3, 0.5, 0.6, 0.75, 1, 1.3, 1.5, 1.7, 2, 3) if s >= least]
        return x, [region, np.float32([1] * others + rng.choices(scales, k=count))], drawn
    if listed:
        drawn["keep_aspect_ratio_policy"] = rng.choice(["stretch", "not_larger", "not_smaller"])
    return x, [region, None, np.int64([*x.shape[:others], *ints(rng, 1, 13, count)])], drawn


def pad(rng):
    x, mode = normal(*ints(rng, 3, 7, rng.randint(1, 4))), rng.choice(PAD_MODES)
    axes = rng.sample(range(-x.ndim, 0), rng.randint(1, x.ndim)) if rng.random() < 0.4 else None
    pads = ints(rng, rng.choice([0, -1]), rng.choice([2, 8]), 2 * len(axes or x.shape))
    fill = rng.choice([None, np.float32(1.5)])
    return x, [np.int64(pads), fill, axes and np.int64(axes)], {"mode": mode}


def slice_(rng):
    x, limits = normal(*ints(rng, 1, 7, 3)), [*range(-9, 10), -(2**63), 2**63 - 1]
    axes = [axis + rng.choice([0, 3]) for axis in rng.sample(range(-3, 0), rng.randint(1, 3))]
    starts, ends = (rng.choices(limits, k=len(axes)) for _ in range(2))
    steps = rng.choices([1, 1, 2, 3, -1, -2], k=len(axes))
    return x, [*map(np.int64, (starts, ends, axes, steps))], {}


PAD_MODES = ["constant", "edge", "reflect", "wrap"]
SPACES = {
    "Conv": conv,
    "ConvTranspose": conv_transpose,
    "MaxPool": pool,
    "MaxPool indices": partial(pool, storage_order=[0, 1], outputs=[("y", "indices")]),
    "AveragePool": partial(pool, count_include_pad=[0, 1]),
    "LpPool": partial(pool, p=[1, 2, 3]),
    "Resize nearest": partial(resize, mode="nearest"),
    "Resize linear": partial(resize, mode="linear"),
    "Resize cubic": partial(resize, mode="cubic"),
    "Pad": pad,
    "Slice": slice_,
}


class Draw:
    def __init__(self, space, number):
        self.x, operands, attributes = SPACES[space](random.Random(f"{space} {number}"))
        fixed = [1] * (space.split()[0] not in ("Pad", "Slice"))
        shape = [n if axis in fixed else f"n{number}_{axis}" for axis, n in enumerate(self.x.shape)]
        self.fixed, self.open = (
            one_operator(space.split()[0], x, *operands, **attributes) for x in (self.x, shape)
        )
        small = [c.tolist() for c in operands if c is not None and c.size < 13]
        self.text = f"{space} {number}: {self.x.shape} {attributes} {small}"

    def answers(self):
        """What each oracle gives, if it takes the draw."""
        for oracle in (run_onnxruntime, run_evaluator):
            try:
                yield oracle(self.fixed, {"x": self.x})
            except Exception:
                continue

    def check(self, run):
        """Whether an oracle took the draw."""
        problems = []
        for expected in self.answers():
            try:
                assert_close(run(), expected)
            except (AssertionError, netkiln.Error) as problem:
                problems.append(str(problem)[:300])
            else:
                return True
        assert not problems, self.text
        return False


def run_evaluator(model, feed):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        evaluator = ReferenceEvaluator(model)
        return dict(zip(evaluator.output_names, evaluator.run(None, feed), strict=True))


def run_reference(model, x):
    try:
        graph = netkiln.read(model)
    except ValueNeededError:
        graph = netkiln.read(model, {"x": x.shape})
    return reference.run(graph, {"x": x})


@pytest.mark.parametrize("space", SPACES)
def test_draws_agree_with_an_oracle(space):
    judged = [
        draw.check(partial(run_reference, model, draw.x))
        for draw in (Draw(space, number) for number in range(DRAWS))
        for model in (draw.fixed, draw.open)
    ]
    assert np.mean(judged) > 0.75


@pytest.mark.parametrize("space", SPACES)
def test_compiled_draws_agree_with_an_oracle(space):
    draws = [Draw(space, DRAWS + number) for number in range(DRAWS // 10)]
    draws = [draw for draw in draws if next(draw.answers(), None)]
    model = side_by_side(draw.open if i % 2 else draw.fixed for i, draw in enumerate(draws))
    outputs = netkiln.compile(model).run({f"{i}/x": draw.x for i, draw in enumerate(draws)})
    for i, draw in enumerate(draws):
        own = {y.name: outputs[f"{i}/{y.name}"] for y in draw.fixed.graph.output}
        assert draw.check(own.copy)
