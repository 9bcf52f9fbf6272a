"""From a file to its records, and from records to documents. What could be read in two ways is refused."""

import bz2
import collections
import contextlib
import csv
import dataclasses
import gzip
import io
import itertools
import json
import logging
import lzma
import math
import re
import shutil
import tempfile
import zlib
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

logger = logging.getLogger(__name__)

Record = tuple[int, Any]  # its line or row, and a dict of columns, a string or None
Document = Iterable[str]  # its text in parts, since a text file may be of any size
Cells = tuple[int, list[str]]  # the line on which it starts, and its cells

PART_CHARS = 1 << 15
MAX_RECORD_CHARS = 1 << 28  # a record is parsed whole, which takes a few times its size in memory

_COMPRESSED = (".gz", ".gzip", ".xz", ".bz2", ".zst", ".zstd")
_SUFFIXES = {
    "text": (".txt", ".text", ".md", ".rst", ".raw"),
    "json": (".json", ".jsonl", ".ndjson"),
    "csv": (".csv", ".tsv", ".tab"),
    "arrow": (".parquet", ".pq", ".arrow", ".feather"),
}
_SAMPLE_RECORDS = 200
CHAT_COLUMNS = ("messages", "conversations", "conversation")
_CHAT_PAIRS = ({"prompt", "completion"}, {"instruction", "output"})
_PREFERENCES = ({"chosen", "rejected"}, {"prompt", "completion", "label"})
_NUMBER = re.compile(r"[\W\d_]*|[\d.]+e[-+]?\d+|true|false|null|nan|n/?a", re.IGNORECASE)  # or a date, a flag
# Two words, or a script without spaces: Thai to Burmese, Khmer, Japanese and Chinese.
_PROSE = re.compile(r"[^\W\d_]\W*\s\W*[^\W\d_]|[\u0e00-\u109f\u1780-\u17ff\u3040-\u9fff]")
_FILE_NAME = re.compile(r".{0,250}\w\.[A-Za-z]\w{1,3}")
_QUOTED = re.compile(r'"([^"]|"")*+"')
_BETWEEN_VALUES = re.compile(r"[\s,\ufeff]*")  # joined files leave byte-order marks between records
_ONE_COLUMN = "\x1f"  # a separator that text lacks: with one column, commas may well be unquoted
_TOP_LINES = 50  # in which a header is looked for


@dataclasses.dataclass(frozen=True)
class ReadOptions:
    """How a path is read: the `data` keys of the same names."""

    name: str | None = None
    revision: str | None = None
    streaming: bool = False
    text_column: str | None = None
    sample_by: str = "document"
    encoding: str | None = None
    columns: Sequence[str] | None = None
    strict: bool = True
    special_tokens: str = "tokens"

    def __post_init__(self) -> None:
        if self.sample_by not in ("document", "paragraph", "line"):
            raise ValueError(f"sample_by must be document, paragraph or line, got {self.sample_by!r}")
        if self.special_tokens not in ("tokens", "text"):
            raise ValueError(f"special_tokens must be tokens or text, got {self.special_tokens!r}")
        if isinstance(self.columns, str):
            raise ValueError(f"columns must be a list of names, got {self.columns!r}")
        try:
            "".encode(self.encoding or "utf-8")
        except LookupError:
            raise ValueError(f"encoding must name a codec, such as cp1252, got {self.encoding!r}") from None

    @property
    def markers(self) -> bool:
        """Whether text that spells a special token stands for that token."""
        return self.special_tokens == "tokens"


def format_by_name(path: Path) -> str | None:
    suffix = path.suffix.lower()
    if suffix in _COMPRESSED:
        suffix = Path(path.stem).suffix.lower()
    return next((name for name, suffixes in _SUFFIXES.items() if suffix in suffixes), None)


def holds_ids(path: Path) -> bool:
    return path.suffix.lower() in (".npy", ".bin")


def by_name(record: Any) -> dict[str, Any]:
    """A record's fields, under names in lower case."""
    return {name.strip().casefold(): value for name, value in record.items()} if type(record) is dict else {}


def form_of(record: Any, column: str | None = None) -> str:
    """What a record, or its `column`, holds: "chats", "ids", "preferences" or "text"."""
    fields = by_name(record)
    if column is None and any(names <= fields.keys() for names in _PREFERENCES):
        return "preferences"
    for name in [column.strip().casefold()] if column else [*CHAT_COLUMNS, "input_ids"]:
        value = fields.get(name)
        if isinstance(value, str) and not column and re.match(r'\s*\[\s*\{\s*"', value):  # JSON in a table
            return "chats"
        if value and isinstance(value, list):
            if by_name(value[0]).keys() & {"role", "from"}:
                return "chats"
            if type(value[0]) is int and name not in CHAT_COLUMNS:
                return "ids"
    return "chats" if column is None and any(names <= fields.keys() for names in _CHAT_PAIRS) else "text"


def whole_records(path: Path, options: ReadOptions) -> Iterator[tuple[str, Any]]:
    """Each record with all its columns, after where it is. A file of plain text has none."""
    kind = format_by_name(path) or _format_by_content(path)
    if kind == "arrow":
        rows = _arrow_records(path, options, whole=True)
        yield from ((f"{path}, row {row}", without_nulls(record)) for row, record in rows)
    elif kind != "text":
        records = (_json_records if kind == "json" else _csv_records)(path, options)
        yield from ((f"{path}, line {line}", record) for line, record in records)


def without_nulls(value: Any) -> Any:
    """Arrow gives every nested object the keys of all others in its column."""
    if isinstance(value, dict):
        return {key: without_nulls(item) for key, item in value.items() if item is not None}
    return list(map(without_nulls, value)) if isinstance(value, list) else value


def is_plain_table(path: Path, options: ReadOptions) -> bool:
    """Whether it is a CSV whose header names no chat. That is known sooner than its first record."""
    if format_by_name(path) != "csv":
        return False
    top = list(itertools.islice(_lines(path, options), _TOP_LINES))
    return not any(map(str.strip, top)) or not _names_chats(_csv_header(path, top, options)[2])


def _names_chats(header: list[str]) -> bool:
    names = set(by_name(dict.fromkeys(header)))
    return any(each <= names for each in (*_CHAT_PAIRS, *_PREFERENCES, {"messages"}, {"conversations"}))


def read_file(path: Path, options: ReadOptions) -> Iterator[Document]:
    """A file's documents, the null and blank ones too."""
    kind = format_by_name(path) or _format_by_content(path)
    if kind != "text":
        records = {"json": _json_records, "csv": _csv_records, "arrow": _arrow_records}[kind](path, options)
        return documents_of(records, options.text_column, f"{path}, {'row' if kind == 'arrow' else 'line'}")
    if options.sample_by == "document":
        return iter([_lines(path, options, in_parts=True)])
    if options.sample_by == "line":
        return ([line] for line in _lines(path, options) if not line.isspace())
    return (lines for blank, lines in itertools.groupby(_lines(path, options), str.isspace) if not blank)


def documents_of(records: Iterable[Record], wanted: str | None, place: str) -> Iterator[Document]:
    """The text of each record. `place` and the record's number say where it is, in a message."""
    head, records = _peek(records, _SAMPLE_RECORDS)
    rows = [record for _, record in head if isinstance(record, dict)]
    column = _text_column(rows, wanted, f"{place} {head[0][0]}") if any(rows) else wanted or "text"
    usual = {name for row in rows if column in row for name in row}
    for number, text in records:
        if isinstance(text, dict):
            keys = [column] if column in text else _called(text, column)
            if not keys and text.keys() - usual:  # Some writers leave a null out, but add nothing for it.
                raise ValueError(
                    f"{place} {number}: this record has {list(text)} but no {column!r}; "
                    "every record needs the one column that data.text_column names"
                )
            text = text[keys[0]] if keys else None
        if isinstance(text, str):
            yield [_normalized(text)]
        elif text is None or text != text:  # pandas writes a missing value as NaN
            yield []
        else:
            raise ValueError(f"{place} {number}: expected a string for {column!r}, got {text!r:.60}")


def _text_column(rows: list[dict[str, Any]], wanted: str | None, where: str) -> str:
    """`wanted` or "text"; failing that, the only column of strings, unless it is an ID or a label."""
    names = list(dict.fromkeys(name for row in rows for name in row))
    matches = _called(names, wanted)
    if not matches and wanted is None:
        values = {name: [row[name] for row in rows if row.get(name)] for name in names}
        nested = {name for name in names if any(isinstance(value, list | dict) for value in values[name])}
        # Beside a chat, token ids or longer lists of text, a lone column of strings only describes them.
        ids = any(type(value) is list and type(value[0]) is int for name in nested for value in values[name])
        described = ids or nested.intersection(CHAT_COLUMNS)
        nested_chars = math.inf if described else sum(_chars(values[name]) for name in nested)
        strings = [name for name in names if 2 * sum(map(_is_words, values[name])) > len(values[name])]
        if len(strings) == 1 and _chars(texts := values[strings[0]]) > nested_chars:
            matches = strings if len(names) == 1 or any(map(_is_prose, map(str, texts))) else []
    if len(matches) != 1:
        raise ValueError(
            f"{where}: found no single column called {wanted or 'text'!r} among {names}; "
            "set data.text_column to one of plain text, or add one"
        )
    return matches[0]


def _called(names: Iterable[str], wanted: str | None) -> list[str]:
    """The names that are `wanted`, or "text": exactly, else in any letter case."""
    wanted = wanted or "text"
    alike = [name for name in names if name.strip().casefold() == wanted.strip().casefold()]
    return [wanted] if wanted in alike else alike


def _is_words(value: Any) -> bool:
    return isinstance(value, str) and not _NUMBER.fullmatch(value.strip())


def _is_prose(text: str) -> bool:
    return bool(_PROSE.search(text)) and not _FILE_NAME.fullmatch(text)


def _chars(value: Any, depth: int = 8) -> int:
    if isinstance(value, list | dict) and depth:
        return sum(_chars(item, depth - 1) for item in (value.values() if isinstance(value, dict) else value))
    return len(value) if isinstance(value, str) else 0


def encodable(text: str) -> str:
    try:
        text.encode()
    except UnicodeEncodeError:  # JSON can spell half an emoji, and scraped text does
        return re.sub("[\ud800-\udfff]", "\ufffd", text)
    return text


def _normalized(text: str) -> str:
    text = encodable(text)
    return text.replace("\r\n", "\n").replace("\r", "\n") if "\r" in text else text


def _peek(items: Iterable[Any], count: int) -> tuple[list[Any], Iterator[Any]]:
    """The first `count` items, and an iterator that still yields all of them."""
    rest = iter(items)
    head = list(itertools.islice(rest, count))
    return head, itertools.chain(head, rest)


def _open_zstd(path: Path, mode: str) -> Any:
    import pyarrow

    return io.BufferedReader(pyarrow.input_stream(str(path), compression="zstd"))


_UNPACKERS: dict[bytes, Any] = {
    rb"\x1f\x8b": gzip.open,
    rb"\xfd7zXZ": lzma.open,
    rb"BZh\d1AY&SY": bz2.open,
    rb"\x28\xb5\x2f\xfd|\x50\x2a\x4d\x18": _open_zstd,
}


@contextlib.contextmanager
def _open(path: Path) -> Iterator[Any]:
    """A binary file, decompressed if its first bytes (not its name) say so."""
    try:
        with path.open("rb") as file:
            magic = file.read(10)
        opener = next((opener for mark, opener in _UNPACKERS.items() if re.match(mark, magic)), open)
        with opener(path, "rb") as file:
            yield file
    except (OSError, EOFError, lzma.LZMAError, zlib.error) as error:
        raise ValueError(f"{path}: unreadable, truncated or damaged: {error}") from error


def _format_by_content(path: Path) -> str:
    with _open(path) as file:
        head = file.read(256)
    if head.startswith((b"PAR1", b"ARROW1", b"\xff\xff\xff\xff")):
        return "arrow"
    return "json" if re.match(rb'(\xef\xbb\xbf)?[\s\[]*\{\s*"', head) else "text"


def _lines(path: Path, options: ReadOptions, in_parts: bool = False) -> Iterator[str]:
    """Lines that end in LF, whatever they ended in; with `in_parts`, that text in parts of one size."""
    with _open(path) as file:
        encoding = options.encoding or json.detect_encoding(file.peek(4))
        text = io.TextIOWrapper(file, encoding)
        read, limit = (text.read, PART_CHARS) if in_parts else (text.readline, MAX_RECORD_CHARS + 1)
        advice = "set data.encoding to the file's own, such as cp1252, or save it as UTF-8"
        number = 1
        try:
            line = read(limit).removeprefix("\ufeff")
            if line.count("\0") > len(line) // 50 + 1:
                raise ValueError(f"{path}, line 1: this is not {encoding} text; unpack it, or {advice}")
            while line:
                _check_size(len(line), path, number)
                yield line
                number += 1
                line = read(limit)
        except UnicodeDecodeError as error:
            if in_parts:  # Reading by lines finds which one it is.
                collections.deque(_lines(path, options), maxlen=0)
            number += error.object.count(b"\n", 0, error.start)
            byte = error.object[error.start]
            raise ValueError(f"{path}, line {number}: byte {byte:#04x} is not {encoding}; {advice}") from None


def _check_size(chars: int, path: Path, line: int) -> None:
    if chars > MAX_RECORD_CHARS:
        raise ValueError(
            f"{path}, line {line}: one record is over the limit of {MAX_RECORD_CHARS:,} characters; "
            "split it, or give it as a .txt file, which has no limit"
        )


def _json_records(path: Path, options: ReadOptions) -> Iterable[Record]:
    """One reader serves JSON and JSON Lines, since each is often given the other's suffix."""
    head, records = _peek(_json_values(path, options), 2)
    if len(head) != 1 or not isinstance(head[0][1], dict) or _is_one_record(head[0][1], options):
        return records
    ((line, table),) = head  # One object is one record, or wraps them.
    named = _called(table, options.text_column)
    keys = named or [name for name, value in table.items() if value and isinstance(value, list)]
    inner = table[keys[0]] if len(keys) == 1 else None
    if isinstance(inner, dict) and all(map(str.isdigit, inner)):  # pandas' default
        inner = list(inner.values())
    elif inner and not named and not isinstance(inner[0], dict):
        is_corpus = len(table) == 1 or keys[0].casefold() in ("data", "documents", "texts")
        if options.text_column or not is_corpus:  # It is one record's tags or authors.
            return records
    return zip(itertools.repeat(line), inner) if isinstance(inner, list) else records


def _is_one_record(table: dict[str, Any], options: ReadOptions) -> bool:
    """Whether its lists are the turns of one chat or the ids of one document, and not a table's columns."""
    lists = [value for value in table.values() if value and isinstance(value, list)]
    return form_of(table, options.text_column) != "text" and not any(isinstance(x[0], str) for x in lists)


def _json_values(path: Path, options: ReadOptions) -> Iterator[Record]:
    """Each top-level value, or element of a top-level array. `json.load` would hold the whole file."""
    parts, decode = _lines(path, options, in_parts=True), json.JSONDecoder().raw_decode
    text, at, line, in_array = "", 0, 1, False
    while at < len(text) or (text := next(parts, "")):
        if end := _BETWEEN_VALUES.match(text, at).end() - at:  # type: ignore[union-attr]
            end += at
        elif text[at] == ("]" if in_array else "["):
            in_array, end = not in_array, at + 1
        else:
            try:
                value, end = decode(text, at)
            except json.JSONDecodeError as error:
                # A literal or an escape that is cut in two is reported at its start.
                cut_short = error.msg.startswith("Unterminated") or error.pos > len(text) - 16
                text, stop, at = text[at:], error.pos - at, 0
                _check_size(len(text), path, line)
                more = io.StringIO()  # Doubling the text keeps the parsing of a huge record linear.
                while cut_short and more.tell() <= len(text) and more.write(next(parts, "")):
                    pass
                if not more.tell():
                    cause = error.msg.removesuffix(" at").removesuffix(" starting")
                    below = text.rstrip().count("\n", 0, stop)
                    cause += f" on line {line + below}" if below else ""
                    raise ValueError(f"{path}, line {line}: invalid JSON: {cause}") from None
                text += more.getvalue()
                continue
            except RecursionError:
                raise ValueError(f"{path}, line {line}: the JSON is nested too deeply") from None
            yield line, value
        line += text.count("\n", at, end)
        text, at = (text, end) if end < len(text) else ("", 0)
    if in_array:
        raise ValueError(f"{path}, line {line}: invalid JSON: the file ends inside an array")


def _csv_records(path: Path, options: ReadOptions) -> Iterator[Record]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_RECORD_CHARS))
    top, lines = _peek(_lines(path, options), _TOP_LINES)
    if not any(map(str.strip, top)):
        return
    start, separator, header = _csv_header(path, top, options)
    dialect: dict[str, Any] = {"delimiter": separator if len(header) > 1 else _ONE_COLUMN, "strict": True}
    dialect["skipinitialspace"] = len(header) > 1 and all(name.startswith(" ") for name in header[1:])
    # Spreadsheets quote a TSV as they do a CSV, but in most corpora a quote is just a character.
    is_tsv = ".csv" not in path.name.lower() and dialect["delimiter"] in ("\t", _ONE_COLUMN)
    if is_tsv or dialect["delimiter"] == "\t":
        reader = csv.reader(itertools.islice(_lines(path, options), start, None), **dialect)
        try:
            with contextlib.suppress(ValueError):  # It is raised again when its line is reached.
                collections.deque(reader, maxlen=0)
        except csv.Error:
            where = f"{path}, line {start + reader.line_num}"
            rest = itertools.islice(_lines(path, options), start, None)
            if options.strict and _is_mostly_quoted(rest, len(header)):
                raise ValueError(
                    f"{where}: a quoted field is malformed, though others are quoted as in CSV; double the "
                    "quotes inside it, or set data.strict=false to keep all quotes as text"
                ) from None
            logger.info("%s: not quoted as CSV is, so all quotes are kept as text", where)
            dialect["quoting"] = csv.QUOTE_NONE

    header = [name.strip() for name in header]
    names = [name if header.count(name) == 1 else f"{name}.{index}" for index, name in enumerate(header)]
    needed = max(map(header.index, _called(header, options.text_column) or filter(None, header)), default=0)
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
        for (line, cells), (_, below) in itertools.pairwise([*rows, (0, [])]):
            filled = _filled(cells)
            rivals = sum(len(_filled(row)) >= len(filled) for above, row in solid if above < line)
            over_numbers = all(map(_is_words, filled)) and not all(map(_is_words, _filled(below)))
            over_numbers &= len(below) == len(cells) > 1
            named = any(
                map(_is_words, _called(cells, wanted))
            )  # Else it is a value that reads like the name.
            if named or (not wanted and _names_chats(cells)):
                if wanted or over_numbers or rivals <= (len(cells) == 1):
                    found.append((0, line, -len(cells), separator, cells))
            elif over_numbers and not wanted and not rivals:
                # Above text, several words may as well be the first document.
                most = [1 if options.strict and _is_words(cell) else 3 for cell in below]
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


def _could_be_several_rows(cells: list[str]) -> bool:
    """Whether a row of a TSV spans lines that would each be a row like the first, were quotes just text."""
    text = "\t".join(cells)
    lines = _filled(text.split("\n"))
    shapes = {(line.count("\t"), len(cells) == 1 or _is_words(line.partition("\t")[0])) for line in lines}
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


def _arrow_records(path: Path, options: ReadOptions, whole: bool = False) -> Iterator[Record]:
    from pyarrow import ArrowException, ipc, parquet

    def needed(names: list[str]) -> list[str]:
        return names if whole else _called(names, options.text_column) or names

    with _open(path) as opened, tempfile.TemporaryFile() if not opened.seekable() else opened as file:
        if file is not opened:  # Both formats keep their index at the end.
            shutil.copyfileobj(opened, file)
            file.seek(0)
        magic = file.peek(4)[:4]
        try:
            if magic == b"PAR1":
                table = parquet.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
                columns = needed(table.schema_arrow.names)
                batches = table.iter_batches(batch_size=256, columns=columns, use_threads=False)
            elif magic == b"ARRO":
                reader = ipc.open_file(file)
                batches = map(reader.get_batch, range(reader.num_record_batches))
            else:
                batches = ipc.open_stream(file)
            rows = itertools.count(1)
            for batch in batches:
                batch = batch.select(needed(batch.schema.names))
                for first in range(0, len(batch), 256):
                    yield from ((next(rows), record) for record in batch.slice(first, 256).to_pylist())
        except ArrowException as error:
            raise ValueError(f"{path}: not a whole Parquet or Arrow file: {error}") from error
