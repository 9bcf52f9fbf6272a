"""The documents of one local file, in any supported format."""

import contextlib
import dataclasses
import itertools
import lzma
import re
import shutil
import tempfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from galore_fp8.data.columns import choose_column, record_texts
from galore_fp8.data.csv_files import csv_texts
from galore_fp8.data.decoding import open_bytes, read_text, split_lines
from galore_fp8.data.json_files import json_texts
from galore_fp8.data.pieces import Piece, cut_chunks, cut_documents

_COMPRESSED = (".gz", ".gzip", ".xz", ".bz2", ".zst", ".zstd")
_SUFFIXES = {
    "text": (".txt", ".text", ".md", ".rst", ".raw"),
    "json": (".json", ".jsonl", ".ndjson"),
    "csv": (".csv", ".tsv", ".tab"),
    "arrow": (".parquet", ".pq", ".arrow", ".feather"),
}


@dataclasses.dataclass(frozen=True)
class ReadOptions:
    text_column: str | None = None
    sample_by: str = "document"  # what counts as one document in a text file; the names are `datasets`'

    def __post_init__(self) -> None:
        if self.sample_by not in ("document", "paragraph", "line"):
            raise ValueError(f"sample_by must be document, paragraph or line, got {self.sample_by!r}")


def format_by_name(path: Path) -> str | None:
    suffix = path.suffix.lower()
    if suffix in _COMPRESSED:
        suffix = Path(path.stem).suffix.lower()
    return next((name for name, suffixes in _SUFFIXES.items() if suffix in suffixes), None)


def read_file(path: Path, options: ReadOptions) -> Iterator[Piece]:
    try:
        kind = format_by_name(path) or _format_by_content(path)
        if kind == "text":
            yield from _text_pieces(path, options.sample_by)
        else:
            reader = {"json": json_texts, "csv": csv_texts, "arrow": _arrow_texts}[kind]
            yield from cut_documents(reader(path, options.text_column))
    except (OSError, EOFError, lzma.LZMAError, zlib.error) as error:
        raise ValueError(f"{path}: unreadable, truncated or damaged: {error}") from error


def _format_by_content(path: Path) -> str:
    with open_bytes(path) as file:
        head = file.read(256)
    if head.startswith((b"PAR1", b"ARROW1", b"\xff\xff\xff\xff")):
        return "arrow"
    return "json" if re.match(rb'(\xef\xbb\xbf)?[\s\[]*\{\s*"', head) else "text"


def _text_pieces(path: Path, sample_by: str) -> Iterator[Piece]:
    if sample_by == "document":
        yield from cut_chunks(read_text(path))
    elif sample_by == "line":
        yield from cut_documents(split_lines(read_text(path), path))
    else:
        for blank, lines in itertools.groupby(split_lines(read_text(path), path), key=str.isspace):
            if not blank:
                yield from cut_chunks(lines)


def _arrow_texts(path: Path, column: str | None) -> Iterator[str]:
    import pyarrow

    with contextlib.ExitStack() as stack:
        file = stack.enter_context(open_bytes(path))
        if not file.seekable():  # both formats keep their index at the end
            copy = stack.enter_context(tempfile.TemporaryFile())
            shutil.copyfileobj(file, copy)
            file = copy
        try:
            name, batches = _arrow_batches(file, column, str(path))
            values = (value for batch in batches for value in batch.column(name).to_pylist())
            yield from record_texts(enumerate(values, 1), name, f"{path}, row")
        except pyarrow.ArrowException as error:
            raise ValueError(f"{path}: not a whole Parquet or Arrow file: {error}") from error


def _arrow_batches(file: Any, column: str | None, where: str) -> tuple[str, Iterator[Any]]:
    """The text column's name, and record batches that hold it."""
    from pyarrow import ipc, parquet

    file.seek(0)
    magic = file.read(4)
    file.seek(0)
    if magic == b"PAR1":
        table = parquet.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
        name = _schema_column(table.schema_arrow, column, where)
        return name, table.iter_batches(batch_size=256, columns=[name], use_threads=False)
    if magic == b"ARRO":
        reader = ipc.open_file(file)
        batches = map(reader.get_batch, range(reader.num_record_batches))
    else:
        batches = reader = ipc.open_stream(file)
    return _schema_column(reader.schema, column, where), iter(batches)


def _schema_column(schema: Any, column: str | None, where: str) -> str:
    kinds = ("string", "large_string", "string_view", "dictionary<values=string", "dictionary<values=large_s")
    strings = [field.name for field in schema if str(field.type).startswith(kinds)]
    lists = [field.name for field in schema if field.type.num_fields]
    return choose_column(schema.names, strings, column, where, lists)
