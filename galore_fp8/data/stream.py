"""Batches from data that is too large to tokenize in advance.

Each epoch visits the shards in a new order. Their text is taken a window at a time, tokenized, packed and
shuffled. A window depends only on the bookmark at which it starts, so a bookmark is all that resuming needs.
"""

import itertools
import logging
import zlib
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np

from galore_fp8.data.cache import fingerprint
from galore_fp8.data.loader import Loader, pack, permute
from galore_fp8.data.pieces import Piece, take_chars
from galore_fp8.data.sources import Source
from galore_fp8.data.tokens import Tokenizer

logger = logging.getLogger(__name__)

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
    seq_len: int
    open: Callable[[int], Callable[[Bookmark], Window]]  # from a seed to what gives the window at a bookmark


def opening(source: Source) -> str:
    """A fingerprint of the first window's text and of each file's start. An edit further on leaves it be."""
    starts = (take_chars(source.read(file), WINDOW_CHARS >> 7) for file in range(len(source.files)))
    return fingerprint(take_chars(source, WINDOW_CHARS), source.shards, *map(fingerprint, starts))


class StreamLoader(Loader):
    """Every rank fetches the same windows in the same calls, so one rank can read them for all."""

    def __init__(self, stream: Stream, batch_size: int, seed: int) -> None:
        super().__init__(batch_size, seed)
        self._settings = {"seed": seed, "seq_len": stream.seq_len}
        self._read = stream.open(seed)
        self._window: Window | None = None
        self._checksums: dict[Bookmark, int | None] = {}  # of the window at each bookmark, once it is read

    def state_dict(self) -> dict[str, Any]:
        places = {"bookmarks": list(map(list, self._checksums)), "checksums": list(self._checksums.values())}
        return super().state_dict() | self._settings | places

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        for name, value in self._settings.items():
            if state.get(name) != value:
                raise ValueError(f"the stream was saved with {name}={state.get(name)}, not {value}")
        bookmarks = itertools.starmap(Bookmark, state["bookmarks"])
        self._checksums = dict(itertools.zip_longest(bookmarks, state.get("checksums", ())))

    def _rows(self, first: int, start: int, stop: int) -> np.ndarray:
        return super()._rows(first, 0, self.batch_size)[start:stop]

    def _sequences(self, position: int, count: int) -> np.ndarray:
        window = self._window
        if window is None or not window.start.sequence <= position < window.end.sequence:
            window = self._fetch(max([Bookmark(), *(b for b in self._checksums if b.sequence <= position)]))
            while position >= window.end.sequence:
                window = self._fetch(window.end)
            self._window = window
        offset = position - window.start.sequence
        return window.sequences[offset : offset + count]

    def _fetch(self, start: Bookmark) -> Window:
        window = self._read(start)
        checksum = zlib.crc32(window.sequences.tobytes())
        if self._checksums.get(start) not in (None, checksum):
            raise ValueError(
                "the stream's text has changed where it was already read; put that back to go on"
            )
        known = {window.end: None, **self._checksums, start: checksum}
        self._checksums = {bookmark: known[bookmark] for bookmark in sorted(known)[-_BOOKMARKS:]}
        return window


class WindowReader:
    """Reads a source's windows, less the held-out pieces, whose digests are `reserved`."""

    def __init__(
        self, source: Source, tokenizer: Tokenizer, reserved: frozenset[int], seq_len: int, seed: int
    ) -> None:
        self.source, self.tokenizer, self.reserved = source, tokenizer, reserved
        self.seq_len, self.seed = seq_len, seed
        self.thread = ThreadPoolExecutor(1, thread_name_prefix="stream")  # the only caller of `_read`
        self.ahead: dict[Bookmark, Future[Window]] = {}
        self.place = Bookmark()  # after the last piece read
        self.open_at: Bookmark | None = None  # the window that `pieces` would continue with
        self.pieces: Iterator[Piece] = iter(())
        self.logged = 0

    def __call__(self, start: Bookmark) -> Window:
        """The window at `start`. The next is read meanwhile, and keeps any error until it is asked for."""
        window = (self.ahead.pop(start, None) or self.thread.submit(self._read, start)).result()
        if (skipped := sum(self.source.skipped.values())) > 2 * self.logged:
            logger.warning("%s: skipped %d null or blank records so far", self.source.label, skipped)
            self.logged = skipped
        self.ahead = {window.end: self.thread.submit(self._read, window.end)}
        return window

    def _read(self, start: Bookmark) -> Window:
        if start != self.open_at:
            self.pieces = self._rest_of_epoch(start)
        self.open_at = None  # an error ends the generator, which must not pass for the end of the epoch
        pieces = take_chars(self.pieces, WINDOW_CHARS)
        sequences = pack(self.tokenizer.encode(pieces), self.seq_len)
        count = len(sequences)
        end = self.place._replace(sequence=start.sequence + count)
        if not end.sequence:
            raise ValueError(f"{self.source.label} has too little text for a sequence of {self.seq_len + 1}")
        if end.epoch == start.epoch:
            self.open_at = end
        return Window(start, end, sequences[permute(np.arange(count), count, self.seed, *start)])

    def _rest_of_epoch(self, start: Bookmark) -> Iterator[Piece]:
        source = self.source
        order = permute(np.arange(source.shards), source.shards, self.seed, start.epoch)
        for shard in range(start.shard, source.shards):
            skip = start.piece if shard == start.shard else 0
            pieces = itertools.islice(source.read(int(order[shard])), skip, None)
            for read, piece in enumerate(pieces, skip + 1):
                if piece.digest() not in self.reserved:
                    self.place = Bookmark(0, start.epoch, shard, read)
                    yield piece
        self.place = Bookmark(epoch=start.epoch + 1)
