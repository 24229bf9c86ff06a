"""SmolLM2-135M against ONNX Runtime and llama.cpp: a prompt, and the tokens after it.

Ours and ONNX Runtime take turns on the same tokens, each with its cache in place, and their logits
are compared. llama.cpp runs afterwards, in its own benchmark program.
"""

import argparse
import ctypes
import os
import statistics
import subprocess
import tempfile
import time
import timeit
from collections import Counter
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from pathlib import Path

import numpy as np
import onnx
import onnxruntime

import netkiln
from benchmarks import llama_cpp
from benchmarks.models import FOLDER
from examples import generate
from netkiln.report.terminal import duration

LAYERS, SHARED_HEADS, FEATURES, WORDS = 30, 3, 64, 49152
#: Tokens are timed in this many turns of this many each.
TURNS, TOKENS_A_TURN = 9, 8
#: How far the logits may be from ONNX Runtime's, as a share of their spread, for the median token.
#: With 4 bits both round activations to int8, which puts each about 0.05 from float arithmetic.
TOLERANCES = {"f32": 1e-4, "wide": 1e-4, "q4": 0.15}
#: It lets the spinning threads of the last rival go to sleep.
PAUSE = 0.1
OURS, ONNX_RUNTIME, LLAMA_CPP = "netkiln", "ONNX Runtime", "llama.cpp"
#: The weights of all products, each of which a token reads.
WEIGHTS = 134_479_872
#: The bytes that each engine keeps for a weight, with its scale, and for a number in the cache.
BYTES = {
    "f32": {OURS: (2, 4), ONNX_RUNTIME: (4, 4)},
    "wide": {OURS: (4, 4), ONNX_RUNTIME: (4, 4)},
    "q4": {OURS: (18 / 32, 4), ONNX_RUNTIME: (20 / 32, 4), LLAMA_CPP: (18 / 32, 2)},
}

#: Takes tokens and the position of the first, which is 0 or follows the last call's. Gives logits.
Engine = Callable[[np.ndarray, int], np.ndarray]


def feed(tokens: np.ndarray, start: int) -> dict[str, np.ndarray]:
    return {"input_ids": tokens, "attention_mask": np.ones((1, start + tokens.size), np.int64)}


def open_ours(program: netkiln.Program, state: netkiln.State) -> Engine:
    def run(tokens: np.ndarray, start: int) -> np.ndarray:
        if start == 0:
            state.reset()
        return program.run(feed(tokens, start), state=state)["logits"]

    return run


def open_onnxruntime(path: Path, threads: int, capacity: int) -> Engine:
    """Each past and its present are bound to one buffer, as ONNX Runtime GenAI binds them."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 3
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    binding, caches = session.io_binding(), []
    for name in (x.name for x in session.get_inputs() if x.name.startswith("past")):
        caches.append(np.zeros((1, SHARED_HEADS, capacity, FEATURES), np.float32))
        value = onnxruntime.OrtValue.ortvalue_from_numpy(caches[-1])
        binding.bind_ortvalue_input(name, value)
        binding.bind_ortvalue_output(name.replace("past_key_values", "present"), value)

    def run(tokens: np.ndarray, start: int, alive: object = caches) -> np.ndarray:
        logits = np.empty((1, tokens.size, WORDS), np.float32)
        for name, x in (given := feed(tokens, start)).items():
            binding.bind_cpu_input(name, x)
        binding.bind_ortvalue_output("logits", onnxruntime.OrtValue.ortvalue_from_numpy(logits))
        session.run_with_iobinding(binding)
        del given
        return logits

    return run


def take_turns(
    engines: Mapping[str, Engine], turns: list[list[tuple[np.ndarray, int]]], tolerance: float
) -> dict[str, list[float]]:
    """For each engine, its mean time for a call in each turn."""
    times: dict[str, list[float]] = {name: [] for name in engines}
    for number, calls in enumerate(turns):
        logits = {}
        for name in list(engines)[:: -1 if number % 2 else 1]:
            time.sleep(PAUSE)
            start = time.perf_counter()
            results = [engines[name](*call) for call in calls]
            times[name].append((time.perf_counter() - start) / len(calls))
            logits[name] = np.concatenate([y[0, ::-37] for y in results])
        theirs = logits[ONNX_RUNTIME]
        error = np.median((logits[OURS] - theirs).std(-1) / theirs.std(-1))
        if not error <= tolerance:
            raise SystemExit(f"the logits are {error:.2g} of their spread from ONNX Runtime's")
    return times


@cache
def bandwidth(threads: int) -> float:
    """Bytes a second, in the best of several ways to read 1 GiB."""
    with tempfile.TemporaryDirectory() as scratch:
        source, library = Path(__file__).with_name("bandwidth.c"), Path(scratch, "bandwidth.so")
        subprocess.run(["cc", "-O2", "-march=native", "-shared", source, "-o", library], check=True)
        read = ctypes.CDLL(str(library)).read_memory
    read.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]
    parts = np.array_split(data := np.ones(1 << 27), threads)
    with ThreadPoolExecutor(threads) as pool:

        def sweep(streams: int) -> None:
            list(pool.map(lambda x: read(x.ctypes.data, x.nbytes, streams), parts))

        ways = (partial(sweep, streams) for streams in (1, 2, 3, 4, 6))
        return data.nbytes / min(min(timeit.repeat(way, number=1, repeat=2)) for way in ways)


def model(weights: str) -> Path:
    """SmolLM2's float32 weights all fit in bfloat16. The "wide" ones are scaled so as not to."""
    if weights != "wide":
        return generate.export(FOLDER, weights)
    if not (path := FOLDER / "smollm2_wide.onnx").exists():
        scaled = onnx.load(model("f32"))
        for x in (x for x in scaled.graph.initializer if "MatMul" in x.name):
            x.raw_data = (np.frombuffer(x.raw_data, np.float32) * np.float32(1.001)).tobytes()
        onnx.save(scaled, unfinished := path.with_suffix(".partial"))
        unfinished.replace(path)
    return path


def show_profile(program: netkiln.Program, state: netkiln.State, tokens: np.ndarray) -> None:
    runs = [program.profile(feed(tokens, state.length), state=state) for _ in range(5)]
    kinds: Counter[str] = Counter()
    for row, seconds in zip(program.report["layers"], np.min(runs, 0), strict=True):
        kinds[row["kind"]] += seconds
    print("  a token's kernels:", ", ".join(f"{k} {duration(x)}" for k, x in kinds.most_common(8)))


def race(weights: str, threads: int, options: argparse.Namespace) -> None:
    path, length = model(weights), options.prompt
    program = netkiln.compile(path, state="auto", threads=threads)
    if options.build_only:
        return
    capacity = length + TURNS * TOKENS_A_TURN + 1
    tokens = np.random.default_rng(0).integers(0, WORDS, (1, capacity))
    state = program.make_state(capacity)
    engines = {
        OURS: open_ours(program, state),
        ONNX_RUNTIME: open_onnxruntime(path, threads, capacity),
    }
    prompts = take_turns(engines, [[(tokens[:, :length], 0)]] * options.rounds, TOLERANCES[weights])
    places = length + np.arange(TURNS * TOKENS_A_TURN).reshape(TURNS, -1)
    turns = [[(tokens[:, i : i + 1], i) for i in turn] for turn in places]
    steps = take_turns(engines, turns, TOLERANCES[weights])

    rows = {name: (min(prompts[name]), statistics.median(steps[name])) for name in engines}
    if weights == "q4" and not options.no_llama_cpp:
        prompt = llama_cpp.seconds(threads, options.rounds, prompt=length)
        step = llama_cpp.seconds(threads, TURNS, tokens=TOKENS_A_TURN, after=length) / TOKENS_A_TURN
        rows[LLAMA_CPP] = (prompt, step)
    most, cached = bandwidth(threads), 2 * LAYERS * SHARED_HEADS * FEATURES * places.mean()
    print(f"{weights}, threads={threads}, prompt of {length:,}; memory gives {most / 1e9:.1f} GB/s")
    for name, (prompt, step) in rows.items():
        read = np.dot(BYTES[weights][name], (WEIGHTS, cached))
        print(
            f"  {name:13} a token {step * 1e3:5.1f} ms ({step / rows[OURS][1]:.2f}x ours), "
            f"{read / step / most:4.0%} of the bandwidth; "
            f"prompt {length / prompt:5.0f} tokens/s ({prompt / rows[OURS][0]:.2f}x ours)"
        )
    if options.profile:
        show_profile(program, state, tokens[:, -1:])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--weights", nargs="+", choices=TOLERANCES, default=list(TOLERANCES))
    parser.add_argument("--threads", nargs="+", type=int, default=[1, 2][: os.cpu_count()])
    parser.add_argument("--prompt", type=int, default=1024, help="its length")
    parser.add_argument("--rounds", type=int, default=2, help="of the prompt; the best counts")
    parser.add_argument("--no-llama-cpp", action="store_true")
    parser.add_argument("--profile", action="store_true", help="show where a token's time goes")
    parser.add_argument("--build-only", action="store_true", help="only export and compile")
    options = parser.parse_args()
    for weights in options.weights:
        for threads in options.threads:
            race(weights, threads, options)


if __name__ == "__main__":
    main()
