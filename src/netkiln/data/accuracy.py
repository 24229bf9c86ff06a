"""Top-1 and top-5 accuracy on a labelled set."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from netkiln.data.datasets import LabelledSet
from netkiln.ir import Array, Range, TensorType
from netkiln.ir.errors import InputError
from netkiln.ir.types import INT64, is_float

_RANKS = (1, 5)


class Accuracy:
    """Counts the right answers in the output `name` of a build, a batch at a time."""

    def __init__(
        self, data: LabelledSet, path: Path, name: str, type_: TensorType, report: Mapping[str, Any]
    ) -> None:
        self._data, self._path, self._output, self._type = data, path, f"output {name!r}", type_
        # A report that does not list the outputs that rank classes leaves only the type to go by.
        self._ranks = name in report.get("rankings", [name] if type_.dtype == INT64 else [])
        self._right: dict[int, int] = {}
        self._right_from_one = self.count = 0

    def add(self, answers: Array) -> None:
        """Judge the next samples' scores, or their classes in order from the best."""
        if sum(n != 1 for n in answers.shape[1:]) > 1 or answers.size == 0:
            shape = list(answers.shape[1:])
            raise InputError(f"{self._output} is {shape}, not one score for each class")
        if answers.dtype.kind == "U":
            raise InputError(f"{self._output} holds strings, not a score for each class")
        rows = answers.reshape(len(answers), -1)
        classes, width = self._data.classes[self.count :][: len(rows), None], rows.shape[1]
        if self._ranks or (width == 1 and not is_float(rows.dtype)):
            self._check(self._type.range)
            best, hits = rows[:, :1], rows == classes
            places = np.where(hits.any(1), hits.argmax(1), width)
        elif width == 1:
            raise InputError(f"{self._output} is one number, not a score for each class")
        else:
            self._check(Range(0, width - 1))
            best, places = rows.argmax(1, keepdims=True), _places(rows, classes)
        for k in (k for k in _RANKS if k <= width):
            self._right[k] = self._right.get(k, 0) + int((places < k).sum())
        self._right_from_one += int((best == classes - 1).sum())
        self.count += len(rows)

    def right(self) -> dict[int, int]:
        """For each k, how many samples have their class among the model's k best."""
        classes = self._data.classes
        if classes.min() == 1 < classes.max() and self._right_from_one > max(self.count / 2, 1):
            raise InputError(
                f"the labels in {self._path} seem to count from 1, but {self._output} counts "
                "from 0: most are one more than the model's answer"
            )
        return self._right

    def _check(self, known: Range | None) -> None:
        """Every label must be one of the model's classes, also those that a limit leaves out."""
        if self.count or known is None:
            return
        has, classes = f"{self._output} has classes {known.low} to {known.high}", self._data.classes
        if self._data.class_count not in (None, known.high + 1):
            raise InputError(
                f"{self._path} has {self._data.class_count} classes, but {has}; give each class "
                "a folder or a column, if only an empty one, or use class numbers"
            )
        if (outside := classes[(classes < known.low) | (classes > known.high)]).size:
            raise InputError(f"{self._path} has the label {outside[0]}, but {has}")


def _places(scores: Array, classes: Array) -> Array:
    """How many classes come ahead of the true one. The lowest class wins a tie."""
    count, own = scores.shape[1], np.take_along_axis(scores, classes, 1)
    ahead = (scores > own) | ((scores == own) & (np.arange(count) < classes))
    # A sample with a NaN among its scores has no order, and counts as wrong.
    return np.where((scores != scores).any(1), max(count, *_RANKS), ahead.sum(1))
