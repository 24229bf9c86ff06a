"""A seeded sample of onnx's node cases. `make conformance` runs them all."""

import random
from collections import defaultdict

import pytest

from tests.conformance.cases import PASSES, REFUSED, is_expected, node_cases, outcome


def surprises(names, target):
    found = {name: outcome(node_cases()[name], target) for name in names}
    return {name: what for name, what in found.items() if not is_expected(name, what)}


def one_of_each_operator():
    families = defaultdict(list)
    for name, case in sorted(node_cases().items()):
        if name not in REFUSED and len(case.model.graph.node) == 1:
            families[case.model.graph.node[0].op_type].append(name)
    return [random.Random(0).choice(names) for names in families.values()]


def test_the_refusals_are_refused_and_leave_enough_to_pass():
    assert surprises(sorted(REFUSED), "reference") == {}
    assert len(node_cases()) - len(REFUSED) >= 2173


def test_each_operator_passes_a_case_on_the_reference():
    assert surprises(one_of_each_operator(), "reference") == {}


@pytest.mark.parametrize("name", ["test_geglu", "test_geglu_tanh_expanded"])
def test_gelu_keeps_the_digits_of_its_negative_side(name):
    assert outcome(node_cases()[name], "cpu") == PASSES[0]


@pytest.mark.parametrize("part", range(4))
def test_a_sample_passes_as_compiled_code(part):
    sample = random.Random(0).sample(one_of_each_operator(), 24)
    assert surprises(sample[part::4], "cpu") == {}
