"""`load_corpus`: from a path and a tokenizer's name to packed sequences."""

import dataclasses
import functools
import logging
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch

from galore_fp8.data.building import build_held_out, build_stream_head, build_tokens, map_array
from galore_fp8.data.cache import Cache, fingerprint
from galore_fp8.data.files import ReadOptions
from galore_fp8.data.loader import Loader, MappedLoader, pack
from galore_fp8.data.sources import Source, open_held_out, open_sources
from galore_fp8.data.streaming import Stream, StreamLoader
from galore_fp8.data.tokenization import BpeTokenizer, Tokenizer, cache_key, choose_tokenizer

logger = logging.getLogger(__name__)

StrPath = str | os.PathLike[str]

_RANDOM_TOKENS = 1 << 24


@dataclasses.dataclass(eq=False)
class Corpus:
    """Tokenized text, packed into sequences of seq_len + 1 tokens: inputs [:-1] and targets [1:]."""

    vocab_size: int
    eos_token_id: int
    identity: dict[str, str]  # fingerprints of the "data" and the "tokenizer", the same on any machine
    _train: np.ndarray | Stream = dataclasses.field(repr=False)
    _validation: np.ndarray = dataclasses.field(repr=False)
    _tokenizer: Tokenizer | None = dataclasses.field(repr=False)

    @functools.cached_property
    def tokenizer(self) -> Any:
        """A transformers tokenizer; None for random tokens."""
        return self._tokenizer and self._tokenizer.for_transformers()

    @property
    def train_sequences(self) -> int | None:
        """The length of an epoch; None for a stream."""
        return None if isinstance(self._train, Stream) else len(self._train)

    def save_tokenizer(self, folder: StrPath) -> None:
        """Write the files that `AutoTokenizer.from_pretrained(folder)` loads; none for random tokens."""
        Path(folder).mkdir(parents=True, exist_ok=True)
        if self._tokenizer:
            self._tokenizer.save(Path(folder))

    def train_loader(self, batch_size: int, seed: int = 0) -> Loader:
        """`batch_size` counts a step's sequences over all ranks and micro-batches."""
        if isinstance(self._train, Stream):
            return StreamLoader(self._train, batch_size, seed)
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
    path: StrPath | None = None,
    *,
    seq_len: int,
    tokenizer: StrPath = "bytes",
    text_column: str | None = None,
    sample_by: str = "document",
    validation_path: StrPath | None = None,
    validation_fraction: float | None = None,
    name: str | None = None,
    revision: str | None = None,
    streaming: bool = False,
    cache_dir: StrPath | None = None,
) -> Corpus:
    """Tokenize `path`, or find it in the cache. Any number of processes may call this at once.

    `path` is a file, a folder, a glob, a Hub dataset (with its `name` and `revision`), "random:VOCAB", or
    None for Moby-Dick. `tokenizer` is "bytes", "bpe:SIZE", a Hub name or a folder. The validation text is
    `validation_path`, else the dataset's own split, else `validation_fraction` of the text; 0 means none.
    """
    if seq_len < 1:
        raise ValueError(f"seq_len must be positive, got {seq_len}")
    if validation_fraction is not None and not 0 <= validation_fraction < 1:
        raise ValueError(f"validation_fraction must be at least 0 and under 1, got {validation_fraction}")
    if str(path).startswith("random:"):
        return _random_corpus(str(path), seq_len)

    paths = [None if given is None else os.fspath(given) for given in (path, validation_path)]
    options = ReadOptions(text_column, sample_by)
    train, validation = open_sources(
        paths[0], paths[1], options, name=name, revision=revision, streaming=streaming
    )
    if validation_fraction == 0 and validation_path is None:
        validation = None
    fraction = None if validation or validation_fraction is None else float(validation_fraction)
    choice = choose_tokenizer(os.fspath(tokenizer))
    build = build_stream_head if streaming else build_tokens
    folder, data = _cached(
        Cache(cache_dir),
        [train, validation] if validation else [train],
        streaming,
        [cache_key(choice), fraction],
        lambda folder: build(folder, train, validation, choice, fraction),
    )
    ready = BpeTokenizer.load(folder) if isinstance(choice, int) else choice
    sequences: np.ndarray | Stream
    if streaming:
        reserved = frozenset(map_array(folder / "reserved.bin", "<u8").tolist())
        sequences = Stream(train, ready, reserved, seq_len)
    else:
        sequences = _packed(folder / "train.bin", ready, seq_len, train.label)
    if fraction == 0:
        held_out = pack(np.empty(0, ready.dtype), seq_len)
    else:
        advice = ", or give a larger validation_fraction or validation_path"
        held_out = _packed(folder / "validation.bin", ready, seq_len, (validation or train).label, advice)
    identity = {"data": data, "tokenizer": ready.identity}
    return Corpus(ready.vocab_size, ready.eos_token_id, identity, sequences, held_out, ready)


def load_held_out(
    path: StrPath,
    *,
    seq_len: int,
    tokenizer: StrPath,
    text_column: str | None = None,
    sample_by: str = "document",
    streaming: bool = False,
    cache_dir: StrPath | None = None,
    **hub: str | None,
) -> Corpus:
    """Text to evaluate on: the validation or test split of `path`, else all of it; a stream's start."""
    source = open_held_out(os.fspath(path), ReadOptions(text_column, sample_by), streaming=streaming, **hub)
    ready = choose_tokenizer(os.fspath(tokenizer))
    if isinstance(ready, int):
        raise ValueError(f"evaluation needs the model's own tokenizer, not a new {tokenizer}")
    build = functools.partial(build_held_out, source=source, tokenizer=ready, streaming=streaming)
    folder, data = _cached(Cache(cache_dir), [source], streaming, [cache_key(ready), "held out"], build)
    sequences = _packed(folder / "validation.bin", ready, seq_len, source.label)
    identity = {"data": data, "tokenizer": ready.identity}
    return Corpus(ready.vocab_size, ready.eos_token_id, identity, sequences[:0], sequences, ready)


def _cached(
    cache: Cache, sources: list[Source], streaming: bool, settings: list[Any], build: Callable[[Path], Any]
) -> tuple[Path, str]:
    """The folder that `build` has filled for these sources and settings, and a fingerprint of their text."""

    def source_keys() -> list[str]:
        return [source.key(cache, streaming) for source in sources]

    def checked_build(folder: Path) -> Any:
        built = build(folder)
        if not streaming and source_keys() != keys:
            raise ValueError(f"{sources[0].label} changed while it was being read")
        return built

    keys = source_keys()
    folder, built = cache.entry("tokens", [keys, *settings, streaming], checked_build)
    return folder, fingerprint(keys, built["content"]) if streaming else built["content"]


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
