"""CSV files: a row of numbers a sample, as scripts and spreadsheets write them."""

import csv
import io
import re
from collections.abc import Collection, Mapping
from contextlib import suppress
from itertools import zip_longest
from pathlib import Path

import numpy as np

from netkiln.ir import Array
from netkiln.ir.errors import InputError

LABEL = "label"

_LABEL_HEADINGS = (LABEL, "target")
_SUMMARIES = ("total", "totals", "grand total", "sum", "mean", "average")
_Row = tuple[int, list[str]]
_COMMA_DECIMAL = re.compile(r"[-+]?\d*,\d+([eE][-+]?\d+)?")
#: What spreadsheets in several languages, R and databases write in place of a number.
_MISSING = re.compile(r"(?i:#N/?[A-Z]|N/A)|#[A-Z/0]+[!?]|<?NA>?|NULL|null|None|\\N|\?")
#: A row of such cells as $1,200, 15%, TRUE or a dash is a sample, and neither headings nor units.
_VALUE = re.compile(r"\W*\d[\d.,]*\W*|true|false|none|na|[-.]", re.IGNORECASE)
#: 5kg or 3 m, but not the unit 1/s or the heading 2m_wind.
_QUANTITY = re.compile(r"(?!1/)\W*\d[^_]*")
#: pandas heads its row numbers with nothing, and with "Unnamed: 0" after a round trip.
_ROW_NUMBERS = re.compile(r"|id|unnamed: [\d.]+", re.IGNORECASE)
_IDENTIFIER = re.compile(r".*[\W_]id|idx|index", re.IGNORECASE)
_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2}[,.]\d{3}")


def read(path: Path, names: Collection[str], features: int = 0) -> dict[str, Array]:
    """A matrix with a row a sample, or a vector for each of `names` if the header has them all.

    A table with as many columns as the model has `features` is a matrix whatever its headings. A
    column of labels is no feature, and comes back as `LABEL`.
    """
    text = path.read_text(encoding="utf-8-sig")
    if '""' in (lines := text.splitlines()):  # How pandas writes a lone column's missing value.
        line = lines.index('""') + 1
        raise InputError(f"{path}, line {line}: expected a number, not nothing")
    delimiter = _delimiter(lines)
    header, rows = _split(path, _rows(path, text, delimiter), names, features)
    for line in range(rows[0][0], rows[-1][0]):  # How pandas writes a row of missing values.
        if delimiter != " " and set(lines[line - 1]) == {delimiter}:
            raise InputError(f"{path}, line {line}: every cell of this sample is empty")
    label = _label_column(header, names)
    labels = {} if label is None else {LABEL: _labels(rows, label)}
    columns = _feature_columns(header, rows, label, features)
    by_name = names and set(names) <= set(header) and not 1 < len(columns) == features
    if by_name and (twice := [name for name in names if header.count(name) > 1]):
        raise InputError(f"{path} has two columns headed {twice[0]!r}")
    if not by_name and len(columns) < features <= len(header):
        others = (repr(x) for i, x in enumerate(header) if i not in columns)
        raise InputError(
            f"{path} has {len(columns)} columns of features, but the model takes {features}; "
            f"these hold ids, words or labels: {', '.join(others)}"
        )
    groups = {name: [header.index(name)] for name in names} if by_name else {"": columns}
    if delimiter == ";":
        _refuse_thousands_points(path, rows, [i for group in groups.values() for i in group])
    tables = {name: _numbers(path, rows, group) for name, group in groups.items()}
    return labels | {name: x[:, 0] for name, x in tables.items()} if by_name else tables | labels


def read_named(path: Path, names: Collection[str], texts: Collection[str]) -> dict[str, Array]:
    """A vector for each of `names`, of which `texts` hold strings, and perhaps the labels.

    Any cell may be a word, so only the first line is the header, and there are no comments.
    """
    text = path.read_text(encoding="utf-8-sig")
    delimiter = next((mark for mark in "\t;|," if mark in text.partition("\n")[0]), ",")
    reader = csv.reader(io.StringIO(text), delimiter=delimiter)
    header = [cell.strip() for cell in next(reader, [])]
    if not (rows := [(reader.line_num, cells) for cells in reader if cells]):
        raise InputError(f"{path} has no row under its header")
    for name in (name for name in names if header.count(name) != 1):
        raise InputError(
            f"the model takes strings, so the first line of {path} must head one column {name!r}"
        )
    for line, cells in (row for row in rows if len(row[1]) != len(header)):
        raise InputError(
            f"{path}, line {line} has {len(cells)} cells, but the header has {len(header)}"
        )
    places = {name: header.index(name) for name in names}
    if delimiter == ";":
        _refuse_thousands_points(path, rows, [i for name, i in places.items() if name not in texts])
    columns = {
        name: np.array([x[i] for _, x in rows])
        if name in texts
        else _numbers(path, rows, [i])[:, 0]
        for name, i in places.items()
    }
    label = _label_column(header, names)
    return columns if label is None else {LABEL: _labels(rows, label)} | columns


def _split(
    path: Path, rows: list[_Row], names: Collection[str], features: int
) -> tuple[list[str], list[_Row]]:
    """The headings, and the rows of samples."""
    start = next((i for i, (_, cells) in enumerate(rows) if _is_data(cells)), None)
    if start is None:
        raise InputError(f"{path} has no row of numbers")
    for line, cells in rows[1:start]:
        pairs = zip_longest(cells, rows[start][1], fillvalue="")
        above = [cell for cell, below in pairs if _number(below) is not None]
        if above and all(map(_QUANTITY.fullmatch, above)):
            raise InputError(
                f"{path}, line {line}: {above[0]!r} may be a heading or a sample; "
                "write numbers without units, and start headings with a letter"
            )
    header, rows = _header(rows[:start], names), rows[start:]
    if (
        len(rows) > 1
        and (last := next(filter(None, rows[-1][1]))).rstrip(":").lower() in _SUMMARIES
    ):
        raise InputError(f"{path}, line {rows[-1][0]}: {last!r} heads a summary; remove that row")
    line, widest = max(rows, key=lambda row: _width(row[1]))
    if len(header) < (width := _width(widest)):
        if header and width != features and (len(header) > 1 or width == 2):
            raise InputError(
                f"{path}, line {line} has {width} cells, but the header has {len(header)}; "
                "head every column, and write decimals with a point"
            )
        header = []
    if _width(header) < min(width, 2) and _numbers_its_columns(path, rows):
        return rows[0][1], rows[1:]
    return header, rows


def _width(cells: list[str]) -> int:
    return max((i + 1 for i, cell in enumerate(cells) if cell), default=0)


def _label_column(header: list[str], names: Collection[str]) -> int | None:
    found = (i for i, x in enumerate(header) if x.lower() in _LABEL_HEADINGS and x not in names)
    return next(found, None) if len(header) > 1 else None


def _feature_columns(
    header: list[str], rows: list[_Row], label: int | None, features: int
) -> list[int]:
    """Names, notes and identifiers are left out, unless the model needs every column."""
    headings = dict(enumerate(header))
    width = max(len(header), *(len(cells) for _, cells in rows))
    columns = [i for i in range(width) if i != label and (headings.get(i) or _cells(rows, i))]
    if len(columns) > 1 and header and _ROW_NUMBERS.fullmatch(header[columns[0]]):
        del columns[0]
    if len(columns) in (1, features):
        return columns
    return [i for i in columns if not headings.get(i) or _is_feature(headings[i], _cells(rows, i))]


def _cells(rows: list[_Row], column: int) -> list[str]:
    return [cell for _, row in rows for cell in row[column : column + 1] if cell]


def _is_feature(heading: str, cells: list[str]) -> bool:
    words = len(cells) > 0 and not any(_is_numeric(x) or re.match(r"\W*\d", x) for x in cells)
    return not (words or _ROW_NUMBERS.fullmatch(heading) or _IDENTIFIER.fullmatch(heading))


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
    return text.getvalue().encode(errors="backslashreplace")


def _inert(text: str) -> str:
    """A spreadsheet would run text that starts like a formula."""
    return f"'{text}" if text.startswith(("=", "+", "-", "@", "\t", "\r")) else text


def _delimiter(lines: list[str]) -> str:
    """As in the last line of numbers, since a title or a comment may hold any mark."""
    upwards = (line for line in reversed(lines) if not _is_comment(re.split("[\t;|,]", line)))
    last = next((line for line in upwards if any(map(str.isdigit, line))), "")
    return next((mark for mark in "\t;|," if mark in last.strip()), " ")


def _rows(path: Path, text: str, delimiter: str) -> list[_Row]:
    """The rows that hold anything but a comment, with their line numbers."""
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
    kept, comments = list[_Row](), list[_Row]()
    for row in reader:
        if any(cells := [cell.strip() for cell in row]):
            (comments if _is_comment(cells) else kept).append((reader.line_num, cells))
    for line, cells in comments:
        # Where spaces part the cells, the # that opens a comment is a cell of its own.
        doubtful = delimiter != " " or cells[0].strip("#")
        if doubtful and kept and len(cells) == len(kept[-1][1]) and any(map(_is_numeric, cells)):
            raise InputError(
                f"{path}, line {line} may be a comment or a sample; remove the line, or its #"
            )
    return kept


def _is_comment(cells: list[str]) -> bool:
    """`#blue,1,2` and `#N/A` are samples."""
    return cells[0].startswith("#") and (not cells[0][1:2].strip("# ") or not _is_data(cells))


def _number(cell: str) -> float | None:
    cell = cell.replace("\N{MINUS SIGN}", "-")
    try:
        return float(cell.replace(",", ".") if _COMMA_DECIMAL.fullmatch(cell) else cell)
    except ValueError:
        return None


def _is_data(cells: list[str]) -> bool:
    """Whether a row is a sample, if perhaps a faulty one, and no title or header."""
    filled = [cell for cell in cells if cell]
    return all(map(_VALUE.fullmatch, filled)) or any(map(_is_numeric, filled))


def _is_numeric(cell: str) -> bool:
    return _number(cell) is not None or _MISSING.fullmatch(cell) is not None


def _numbers_its_columns(path: Path, rows: list[_Row]) -> bool:
    """Whether the first row is the 0, 1, 2, ... that pandas gives to columns with no names."""
    (line, first), *rest = rows
    counted = [x for x in first if x and x.lower() not in _LABEL_HEADINGS]
    if not rest or counted != [str(i) for i in range(len(counted))]:
        return False
    plausible = len(counted) < 3 or all(x.lstrip("-").isdigit() for _, row in rest for x in row)
    if len(counted) == _width(first) and plausible:
        raise InputError(
            f"{path}, line {line}: {', '.join(counted[:3])} may be pandas' header or a sample; "
            "put a row that names the columns in its place, or above it"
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
