"""CSV and TSV, as programs and spreadsheets write them."""

import collections
import contextlib
import csv
import itertools
import logging
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from galore_fp8.data.columns import SAMPLE_ROWS, choose_column, same_name
from galore_fp8.data.decoding import MAX_RECORD_CHARS, peek, read_text, split_lines

logger = logging.getLogger(__name__)

Row = tuple[int, list[str]]  # the line on which a row starts, and its cells

_DELIMITERS = ",\t;|"
_ONE_COLUMN = "\x1f"  # a delimiter that text lacks: with one column, commas may well be unquoted
_TITLE_ROWS = 20
_NOT_WORDS = re.compile(r"[\W\d_]*|[\d.]+e[-+]?\d+|true|false|null|nan|n/?a", re.IGNORECASE)


def csv_texts(path: Path, column: str | None) -> Iterator[str]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_RECORD_CHARS))
    sample, lines = peek(split_lines(read_text(path), path), 10 * SAMPLE_ROWS)
    tables = {delimiter: _sample_rows(sample, delimiter, path) for delimiter in _DELIMITERS + _ONE_COLUMN}
    if not any(line.strip() for line in sample):
        return
    delimiter, start = _named_header(tables, column) or _guessed_header(tables, path)
    (header_line, header), *body = tables[delimiter][start:]
    if start:
        logger.warning("%s: taking line %d as the header, and passing over those above", path, header_line)
    strings = [name for index, name in enumerate(header) if _holds_words(body, index)]
    index = header.index(choose_column(header, strings, column, f"{path}, line {header_line}"))
    dialect: dict[str, Any] = {
        "delimiter": delimiter,
        "quoting": _tab_quoting(path, header_line) if delimiter == "\t" else csv.QUOTE_MINIMAL,
        "skipinitialspace": len(header) > 1 and all(name.startswith(" ") for name in header[1:]),
    }
    rows = _rows(itertools.islice(lines, header_line - 1, None), path, header_line, **dialect)
    _, header = next(rows)
    for line, cells in rows:
        if len(cells) <= index or any(cell.strip() for cell in cells[len(header) :]):
            raise ValueError(
                f"{path}, line {line}: {len(cells)} fields under a header of {len(header)}; "
                f"text that holds {delimiter!r} or a line break must be in double quotes"
            )
        if cells != header:  # files joined end to end repeat it
            yield cells[index]


def _tab_quoting(path: Path, header_line: int) -> int:
    """Spreadsheets quote a TSV as they do a CSV, but in most corpora a quote is just a character."""
    lines = itertools.islice(split_lines(read_text(path), path), header_line - 1, None)
    reader = csv.reader(lines, delimiter="\t", strict=True)
    try:
        collections.deque(reader, maxlen=0)
    except csv.Error:
        line = header_line - 1 + reader.line_num
        logger.warning("%s, line %d: not quoted as CSV is, so all quotes are kept as text", path, line)
        return csv.QUOTE_NONE
    return csv.QUOTE_MINIMAL


def _rows(
    lines: Iterable[str], path: Path, first_line: int = 1, strict: bool = True, **dialect: Any
) -> Iterator[Row]:
    """The rows that are not blank."""
    reader = csv.reader(lines, strict=strict, **dialect)
    line = first_line
    try:
        for cells in reader:
            if any(cell.strip() for cell in cells):
                yield line, cells
            line = first_line + reader.line_num
    except csv.Error as error:
        cause = str(error).replace(f"'{_ONE_COLUMN}'", "end of line")
        raise ValueError(
            f"{path}, line {line}: a quoted field is malformed ({cause}); a quote inside it must be doubled"
        ) from None


def _sample_rows(lines: list[str], delimiter: str, path: Path) -> list[Row]:
    rows: list[Row] = []
    with contextlib.suppress(ValueError):  # the wrong delimiter, or a fault that the real pass will report
        rows.extend(itertools.islice(_rows(lines, path, strict=False, delimiter=delimiter), SAMPLE_ROWS))
    return rows


def _named_header(tables: dict[str, list[Row]], column: str | None) -> tuple[str, int] | None:
    """The delimiter and index of the first row with a cell that names the column."""
    found = [
        (line, -len(cells), delimiter != _ONE_COLUMN, delimiter, index)
        for delimiter, rows in tables.items()
        for index, (line, cells) in enumerate(rows[:_TITLE_ROWS])
        if any(same_name(cell, column) for cell in cells)
        and (column is not None or not _is_record(rows, index))
    ]
    return min(found)[-2:] if found else None


def _is_record(rows: list[Row], index: int) -> bool:
    """Whether "text" is only a value in this row, of a table whose header stands above it."""
    cells = rows[index][1]
    above = (row for _, row in rows[:index] if len(row) == len(cells) > 1 and row[-1].strip())
    # A date or a number marks a title.
    if not any(all(_could_be_name(cell) and not re.match(r"\s*\d", cell) for cell in row) for row in above):
        return False
    recurs = any(row != cells and same_name(cell, None) for _, row in rows for cell in row)
    return recurs or not all(map(_could_be_name, cells))


def _guessed_header(tables: dict[str, list[Row]], path: Path) -> tuple[str, int]:
    """The first row that is as wide as most rows are, under the delimiter that splits them most evenly."""
    found = []
    for delimiter, rows in tables.items():
        widths = collections.Counter(len(cells) for _, cells in rows)
        for width, count in widths.most_common(1):
            for index, (_, cells) in enumerate(rows[:_TITLE_ROWS]):
                # Spreadsheets pad a title to the table's width; pandas leaves its index column unnamed.
                if len(cells) == width and (cells[-1].strip() or sum(map(bool, cells)) > 1):
                    if (width > 1 or delimiter == _ONE_COLUMN) and all(map(_could_be_name, cells)):
                        found.append((width > 1, count, delimiter, index))
                    break
    if not found:
        raise ValueError(f"{path}, line 1: found no header; add a first row that names the columns")
    return max(found)[-2:]


def _could_be_name(cell: str) -> bool:
    return len(cell) <= 40 and len(cell.split()) <= 3 and not cell.strip().isdigit()


def _holds_words(rows: list[Row], index: int) -> bool:
    """Whether most of the column's values are words: one of numbers may have a stray "Total" or "#N/A"."""
    values = [cells[index].strip() for _, cells in rows if index < len(cells) and cells[index].strip()]
    return 2 * sum(not _NOT_WORDS.fullmatch(value) for value in values) > len(values)
