"""The records of a CSV or TSV file: its header, its separator and its quotes."""

import collections
import contextlib
import csv
import itertools
import logging
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from galore_fp8.data.files import MAX_RECORD_CHARS, ReadOptions, format_by_name, read_lines
from galore_fp8.data.records import Record, called, is_words, names_chats, peek

logger = logging.getLogger(__name__)

Cells = tuple[int, list[str]]  # the line on which it starts, and its cells

_QUOTED = re.compile(r'"([^"]|"")*+"')
_ONE_COLUMN = "\x1f"  # a separator that text lacks: with one column, commas may well be unquoted
_TOP_LINES = 50  # in which a header is looked for


def is_plain_table(path: Path, options: ReadOptions) -> bool:
    """Whether it is a CSV in which no column may hold chats. That is known sooner than its first record."""
    if format_by_name(path) != "csv":
        return False
    top = list(itertools.islice(read_lines(path, options), _TOP_LINES))
    if not any(map(str.strip, top)):
        return True
    return options.text_column is None and not names_chats(_csv_header(path, top, options)[2])


def csv_records(path: Path, options: ReadOptions) -> Iterator[Record]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_RECORD_CHARS))
    top, lines = peek(read_lines(path, options), _TOP_LINES)
    if not any(map(str.strip, top)):
        return
    start, separator, header = _csv_header(path, top, options)
    dialect: dict[str, Any] = {"delimiter": separator if len(header) > 1 else _ONE_COLUMN, "strict": True}
    dialect["skipinitialspace"] = len(header) > 1 and all(name.startswith(" ") for name in header[1:])
    # Spreadsheets quote a TSV as they do a CSV, but in most corpora a quote is just a character.
    is_tsv = ".csv" not in path.name.lower() and dialect["delimiter"] in ("\t", _ONE_COLUMN)
    if is_tsv or dialect["delimiter"] == "\t":
        reader = csv.reader(itertools.islice(read_lines(path, options), start, None), **dialect)
        try:
            with contextlib.suppress(ValueError):  # It is raised again when its line is reached.
                collections.deque(reader, maxlen=0)
        except csv.Error:
            where = f"{path}, line {start + reader.line_num}"
            rest = itertools.islice(read_lines(path, options), start, None)
            if options.strict and _is_mostly_quoted(rest, len(header)):
                raise ValueError(
                    f"{where}: a quoted field is malformed, though others are quoted as in CSV; double the "
                    "quotes inside it, or set data.strict=false to keep all quotes as text"
                ) from None
            logger.info("%s: not quoted as CSV is, so all quotes are kept as text", where)
            dialect["quoting"] = csv.QUOTE_NONE

    header = [name.strip() for name in header]
    names = [name if header.count(name) == 1 else f"{name}.{index}" for index, name in enumerate(header)]
    needed = max(map(header.index, called(header, options.text_column) or filter(None, header)), default=0)
    for line, cells in _rows(path, itertools.islice(lines, start, None), start + 1, **dialect):
        if len(cells) <= needed or any(map(str.strip, cells[len(header) :])):
            raise ValueError(
                f"{path}, line {line}: {len(cells)} fields under a header of {len(header)}; "
                f"text that holds {separator!r} or a line break must be in double quotes"
            )
        if is_tsv and options.strict and _could_be_several_rows(cells):
            raise ValueError(
                f"{path}, line {line}: a quote opens here and closes some rows below; if these are one "
                "field, set data.strict=false, and if not, double the quotes and put their fields in quotes"
            )
        if [cell.strip().removeprefix("\ufeff") for cell in cells] != header:  # Joined files repeat it.
            yield line, dict(zip(names, cells, strict=False))


def _csv_header(path: Path, top: list[str], options: ReadOptions) -> tuple[int, str, list[str]]:
    """How many lines stand above the table, its separator, and its columns' names."""
    hint = re.fullmatch(r"sep=(.)\n", top[0])  # Excel's
    start, separators = (1, hint[1]) if hint else (0, "\t,;|")
    tables = {key: list(_rows(path, top[start:], start + 1, delimiter=key)) for key in separators}
    if names := [str(name) for name in options.columns or ()]:
        widths = {key: [len(cells) for _, cells in rows] for key, rows in tables.items()}
        return start, max(widths, key=lambda key: (widths[key].count(len(names)), sum(widths[key]))), names

    wanted, found = options.text_column, []
    for separator, rows in tables.items():
        # A comment is no row of the table, and nor is a title that a blank line sets off.
        solid = [row for row in rows if row[1][0][:1] != "#" and "".join(top[row[0] :][:1]).strip(",;|\t\n ")]
        for index, (line, cells) in enumerate(rows):
            rest = [row for _, row in rows[index + 1 :]]
            filled = _filled(cells)
            rivals = sum(len(_filled(row)) >= len(filled) for above, row in solid if above < line)
            over_numbers = all(map(is_words, filled)) and _starts_numbers(rest, len(cells))
            named = any(map(is_words, called(cells, wanted)))  # Else it is a value that reads like the name.
            if named or (not wanted and names_chats(cells)):
                if wanted or over_numbers or rivals <= (len(cells) == 1):
                    found.append((0, line, -len(cells), separator, cells))
            elif over_numbers and not wanted and not rivals:
                # Above text, several words may as well be the first document.
                most = [1 if options.strict and is_words(cell) else 3 for cell in rest[0]]
                if all(len(cell.split()) <= words for cell, words in zip(cells, most, strict=True)):
                    found.append((1, line, -len(cells), separator, cells))
    if not found:
        firsts = [rows[0] for rows in tables.values() if rows]
        line, cells = max(firsts, key=lambda row: len(row[1]), default=(1, []))
        raise ValueError(
            f"{path}, line {line}: found no header with a column called {wanted or 'text'!r}. If "
            f"{[cell[:40] for cell in cells]} is the header, set data.text_column to one of its names; "
            "if there is no header, name the columns in order, as in data.columns=[label,text]"
        )
    _, line, _, separator, cells = min(found)
    if line > start + 1:
        logger.warning("%s: taking line %d as the header, and passing over those above", path, line)
    return line - 1, separator, cells


def _filled(cells: list[str]) -> list[str]:
    return [cell for cell in cells if cell.strip()]


def _starts_numbers(rows: list[list[str]], width: int) -> bool:
    """Whether a column of a table holds a number in the first row, and in most. A text may be "1984"."""
    if not rows or len(rows[0]) != width or width == 1:
        return False
    columns = zip(*(row for row in rows if len(row) == width), strict=True)
    filled = (_filled(list(column)) for column in columns if column[0].strip())
    return any(not is_words(cells[0]) and 2 * sum(map(is_words, cells)) < len(cells) for cells in filled)


def _could_be_several_rows(cells: list[str]) -> bool:
    """Whether a row of a TSV spans lines that would each be a row like the first, were quotes just text."""
    text = "\t".join(cells)
    lines = _filled(text.split("\n"))
    shapes = {(line.count("\t"), len(cells) == 1 or is_words(line.partition("\t")[0])) for line in lines}
    return len(lines) > 1 and len(shapes) == 1 and lines[0].count("\t") == len(cells) - 1


def _is_mostly_quoted(lines: Iterable[str], width: int) -> bool:
    """Whether half of the fields that open with a quote are whole, or go on below, as in CSV."""
    balance = 0
    for line in lines:
        cells = line.rstrip("\n").split("\t")
        opened = (cell for cell in cells if cell.startswith('"'))
        balance += sum(1 if _QUOTED.fullmatch(cell) or len(cells) < width else -1 for cell in opened)
    return balance >= 0


def _rows(path: Path, lines: Iterable[str], first: int, **dialect: Any) -> Iterator[Cells]:
    """The rows that are not blank, of `lines` that are numbered from `first`."""
    reader, line = csv.reader(lines, **dialect), first
    try:
        for cells in reader:
            if any(map(str.strip, cells)):
                yield line, cells
            line = first + reader.line_num
    except csv.Error as error:
        cause = str(error).replace(f"'{_ONE_COLUMN}'", "end of line")
        raise ValueError(
            f"{path}, line {line}: a quoted field is malformed ({cause}); a quote inside it must be doubled"
        ) from None
