"""The third-party cases that once gave wrong results, each by its own tolerance."""

import json
from collections import defaultdict

import numpy as np
import onnx

from tests.onnx_models import side_by_side


def test_every_case_that_was_wrong_is_right(shared, build):
    by_opset = defaultdict(list)
    for folder in sorted((shared / "cases").iterdir()):
        case = json.loads((folder / "case.json").read_text())
        if case["fault"] == "wrong":
            model = onnx.load(folder / "model.onnx")
            by_opset[model.opset_import[0].version].append((folder, case, model))
    assert by_opset
    for group in by_opset.values():
        feed = {
            f"{i}/{name}": x
            for i, (folder, _, _) in enumerate(group)
            for name, x in np.load(folder / "inputs.npz").items()
        }
        outputs = build(side_by_side([model for _, _, model in group])).run(feed)
        for i, (folder, case, _) in enumerate(group):
            for name, expected in np.load(folder / "expected.npz").items():
                actual = outputs[f"{i}/{name}"]
                assert actual.shape == expected.shape, folder.name
                np.testing.assert_allclose(
                    actual.astype(float), expected, case["rtol"], case["atol"], err_msg=folder.name
                )
