from pathlib import Path

import pytest

import netkiln
from tests.frontends import operator_table
from tests.onnx_models import normal, one_operator


def test_the_page_of_operators_is_current():
    page = Path(__file__).parents[2] / "docs" / "operators.md"
    assert page.read_text() == operator_table.page(), "run `make docs`"


def test_an_operator_that_is_left_out_on_purpose_is_refused_with_the_reason():
    with pytest.raises(netkiln.Error, match=r"ImageDecoder \(it decodes image files"):
        netkiln.read(one_operator("ImageDecoder", normal(3)))
