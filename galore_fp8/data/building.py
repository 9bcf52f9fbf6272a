"""Fill a cache entry: survey the text, train a tokenizer if one is wanted, and write the tokens."""

import hashlib
import itertools
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from tqdm import tqdm

from galore_fp8.data.holdout import plan_holdout
from galore_fp8.data.pieces import Piece, take_chars
from galore_fp8.data.sources import Source
from galore_fp8.data.tokenization import BpeTokenizer, Tokenizer

Marked = Iterator[tuple[Piece, bool]]  # pieces, and whether each is held out

_BATCH_CHARS = 1 << 21  # tokenized at once, on all cores
_BPE_CHARS = 1 << 28  # the trainer keeps a count of every distinct word, so its input is bounded
_STREAM_HEAD_CHARS = 1 << 25
_STREAM_FRACTION = 0.1
_STREAM_HELD_OUT_CHARS = int(_STREAM_FRACTION * _STREAM_HEAD_CHARS)


def build_tokens(
    folder: Path, train: Source, validation: Source | None, choice: Tokenizer | int, fraction: float | None
) -> dict[str, Any]:
    """Write train.bin and validation.bin."""
    holdout = plan_holdout(_progress(train, "Reading"), 0 if validation else fraction)
    _require_text(holdout.chars, train)
    reserved = {piece.digest() for piece in validation or ()}

    def marked(task: str) -> Marked:
        yield from holdout.mark(_without(_progress(train, task, holdout.chars), reserved))
        yield from ((piece, True) for piece in validation or ())

    def sample() -> Iterator[Piece]:
        training = (piece for piece, held in marked("Training the tokenizer") if not held)
        return itertools.islice(training, 0, None, -(-holdout.chars // _BPE_CHARS))

    return _write(folder, marked("Tokenizing"), _ready(choice, sample, folder))


def build_stream_head(
    folder: Path, train: Source, validation: Source | None, choice: Tokenizer | int, fraction: float | None
) -> dict[str, Any]:
    """Write validation.bin from the start of a stream, and the digests of what training must pass over."""
    if validation:
        held_out = take_chars(validation, _STREAM_HELD_OUT_CHARS)
    else:
        head = take_chars(_progress(train, "Reading"), _STREAM_HEAD_CHARS)
        holdout = plan_holdout(head, _STREAM_FRACTION if fraction is None else fraction)
        _require_text(holdout.chars, train)
        if holdout.tail:
            raise ValueError(
                f"{train.label} is too small to hold part of it out as a stream; unset streaming"
            )
        held_out = [piece for piece, held in holdout.mark(head) if held]
    reserved = {piece.digest() for piece in held_out}
    np.array(sorted(reserved), "<u8").tofile(folder / "reserved.bin")

    def sample() -> list[Piece]:
        return take_chars(_without(_progress(train, "Reading"), reserved), _BPE_CHARS // 4)

    return _write(folder, ((piece, True) for piece in held_out), _ready(choice, sample, folder))


def build_held_out(folder: Path, source: Source, tokenizer: Tokenizer, streaming: bool) -> dict[str, Any]:
    """Write all of `source`, or the start of a stream, to validation.bin."""
    pieces = take_chars(source, _STREAM_HELD_OUT_CHARS) if streaming else _progress(source, "Tokenizing")
    return _write(folder, ((piece, True) for piece in pieces), tokenizer)


def map_array(path: Path, dtype: str) -> np.ndarray:
    return np.memmap(path, dtype, "r") if path.stat().st_size else np.empty(0, dtype)


def _require_text(chars: int, source: Source) -> None:
    if not chars:
        raise ValueError(f"{source.label} holds no text")


def _without(pieces: Iterable[Piece], reserved: set[int]) -> Iterable[Piece]:
    return (piece for piece in pieces if piece.digest() not in reserved) if reserved else pieces


def _ready(choice: Tokenizer | int, sample: Callable[[], Iterable[Piece]], folder: Path) -> Tokenizer:
    if not isinstance(choice, int):
        return choice
    tokenizer = BpeTokenizer.train((piece.text for piece in sample()), choice)
    tokenizer.save(folder)
    return tokenizer


def _write(folder: Path, marked: Marked, tokenizer: Tokenizer) -> dict[str, Any]:
    """Returns a hash of the text on each side, which is the same in every file format."""
    content = hashlib.sha256()
    with (folder / "train.bin").open("wb") as train, (folder / "validation.bin").open("wb") as validation:
        batches: tuple[list[Piece], list[Piece]] = ([], [])

        def flush() -> None:
            for file, batch in zip((train, validation), batches, strict=True):
                file.write(tokenizer.encode(batch).tobytes())
                batch.clear()

        chars = 0
        for piece, held in marked:
            content.update(piece.text.encode() + bytes([0xFF, held, piece.ends_document]))
            batches[held].append(piece)
            chars += len(piece.text)
            if chars >= _BATCH_CHARS:
                flush()
                chars = 0
        flush()
    return {"content": content.hexdigest()[:32], "dtype": tokenizer.dtype}


def _progress(pieces: Iterable[Piece], task: str, chars: int | None = None) -> Iterator[Piece]:
    with tqdm(desc=task, total=chars, unit="char", unit_scale=True, delay=1, mininterval=1) as bar:
        for piece in pieces:
            bar.update(len(piece.text))
            yield piece
