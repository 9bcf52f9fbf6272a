"""`load_corpus`: from a path and a tokenizer's name to packed sequences, by way of the cache."""

import dataclasses
import functools
import itertools
import logging
import os
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from tqdm import tqdm

from galore_fp8.data.cache import Cache, fingerprint
from galore_fp8.data.loader import Loader, MappedLoader, map_array, pack
from galore_fp8.data.pieces import Marked, Piece, plan_holdout, take_chars
from galore_fp8.data.read import ReadOptions
from galore_fp8.data.sources import SAMPLE, Paths, Source, StrPath, open_held_out, open_sources
from galore_fp8.data.stream import Stream, StreamLoader, WindowReader, opening
from galore_fp8.data.tokens import BpeTokenizer, Tokenizer, cache_key, choose_tokenizer

logger = logging.getLogger(__name__)

Plan = tuple[Marked, Iterable[Piece]]  # what to tokenize, and the text that a new tokenizer may learn from

_RANDOM_TOKENS = 1 << 24
_BPE_CHARS = 1 << 28  # the trainer keeps a count of every distinct word, so its input is bounded
_STREAM_HEAD_CHARS = 1 << 25
_STREAM_FRACTION = 0.1
_STREAM_HELD_OUT_CHARS = int(_STREAM_FRACTION * _STREAM_HEAD_CHARS)


@dataclasses.dataclass(eq=False)
class Corpus:
    """Tokenized text, packed into sequences of seq_len + 1 tokens: inputs [:-1] and targets [1:]."""

    vocab_size: int
    eos_token_id: int
    identity: dict[str, str]  # fingerprints of the "data" and the "tokenizer", the same on any machine
    _train: np.ndarray = dataclasses.field(repr=False)
    _validation: np.ndarray = dataclasses.field(repr=False)
    _tokenizer: Tokenizer | None = dataclasses.field(repr=False)
    stream: Stream | None = None  # in place of `_train`

    @functools.cached_property
    def tokenizer(self) -> Any:
        """A transformers tokenizer; None for random tokens."""
        return self._tokenizer and self._tokenizer.for_transformers()

    @property
    def train_sequences(self) -> int | None:
        """The length of an epoch; None for a stream."""
        return None if self.stream else len(self._train)

    def save_tokenizer(self, folder: StrPath) -> None:
        """Write the files that `AutoTokenizer.from_pretrained(folder)` loads; none for random tokens."""
        Path(folder).mkdir(parents=True, exist_ok=True)
        if self._tokenizer:
            self._tokenizer.save(Path(folder))

    def train_loader(self, batch_size: int, seed: int = 0) -> Loader:
        """`batch_size` counts a step's sequences over all ranks and micro-batches."""
        if self.stream:
            return StreamLoader(self.stream, batch_size, seed)
        if len(self._train) < batch_size:
            logger.warning("a batch of %d repeats the corpus's %d sequences", batch_size, len(self._train))
        return MappedLoader(self._train, batch_size, seed)

    def validation(self, max_sequences: int | None = None) -> torch.Tensor:
        """int64 [n, seq_len + 1], spread evenly over the held-out text; the same rows on every call."""
        return self.validation_at(self.validation_rows(max_sequences))

    def validation_rows(self, max_sequences: int | None = None) -> torch.Tensor:
        """The indices of those rows, for reading them a batch at a time with `validation_at`."""
        total = len(self._validation)
        count = total if max_sequences is None else min(total, max_sequences)
        if count < 0:
            raise ValueError(f"max_sequences must not be negative, got {max_sequences}")
        return torch.arange(count) * total // max(count, 1)

    def validation_at(self, rows: torch.Tensor) -> torch.Tensor:
        return torch.from_numpy(self._validation[rows.numpy()].astype(np.int64))


def load_corpus(
    path: Paths | None = None,
    *,
    seq_len: int,
    tokenizer: StrPath = "bytes",
    validation_path: Paths | None = None,
    validation_fraction: float | None = None,
    cache_dir: StrPath | None = None,
    **reading: Any,
) -> Corpus:
    """Tokenize `path`, or find it in the cache. Any number of processes may call this at once.

    `path` is a file, a folder, a glob, a list of those, a Hub dataset (with its `name` and `revision`),
    "random:VOCAB", or None for Moby-Dick. `tokenizer` is "bytes", "bpe:SIZE", a Hub name or a folder. The
    validation text is `validation_path`, else the dataset's own split, else `validation_fraction` of the
    text; 0 means none. `reading` takes the fields of `ReadOptions`, such as `text_column` and `streaming`.
    """
    if seq_len < 1:
        raise ValueError(f"seq_len must be positive, got {seq_len}")
    if validation_fraction is not None and not 0 <= validation_fraction < 1:
        raise ValueError(f"validation_fraction must be at least 0 and under 1, got {validation_fraction}")
    if str(path).startswith("random:"):
        return _random_corpus(str(path), seq_len)

    options = ReadOptions(**reading)
    sources = open_sources(SAMPLE if path is None else path, validation_path, options)
    if validation_fraction == 0 and validation_path is None:
        del sources[1:]
    train, validation = sources[0], sources[1] if sources[1:] else None
    fraction = None if validation or validation_fraction is None else float(validation_fraction)
    choice = choose_tokenizer(os.fspath(tokenizer), options.markers)
    plan = functools.partial(_plan_stream if options.streaming else _plan_tokens, train, validation, fraction)
    folder, ready, identity = _tokenized(Cache(cache_dir), sources, choice, fraction, plan)

    sequences = held_out = pack(np.empty(0, ready.dtype), seq_len)
    stream = None
    if options.streaming:
        reserved = frozenset(map_array(folder / "reserved.bin", "<u8").tolist())
        stream = Stream(seq_len, functools.partial(WindowReader, train, ready, reserved, seq_len))
    else:
        sequences = _packed(folder / "train.bin", ready, seq_len, train.label)
    if fraction != 0:
        advice = ", or give a larger validation_fraction or validation_path"
        held_out = _packed(folder / "validation.bin", ready, seq_len, sources[-1].label, advice)
    return Corpus(ready.vocab_size, ready.eos_token_id, identity, sequences, held_out, ready, stream)


def load_held_out(
    path: Paths, *, seq_len: int, tokenizer: StrPath, cache_dir: StrPath | None = None, **reading: Any
) -> Corpus:
    """Text to evaluate on: the validation or test split of `path`, else all of it; a stream's start."""
    source = open_held_out(path, options := ReadOptions(**reading))
    choice = choose_tokenizer(os.fspath(tokenizer), options.markers)
    if isinstance(choice, int):
        raise ValueError(f"evaluation needs the model's own tokenizer, not a new {tokenizer}")

    def plan(_: Path) -> Plan:
        pieces = take_chars(source, _STREAM_HELD_OUT_CHARS) if options.streaming else source
        return ((piece, True) for piece in _progress(pieces, "Tokenizing")), ()

    folder, ready, identity = _tokenized(Cache(cache_dir), [source], choice, "held out", plan)
    sequences = _packed(folder / "validation.bin", ready, seq_len, source.label)
    return Corpus(ready.vocab_size, ready.eos_token_id, identity, sequences[:0], sequences, ready)


def _tokenized(
    cache: Cache, sources: list[Source], choice: Tokenizer | int, split: Any, plan: Callable[[Path], Plan]
) -> tuple[Path, Tokenizer, dict[str, str]]:
    """The cache's folder for these sources and settings, its tokenizer, and the corpus's identity."""
    label, options = sources[0].label, sources[0].options
    keys, streaming = [source.key(cache) for source in sources], options.streaming

    def build(folder: Path) -> dict[str, Any]:
        (marked, sample), ready = plan(folder), choice
        if isinstance(ready, int):
            ready = BpeTokenizer.train((piece.text for piece in sample), ready, options.markers)
            ready.save(folder)
        content = ready.write(folder, marked)
        if not streaming and [source.key(cache) for source in sources] != keys:
            raise ValueError(f"{label} changed while it was being read")
        skipped = sum(sum(source.skipped.values()) for source in sources)
        return {"content": content, "dtype": ready.dtype, "skipped": skipped}

    key, reading = [keys, cache_key(choice), split, streaming], [options.encoding, options.columns]
    # Format 2 holds what its readers guessed, so it serves only the settings of the runs that began on it.
    earlier = None if options.markers or any(reading) else cache.find("tokens", key, version=2)
    folder, built = earlier or cache.entry("tokens", [*key, *reading, options.markers], build)
    skipped, where = built.get("skipped", "an uncounted number of"), " at its start" if streaming else ""
    log = logger.warning if skipped else logger.info
    log("%s: skipped %s null or blank records%s", label, skipped, where)

    data = content = built["content"]
    if streaming:  # A broken line far into a stream gets mended, and the run must then go on.
        seen = [keys, reading, options.markers]
        data = fingerprint(cache.remember("openings", seen, lambda: list(map(opening, sources))), content)
        if not options.markers:  # Runs begun on format 2 know their files by their first sizes too.
            data = cache.remember("streams", [data, label], lambda: fingerprint(keys, content))
    ready = BpeTokenizer.load(folder, options.markers) if isinstance(choice, int) else choice
    return folder, ready, {"data": data, "tokenizer": ready.identity}


def _plan_tokens(train: Source, validation: Source | None, fraction: float | None, _: Path) -> Plan:
    holdout = plan_holdout(_progress(train, "Reading"), 0 if validation else fraction, train.label)
    reserved = {piece.digest() for piece in validation or ()}

    def marked(task: str) -> Marked:
        pieces = _without(_progress(train, task, holdout.chars), reserved)
        yield from holdout.mark(pieces, train.options.markers)
        yield from ((piece, True) for piece in validation or ())

    training = (piece for piece, held in marked("Training the tokenizer") if not held)
    return marked("Tokenizing"), itertools.islice(training, 0, None, -(-holdout.chars // _BPE_CHARS))


def _plan_stream(train: Source, validation: Source | None, fraction: float | None, folder: Path) -> Plan:
    """Hold out text from the start of a stream, and write the digests of what training must pass over."""
    if validation:
        held_out = take_chars(validation, _STREAM_HELD_OUT_CHARS)
    else:
        head = take_chars(_progress(train, "Reading"), _STREAM_HEAD_CHARS)
        holdout = plan_holdout(head, _STREAM_FRACTION if fraction is None else fraction, train.label)
        if holdout.tail:
            raise ValueError(
                f"{train.label} is too small to hold part of it out as a stream; unset streaming"
            )
        held_out = [piece for piece, held in holdout.mark(head, train.options.markers) if held]
    reserved = {piece.digest() for piece in held_out}
    np.array(sorted(reserved), "<u8").tofile(folder / "reserved.bin")

    def sample() -> Iterator[Piece]:
        yield from take_chars(_without(_progress(train, "Reading"), reserved), _BPE_CHARS // 4)

    return ((piece, True) for piece in held_out), sample()


def _without(pieces: Iterable[Piece], reserved: set[int]) -> Iterable[Piece]:
    return (piece for piece in pieces if piece.digest() not in reserved) if reserved else pieces


def _progress(pieces: Iterable[Piece], task: str, chars: int | None = None) -> Iterator[Piece]:
    with tqdm(desc=task, total=chars, unit="char", unit_scale=True, delay=1, mininterval=1) as bar:
        for piece in pieces:
            bar.update(len(piece.text))
            yield piece


def _packed(file: Path, tokenizer: Tokenizer, seq_len: int, label: str, advice: str = "") -> np.ndarray:
    tokens = map_array(file, tokenizer.dtype)
    if len(tokens) <= seq_len:
        raise ValueError(
            f"{label} is too short: its {file.stem} split has {len(tokens)} tokens, and one sequence takes "
            f"{seq_len + 1}; add text or lower seq_len{advice}"
        )
    return pack(tokens, seq_len)


def _random_corpus(spec: str, seq_len: int) -> Corpus:
    size = spec.removeprefix("random:")
    if not size.isdecimal() or not 2 <= int(size) < 1 << 31:
        raise ValueError(f"{spec!r}: expected random:VOCAB, with a vocabulary of 2 or more")
    count = max(_RANDOM_TOKENS, 32 * seq_len)
    tokens = np.random.default_rng(0).integers(int(size), size=count, dtype=np.int32)
    train, held_out = pack(tokens[count // 16 :], seq_len), pack(tokens[: count // 16], seq_len)
    return Corpus(int(size), 0, {"data": spec, "tokenizer": spec}, train, held_out, None)
