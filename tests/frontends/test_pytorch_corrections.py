"""The operators that PyTorch's exporter gets wrong by itself, with eager PyTorch as the oracle."""

import numpy as np
import pytest

import netkiln
from tests.frontends.test_pytorch import module_of, torch  # noqa: F401

pytestmark = pytest.mark.peer

HARD = [0, -0.0, 1, -1, 0.1, -2.5, 3e-9, -2e-6, 0.4, 30, -150, 200, np.inf, -np.inf, np.nan]


def results(torch, x, y, i, j):  # noqa: F811
    functional, places = torch.nn.functional, j.abs() % 4
    attend, items = functional.scaled_dot_product_attention, j[None, None].float().cos()
    return {
        "atan2": x.atan2(y),
        "remainder": x % y,
        "scalar_remainder": torch.stack([x % 0.3, 7 % y]),
        "floor_divide": torch.stack([x // y, x // 0.1, x.div(y, rounding_mode="floor")]),
        "float_divide": torch.stack([x.div(3, rounding_mode=m) for m in ("trunc", None)]),
        "integer_divide": torch.stack([i.div(j, rounding_mode=m) for m in ("trunc", "floor")]),
        "integer_remainder": torch.stack([i % j, i % -7, i // 7, i.sign()]),
        "log1p": x.log1p(),
        "expm1": x.expm1(),
        "log_sigmoid": functional.logsigmoid(x),
        "log_add_exp": torch.stack([x.logaddexp(y), x.logaddexp2(y * 3)]),
        "logit": x.logit(1e-3),
        "sign": x.sign(),
        "sign_bit": x.nan_to_num().signbit(),
        "mean": j.float().scatter_reduce(1, places, j.float().abs(), "mean"),
        "mean_of_others": j.scatter_reduce(0, places, i, "mean", include_self=False),
        "largest_of_others": y.scatter_reduce(1, places, x, "amax", include_self=False),
        "least_of_others": y.scatter_reduce(1, places, x, "amin", include_self=False),
        "heaviside": x.heaviside(y),
        "pool": functional.avg_pool2d(items.abs(), 3, 2, 1, count_include_pad=False),
        "boolean_mask": attend(items, items, items.abs(), x > y),
        "rank_three": attend(items[0], items[0], items[0].abs(), is_causal=True),
        "float_mask": attend(items, items, items.abs(), torch.where(x > y, 0.5, -torch.inf)),
    }


@pytest.mark.parametrize("target", ["reference", "cpu"])
def test_hard_data_gives_what_pytorch_gives(torch, target):  # noqa: F811
    x, y = (z.contiguous() for z in torch.meshgrid(*2 * [torch.tensor(HARD)], indexing="ij"))
    i, j = torch.randint(-(2**40), 2**40, x.shape), 2 * torch.randint(-9, 9, x.shape) + 1
    module = module_of(torch, lambda self, x, y, i, j: results(torch, x, y, i, j))
    actual = netkiln.compile(module, target, example=(x, y, i, j))(x, y, i, j)
    for ours, (name, theirs) in zip(actual, results(torch, x, y, i, j).items(), strict=True):
        if theirs.is_floating_point():
            np.testing.assert_allclose(ours, theirs, 1e-5, 1e-37, err_msg=name)
        else:
            np.testing.assert_array_equal(ours, theirs, err_msg=name)


def test_the_rest_are_refused(torch):  # noqa: F811
    for name, forward in {
        "divisor_override": lambda self, x: torch.nn.functional.avg_pool2d(
            x, 2, divisor_override=3
        ),
        "logcumsumexp": lambda self, x: x.logcumsumexp(1),
    }.items():
        with pytest.raises(netkiln.Error, match=f"cannot export Net.*{name}"):
            netkiln.read(module_of(torch, forward), example=torch.randn(1, 2, 4, 4))
