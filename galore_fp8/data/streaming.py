"""Batches from data that is too large to tokenize in advance.

Each epoch visits the shards in a new order. Their text is taken a window at a time, tokenized, packed and
shuffled. A window depends only on the bookmark at which it starts, so a bookmark is all that resuming needs.
"""

import itertools
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np

from galore_fp8.data.loader import Loader, pack
from galore_fp8.data.pieces import Piece, take_chars
from galore_fp8.data.shuffling import permute
from galore_fp8.data.sources import Source
from galore_fp8.data.tokenization import Tokenizer

WINDOW_CHARS = 1 << 23
_BOOKMARKS = 16  # more than the latest, since a trainer may fetch batches ahead of the step that it saves


class Bookmark(NamedTuple):
    sequence: int = 0  # how many sequences all earlier windows held
    epoch: int = 0
    shard: int = 0  # a place in this epoch's order of shards
    piece: int = 0


class Window(NamedTuple):
    start: Bookmark
    end: Bookmark
    sequences: np.ndarray


class Stream(NamedTuple):
    source: Source
    tokenizer: Tokenizer
    reserved: frozenset[int]  # digests of the held-out pieces
    seq_len: int


class StreamLoader(Loader):
    def __init__(self, stream: Stream, batch_size: int, seed: int) -> None:
        super().__init__(batch_size, seed)
        self._settings = {"seed": seed, "seq_len": stream.seq_len}
        self._reader = _WindowReader(stream, seed)
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="stream")  # the reader's only caller
        self._bookmarks: list[Bookmark] = []
        self._window: Window | None = None
        self._ahead: dict[Bookmark, Future[Window]] = {}

    def state_dict(self) -> dict[str, Any]:
        bookmarks = [list(bookmark) for bookmark in self._bookmarks]
        return {**super().state_dict(), **self._settings, "bookmarks": bookmarks}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        for name, value in self._settings.items():
            if state.get(name) != value:
                raise ValueError(f"the stream was saved with {name}={state.get(name)}, not {value}")
        self._bookmarks = [Bookmark(*bookmark) for bookmark in state["bookmarks"]]

    def _sequences(self, position: int, count: int) -> np.ndarray:
        window = self._window
        if window is None or not window.start.sequence <= position < window.end.sequence:
            window = self._fetch(max([Bookmark(), *(b for b in self._bookmarks if b.sequence <= position)]))
            while position >= window.end.sequence:
                window = self._fetch(window.end)
            self._window = window
        offset = position - window.start.sequence
        return window.sequences[offset : offset + count]

    def _fetch(self, start: Bookmark) -> Window:
        """The window at `start`. The one after it is prepared while the model trains."""
        window = (self._ahead.pop(start, None) or self._thread.submit(self._reader.read, start)).result()
        self._ahead = {window.end: self._thread.submit(self._reader.read, window.end)}
        self._bookmarks = sorted({*self._bookmarks, start, window.end})[-_BOOKMARKS:]
        return window


class _WindowReader:
    def __init__(self, stream: Stream, seed: int) -> None:
        self.stream, self.seed = stream, seed
        self.place = Bookmark()  # after the last piece read
        self.open_at: Bookmark | None = None  # the window that `pieces` would continue with
        self.pieces: Iterator[Piece] = iter(())

    def read(self, start: Bookmark) -> Window:
        if start != self.open_at:
            self.pieces = self._rest_of_epoch(start)
        self.open_at = None  # an error ends the generator, which must not pass for the end of the epoch
        pieces = take_chars(self.pieces, WINDOW_CHARS)
        sequences = pack(self.stream.tokenizer.encode(pieces), self.stream.seq_len)
        count = len(sequences)
        end = self.place._replace(sequence=start.sequence + count)
        if not end.sequence:
            raise ValueError(
                f"{self.stream.source.label} has too little text for a sequence of {self.stream.seq_len + 1}"
            )
        if end.epoch == start.epoch:
            self.open_at = end
        return Window(start, end, sequences[permute(np.arange(count), count, self.seed, *start)])

    def _rest_of_epoch(self, start: Bookmark) -> Iterator[Piece]:
        source, reserved = self.stream.source, self.stream.reserved
        order = permute(np.arange(source.shards), source.shards, self.seed, start.epoch)
        for shard in range(start.shard, source.shards):
            skip = start.piece if shard == start.shard else 0
            pieces = itertools.islice(source.read(int(order[shard])), skip, None)
            for read, piece in enumerate(pieces, skip + 1):
                if piece.digest() not in reserved:
                    self.place = Bookmark(0, start.epoch, shard, read)
                    yield piece
        self.place = Bookmark(epoch=start.epoch + 1)
