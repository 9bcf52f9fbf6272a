"""From a JSON, CSV, Parquet or Arrow file to its records or its documents."""

import io
import itertools
import json
import re
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from galore_fp8.data.files import Document, ReadOptions, check_size, format_of, open_binary, read_lines
from galore_fp8.data.records import (
    Record,
    called,
    documents_of,
    form_of,
    names_chats,
    peek,
    without_nulls,
)
from galore_fp8.data.tables import csv_records

_BETWEEN_VALUES = re.compile(r"[\s,\ufeff]*")  # joined files leave byte-order marks between records


def whole_records(path: Path, options: ReadOptions) -> Iterator[tuple[str, Any]]:
    """Each record with all its columns, after where it is. A file of plain text has none."""
    kind = format_of(path)
    if kind == "arrow":
        rows = _arrow_records(path, options, whole=True)
        yield from ((f"{path}, row {row}", without_nulls(record)) for row, record in rows)
    elif kind != "text":
        records = (_json_records if kind == "json" else csv_records)(path, options)
        yield from ((f"{path}, line {line}", record) for line, record in records)


def read_documents(path: Path, kind: str, options: ReadOptions) -> Iterator[Document]:
    """The text of each record, the null and blank ones too. `kind` is the file's `format_of`."""
    records = {"json": _json_records, "csv": csv_records, "arrow": _arrow_records}[kind](path, options)
    return documents_of(records, options.text_column, f"{path}, {'row' if kind == 'arrow' else 'line'}")


def _json_records(path: Path, options: ReadOptions) -> Iterable[Record]:
    """One reader serves JSON and JSON Lines, since each is often given the other's suffix."""
    head, records = peek(_json_values(path, options), 2)
    if len(head) != 1 or not isinstance(head[0][1], dict):
        return records
    ((line, table),) = head  # One object is one record, or wraps them.
    if names_chats(list(table)) and (rows := _rows_of_columns(table)):
        return zip(itertools.repeat(line), rows)
    if _is_one_record(table, options):
        return records
    named = called(table, options.text_column)
    keys = named or [name for name, value in table.items() if value and isinstance(value, list)]
    inner = table[keys[0]] if len(keys) == 1 else None
    if isinstance(inner, dict) and all(map(str.isdigit, inner)):  # pandas' default
        inner = list(inner.values())
    elif inner and not named and not isinstance(inner[0], dict):
        is_corpus = len(table) == 1 or keys[0].casefold() in ("data", "documents", "texts")
        if options.text_column or not is_corpus:  # It is one record's tags or authors.
            return records
    return zip(itertools.repeat(line), inner) if isinstance(inner, list) else records


def _rows_of_columns(table: dict[str, Any]) -> list[dict[str, Any]]:
    """Its records if each value is a column, as pandas and `Dataset.to_dict` write them; else none."""
    columns = []
    for value in table.values():
        if isinstance(value, dict) and all(map(str.isdigit, value)):
            columns.append(list(value.values()))
        elif isinstance(value, list) and not any(isinstance(cell, dict) for cell in value):
            columns.append(value)
    if len(columns) < len(table) or len(set(map(len, columns))) > 1:
        return []
    return [dict(zip(table, row, strict=True)) for row in zip(*columns, strict=True)]


def _is_one_record(table: dict[str, Any], options: ReadOptions) -> bool:
    """Whether its lists are the turns of one chat or the ids of one document, and not a table's columns."""
    lists = [value for value in table.values() if value and isinstance(value, list)]
    return form_of(table, options.text_column) != "text" and not any(isinstance(x[0], str) for x in lists)


def _json_values(path: Path, options: ReadOptions) -> Iterator[Record]:
    """Each top-level value, or element of a top-level array. `json.load` would hold the whole file."""
    parts, decode = read_lines(path, options, in_parts=True), json.JSONDecoder().raw_decode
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
                check_size(len(text), path, line)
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


def _arrow_records(path: Path, options: ReadOptions, whole: bool = False) -> Iterator[Record]:
    from pyarrow import ArrowException, ipc, parquet

    def needed(names: list[str]) -> list[str]:
        return names if whole else called(names, options.text_column) or names

    with open_binary(path) as opened, tempfile.TemporaryFile() if not opened.seekable() else opened as file:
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
