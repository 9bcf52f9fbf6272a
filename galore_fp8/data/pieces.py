"""Documents cut into pieces of bounded size, and which of those are kept from training.

Where the cuts fall depends on a document's text alone, not on its format or on how it was read. A hash of its
text puts each piece in a bucket, and the lowest buckets are held out. So the sample is spread over the corpus
however that is sorted, and copies of a document all fall on the same side.
"""

import dataclasses
import hashlib
import logging
import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

logger = logging.getLogger(__name__)

PIECE_CHARS = 1 << 15
_CUT_RANGE = 1 << 10
_BUCKETS = 1 << 16
# Tokenizers start a new word at a space between two words, so a cut there leaves the tokens as they were.
_WORD_GAP = re.compile(r"(?<=\S) (?=\S)")
_OPEN_MARKER = re.compile(r"[<\[][^\s<>\]]*\Z")  # such as <|endof or [INS


class Piece(NamedTuple):
    text: str
    ends_document: bool

    def digest(self) -> int:
        return int.from_bytes(hashlib.sha256(self.text.encode()).digest()[:8], "little")


Marked = Iterator[tuple[Piece, bool]]  # pieces, and whether each is held out


def cut(parts: Iterable[str], markers: bool) -> Iterator[Piece]:
    """The pieces of one document, less the line ends around it; none if it is blank."""
    text, started = "", False
    for part in parts:
        text += part if started or text else part.lstrip("\n")
        if len(text) <= PIECE_CHARS:
            continue
        start, end = 0, len(text.rstrip("\n"))
        while (limit := start + PIECE_CHARS) < end:
            gap = _WORD_GAP.search(text, limit - _CUT_RANGE, limit)
            stop = gap.start() if gap else _outside_marker(text, start, limit, markers)
            yield Piece(text[start:stop], False)
            start, started = stop, True
        text = text[start:]
    if started or text.strip():
        yield Piece(text.rstrip("\n"), True)


def _outside_marker(text: str, start: int, stop: int, markers: bool) -> int:
    """`stop`, or with `markers` a little before, if a cut there might part a special token's spelling."""
    marker = _OPEN_MARKER.search(text, max(start + 1, stop - 64), stop) if markers else None
    return marker.start() if marker else stop


def take_chars(pieces: Iterable[Piece], chars: int) -> list[Piece]:
    """The next pieces, until they hold `chars` characters."""
    taken = []
    for piece in pieces:
        taken.append(piece)
        chars -= len(piece.text)
        if chars <= 0:
            break
    return taken


@dataclasses.dataclass(frozen=True)
class Holdout:
    chars: int  # in the whole corpus
    buckets: int = 0  # how many are held out
    tail: int = 0  # or, where the pieces are too few to choose among, how many characters from their ends

    def mark(self, pieces: Iterable[Piece], markers: bool) -> Marked:
        """A document ends wherever it changes sides."""
        previous, was_held = None, False
        for piece, held in self._sides(pieces, markers):
            if previous is not None:
                yield previous if held == was_held else Piece(previous.text, True), was_held
            previous, was_held = piece, held
        if previous is not None:
            yield previous, was_held

    def _sides(self, pieces: Iterable[Piece], markers: bool) -> Marked:
        if not self.tail:
            yield from ((piece, piece.digest() % _BUCKETS < self.buckets) for piece in pieces)
            return
        for text, ends_document in pieces:  # Each gives up the same share, so that copies are cut alike.
            if kept := _outside_marker(text, 0, len(text) * (self.chars - self.tail) // self.chars, markers):
                yield Piece(text[:kept], False), False
            if text:
                yield Piece(text[kept:], ends_document), True


def held_out_size(size: int, fraction: float | None, small: int = 1 << 16) -> int:
    """By default 2%, but up to 10% to reach a `small` size, and less of a huge corpus."""
    default = min(max(size // 50, min(size // 10, small)), small << 10)
    return default if fraction is None else int(np.ceil(fraction * size))


def plan_holdout(pieces: Iterable[Piece], fraction: float | None, label: str) -> Holdout:
    """Read the corpus once, and hold out at least `fraction` of its characters."""
    sizes = [0] * _BUCKETS
    for piece in pieces:
        sizes[piece.digest() % _BUCKETS] += len(piece.text)
    below = np.cumsum(sizes)
    if not (chars := int(below[-1])):
        raise ValueError(f"{label} holds no text")
    if not (wanted := held_out_size(chars, fraction)):
        return Holdout(chars)
    last = int(np.searchsorted(below, wanted))
    if below[last] - wanted <= (chars - wanted) / 4:
        return Holdout(chars, buckets=last + 1)
    logger.warning(
        "too few distinct documents to hold some out; holding out %d characters of their ends", wanted
    )
    return Holdout(chars, tail=wanted)
