"""From a file to its bytes, its lines and, for plain text, its documents; and the options of reading."""

import bz2
import collections
import contextlib
import dataclasses
import gzip
import io
import itertools
import json
import lzma
import re
import zlib
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

Document = Iterable[str]  # its text in parts, since a text file may be of any size

PART_CHARS = 1 << 15
MAX_RECORD_CHARS = 1 << 28  # a record is parsed whole, which takes a few times its size in memory

_COMPRESSED = (".gz", ".gzip", ".xz", ".bz2", ".zst", ".zstd")
_SUFFIXES = {
    "text": (".txt", ".text", ".md", ".rst", ".raw"),
    "json": (".json", ".jsonl", ".ndjson"),
    "csv": (".csv", ".tsv", ".tab"),
    "arrow": (".parquet", ".pq", ".arrow", ".feather"),
}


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
def open_binary(path: Path) -> Iterator[Any]:
    """A binary file, decompressed if its first bytes (not its name) say so."""
    try:
        with path.open("rb") as file:
            magic = file.read(10)
        opener = next((opener for mark, opener in _UNPACKERS.items() if re.match(mark, magic)), open)
        with opener(path, "rb") as file:
            yield file
    except (OSError, EOFError, lzma.LZMAError, zlib.error) as error:
        raise ValueError(f"{path}: unreadable, truncated or damaged: {error}") from error


def format_of(path: Path) -> str:
    """By its name, else by its first bytes."""
    if kind := format_by_name(path):
        return kind
    with open_binary(path) as file:
        head = file.read(256)
    if head.startswith((b"PAR1", b"ARROW1", b"\xff\xff\xff\xff")):
        return "arrow"
    return "json" if re.match(rb'(\xef\xbb\xbf)?[\s\[]*\{\s*"', head) else "text"


def read_lines(path: Path, options: ReadOptions, in_parts: bool = False) -> Iterator[str]:
    """Lines that end in LF, whatever they ended in; with `in_parts`, that text in parts of one size."""
    with open_binary(path) as file:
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
                check_size(len(line), path, number)
                yield line
                number += 1
                line = read(limit)
        except UnicodeDecodeError as error:
            if in_parts:  # Reading by lines finds which one it is.
                collections.deque(read_lines(path, options), maxlen=0)
            number += error.object.count(b"\n", 0, error.start)
            byte = error.object[error.start]
            raise ValueError(f"{path}, line {number}: byte {byte:#04x} is not {encoding}; {advice}") from None


def text_documents(path: Path, options: ReadOptions) -> Iterator[Document]:
    if options.sample_by == "document":
        return iter([read_lines(path, options, in_parts=True)])
    if options.sample_by == "line":
        return ([line] for line in read_lines(path, options) if not line.isspace())
    return (lines for blank, lines in itertools.groupby(read_lines(path, options), str.isspace) if not blank)


def check_size(chars: int, path: Path, line: int) -> None:
    if chars > MAX_RECORD_CHARS:
        raise ValueError(
            f"{path}, line {line}: one record is over the limit of {MAX_RECORD_CHARS:,} characters; "
            "split it, or give it as a .txt file, which has no limit"
        )
