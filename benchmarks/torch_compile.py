"""`torch.compile` with netkiln as its backend, against Inductor and eager, on one thread."""

import statistics
import sys
import warnings
from collections.abc import Callable
from functools import partial

import torch
from transformers import BertConfig, BertModel

from benchmarks import timing
from benchmarks.networks import ResNet
from netkiln.verification.tolerances import compare

SECONDS = 6


def resnet18() -> tuple[Callable, torch.Tensor]:
    return ResNet((2, 2, 2, 2), False).eval(), torch.randn(1, 3, 224, 224)


def minilm() -> tuple[Callable, torch.Tensor]:
    sizes = {"hidden_size": 384, "num_attention_heads": 12, "intermediate_size": 1536}
    encoder = BertModel(BertConfig(num_hidden_layers=6, **sizes)).eval()
    return lambda tokens: encoder(tokens).last_hidden_state, torch.randint(30000, (1, 128))


MODELS = {"resnet18": resnet18, "minilm": minilm}


def rivals(model: Callable, x: torch.Tensor) -> dict[str, Callable]:
    calls = {"eager": partial(model, x)}
    expected = model(x).numpy()
    for backend in ("netkiln", "inductor"):
        for freezing in (False, True):
            # Inductor reads this setting before it looks at its options.
            with torch._inductor.config.patch(freezing=freezing):
                fast = torch.compile(model, backend=backend, options={"freezing": freezing})
                actual, taken = timing.timed(fast, x)
            name = f"{backend}{', freezing' * freezing}"
            assert (distance := compare(actual.numpy(), expected, 1e-4)).ok, distance.detail
            print(f"{name}: the first call took {taken}", file=sys.stderr)
            calls[name] = partial(fast, x)
    return calls


def main() -> None:
    warnings.filterwarnings("error", "netkiln leaves")
    torch.manual_seed(0)
    torch.set_num_threads(1)
    torch.set_grad_enabled(False)
    print("| Model | Freezing | Time | Against eager | Against Inductor |\n|---|---|---|---|---|")
    for name in sys.argv[1:] or MODELS:
        calls = rivals(*MODELS[name]())
        with torch.compiler.set_stance("fail_on_recompile"):
            times = timing.interleave(calls, SECONDS)
        for mode in ("", ", freezing"):
            ours = times[f"netkiln{mode}"]
            ratios = (timing.ratio(times[peer], ours) for peer in ("eager", f"inductor{mode}"))
            median = f"{statistics.median(ours) * 1e3:.1f} ms"
            print(f"| {' | '.join([name, 'yes' if mode else 'no', median, *ratios])} |", flush=True)


if __name__ == "__main__":
    main()
