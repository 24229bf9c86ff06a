"""Modules, exported programs and .pt2 files, with PyTorch as the oracle."""

import math

import numpy as np
import pytest

import netkiln
from netkiln.cli.main import main
from tests.frontends import test_brevitas
from tests.onnx_models import assert_close, normal

pytestmark = pytest.mark.peer


@pytest.fixture
def torch():
    import torch

    torch.manual_seed(0)
    return torch


def small_resnet(torch):
    from benchmarks.networks import Residual

    nn = torch.nn
    blocks = Residual(8, [(8, 3, 1), (8, 3, 1)]), Residual(8, [(12, 3, 2), (12, 3, 1)])
    stem = [nn.Conv2d(3, 8, 5, 2, 2, bias=False), nn.BatchNorm2d(8), nn.ReLU(inplace=True)]
    head = [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Dropout(), nn.Linear(12, 5)]
    network = nn.Sequential(nn.Sequential(*stem, nn.MaxPool2d(3, 2, 1)), *blocks, *head)
    network(torch.randn(4, 3, 29, 29))
    return network


def module_of(torch, forward, **buffers):
    module = type("Net", (torch.nn.Module,), {"forward": forward})()
    for name, x in buffers.items():
        module.register_buffer(name, x)
    return module


def condition(module):
    state = {name: x.tolist() for name, x in module.state_dict().items()}
    return state, [(name, x.training, sorted(vars(x))) for name, x in module.named_modules()]


def sources(program):
    return {name for layer in program.report["layers"] for name in layer["sources"]}


def test_a_cnn_in_training_is_compiled_for_evaluation_and_left_as_it_was(torch, capfd):
    network, x = small_resnet(torch), torch.randn(2, 3, 29, 29)
    network[1].bn1.eval()
    before = condition(network)
    program, result = netkiln.compile(network, example=(x,)), netkiln.verify(network, example=x)
    assert condition(network) == before and capfd.readouterr() == ("", "")
    assert result.ok and result.rows[0].stage == "export"
    assert_close(program.run({"input": x}), {"output": network.eval()(x).detach()})
    assert {"0.0", "1.conv1", "2.downsample.0", "6"} <= sources(program)


def test_a_module_is_quantized(torch):
    network, samples = small_resnet(torch).eval(), normal(16, 1, 3, 29, 29)
    graph = netkiln.quantize(network, {"input": samples}, example=samples[0])
    expected = network(torch.from_numpy(samples[0])).detach().numpy()
    error = abs(netkiln.compile(graph, "reference")(samples[0]) - expected).max()
    assert 0 < error < 0.05 * abs(expected).max()


def test_a_hugging_face_encoder_takes_keywords_and_keeps_its_outputs_names(torch):
    from transformers import BatchEncoding, BertConfig, BertModel

    sizes = {"hidden_size": 24, "num_attention_heads": 2, "intermediate_size": 40}
    encoder = BertModel(BertConfig(vocab_size=99, num_hidden_layers=2, **sizes))
    mask = (torch.arange(7) < torch.tensor([[7], [4]])).long()
    tokens = BatchEncoding({"attention_mask": torch.ones_like(mask), "input_ids": mask + 5})
    assert netkiln.verify(encoder, example=tokens).ok
    program = netkiln.compile(encoder, example=tokens)
    feed = {"input_ids": torch.randint(99, (2, 7)), "attention_mask": mask}
    assert_close(program.run(feed), {k: y.detach() for k, y in encoder.eval()(**feed).items()})
    assert "encoder.layer.1.intermediate.dense" in sources(program)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(("name", "layer"), [("linear", "4"), ("pooled", "3.main.0.0")])
def test_a_brevitas_network_becomes_integer(torch, name, layer):
    shape, network = getattr(test_brevitas, name)()
    x = torch.randn(200, *shape)
    test_brevitas.calibrated(network, x).train()(x)
    before = condition(network)
    result, graph = (
        netkiln.verify(network, example=x[:1]),
        netkiln.read(network, example={"input": x[:1]}),
    )
    assert result.ok and result.float_layers == {} and condition(network) == before
    assert test_brevitas.share_equal(graph, network.eval(), x) >= 0.99
    assert layer in sources(netkiln.compile(graph))


def test_an_exported_program_keeps_its_open_sizes_in_a_file_and_in_a_build(torch, tmp_path):
    network = torch.nn.Sequential(torch.nn.Linear(6, 4), torch.nn.Tanh())
    sizes = ({0: torch.export.Dim("batch")},)
    exported = torch.export.export(network, (torch.randn(2, 6),), dynamic_shapes=sizes)
    torch.export.save(exported, path := tmp_path / "tagger.pt2")
    with pytest.raises(SystemExit, match="0"):
        main(["build", str(path), "-o", str(tmp_path / "build"), "--verify"])
    assert (tmp_path / "build/tagger.h").exists()
    for program in (netkiln.compile(exported, "reference"), netkiln.load(tmp_path / "build")):
        for x in (torch.randn(n, 6) for n in (1, 5, 0)):
            assert_close(program(x), network(x).detach())


def test_nested_results_constants_and_small_guards(torch):
    def forward(self, x, power, unused=None):
        mean = x.mean(1)
        return {"mean": (mean + 1e-9).log(), "x": x, "more": [x**power, None, mean, mean]}

    module, x = module_of(torch, forward), torch.tensor([[1.0, -1], [2, 3]])
    outputs = netkiln.compile(module, "reference", example=(x, 3, None)).run({"x": x})
    mean = x.mean(1)
    expected = {"mean": (mean + 1e-9).log(), "x_1": x, "more_0": x**3, "more_2": mean}
    assert_close(outputs, expected | {"more_3": mean})


def test_a_module_that_torch_compile_wraps_is_read_as_it_was_written(torch):
    inner = torch.compile(torch.nn.Linear(3, 2), backend="netkiln")
    network, x = torch.compile(torch.nn.Sequential(inner), backend="netkiln"), torch.randn(3)
    assert netkiln.verify(network, "reference", example=x).ok
    assert list(netkiln.read(network, example=x).inputs) == ["input"]


def test_a_padded_encoder_whose_last_argument_is_a_dictionary(torch):
    layer = torch.nn.TransformerEncoderLayer(8, 2, 12, batch_first=True)
    module = module_of(torch, lambda self, x, masks: self.encoder(x, **masks))
    module.encoder = torch.nn.TransformerEncoder(layer, 1)
    masks = {"src_key_padding_mask": torch.arange(5) >= torch.tensor([[5], [3]])}
    assert netkiln.verify(module, "reference", example=(torch.randn(2, 5, 8), masks)).ok


def test_verify_notices_an_export_that_differs_from_its_module(torch):
    module = module_of(torch, lambda self, x: x + (1 if torch.compiler.is_exporting() else 2))
    result = netkiln.verify(module, "reference", example=torch.randn(3))
    assert result.first_difference.stage == "export"


def test_what_cannot_be_exported_is_named(torch, tmp_path):
    x, linear = torch.randn(3), torch.nn.Linear(4, 2)
    counting = module_of(torch, lambda self, x: x + self.calls.add_(1), calls=torch.zeros(1))
    branching = module_of(torch, lambda self, x: x if x.sum() > 0 else -x)
    torch.save(linear.state_dict(), tmp_path / "weights.pt2")
    (tmp_path / "text.pt2").write_text("text")
    for message, (model, example) in {
        r"Linear is a PyTorch module.*example=": (linear, None),
        "cannot export Linear.*4": (linear, x),
        "Net changes 'calls'": (counting, x),
        "cannot export Net.*data-dependent": (branching, x),
        "example goes only with": ("model.onnx", x),
        "cannot read .*weights.pt2": (tmp_path / "weights.pt2", None),
        "text.pt2 is not a file from": (tmp_path / "text.pt2", None),
        "absent.pt2 does not exist": (tmp_path / "absent.pt2", None),
    }.items():
        with pytest.raises(netkiln.Error, match=message):
            netkiln.read(model, example=example)
    assert np.all(counting.calls.numpy() == 0)


@pytest.mark.parametrize(
    ("test", "example", "taken", "refused"),
    [
        (lambda n, m: n > 4, (6, 2), (5, 1), (4, 2)),
        (lambda n, m: n > 4, (3, 2), (1, 9), (5, 2)),
        (lambda n, m: n % 2 == 0, (6, 2), (2, 3), (3, 2)),
        (lambda n, m: n % 2 != 0, (5, 2), (7, 3), (4, 2)),
        (lambda n, m: n / 2 > 2.5, (9, 2), (6, 3), (5, 2)),
        (lambda n, m: n / m < 0.7, (2, 5), (6, 9), (7, 10)),
        (lambda n, m: math.ceil(n / 4) * 0.5 > 1, (12, 2), (9, 3), (8, 2)),
        (lambda n, m: math.trunc(n * 1.5) < m, (4, 8), (5, 8), (5, 7)),
        (lambda n, m: n <= m, (2, 3), (7, 7), (5, 4)),
        (lambda n, m: n < m, (2, 3), (7, 8), (4, 4)),
    ],
)
def test_sizes_that_take_another_branch_than_the_export_are_refused(
    torch, tmp_path, test, example, taken, refused
):
    module = module_of(torch, lambda _, k, *xs: xs[0] + k if test(*xs[0].shape) else xs[0] - k)
    sizes = dict.fromkeys((0, 1), torch.export.Dim.DYNAMIC)
    exported = torch.export.export(
        module, (2, torch.zeros(example)), dynamic_shapes=(None, (sizes,))
    )
    torch.export.save(exported, tmp_path / "m.pt2")
    for model in (exported, tmp_path / "m.pt2"):
        program = netkiln.compile(model, "reference")
        assert_close(program(normal(*taken)), module(2, torch.tensor(normal(*taken))).numpy())
        with pytest.raises(
            netkiln.Error, match=r"^PyTorch exported the model only for .*xs_0\.size"
        ):
            program(normal(*refused))


def test_a_guard_that_cannot_be_checked_is_refused(torch):
    module = module_of(torch, lambda _, x: x + 1 if 2 ** x.shape[0] > 8 else x)
    sizes = ({0: torch.export.Dim.DYNAMIC},)
    exported = torch.export.export(module, (torch.zeros(9, 3),), dynamic_shapes=sizes)
    with pytest.raises(netkiln.Error, match="cannot check: export it with those sizes fixed"):
        netkiln.read(exported)


def test_inputs_by_keyword_come_in_the_order_of_forward(torch):
    module, a, b = module_of(torch, lambda _, a, b: a - 2 * b), torch.randn(3), torch.randn(3)
    program = netkiln.compile(module, "reference", example={"b": b, "a": a})
    assert_close(program(a, b), module(a, b).numpy())
