"""Ways to spoil a build. Each takes its files and gives a `Fault`, or None if it finds no place."""

import json
import re
from dataclasses import replace
from typing import NamedTuple

import numpy as np

import netkiln
from netkiln import ops, passes
from netkiln.ir.types import is_float
from netkiln.runtime import folder

#: The code around the kernels. It is the same in every build, and has tests of its own.
_PLUMBING = re.compile(r"check/|sim/|threads\.|nk_(model|public|python|weights|runtime|device)\.")
_COMMENT = re.compile(r"/\*.*?\*/|//[^\n]*|^ *#[^\n]*|\"[^\"\n]*\"", re.S | re.M)
_OPERATORS = {"+": "-", "-": "+", "*": "+", "/": "*", "+=": "-=", "==": "!=", "&&": "||"}
_BOUNDS = {"<": "<=", "<=": "<", ">": ">=", ">=": ">"}
_TOKEN = re.compile(r"(?<= )(?:[-+*/<>]|[+=<>]=|&&)(?= )|(?<![\w.])\d+(?:\.\d+)?(?=f?\b(?!\.))")


class Fault(NamedTuple):
    files: dict[str, bytes]
    description: str


def _pick(rng, sizes):
    """A key of `sizes`. Small ones get more than their share, but less than large ones."""
    chances = np.sqrt([*sizes.values()])
    return [*sizes][rng.choice(len(sizes), p=chances / chances.sum())] if chances.any() else None


def _spoil(values, rng, limit):
    """Flip one bit, or overwrite a stretch with noise, with zeros or with another stretch."""
    how = rng.choice(["bit", "noise", "zeros", "copy"])
    count = 1 if how == "bit" else min(int(rng.choice([4, 16, 64, 256])), len(values))
    start, other = rng.integers(0, len(values) - count + 1, 2) // 4 * 4
    if how == "bit":
        start = rng.integers(len(values))
        values[start] ^= 1 << rng.integers(limit.bit_length() - 1)
    else:
        new = {"noise": rng.integers(0, limit, count), "zeros": 0, "copy": values[other:][:count]}
        values[start : start + count] = new[how]
    return f"{how} at {start}" + f", {count} long" * (count > 1)


def weights(job, files, rng):
    """The packed weights, and an accelerator's program."""
    names = ("weights.bin", "program.bin")
    if not (path := _pick(rng, {k: len(x) for k, x in files.items() if k.endswith(names)})):
        return None
    values = np.frombuffer(files[path], np.uint8).copy()
    description = _spoil(values, rng, 256)
    return Fault({path: values.tobytes()}, f"{path}: {description}")


def memory_images(job, files, rng):
    """The RTL's weights and thresholds. A word's first digit stays, since it may be narrow."""
    if not (path := _pick(rng, {k: len(x) for k, x in files.items() if k.endswith(".mem")})):
        return None
    text = np.frombuffer(files[path], np.uint8).copy()
    places = [found.start() for found in re.finditer(rb"(?<=\w)\w", files[path])]
    if not places:
        return None
    values = np.array([int(chr(x), 16) for x in text[places]])
    description = _spoil(values, rng, 16)
    text[places] = np.frombuffer(b"0123456789abcdef", np.uint8)[values]
    return Fault({path: text.tobytes()}, f"{path}: {description}")


def code(job, files, rng):
    """An operator, a bound or a literal in the C or CUDA that computes."""
    kinds = (".c", ".h", ".cu", ".cuh")
    sources = {k: x.decode() for k, x in files.items() if k.endswith(kinds)}
    sources = {k: x for k, x in sources.items() if not _PLUMBING.search(k)}
    blanked = {k: _COMMENT.sub(lambda x: " " * len(x[0]), text) for k, text in sources.items()}
    tokens = {path: [*_TOKEN.finditer(text)] for path, text in blanked.items()}
    # Most of a header is unused in any one build.
    counts = {k: len(x) * (1 if k.endswith("h") else 16) for k, x in tokens.items()}
    if not (path := _pick(rng, counts)):
        return None
    token, text = tokens[path][rng.integers(len(tokens[path]))], sources[path]
    if (new := (_OPERATORS | _BOUNDS).get(token[0])) is None and "." in token[0]:
        new = repr(float(token[0]) * float(rng.choice([0.5, 0.9, 1.1])) or 1.0)
    elif new is None:
        new = str(abs(int(token[0]) + rng.choice([-1, 1])))
    changed, line = (
        text[: token.start()] + new + text[token.end() :],
        text[: token.end()].count("\n"),
    )
    return Fault({path: changed.encode()}, f"{path}:{line + 1}: {token[0]} to {new}")


def constants(job, files, rng):
    """One constant of the graph that the target gets: an element, a row or the whole of it."""
    graph = passes.optimize(job.graph)
    found = {x: x.op.value.size**0.5 for x in graph.nodes if isinstance(x.op, ops.Constant)}
    value = (chosen := _pick(rng, found)).op.value.copy()
    part = tuple(int(rng.integers(n)) for n in value.shape[: rng.integers(value.ndim + 1)])
    if value.dtype == bool:
        value[part] = ~value[part]
    elif is_float(value.dtype):
        value[part] *= rng.choice([0, 0.5, 0.9, 1.01, -1])
    else:
        moved = value[part].astype(np.int64) + rng.choice([-2, -1, 1, 2])
        value[part] = moved.clip(*((value.min(), value.max()) if value.size > 1 else (0, None)))
    new = {}
    try:
        for x in graph.nodes:
            spoilt = replace(x, op=ops.Constant(value)) if x is chosen else None
            new[x] = spoilt or x.with_inputs(new[operand] for operand in x.inputs)
        mutated = graph.mapped(new)
        built = replace(job, graph=mutated).build([("mutated", mutated)])
    except netkiln.Error:
        return None
    # Any other interface would not fit the check vectors, which is too easy to notice.
    if json.loads(files[folder.MANIFEST])["recipe"] != built.manifest.recipe:
        return None
    made = folder.read(built.entry.path)
    changed = {k: x for k, x in made.items() if x != files.get(k) and not k.endswith(".json")}
    return Fault(changed, f"{chosen.type} for {graph.users[chosen][0].label} at {list(part)}")


KINDS = {
    "cpu": (weights, constants, code),
    "cuda": (weights, constants, code),
    "dataflow": (memory_images, constants, code),
    "accel": (weights, constants, code),
}
