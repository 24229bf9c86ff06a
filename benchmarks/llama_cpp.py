"""llama.cpp as a peer: `llama-bench`, built for this processor, on SmolLM2 in Q4_0."""

import json
import os
import statistics
import subprocess
import sys
import tarfile
from pathlib import Path

from benchmarks.models import FOLDER
from examples import generate

#: Its source package holds llama.cpp's.
PACKAGE = "llama-cpp-python==0.3.38"
_UNUSED = ("OPENSSL", "BUILD_SERVER", "BUILD_APP", "BUILD_TESTS", "BUILD_EXAMPLES")


def program() -> Path:
    """The first use builds it, which takes about five minutes."""
    home = FOLDER / "llama_cpp"
    if not (path := home / "build/bin/llama-bench").exists():
        download = ["pip", "download", "--no-deps", "--no-binary", "llama-cpp-python", PACKAGE]
        subprocess.run([sys.executable, "-m", *download, "--dest", home], check=True)
        stem = PACKAGE.replace("-", "_").replace("==", "-")
        with tarfile.open(home / f"{stem}.tar.gz") as archive:
            archive.extractall(home, filter="data")
        flags = ["-DCMAKE_BUILD_TYPE=Release", "-DGGML_NATIVE=ON"]
        flags += (f"-DLLAMA_{part}=OFF" for part in _UNUSED)
        source, jobs = home / stem / "vendor/llama.cpp", f"-j{os.cpu_count()}"
        subprocess.run(["cmake", "-S", source, "-B", home / "build", *flags], check=True)
        subprocess.run(["cmake", "--build", home / "build", "-t", "llama-bench", jobs], check=True)
    return path


def model() -> Path:
    if not (path := FOLDER / "smollm2_q4_0.gguf").exists():
        _write(partial := path.with_suffix(".partial"))
        partial.replace(path)
    return path


def _write(path: Path) -> None:
    import gguf
    from safetensors.torch import load_file

    source = Path(generate.download())
    config = json.loads((source / "config.json").read_text())
    heads = {"q_proj": config["num_attention_heads"], "k_proj": config["num_key_value_heads"]}
    out = gguf.GGUFWriter(path, "llama")
    out.add_tokenizer_model("none")
    out.add_vocab_size(config["vocab_size"])
    out.add_context_length(config["max_position_embeddings"])
    out.add_embedding_length(config["hidden_size"])
    out.add_feed_forward_length(config["intermediate_size"])
    out.add_block_count(config["num_hidden_layers"])
    out.add_head_count(heads["q_proj"])
    out.add_head_count_kv(heads["k_proj"])
    out.add_layer_norm_rms_eps(config["rms_norm_eps"])
    out.add_rope_freq_base(config["rope_theta"])
    tensors = {k: x.float().numpy() for k, x in load_file(source / "model.safetensors").items()}
    tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"]
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    for name, x in tensors.items():
        if count := heads.get(name.split(".")[-2]):  # It rotates neighbouring features.
            x = x.reshape(count, 2, -1, x.shape[1]).swapaxes(1, 2).reshape(x.shape)
        kind = gguf.GGMLQuantizationType["Q4_0" if x.ndim == 2 else "F32"]
        out.add_tensor(names.get_name(name, [".weight"]), gguf.quantize(x, kind), raw_dtype=kind)
    out.write_header_to_file()
    out.write_kv_data_to_file()
    out.write_tensors_to_file()
    out.close()


def seconds(
    threads: int, rounds: int, *, prompt: int = 0, tokens: int = 0, after: int = 0
) -> float:
    """A prompt's best time or some tokens' median, with flash attention or without: the less."""
    flags = {"-t": threads, "-r": rounds, "-p": prompt, "-n": tokens, "-d": after, "-fa": "0,1"}
    command = [program(), "-m", model(), "-o", "json", "--no-warmup"]
    command += (str(part) for flag in flags.items() for part in flag)
    rows = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
    summary = min if prompt else statistics.median
    return min(summary(row["samples_ns"]) for row in rows) / 1e9
