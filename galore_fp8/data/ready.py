"""Tokens that were made elsewhere: `.npy` and `.bin` files, which are read in place, and columns of ids."""

import dataclasses
import functools
import hashlib
import itertools
import logging
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from galore_fp8.data.cache import Cache
from galore_fp8.data.chat import Rendered
from galore_fp8.data.conversation import Note, UnusableError
from galore_fp8.data.records import MASK_COLUMNS, by_name
from galore_fp8.data.sources import Source
from galore_fp8.kernels.layers.cross_entropy import IGNORED

logger = logging.getLogger(__name__)

_HEADER_BYTES = 1024
_HEADER_DTYPES = {20240520: "<u2", 20240801: "<u4"}  # by the magic numbers of llm.c and modded-nanogpt
_FIRST_RECORDS = 200


class Span(NamedTuple):
    """Part of a file's tokens."""

    file: Path
    dtype: str
    offset: int  # in bytes
    length: int

    def split(self, length: int) -> tuple["Span", "Span"]:
        offset = self.offset + length * np.dtype(self.dtype).itemsize
        return self._replace(length=length), self._replace(offset=offset, length=self.length - length)

    def map(self) -> np.ndarray:
        return np.memmap(self.file, self.dtype, "r", self.offset, self.length)


@dataclasses.dataclass(eq=False)
class Joined:
    """The sequences that `pack` would make of the spans' tokens, end to end."""

    spans: list[Span]
    seq_len: int

    def __post_init__(self) -> None:
        self.spans = [span for span in self.spans if span.length]
        self.starts = np.cumsum([0, *(span.length for span in self.spans)])
        self._map = functools.lru_cache(maxsize=256)(Span.map)  # Each map holds a file open.

    def __len__(self) -> int:
        return max(0, int(self.starts[-1]) - 1) // self.seq_len

    def __getitem__(self, rows: np.ndarray) -> np.ndarray:
        sequences = np.empty((len(rows), self.seq_len + 1), np.int64)
        for rest, at in zip(sequences, rows * self.seq_len, strict=True):
            while len(rest):
                index = np.searchsorted(self.starts, at, "right") - 1
                tokens = self._map(self.spans[index])[at - self.starts[index] :][: len(rest)]
                rest[: len(tokens)] = tokens
                rest, at = rest[len(tokens) :], at + len(tokens)
        return sequences


def open_arrays(cache: Cache, source: Source, vocab_size: int) -> tuple[list[Span], Any]:
    """The files' tokens, and what identifies them. Each file is checked against the vocabulary once."""
    spans, content = [], source.key(cache)
    for file in source.files:
        span = _npy_span(file) if file.suffix.lower() == ".npy" else _bin_span(file, vocab_size)
        if span.length:
            key = [cache.file_digest(file), span[1:]]
            extremes = cache.remember("extremes", key, functools.partial(_extremes, span))
            try:
                _check_ids(*extremes, vocab_size=vocab_size)
            except ValueError as error:
                raise ValueError(f"{file}: {error}") from None
        spans.append(span)
    return spans, content


def _extremes(span: Span) -> list[int]:
    return [int(span.map().min()), int(span.map().max())]


def _check_ids(*extremes: int, vocab_size: int) -> None:
    if outside := [token for token in extremes if not 0 <= token < vocab_size]:
        raise ValueError(
            f"the id {outside[0]} is outside the vocabulary of {vocab_size}; "
            "set data.tokenizer to the one that made these ids, or without one model.vocab_size"
        )


def _npy_span(file: Path) -> Span:
    try:
        tokens = np.load(file, mmap_mode="r", allow_pickle=False)
    except (ValueError, EOFError) as error:
        raise ValueError(f"{file} is not a whole .npy file of integers") from error
    if not isinstance(tokens, np.memmap) or tokens.dtype.kind not in "iu" or not tokens.flags.c_contiguous:
        raise ValueError(f"{file} is not an array of integers in C order")
    return Span(file, tokens.dtype.str, tokens.offset, tokens.size)


def _bin_span(file: Path, vocab_size: int) -> Span:
    size = file.stat().st_size
    magic, _, count = np.fromfile(file, "<i4", 3).tolist() if size >= _HEADER_BYTES else (0, 0, 0)
    if dtype := _HEADER_DTYPES.get(magic):
        span = Span(file, dtype, _HEADER_BYTES, count)
    else:  # nanoGPT's have no header. Ids that are read too narrow alternate with zeros.
        width = 2 if vocab_size <= 1 << 16 else 4
        while width < 8 and (head := np.fromfile(file, f"<u{width}", 4096)).any() and not head[1::2].any():
            width *= 2
        span = Span(file, f"<u{width}", 0, size // width)
    if span.split(span.length)[1].offset != size:
        raise ValueError(f"{file} is cut short, or is not a file of token ids: it has {size} bytes")
    return span


def has_masks(source: Source) -> bool:
    """Whether a column says which of each record's ids count."""
    records = itertools.islice(source.records(), _FIRST_RECORDS)
    return any(isinstance(by_name(record).get(name), list) for _, record in records for name in MASK_COLUMNS)


def encode_ids(
    column: str | None, vocab_size: int, record: dict[str, Any], _: Note | None = None
) -> tuple[Rendered, Any]:
    """A record's ids without their padding, and which of them count."""
    fields = by_name(record)

    def integers(name: str, length: int | None = None) -> np.ndarray:
        values = fields[name]
        if not isinstance(values, list) or set(map(type, values)) - {int, bool}:
            raise ValueError(f"expected a list of integers for {name!r}, got {values!r:.60}")
        if length not in (None, len(values)):
            raise ValueError(f"{name!r} has {len(values)} entries for {length} ids")
        return np.array(values)

    name = (column or "input_ids").strip().casefold()
    if not fields.get(name):
        raise UnusableError("no ids")
    ids = integers(name)
    given = {key: integers(key, len(ids)) for key in (*MASK_COLUMNS, "attention_mask") if fields.get(key)}
    real, counted = given.pop("attention_mask", np.ones(len(ids))) != 0, np.ones(len(ids), bool)
    for key, values in given.items():
        counted &= values != MASK_COLUMNS[key]
    if "labels" in given and (given["labels"] != ids)[counted & real].any():
        raise ValueError(f"each of the labels must be its own id, unshifted, or {IGNORED}")
    if not real.any():
        raise UnusableError("no ids")
    ids, counted = ids[real], counted[real]
    _check_ids(ids.min(), ids.max(), vocab_size=vocab_size)
    return Rendered(ids, counted), [ids.tolist(), counted.tolist()]


def open_column(cache: Cache, source: Source, vocab_size: int, end: int) -> tuple[list[Span], Any]:
    """A column's ids in one file, and what identifies them.

    Each record is followed by `end`, unless that is negative or the first records hold it themselves.
    """
    options, dtype = source.options, "<u2" if vocab_size <= 1 << 16 else "<u4"

    def build(folder: Path) -> dict[str, Any]:
        skipped, content = 0, hashlib.sha256()

        def documents() -> Iterator[np.ndarray]:
            nonlocal skipped
            for where, record in source.records():
                try:
                    yield encode_ids(options.text_column, vocab_size, record)[0].ids
                except UnusableError:
                    if record and (options.text_column or "input_ids").casefold() not in by_name(record):
                        raise ValueError(f"{where}: expected ids, got {record!r:.80}") from None
                    skipped += 1
                except ValueError as error:
                    raise ValueError(f"{where}: {error}") from None

        head = list(itertools.islice(rest := documents(), _FIRST_RECORDS))
        separator = [] if end < 0 or any(end in ids for ids in head) else [end]
        with (folder / "ids.bin").open("wb") as file:
            for ids in itertools.chain(head, rest):
                data = np.array([*ids, *separator], dtype).tobytes()
                content.update(data)
                file.write(data)
        return {"content": content.hexdigest(), "skipped": skipped}

    folder, built = cache.entry("ids", [source.key(cache), options.encoding, vocab_size, end], build)
    length = (folder / "ids.bin").stat().st_size // np.dtype(dtype).itemsize
    if built["skipped"]:
        logger.warning("%s: skipped %d null or blank records", source.label, built["skipped"])
    return [Span(folder / "ids.bin", dtype, 0, length)], built["content"]
