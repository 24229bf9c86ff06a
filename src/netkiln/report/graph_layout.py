"""Laying out a graph from top to bottom, as boxes in rows and the curves between them."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from math import inf
from statistics import fmean

BOX_WIDTH, BOX_HEIGHT = 196, 38
_ROW, _GAP, _MARGIN = 58, 12, 8


@dataclass(frozen=True)
class Drawing:
    """`corners` are the boxes' top left, and `paths` are SVG's, one for each box that is read."""

    width: int
    height: int
    corners: list[tuple[int, int]]
    paths: list[str]


def draw(reads: Sequence[Sequence[int]]) -> Drawing:
    """`reads` lists, for each box, the earlier boxes that lead to it.

    A result that skips rows takes one narrow place in each of them, however many boxes read it.
    """
    rows, last_read = _rows(reads)
    boxes: dict[int, list[int]] = defaultdict(list)
    for box, row in enumerate(rows):
        boxes[row].append(box)
    centres: list[dict[int, int]] = []
    above: dict[int, int] = {}
    width = 0
    for row in range(max(rows, default=-1) + 1):
        wanted = {box: fmean([above[x] for x in reads[box]] or [inf]) for box in boxes[row]}
        wanted |= {box: x for box, x in above.items() if last_read[box] > row}
        # Rows start at the left edge, so that the trunk of a wide graph stays in view.
        above, edge = {}, 0
        for box in sorted(wanted, key=wanted.__getitem__):
            room = BOX_WIDTH * (rows[box] == row) + _GAP
            above[box], edge = edge + room // 2, edge + room
        centres.append(above)
        width = max(width, edge)
    corners = [(centres[row][box] - BOX_WIDTH // 2, _top(row)) for box, row in enumerate(rows)]
    paths: dict[int, str] = defaultdict(str)
    for row, here in enumerate(centres[1:], 1):
        for box, x in here.items():
            passing = rows[box] < row
            for start in [box] if passing else reads[box]:
                paths[start] += _curve(centres[row - 1][start], x, row, passing)
    return Drawing(width, _top(len(centres)), corners, list(paths.values()))


def _rows(reads: Sequence[Sequence[int]]) -> tuple[list[int], list[int]]:
    """Each box's row, and that of its last reader. Inputs sink to just above their first reader."""
    rows: list[int] = []
    readers: list[list[int]] = [[] for _ in reads]
    for earlier in reads:
        rows.append(max((rows[x] + 1 for x in earlier), default=0))
        for x in earlier:
            readers[x].append(rows[-1])
    rows = [row or min(readers[box], default=1) - 1 for box, row in enumerate(rows)]
    return rows, [max(some, default=0) for some in readers]


def _top(row: int) -> int:
    return _MARGIN + row * _ROW


def _curve(start: int, end: int, row: int, passing: bool) -> str:
    top, bottom = _top(row - 1) + BOX_HEIGHT, _top(row)
    middle = (top + bottom) // 2
    return (
        f"M{start} {top}C{start} {middle} {end} {middle} {end} {bottom}"
        + passing * f"v{BOX_HEIGHT}"
    )
