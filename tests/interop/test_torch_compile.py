"""`torch.compile(backend="netkiln")`, with eager PyTorch as the oracle."""

import copy

import pytest

from netkiln import Program
from tests.frontends.test_pytorch import module_of, small_resnet
from tests.onnx_models import assert_close

# Leaving a graph to PyTorch would pass any comparison with it.
pytestmark = [pytest.mark.peer, pytest.mark.filterwarnings("error:netkiln leaves")]


@pytest.fixture
def torch():
    import torch

    torch.manual_seed(0)
    torch.compiler.reset()
    with torch.no_grad():
        yield torch


@pytest.fixture
def calls(monkeypatch):
    """The program of each call that was made."""
    programs, run = [], Program.run
    monkeypatch.setattr(Program, "run", lambda *a: programs.append(a[0]) or run(*a))
    return programs


def compiled(torch, function, dynamic=None, **options):
    """On the reference, which needs no C compiler."""
    options = {"target": "reference", **options}
    return torch.compile(function, backend="netkiln", dynamic=dynamic, options=options)


def test_a_cnn_matches_eager_as_its_shapes_change(torch, calls):
    network = small_resnet(torch).eval()
    fast = torch.compile(network, backend="netkiln")
    for shape in [(2, 3, 29, 29), (3, 3, 40, 33), (5, 3, 64, 47), (2, 3, 35, 70)]:
        x = torch.randn(shape)
        assert_close(fast(x), network(x))
    assert (len(calls), len(set(calls))) == (4, 2)


def test_an_encoder_matches_eager_at_any_length(torch, calls):
    from transformers import BertConfig, BertModel

    sizes = {"hidden_size": 24, "num_attention_heads": 2, "intermediate_size": 40}
    encoder = BertModel(BertConfig(vocab_size=99, num_hidden_layers=1, **sizes)).eval()
    fast = torch.compile(encoder, backend="netkiln", dynamic=True)
    with torch.inference_mode():
        for length in (7, 12, 5):
            mask = (torch.arange(length) < torch.tensor([[99], [4], [1]])).long()
            feed = {"input_ids": torch.randint(99, mask.shape), "attention_mask": mask}
            assert_close(dict(fast(**feed)), dict(encoder(**feed)))
    assert len(calls) == 3 * len(set(calls)) > 0


@pytest.mark.parametrize("norm_first", [False, True])
def test_pytorchs_own_transformer_layers(torch, calls, norm_first):
    how = {"activation": "gelu" if norm_first else "relu", "norm_first": norm_first}
    layer = torch.nn.TransformerEncoderLayer(12, 2, 20, batch_first=True, **how).eval()
    for weight in layer.parameters():
        weight.normal_(0, 0.5)
    x, padding = torch.randn(3, 5, 12), torch.arange(5) >= torch.tensor([[5], [2], [4]])
    causal = torch.ones(5, 5, dtype=torch.bool).triu(1) if norm_first else None

    def function(x):
        y = layer(x, causal, padding)
        return layer.self_attn(y, y, y, padding, average_attn_weights=norm_first)

    for pair in zip(compiled(torch, function)(x), function(x), strict=True):
        assert_close(*pair)
    assert len(calls) == 1


def test_graph_breaks_and_numbers_that_change(torch, calls):
    def function(x, count, gain):
        y = x.sin() * gain + count
        if y.sum() > 0:
            return y.cos()[:count], x.shape[0] * 2
        return -y, None

    fast = compiled(torch, function)
    for size, count, gain in [(5, 2, 0.5), (7, 3, 1.5), (9, -4, 0.25), (6, 4, 2.5)]:
        x = torch.randn(size)
        (ours, number), (theirs, expected) = fast(x, count, gain), function(x, count, gain)
        assert_close(ours, theirs)
        assert number == expected
    assert len(calls) >= 8


@pytest.mark.parametrize("freezing", [False, True])
def test_weights_may_change_in_any_way(torch, calls, freezing):
    layer, x = torch.nn.Linear(6, 4), torch.randn(3, 6)
    view, fast = layer.weight.detach().numpy(), compiled(torch, layer, freezing=freezing)
    unannounced = [lambda: layer.weight.data.neg_(), lambda: view.__setitem__((3, 5), 7)]
    changes = [
        lambda: layer.load_state_dict(torch.nn.Linear(6, 4).state_dict()),
        lambda: setattr(layer.bias, "data", torch.randn(4)),
        lambda: setattr(layer, "weight", torch.nn.Parameter(torch.randn(4, 6))),
        lambda: layer.weight.mul_(2),
    ]
    for change in [lambda: None, *([] if freezing else unannounced), *changes]:
        change()
        for _ in range(2):
            assert_close(fast(x), layer(x))
    assert len(set(calls)) == 4


def test_modules_of_one_class_keep_their_own_weights(torch):
    layers, x = [torch.nn.Sequential(torch.nn.Linear(6, 4)) for _ in range(2)], torch.randn(3, 6)
    for layer, fast in 2 * [(layer, compiled(torch, layer, freezing=True)) for layer in layers]:
        assert_close(fast(x), layer(x))


@pytest.mark.parametrize("dynamic", [False, True])
def test_mutation_aliasing_and_strides_are_eagers(torch, calls, dynamic):
    def forward(self, x):
        self.total.add_(x.sum())
        y = x.mul_(2).t().exp() + self.total
        return x[1:], y, y[1:, ::2], *y.split(2), y.t().contiguous()

    module = module_of(torch, forward, total=torch.zeros(1))
    twin, fast = copy.deepcopy(module), compiled(torch, module, dynamic)
    for _ in range(2):
        x = torch.randn(5, 4)
        ours, theirs = fast(given := x.clone()), twin(x)
        for results in (ours, theirs):
            results[0].neg_(), results[1].sub_(3)
        for actual, expected in zip((given, *ours), (x, *theirs), strict=True):
            assert_close(actual, expected)
            assert actual.stride() == expected.stride()
    assert_close(module.total, twin.total)
    assert (len(calls), len(set(calls))) == (2, 1)


def gradients(torch, function, module, x):
    """The result, and the gradients of the input and the weights."""
    torch.manual_seed(1)
    with torch.enable_grad():
        y = function(x.requires_grad_())
        return y.detach(), *torch.autograd.grad(y.sin().sum(), [x, *module.parameters()])


def test_a_call_outside_no_grad_is_compiled_and_has_gradients(torch, calls):
    network = small_resnet(torch).eval()
    fast = compiled(torch, network)
    for batch in (2, 3):
        x = torch.randn(batch, 3, 19, 19)
        for pair in zip(*(gradients(torch, f, network, x) for f in (fast, network)), strict=True):
            assert_close(*pair)
    assert len(calls) == 2


@pytest.mark.parametrize("kind", ["BatchNorm1d", "Dropout"])
def test_training_stays_with_pytorch_and_evaluation_sees_its_effect(torch, calls, kind):
    layer = torch.nn.BatchNorm1d(4) if kind == "BatchNorm1d" else torch.nn.Dropout()
    network, x = torch.nn.Sequential(torch.nn.Linear(6, 4, bias=False), layer), torch.randn(9, 6)
    twin, fast = copy.deepcopy(network), compiled(torch, network, freezing=True)
    assert_close(fast.eval()(x), twin.eval()(x))
    with pytest.warns(UserWarning, match="it is training"):
        ours = gradients(torch, fast.train(), network, x)
    for pair in zip(ours, gradients(torch, twin.train(), twin, x), strict=True):
        assert_close(*pair)
    assert_close(fast.eval()(x), twin.eval()(x))
    network.train()(x), twin.train()(x)
    assert_close(fast.eval()(x), twin.eval()(x))
    assert len(calls) == 3


def test_freezing_notices_new_weights_in_inference_mode(torch):
    with torch.inference_mode():
        layer, x = torch.nn.Linear(6, 4, bias=False), torch.randn(3, 6)
        fast = compiled(torch, layer, freezing=True)
        for _ in range(2):
            layer.load_state_dict({"weight": torch.randn(4, 6)})
            assert_close(fast(x), layer(x))


@pytest.mark.parametrize("target", ["reference", "cpu"])
def test_each_result_has_memory_of_its_own(torch, target):
    def function(x):
        return x.clone(), x * 1, x.exp(), x.exp(), torch.ones(3)

    fast, x = compiled(torch, function, target=target), torch.randn(3)
    expected = function(x)
    for _ in range(2):
        for actual, wanted in zip(fast(x), expected, strict=True):
            assert_close(actual, wanted)
            actual.add_(1)


def test_padding_that_appears_after_the_first_call(torch, calls):
    def function(x, padding):
        mask = torch.ones(5, 5, dtype=torch.bool).tril() & ~padding
        return torch.nn.functional.scaled_dot_product_attention(
            x, x[:, :2], x[:, 2:], mask, enable_gqa=True
        )

    fast, x = compiled(torch, function), torch.randn(1, 4, 5, 3)
    for count in (0, 2):
        assert_close(fast(x, torch.arange(5) < count), function(x, torch.arange(5) < count))
    assert len(calls) == 2


def test_bfloat16_under_autocast(torch, calls):
    layer, x = torch.nn.Linear(6, 4), torch.randn(3, 6)
    with torch.autocast("cpu"):
        torch.testing.assert_close(compiled(torch, layer)(x), layer(x), rtol=2e-2, atol=2e-2)
    assert calls


def test_an_index_out_of_range_is_pytorchs_error(torch):
    table = torch.nn.Embedding(5, 3)
    fast = compiled(torch, table)
    assert_close(fast(torch.tensor([4, 0])), table.weight[[4, 0]])
    with pytest.raises(IndexError):
        fast(torch.tensor([5, 0]))


@pytest.mark.parametrize("reason", ["random numbers", "complex64", "cannot export"])
def test_what_netkiln_cannot_compute_stays_with_pytorch(torch, reason):
    function = {
        "random numbers": lambda x: x + torch.randn_like(x),
        "complex64": lambda x: torch.fft.fft(x).abs(),
        "cannot export": lambda x: torch.special.bessel_j0(x),
    }[reason]
    x, fast = torch.randn(5), compiled(torch, function)
    with pytest.warns(UserWarning, match=reason):
        ours, theirs = ((torch.manual_seed(1), f(x), f(x))[1:] for f in (fast, function))
    assert all(map(torch.equal, ours, theirs))
