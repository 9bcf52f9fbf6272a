"""Documents cut into pieces of bounded size: the unit that is held out, tokenized and counted.

Where the cuts fall depends on a document's text alone, not on its format or on how it was read.
"""

import hashlib
import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

PIECE_CHARS = 1 << 15
_CUT_RANGE = 1 << 10
# Tokenizers start a new word at a space between two words, so a cut there leaves the tokens as they were.
_WORD_GAP = re.compile(r"(?<=\S) (?=\S)")
_SURROGATE = re.compile("[\ud800-\udfff]")


class Piece(NamedTuple):
    text: str
    ends_document: bool

    def digest(self) -> int:
        return int.from_bytes(hashlib.sha256(self.text.encode()).digest()[:8], "little")


def cut_documents(documents: Iterable[str]) -> Iterator[Piece]:
    for text in documents:
        if "\r" in text:
            text = text.replace("\r\n", "\n").replace("\r", "\n")
        try:
            text.encode()
        except UnicodeEncodeError:  # JSON can spell half an emoji, and scraped text does
            text = _SURROGATE.sub("\ufffd", text)
        yield from cut_chunks([text])


def cut_chunks(chunks: Iterable[str]) -> Iterator[Piece]:
    """The pieces of one document, less the line ends around it; none if it is blank."""
    text, started = "", False
    for chunk in chunks:
        text = text + chunk if started or text else chunk.lstrip("\n")
        start, end = 0, len(text.rstrip("\n"))
        while end - start > PIECE_CHARS:
            limit = start + PIECE_CHARS
            gap = _WORD_GAP.search(text, limit - _CUT_RANGE, limit)
            cut = gap.start() if gap else limit
            yield Piece(text[start:cut], False)
            start, started = cut, True
        text = text[start:]
    if started or text.strip():
        yield Piece(text.rstrip("\n"), True)


def take_chars(pieces: Iterable[Piece], chars: int) -> list[Piece]:
    """The next pieces, until they hold `chars` characters."""
    taken = []
    for piece in pieces:
        taken.append(piece)
        chars -= len(piece.text)
        if chars <= 0:
            break
    return taken
