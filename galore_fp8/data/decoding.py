"""A file's bytes as text, whatever its compression, encoding and line ends, a bounded chunk at a time."""

import bz2
import codecs
import gzip
import io
import itertools
import logging
import lzma
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

logger = logging.getLogger(__name__)

CHUNK_BYTES = 1 << 20
MAX_RECORD_CHARS = 1 << 28  # a record is parsed whole, which takes a few times its size in memory

# UTF-32's little-endian mark begins with UTF-16's, so it comes first.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8-sig",
}


def open_bytes(path: Path) -> Any:
    """Open a binary file, decompressing it if its first bytes (not its name) say so."""
    with path.open("rb") as file:
        magic = file.read(10)
    if magic.startswith(b"\x1f\x8b"):
        return gzip.open(path)
    if magic.startswith(b"\xfd7zXZ"):
        return lzma.open(path)
    if magic.startswith(b"BZh") and magic.endswith(b"1AY&SY"):
        return bz2.open(path)
    if magic.startswith((b"\x28\xb5\x2f\xfd", b"\x50\x2a\x4d\x18")):
        import pyarrow

        return pyarrow.input_stream(str(path), compression="zstd")
    return path.open("rb")


def read_text(path: Path) -> Iterator[str]:
    """The file's text in chunks, without a byte-order mark, and with every line end as LF."""
    with open_bytes(path) as file:
        block = file.read(CHUNK_BYTES)
        encoding = _marked_encoding(path, block)
        decoder = codecs.getincrementaldecoder(encoding or "utf-8")()
        newlines = io.IncrementalNewlineDecoder(None, translate=True)
        line, only_ascii = 1, True
        while True:
            try:
                text = decoder.decode(block, final=not block)
            except UnicodeDecodeError as error:
                line_of_error = line + error.object.count(b"\n", 0, error.start)
                if encoding or not only_ascii or not _looks_western(error.object):
                    raise ValueError(
                        f"{path}, line {line_of_error}: byte {error.object[error.start]:#04x} is not valid "
                        f"{encoding or 'utf-8'}; save the file as UTF-8"
                    ) from None
                logger.warning("%s, line %d: not UTF-8, so read as Windows-1252", path, line_of_error)
                encoding, block = "cp1252", error.object
                decoder = codecs.getincrementaldecoder(encoding)()
                continue
            text = newlines.decode(text, final=not block)
            line, only_ascii = line + text.count("\n"), only_ascii and text.isascii()
            if text:
                yield text
            if not block:
                return
            block = file.read(CHUNK_BYTES)


def split_lines(chunks: Iterable[str], path: Path) -> Iterator[str]:
    """Lines with their LF. Unlike `str.splitlines`, this leaves form feeds and U+2028 inside a line."""
    parts: list[str] = []
    size, line = 0, 1
    for chunk in chunks:
        *whole, rest = chunk.split("\n")
        if whole:
            whole[0] = "".join([*parts, whole[0]])
            parts, size, line = [], 0, line + len(whole)
            yield from (text + "\n" for text in whole)
        parts.append(rest)
        size += len(rest)
        check_record_size(size, f"{path}, line {line}")
    if size:
        yield "".join(parts)


def check_record_size(chars: int, where: str) -> None:
    if chars > MAX_RECORD_CHARS:
        raise ValueError(
            f"{where}: one record is over the limit of {MAX_RECORD_CHARS:,} characters; "
            "split it, or give it as a .txt file, which has no limit"
        )


def peek(items: Iterable[Any], count: int) -> tuple[list[Any], Iterator[Any]]:
    """The first `count` items, and an iterator that still yields all of them."""
    rest = iter(items)
    head = list(itertools.islice(rest, count))
    return head, itertools.chain(head, rest)


def _marked_encoding(path: Path, head: bytes) -> str | None:
    for mark, encoding in _MARKS.items():
        if head.startswith(mark):
            return encoding
    sample = head[:4096]
    if sample.startswith((b"PK\x03\x04", b"%PDF-")) or sample.count(0) > len(sample) // 50 + 1:
        raise ValueError(
            f"{path}, line 1: this is a binary file, or UTF-16 without a byte-order mark; "
            "unpack it, or save it as UTF-8 text"
        )
    return None


def _looks_western(block: bytes) -> bool:
    """Windows-1252 text has lone high bytes. Other scripts have runs of them, and damaged UTF-8 has pairs."""
    text = block.decode("utf-8", errors="replace")
    invalid = text.count("\ufffd")
    valid = len(text) - invalid - len(text.encode("ascii", errors="ignore"))
    in_runs = sum(map(len, re.findall(rb"[\x80-\xff]{4,}", block)))
    return invalid > valid and 2 * in_runs < invalid
