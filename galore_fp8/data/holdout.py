"""Which text is kept from training.

A hash of its text puts each piece in a bucket, and the lowest buckets are held out. So the sample is spread
over the corpus however that is sorted, and copies of a document all fall on the same side.
"""

import dataclasses
import logging
from collections.abc import Iterable, Iterator

import numpy as np

from galore_fp8.data.pieces import Piece

logger = logging.getLogger(__name__)

_BUCKETS = 1 << 16


@dataclasses.dataclass(frozen=True)
class Holdout:
    chars: int  # in the whole corpus
    buckets: int = 0  # how many are held out
    tail: int = 0  # or, where the pieces are too few to choose among, how many characters from their ends

    def mark(self, pieces: Iterable[Piece]) -> Iterator[tuple[Piece, bool]]:
        """Each piece, and whether it is held out. A document ends wherever it changes sides."""
        previous, was_held = None, False
        for piece, held in self._by_position(pieces) if self.tail else self._by_content(pieces):
            if previous is not None:
                yield previous if held == was_held else Piece(previous.text, True), was_held
            previous, was_held = piece, held
        if previous is not None:
            yield previous, was_held

    def _by_content(self, pieces: Iterable[Piece]) -> Iterator[tuple[Piece, bool]]:
        return ((piece, piece.digest() % _BUCKETS < self.buckets) for piece in pieces)

    def _by_position(self, pieces: Iterable[Piece]) -> Iterator[tuple[Piece, bool]]:
        """Every piece gives up the same share, so that copies are cut at the same place."""
        for text, ends_document in pieces:
            kept = len(text) * (self.chars - self.tail) // self.chars
            if kept:
                yield Piece(text[:kept], False), False
            if text:
                yield Piece(text[kept:], ends_document), True


def plan_holdout(pieces: Iterable[Piece], fraction: float | None) -> Holdout:
    """Read the corpus once, and hold out at least `fraction` of its characters."""
    sizes = [0] * _BUCKETS
    for piece in pieces:
        sizes[piece.digest() % _BUCKETS] += len(piece.text)
    below = np.cumsum(sizes)
    chars = int(below[-1])
    wanted = _default_size(chars) if fraction is None else int(np.ceil(fraction * chars))
    if not wanted:
        return Holdout(chars)
    last = int(np.searchsorted(below, wanted))
    if below[last] - wanted <= (chars - wanted) / 4:
        return Holdout(chars, buckets=last + 1)
    logger.warning(
        "too few distinct documents to hold some out; holding out %d characters of their ends", wanted
    )
    return Holdout(chars, tail=wanted)


def _default_size(chars: int) -> int:
    """2%, but more of a small corpus, which needs it to fill a sequence, and less of a huge one."""
    return min(max(chars // 50, min(chars // 10, 1 << 16)), 1 << 26)
