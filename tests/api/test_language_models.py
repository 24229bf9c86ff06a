"""Language models with their caches in a state, against PyTorch."""

from itertools import islice

import numpy as np
import pytest

import netkiln
from benchmarks.models import FOLDER
from tests.onnx_models import assert_close
from tests.targets.cpu.test_export import make, saved

pytestmark = [pytest.mark.peer, pytest.mark.filterwarnings("ignore")]


def test_greedy_decoding_of_smollm2_gives_pytorchs_first_64_tokens():
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    from examples import generate

    prompt = AutoTokenizer.from_pretrained(folder := generate.download()).encode(
        "The history of the kiln begins"
    )
    network = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    expected = network.generate(
        torch.tensor([prompt]), max_new_tokens=64, do_sample=False, eos_token_id=None
    )
    program = netkiln.compile(generate.export(FOLDER, "f32"), state="auto", threads=1)
    tokens = generate.greedy(program, program.make_state(len(prompt) + 63), prompt)
    assert list(islice(tokens, 64)) == expected[0, len(prompt) :].tolist()


@pytest.mark.parametrize("isa", ["native", "generic"])
def test_smollm2_in_4_bits_passes_its_check(tmp_path, isa):
    """Its random caches make the last layers chaotic, which the margins must allow for."""
    from examples import generate

    folder = saved(generate.export(FOLDER, "q4"), tmp_path / "build", state="auto", isa=isa)
    assert "ok logits" in make(folder, "check")


@pytest.mark.parametrize("dynamo", [True, False])
def test_a_llama_as_torch_exports_it_grows_its_caches_in_place(tmp_path, dynamo):
    import torch
    from transformers import DynamicCache, LlamaConfig, LlamaForCausalLM

    class WithCaches(torch.nn.Module):
        def forward(self, ids, mask, key, value):
            cache = DynamicCache()
            cache.update(key, value, 0)
            layer = cache.layers[0]
            layer.keys, layer.values = key, value
            logits = self.network(ids, attention_mask=mask, past_key_values=cache).logits
            return logits, layer.keys, layer.values

    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 48, "num_hidden_layers": 1, "vocab_size": 50}
    config = LlamaConfig(**sizes, num_attention_heads=4, num_key_value_heads=2)
    module, ids = WithCaches(), torch.randint(50, (1, 12))
    module.network = LlamaForCausalLM(config)
    example = (ids[:, :3], torch.ones(1, 8, dtype=int), *torch.randn(2, 1, 2, 5, 16).unbind())
    names = ["ids", "mask", "past_key_values.0.key", "past_key_values.0.value"]
    axes = [{1: "tokens"}, {1: "total"}, {2: "past"}, {2: "past"}]
    opened = (
        {"dynamic_shapes": axes}
        if dynamo
        else {"dynamic_axes": dict(zip(names, axes, strict=True))}
    )
    outputs = ["logits", "present.0.key", "present.0.value"]
    path, ends = tmp_path / "llama.onnx", {"input_names": names, "output_names": outputs}
    torch.onnx.export(module.eval(), example, path, dynamo=dynamo, verbose=False, **ends, **opened)

    program = netkiln.compile(path, state="auto")
    assert [pair.kind for pair in program.features.state] == ["in place", "in place", "length"]
    state, expected = program.make_state(12), module.network(ids).logits.detach().numpy()
    for start, end in ((0, 7), (7, 8), (8, 11), (11, 12)):
        logits = program(ids.numpy()[:, start:end], np.ones((1, end), int), state=state)
        assert_close(logits, expected[:, start:end])
    assert not [row for row in program.report["layers"] if "past + tokens, 16]" in row["output"]]
