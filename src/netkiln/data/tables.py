"""CSV files: a row of numbers a sample, as scripts and spreadsheets write them."""

import csv
import io
import re
from collections.abc import Collection, Mapping
from contextlib import suppress
from pathlib import Path

import numpy as np

from netkiln.ir import Array
from netkiln.ir.errors import InputError

LABEL = "label"

_LABEL_HEADINGS = (LABEL, "target")
_Row = tuple[int, list[str]]
_COMMA_DECIMAL = re.compile(r"[-+]?\d*,\d+([eE][-+]?\d+)?")
#: A line that starts with a spreadsheet's error, such as #N/A or #DIV/0!, is a sample.
_COMMENT = re.compile(r"#(?!N/A|[A-Z/0]+[!?]).*")
_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2}[,.]\d{3}")


def read(path: Path, names: Collection[str], features: int = 0) -> dict[str, Array]:
    """A matrix with a row a sample, or a vector for each of `names` if the header has them all.

    A table with as many columns as the model has `features` is a matrix whatever its headings. A
    column of labels is no feature, and comes back as `LABEL`.
    """
    text = path.read_text(encoding="utf-8-sig")
    delimiter = _delimiter(text)
    header, rows = _split(path, _rows(text, delimiter), names)
    label = _label_column(header, names)
    labels = {} if label is None else {LABEL: _labels(rows, label)}
    columns = _feature_columns(header, rows, label)
    by_name = names and set(names) <= set(header) and not 1 < len(columns) == features
    groups = {name: [header.index(name)] for name in names} if by_name else {"": columns}
    if delimiter == ";":
        _refuse_thousands_points(path, rows, [i for group in groups.values() for i in group])
    tables = {name: _numbers(path, rows, group) for name, group in groups.items()}
    return labels | {name: x[:, 0] for name, x in tables.items()} if by_name else tables | labels


def _split(path: Path, rows: list[_Row], names: Collection[str]) -> tuple[list[str], list[_Row]]:
    """The headings, and the rows of samples."""
    start = next((i for i, (_, cells) in enumerate(rows) if _is_data(cells)), None)
    if start is None:
        raise InputError(f"{path} has no row of numbers")
    if _numbers_its_columns(path, rows[start:]):
        start += 1
    return _header(rows[:start], names), rows[start:]


def _label_column(header: list[str], names: Collection[str]) -> int | None:
    found = (i for i, x in enumerate(header) if x.lower() in _LABEL_HEADINGS and x not in names)
    return next(found, None) if len(header) > 1 else None


def _feature_columns(header: list[str], rows: list[_Row], label: int | None) -> list[int]:
    # pandas writes its row numbers first, under an empty heading.
    numbered = header[:1] == [""] and len(header) == len(rows[0][1])
    width = max(len(header), *(len(cells) for _, cells in rows))
    others = (i for i in range(numbered, width) if i != label)
    return [i for i in others if _is_feature(header[i : i + 1], rows, i)]


def _header(above: list[_Row], names: Collection[str]) -> list[str]:
    """The row that names an input or the labels, which a row of units may follow; else the last."""
    upwards = [cells for _, cells in reversed(above)]
    naming = (c for c in upwards if any(x in names or x.lower() in _LABEL_HEADINGS for x in c))
    return next(naming, upwards[0] if upwards else [])


def _refuse_thousands_points(path: Path, rows: list[_Row], columns: list[int]) -> None:
    """Where semicolons part the cells, 1.200 in a column of whole numbers may well be 1200."""
    for i in columns:
        dotted = [(line, x) for line, cells in rows for x in cells[i : i + 1] if "." in x]
        if 0 < len(dotted) < len(rows) and all(_THOUSANDS.fullmatch(x) for _, x in dotted):
            line, cell = dotted[0]
            where = f"{path}, line {line}, column {i + 1}"
            raise InputError(f"{where}: the point in {cell!r} is ambiguous; part cells by commas")


def _labels(rows: list[_Row], column: int) -> Array:
    cells = ["".join(row[column : column + 1]) for _, row in rows]
    numbers = list(map(_number, cells))
    return np.array(cells if None in numbers else numbers)


def _is_feature(heading: list[str], rows: list[_Row], column: int) -> bool:
    """Not the blank beyond a table's edge, and not a column of words, such as names or notes."""
    cells = [cell for _, row in rows for cell in row[column : column + 1] if cell]
    if not cells:
        return any(heading)
    words = all(_number(x) is None and not any(map(str.isdigit, x)) for x in cells)
    return not (words and any(heading) and len(rows) > 1)


def write(columns: Mapping[str, Array]) -> bytes:
    """Each array has a leading axis of samples, and gives a column for each of its elements."""
    flat = {name: array.reshape(len(array), array[:1].size) for name, array in columns.items()}
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow(
        _inert(name if array.shape[1] == 1 else f"{name}[{i}]")
        for name, array in flat.items()
        for i in range(array.shape[1])
    )
    for parts in zip(*flat.values(), strict=True):
        writer.writerow(_inert(x) if isinstance(x, str) else str(x) for part in parts for x in part)
    return text.getvalue().encode()


def _inert(text: str) -> str:
    """A spreadsheet would run text that starts like a formula."""
    return f"'{text}" if text.startswith(("=", "+", "-", "@", "\t", "\r")) else text


def _delimiter(text: str) -> str:
    """As in the last line of numbers, since a title or a comment may hold any mark."""
    lines = (line for line in reversed(text.splitlines()) if not _COMMENT.match(line))
    last = next((line for line in lines if any(map(str.isdigit, line))), "")
    return next((mark for mark in "\t;|," if mark in last.strip()), " ")


def _rows(text: str, delimiter: str) -> list[_Row]:
    """The rows that hold anything, with their line numbers."""
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
    rows = ((reader.line_num, [cell.strip() for cell in cells]) for cells in reader)
    return [(line, cells) for line, cells in rows if any(cells) and not _COMMENT.match(cells[0])]


def _number(cell: str) -> float | None:
    cell = cell.replace("\N{MINUS SIGN}", "-")
    try:
        return float(cell.replace(",", ".") if _COMMA_DECIMAL.fullmatch(cell) else cell)
    except ValueError:
        return None


def _is_data(cells: list[str]) -> bool:
    return any(_number(cell) is not None for cell in cells)


def _numbers_its_columns(path: Path, rows: list[_Row]) -> bool:
    """Whether the first row is the 0, 1, 2, ... that pandas gives to columns with no names."""
    (line, first), *rest = rows
    counted = first[1:] if first[0] == "" else first
    if len(counted) < 3 or not rest or counted != [str(i) for i in range(len(counted))]:
        return False
    if first[0] and all(cell.lstrip("-").isdigit() for _, cells in rest for cell in cells):
        raise InputError(
            f"{path}, line {line}: 0, 1, 2... may be a header or a sample; name the columns"
        )
    return True


def _numbers(path: Path, rows: list[_Row], columns: list[int]) -> Array:
    """Integers if every cell is written as one."""
    table = [(line, [cells[i] if i < len(cells) else "" for i in columns]) for line, cells in rows]
    every = [cell for _, cells in table for cell in cells]
    commas = [cell for cell in every if "," in cell]
    unclear = all(map(_THOUSANDS.fullmatch, commas)) or any("." in cell for cell in every)
    values = np.empty((len(rows), len(columns)))
    for row, (line, cells) in zip(values, table, strict=True):
        with suppress(ValueError):  # Most rows hold plain numbers, and this is far quicker.
            row[:] = list(map(float, cells))
            continue
        for i, cell in enumerate(cells):
            if (number := _number(cell)) is not None and not (unclear and "," in cell):
                row[i] = number
                continue
            where = f"{path}, line {line}, column {columns[i] + 1}"
            if number is not None:
                raise InputError(
                    f"{where}: the comma in {cell!r} is ambiguous; write numbers as 1234.5"
                )
            raise InputError(f"{where}: expected a number, not {repr(cell) if cell else 'nothing'}")
    whole = all(cell.lstrip("+-").isdigit() and len(cell) < 16 for cell in every)
    return values.astype(np.int64) if whole else values
