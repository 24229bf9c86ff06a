"""Ensembles of 500 trees against ONNX Runtime, each checked against the library that trained it."""

import argparse
import itertools
import statistics

import numpy as np
import onnx
import onnxruntime

import netkiln
from benchmarks import timing
from benchmarks.models import FOLDER
from netkiln.report.terminal import duration

TREES, FEATURES, TRAINING_ROWS, ROWS, MISSING = 500, 28, 10_000, 1000, 0.02


def events(count: int, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """Two noisy classes that only products of features tell apart, with some values missing."""
    rng = np.random.default_rng(seed)
    x = rng.standard_normal((count, FEATURES), np.float32)
    signal = x[:, :8].sum(1) / 2 + (x[:, 8:18] * x[:, 18:]).sum(1) / 2 + np.sin(3 * x[:, 0])
    x[rng.random(x.shape) < MISSING] = np.nan
    return x, (signal + rng.standard_normal(count) > 0).astype(int)


def random_forest(x: np.ndarray, y: np.ndarray):
    from skl2onnx import to_onnx
    from sklearn.ensemble import RandomForestClassifier

    model = RandomForestClassifier(TREES, max_samples=0.5, random_state=0).fit(x, y)
    converted = to_onnx(model, x[:1], options={"zipmap": False})
    # skl2onnx leaves out the way that a forest sends missing values.
    found = {a.name: a.ints for a in converted.graph.node[0].attribute}
    ways = [tree.tree_.missing_go_to_left.tolist() for tree in model.estimators_]
    nodes = zip(found["nodes_treeids"], found["nodes_nodeids"], strict=True)
    found["nodes_missing_value_tracks_true"][:] = [ways[tree][node] for tree, node in nodes]
    return model, converted


def xgboost(x: np.ndarray, y: np.ndarray):
    from onnxmltools import convert_xgboost
    from onnxmltools.convert.common.data_types import FloatTensorType
    from xgboost import XGBClassifier

    model = XGBClassifier(n_estimators=TREES, learning_rate=0.1).fit(x, y)
    return model, convert_xgboost(model, initial_types=[("X", FloatTensorType([None, FEATURES]))])


def lightgbm(x: np.ndarray, y: np.ndarray):
    from lightgbm import LGBMClassifier
    from onnxmltools import convert_lightgbm
    from onnxmltools.convert.common.data_types import FloatTensorType

    model = LGBMClassifier(n_estimators=TREES, verbose=-1).fit(x, y)
    types = [("X", FloatTensorType([None, FEATURES]))]
    return model, convert_lightgbm(model, initial_types=types, zipmap=False)


MODELS = {train.__name__: train for train in (random_forest, xgboost, lightgbm)}


def compare(name: str, threads: int, seconds: float) -> list[str]:
    x, _ = events(ROWS, 1)
    path, answers = FOLDER / f"{name}.onnx", FOLDER / f"{name}.npy"
    if not answers.exists():
        model, converted = MODELS[name](*events(TRAINING_ROWS, 0))
        FOLDER.mkdir(parents=True, exist_ok=True)
        onnx.save(converted, path)
        np.save(answers, model.predict_proba(x))
    program = netkiln.compile(path, threads=threads)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 3
    session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
    whole, rows = program(x)[1], np.vstack([program(row[None])[1] for row in x])
    error = max(abs(y - np.load(answers)).max() for y in (whole, rows))
    assert error < 1e-5, f"{name} is {error} from its own library"
    cells = [name, f"{error:.0e}"]
    names = list(program.outputs)
    for batches in (x[:, None], x[:1, None], x[None]):
        ours, theirs = (itertools.cycle([{"X": rows} for rows in batches]) for _ in range(2))
        calls = {
            "ours": lambda feeds=ours: program.run(next(feeds)),
            "theirs": lambda feeds=theirs: session.run(names, next(feeds)),
        }
        times = timing.interleave(calls, seconds, pause=0.05 * (threads > 1))
        ratio = timing.ratio(times["theirs"], times["ours"])
        cells.append(f"{duration(statistics.median(times['ours']))}, {ratio}")
    return cells


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=list(MODELS), help=", ".join(MODELS))
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--seconds", type=float, default=1, help="for each comparison")
    arguments = parser.parse_args()
    print(
        f"| Model | Error | One row | The same row again | {ROWS:,} rows |\n|---|---|---|---|---|"
    )
    for name in arguments.models:
        print(f"| {' | '.join(compare(name, arguments.threads, arguments.seconds))} |")


if __name__ == "__main__":
    main()
