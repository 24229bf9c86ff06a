"""Export SmolLM2-135M-Instruct to ONNX, compile it, and chat with it.

    pip install "netkiln[peer]"
    python examples/generate.py                  # type a line, and it answers
    python examples/generate.py --weights f32 "What is a kiln?"

The export is ONNX Runtime GenAI's, and so is the form that its users have.
"""

import argparse
import subprocess
import sys
import tempfile
from collections.abc import Iterable, Iterator
from itertools import islice, takewhile
from pathlib import Path

import numpy as np
import onnx
from huggingface_hub import snapshot_download

import netkiln

REPOSITORY = "HuggingFaceTB/SmolLM2-135M-Instruct"
#: The positions that the model was trained on.
CONTEXT = 8192


def download() -> str:
    return snapshot_download(REPOSITORY, allow_patterns=["*.json", "*.safetensors", "*.txt"])


def export(folder: Path, weights: str) -> Path:
    """The ONNX file with "f32" or "q4" weights, which is written on first use."""
    path = folder / f"smollm2_{weights}.onnx"
    if not path.exists():
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            model = _build(scratch) if weights == "f32" else _quantize(export(folder, "f32"))
            onnx.save(model, Path(scratch, path.name))
            Path(scratch, path.name).replace(path)
    return path


def _build(scratch: str) -> onnx.ModelProto:
    builder = [sys.executable, "-m", "onnxruntime_genai.models.builder", "-p", "fp32", "-e", "cpu"]
    folders = ["--input", download(), "--output", scratch, "--cache_dir", scratch]
    subprocess.run([*builder, *folders, "--extra_options", "hf_token=false"], check=True)
    return onnx.load(Path(scratch, "model.onnx"))


def _quantize(path: Path) -> onnx.ModelProto:
    from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

    quantizer = MatMulNBitsQuantizer(str(path), block_size=32, is_symmetric=True, accuracy_level=4)
    quantizer.process()
    return quantizer.model.model


def greedy(program: netkiln.Program, state: netkiln.State, tokens: list[int]) -> Iterator[int]:
    """The likeliest tokens after `tokens`. Each enters the state when the next is asked for."""
    while True:
        mask = np.ones((1, state.length + len(tokens)), np.int64)
        logits = program(input_ids=[tokens], attention_mask=mask, state=state)
        tokens = [int(logits[0, -1].argmax())]
        yield tokens[0]


def chat(program: netkiln.Program, questions: Iterable[str], most_tokens: int) -> None:
    from transformers import AutoTokenizer, TextStreamer

    tokenizer = AutoTokenizer.from_pretrained(download())
    state, printer = program.make_state(CONTEXT), TextStreamer(tokenizer)
    messages, seen = [], ""
    for question in questions:
        messages.append({"role": "user", "content": question.strip()})
        text = tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
        # The state holds the conversation so far, so only what is new goes in.
        new = tokenizer.encode(text.removeprefix(seen))
        start, answer = state.length + len(new), []
        tokens = islice(greedy(program, state, new), most_tokens)
        for token in takewhile(lambda x: x != tokenizer.eos_token_id, tokens):
            answer.append(token)
            printer.put(np.array([token]))
        printer.end()
        messages.append({"role": "assistant", "content": tokenizer.decode(answer)})
        seen = text + tokenizer.decode(answer[: state.length - start])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("questions", nargs="*", help="by default, the lines of standard input")
    parser.add_argument("--weights", choices=["f32", "q4"], default="q4")
    parser.add_argument("--folder", type=Path, default=Path("build/models"), help="for the export")
    parser.add_argument("--tokens", type=int, default=256, help="the most in an answer")
    parser.add_argument("--target", default="cpu")
    options = parser.parse_args()
    try:
        path = export(options.folder, options.weights)
        program = netkiln.compile(path, options.target, state="auto")
        print("Ready. Ctrl-D ends the chat.", file=sys.stderr)
        chat(program, options.questions or sys.stdin, options.tokens)
    except netkiln.Error as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
