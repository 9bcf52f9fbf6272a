"""Records that are tokenized one by one and stay whole: chats, and ready ids that come with labels."""

import array
import bisect
import collections
import dataclasses
import functools
import hashlib
import json
import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from tqdm import tqdm

from galore_fp8.data.cache import Cache
from galore_fp8.data.chat import Rendered, Template
from galore_fp8.data.conversation import Note, UnusableError, conversation_of
from galore_fp8.data.loader import COUNTED, PADDING, STARTS, map_array
from galore_fp8.data.pieces import held_out_size
from galore_fp8.data.records import CHAT_COLUMNS, by_name, form_of
from galore_fp8.data.sources import Source

logger = logging.getLogger(__name__)

# From a record, and a way to note what is amiss with it, to its tokens and a JSON value that identifies it.
Encode = Callable[[dict[str, Any], Note], tuple[Rendered, Any]]

_USUAL_LENGTH = 4096  # A longer sequence is chosen only if over 1% of the examples, or packing, need it.
_FULL = 0.96
_SMALL_HELD_OUT = 100
_SIZES_TRIED = 256  # for one sequence. Their sums leave no gap that matters.
_FEWEST_SEQUENCES = 16  # A small corpus needs its steps more than it needs full sequences.


@dataclasses.dataclass(eq=False)
class Examples:
    """One source's, end to end in the cache."""

    source: Source | None  # None for random ones, which all fit
    ids: np.ndarray
    counted: np.ndarray
    lengths: np.ndarray
    digests: np.ndarray
    records: np.ndarray  # the place of each among the source's records
    content: str

    def __post_init__(self) -> None:
        self.starts = np.cumsum(self.lengths) - self.lengths

    def fitting(self, seq_len: int) -> np.ndarray:
        """The indices of those that a sequence can hold. Reports the others."""
        fits = self.lengths <= seq_len
        if not fits.all():
            assert self.source is not None
            first = int(self.records[np.argmin(fits)])
            where = next(place for index, (place, _) in enumerate(self.source.records()) if index == first)
            message = (
                f"{self.source.label}: left out {(~fits).sum()} of {len(fits)} records that are longer than "
                f"seq_len={seq_len}, the first at {where}; the longest has {self.lengths.max()} tokens"
            )
            if not fits.any():
                raise ValueError(f"{message}. Nothing is left; raise train.seq_len")
            logger.warning("%s", message)
        return np.flatnonzero(fits)


def chat_encoder(template: Template, column: str | None, train_on: str) -> Encode:
    def encode(record: dict[str, Any], note: Note) -> tuple[Rendered, Any]:
        conversation = conversation_of(record, column, note)
        return template.render(conversation, train_on, note), [conversation.messages, conversation.settings]

    return encode


def load_examples(cache: Cache, source: Source, form: str, encode: Encode, key: Any, dtype: str) -> Examples:
    """`key` stands for all that `encode` depends on."""
    options, source_key = source.options, source.key(cache)

    def build(folder: Path) -> dict[str, Any]:
        built = _write(folder, source, form, encode, dtype)
        if source.key(cache) != source_key:
            raise ValueError(f"{source.label} changed while it was being read")
        return built

    # The label is part of the key, since the reports name files.
    reading = [source.label, options.encoding, options.columns]
    folder, built = cache.entry("examples", [source_key, reading, key], build)
    lengths, digests, records = map_array(folder / "index.bin", "<i8").reshape(-1, 3).T
    reports = [
        what.replace("{}", f"{count} of {built['records']} records", 1) + f", the first at {where}"
        for what, (count, where) in built["reports"].items()
    ]
    if not len(lengths):
        raise ValueError(
            f"{source.label} leaves nothing to train on: {'; '.join(reports[:3]) or 'it is empty'}"
        )
    for report in reports:
        logger.warning("%s: %s", source.label, report)
    ids, counted = map_array(folder / "ids.bin", dtype), map_array(folder / "counted.bin", "?")
    return Examples(source, ids, counted, lengths, digests, records, built["content"])


def _write(folder: Path, source: Source, form: str, encode: Encode, dtype: str) -> dict[str, Any]:
    index, content, column = array.array("q"), hashlib.sha256(), source.options.text_column
    reports: dict[str, list[Any]] = {}
    usual = {*CHAT_COLUMNS, "prompt", "instruction", "input_ids", (column or "").casefold()}
    number, where = -1, ""

    def note(what: str) -> None:
        what = what if what in reports or len(reports) < 20 else "left out {} for other reasons"
        reports.setdefault(what, [0, where])[0] += 1

    records = tqdm(source.records(), desc="Tokenizing", unit=" records", delay=1, mininterval=1)
    with (folder / "ids.bin").open("wb") as ids, (folder / "counted.bin").open("wb") as counted:
        for number, (where, record) in enumerate(records):
            # A record of the usual columns may be broken. One of others is other data, and may be most of it.
            found = form_of(record, column)
            if record and found != form and (found != "text" or not by_name(record).keys() & usual):
                raise ValueError(f"{where}: expected {form}, as in the first records, got {record!r:.80}")
            try:
                rendered, identity = encode(record or {}, note)
                rendered.counted[:1] = False  # Nothing in its own document predicts it.
                if not rendered.counted.any():
                    raise UnusableError("no token to learn")
            except UnusableError as error:
                note(f"left out {{}} with {error}")
                continue
            except ValueError as error:
                raise ValueError(f"{where}: {error}") from None
            digest = hashlib.sha256(json.dumps(identity, sort_keys=True, default=str).encode()).digest()
            content.update(digest)
            index.extend((len(rendered.ids), int.from_bytes(digest[:7], "little"), number))
            ids.write(rendered.ids.astype(dtype).tobytes())
            counted.write(rendered.counted.tobytes())
    np.asarray(index, "<i8").tofile(folder / "index.bin")
    return {"content": content.hexdigest(), "records": number + 1, "reports": reports}


def length_for(lengths: np.ndarray, least: int, most: int) -> int:
    """A power of two that holds the longest example and four usual ones, or a length that packs better."""
    usual = min(max(lengths.max(), 4 * np.median(lengths)), _USUAL_LENGTH)
    needed = int(max(usual, np.quantile(lengths, 0.99, method="higher")))
    shortest = max(least, min(1 << (needed - 1).bit_length(), most))
    limit = min(4 * shortest, 2 * _USUAL_LENGTH, most, int(lengths.sum()) // _FEWEST_SEQUENCES)
    if limit < shortest:
        return shortest
    sample = lengths[:: 1 + len(lengths) // 2000]
    sample = sample[sample <= shortest]

    @functools.cache
    def fill(length: int) -> float:
        return sample.sum() / (length * max(1, len(pack_whole(sample, length))))

    nearest = range(shortest, max(shortest, min(limit, _USUAL_LENGTH)) + 1, 128)
    fitting = int(lengths.max(initial=least, where=lengths <= shortest))
    shorter, longer = range(shortest - 128, fitting - 1, -128), range(nearest[-1] + 128, limit + 1, 128)
    full = (length for length in (*nearest, *shorter, *longer) if fill(length) >= _FULL)
    return next(full, None) or max((*nearest, *shorter), key=lambda length: round(fill(length), 2))


def hold_out(examples: Examples, chosen: np.ndarray, fraction: float | None) -> np.ndarray:
    """Which of `chosen` are held out: those of the lowest digests, so that copies fall on the same side."""
    digests, distinct = examples.digests[chosen], np.unique(examples.digests)
    if fraction == 0:
        return np.zeros(len(chosen), bool)
    count = min(max(held_out_size(len(distinct), fraction, _SMALL_HELD_OUT), 1), len(distinct))
    held = (digests <= max(distinct[count - 1], digests.min())) & (digests < digests.max())
    if not held.any():
        assert examples.source is not None
        logger.warning("%s has one distinct record, so none is held out", examples.source.label)
    return held


class Packed:
    """Whole examples in sequences: [2, seq_len + 1] each, the tokens and their marks. Padding ends each."""

    def __init__(self, examples: Examples, chosen: np.ndarray, seq_len: int, padding: int) -> None:
        self.examples, self.chosen, self.seq_len, self.padding = examples, chosen, seq_len, padding
        self.members = pack_whole(examples.lengths[chosen], seq_len)
        self.tokens = int(examples.lengths[chosen].sum())

    def __len__(self) -> int:
        return len(self.members)

    def __getitem__(self, rows: np.ndarray) -> np.ndarray:
        examples, packed = self.examples, np.empty((len(rows), 2, self.seq_len + 1), np.int64)
        for (ids, marks), row in zip(packed, rows, strict=True):
            at = 0
            for index in self.chosen[self.members[row]]:
                start, length = examples.starts[index], examples.lengths[index]
                ids[at : at + length] = examples.ids[start : start + length]
                marks[at : at + length] = COUNTED * examples.counted[start : start + length]
                marks[at] = STARTS
                at += length
            ids[at:], marks[at:] = self.padding, PADDING
            marks[at] |= STARTS
        return packed

    def counted(self) -> int:
        spans = zip(self.examples.starts[self.chosen], self.examples.lengths[self.chosen], strict=True)
        return sum(int(np.count_nonzero(self.examples.counted[at : at + length])) for at, length in spans)


def pack_whole(lengths: np.ndarray, capacity: int) -> list[list[int]]:
    """Groups of indices into `lengths`: each is the longest that is left, and what best fills its room.

    Best fit in decreasing order would be simpler, but leaves 7% empty where lengths are alike.
    """
    waiting = collections.defaultdict(list)
    for index, length in enumerate(lengths.tolist()):
        waiting[length].append(index)
    sizes, groups = sorted(waiting), []
    while sizes:
        others = _fullest(sizes, lambda size: len(waiting[size]) - (size == sizes[-1]), capacity - sizes[-1])
        pattern = collections.Counter([sizes[-1], *others])
        for _ in range(min(len(waiting[size]) // count for size, count in pattern.items())):
            groups.append([waiting[size].pop() for size in pattern.elements()])
        for size in pattern:
            if not waiting[size]:
                del sizes[bisect.bisect_left(sizes, size)]
    return groups


def _fullest(sizes: list[int], stock: Callable[[int], int], room: int) -> list[int]:
    """Sizes whose sum comes nearest to `room`, long ones first."""
    sums, within, steps = 1, (2 << room) - 1, []  # Bit n of `sums` says that some sizes add up to n.
    enough = room - room // 512
    fitting = bisect.bisect_right(sizes, room)
    for place in range(fitting - 1, -1, -1 - fitting // _SIZES_TRIED):
        size = sizes[place]
        for _ in range(min(stock(size), room // size)):
            steps.append((size, sums))
            sums = (sums | sums << size) & within
        if sums >> enough:
            break
    total, taken = sums.bit_length() - 1, []
    for size, earlier in reversed(steps):
        if not earlier >> total & 1:
            taken.append(size)
            total -= size
    return taken
