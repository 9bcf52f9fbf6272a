"""`load_corpus`: from a path and a tokenizer's name to packed sequences, by way of the cache."""

import dataclasses
import functools
import itertools
import logging
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from tqdm import tqdm

from galore_fp8.data.cache import Cache, fingerprint
from galore_fp8.data.chat import Template
from galore_fp8.data.corpus import Corpus
from galore_fp8.data.examples import Packed, chat_encoder, hold_out, length_for, load_examples
from galore_fp8.data.files import ReadOptions
from galore_fp8.data.loader import map_array, pack
from galore_fp8.data.pieces import Marked, Piece, held_out_size, plan_holdout, take_chars
from galore_fp8.data.ready import Joined, Span, encode_ids, has_masks, open_arrays, open_column
from galore_fp8.data.sources import SAMPLE, Paths, Source, StrPath, open_held_out, open_sources
from galore_fp8.data.stream import Stream, WindowReader, opening
from galore_fp8.data.synthetic import random_corpus
from galore_fp8.data.tokens import BpeTokenizer, Tokenizer, cache_key, choose_tokenizer, read_chat_template

logger = logging.getLogger(__name__)

Plan = tuple[Marked, Iterable[Piece]]  # what to tokenize, and the text that a new tokenizer may learn from

_BPE_CHARS = 1 << 28  # the trainer keeps a count of every distinct word, so its input is bounded
_STREAM_HEAD_CHARS = 1 << 25
_STREAM_FRACTION = 0.1
_STREAM_HELD_OUT_CHARS = int(_STREAM_FRACTION * _STREAM_HEAD_CHARS)
_MORE_HELD_OUT = ", or give a larger validation_fraction or validation_path"
_NEEDS_TOKENIZER = "chats and ready ids need a tokenizer that exists, not a new bpe:SIZE; set data.tokenizer"


def load_corpus(
    path: Paths | None = None,
    *,
    seq_len: int,
    tokenizer: StrPath = "bytes",
    validation_path: Paths | None = None,
    validation_fraction: float | None = None,
    cache_dir: StrPath | None = None,
    chat_template: StrPath | None = None,
    train_on: str = "assistant",
    max_seq_len: int | None = None,
    vocab_size: int | None = None,
    **reading: Any,
) -> Corpus:
    """Tokenize `path`, or find it in the cache. Any number of processes may call this at once.

    `path` is a file, a folder, a glob, a list of those, a Hub dataset (with its `name` and `revision`),
    "random:VOCAB", or None for Moby-Dick. `tokenizer` is "bytes", "bpe:SIZE", a Hub name or a folder. The
    validation text is `validation_path`, else the dataset's own split, else `validation_fraction` of the
    text; 0 means none. `reading` takes the fields of `ReadOptions`, such as `text_column` and `streaming`.

    Chats are written by `chat_template`, else by the tokenizer's own, and the loss is to count the tokens of
    `train_on`: "assistant" or "all". With `max_seq_len`, they raise `seq_len` to fit, up to that.
    `vocab_size` is for ready ids whose tokenizer is not at hand.
    """
    if seq_len < 1:
        raise ValueError(f"seq_len must be positive, got {seq_len}")
    if validation_fraction is not None and not 0 <= validation_fraction < 1:
        raise ValueError(f"validation_fraction must be at least 0 and under 1, got {validation_fraction}")
    if str(path).startswith("random:"):
        return random_corpus(str(path), seq_len)

    options = ReadOptions(**reading)
    sources = open_sources(SAMPLE if path is None else path, validation_path, options)
    if validation_fraction == 0 and validation_path is None:
        del sources[1:]
    train, validation = sources[0], sources[1] if sources[1:] else None
    fraction = None if validation or validation_fraction is None else float(validation_fraction)
    choice, template = _choose(tokenizer, chat_template, options)
    if (form := _form(sources, template)) != "text":
        reader = _RecordReader(Cache(cache_dir), form, choice, train_on, vocab_size)
        return reader.corpus(train, validation, fraction, seq_len, max_seq_len)
    plan = _planner(train, validation, fraction)
    folder, ready, identity = _tokenized(Cache(cache_dir), sources, choice, fraction, plan)
    ready.chat_template = template

    sequences = held_out = pack(np.empty(0, ready.dtype), seq_len)
    stream = None
    if options.streaming:
        reserved = frozenset(map_array(folder / "reserved.bin", "<u8").tolist())
        stream = Stream(seq_len, functools.partial(WindowReader, train, ready, reserved, seq_len))
    else:
        sequences = _packed(folder / "train.bin", ready, seq_len, train.label)
    if fraction != 0:
        held_out = _packed(folder / "validation.bin", ready, seq_len, sources[-1].label, _MORE_HELD_OUT)
    return Corpus(ready.vocab_size, ready.eos_token_id, identity, seq_len, sequences, held_out, ready, stream)


def load_held_out(
    path: Paths,
    *,
    seq_len: int,
    tokenizer: StrPath,
    cache_dir: StrPath | None = None,
    chat_template: StrPath | None = None,
    train_on: str = "assistant",
    **reading: Any,
) -> Corpus:
    """Text to evaluate on: the validation or test split of `path`, else all of it; a stream's start."""
    source = open_held_out(path, options := ReadOptions(**reading))
    choice, template = _choose(tokenizer, chat_template, options)
    if isinstance(choice, int):
        raise ValueError(f"evaluation needs the model's own tokenizer, not a new {tokenizer}")
    if (form := _form([source], template)) != "text":
        whole = _RecordReader(Cache(cache_dir), form, choice, train_on).corpus(source, None, 0, seq_len)
        return dataclasses.replace(whole, _train=whole._validation, _validation=whole._train)

    def plan(_: Path) -> Plan:
        pieces = take_chars(source, _STREAM_HELD_OUT_CHARS) if options.streaming else source
        return ((piece, True) for piece in _progress(pieces, "Tokenizing")), ()

    folder, ready, identity = _tokenized(Cache(cache_dir), [source], choice, "held out", plan)
    sequences = _packed(folder / "validation.bin", ready, seq_len, source.label)
    return Corpus(ready.vocab_size, ready.eos_token_id, identity, seq_len, sequences[:0], sequences, ready)


def train_tokenizer(texts: Sequence[dict[str, Any]], spec: str, cache_dir: StrPath | None) -> Path:
    """The folder of one "bpe:SIZE" for several corpora, each given by the arguments of `load_corpus`."""
    cache, size, plans, keys = Cache(cache_dir), choose_tokenizer(spec), [], []
    assert isinstance(size, int)
    for arguments in texts:
        options = ReadOptions(
            **{field.name: arguments[field.name] for field in dataclasses.fields(ReadOptions)}
        )
        train, *given = open_sources(arguments["path"], arguments["validation_path"], options)
        if _form([train], None) == "text":
            fraction = arguments["validation_fraction"]
            plans.append(_planner(train, given[0] if given else None, fraction))
            keys.append([[source.key(cache) for source in (train, *given)], fraction, repr(options)])

    def build(folder: Path) -> None:
        samples = (take_chars(plan(folder)[1], _BPE_CHARS // len(plans)) for plan in plans)
        pieces = itertools.chain.from_iterable(samples)
        BpeTokenizer.train((piece.text for piece in pieces), size, options.markers).save(folder)

    if len(plans) < len(texts):
        raise ValueError(_NEEDS_TOKENIZER)
    return cache.entry("tokenizers", [keys, size], build)[0]


def _choose(
    tokenizer: StrPath, template: StrPath | None, options: ReadOptions
) -> tuple[Tokenizer | int, Any]:
    """The tokenizer, and the chat template that it now has."""
    choice = choose_tokenizer(os.fspath(tokenizer), options.markers)
    chosen = read_chat_template(os.fspath(template)) if template else getattr(choice, "chat_template", None)
    if not isinstance(choice, int):
        choice.chat_template = chosen
    return choice, chosen


def _form(sources: list[Source], template: Any) -> str:
    forms = [source.form(bool(template)) for source in sources]
    if len(set(forms)) > 1:
        raise ValueError(f"{sources[0].label} holds {forms[0]}, but {sources[1].label} holds {forms[1]}")
    if forms[0] != "text" and sources[0].options.streaming:
        raise ValueError(f"{sources[0].label} holds {forms[0]}, and only text is streamed; unset streaming")
    return forms[0]


class _RecordReader:
    """Makes a corpus of what is not plain text: "chats", a column of "ids", or "arrays" of them."""

    def __init__(
        self, cache: Cache, form: str, choice: Tokenizer | int, train_on: str, vocab_size: int | None = None
    ) -> None:
        if isinstance(choice, int):
            raise ValueError(_NEEDS_TOKENIZER)
        if train_on not in ("assistant", "all"):
            raise ValueError(f"train_on must be assistant or all, got {train_on!r}")
        self.cache, self.form, self.choice, self.train_on = cache, form, choice, train_on
        self.tokenizer: Tokenizer | None = choice
        self.vocab_size, self.end, self.identity = choice.vocab_size, choice.eos_token_id, choice.identity
        if vocab_size is not None and form != "chats":  # No id is then known to end a document.
            self.tokenizer, self.vocab_size, self.end, self.identity = (
                None,
                vocab_size,
                -1,
                f"ids:{vocab_size}",
            )
        self.template = Template(choice) if form == "chats" else None

    def corpus(
        self,
        train: Source,
        given: Source | None,
        fraction: float | None,
        seq_len: int,
        most: int | None = None,
    ) -> Corpus:
        sources = [train, given] if given else [train]
        if self.template or (self.form == "ids" and has_masks(train)):
            content, seq_len, *splits = self._whole(sources, fraction, seq_len, most)
        else:
            content, *splits = self._joined(sources, fraction, seq_len)
        identity = {"data": fingerprint(content, fraction), "tokenizer": self.identity}
        end_of_turn = self.template.end_of_turn if self.template else None
        if self.template and end_of_turn is None:
            logger.warning(
                "no special token ends a turn in this chat template, so generation cannot stop at one"
            )
        rows, held_out = splits
        return Corpus(
            self.vocab_size, self.end, identity, seq_len, rows, held_out, self.tokenizer, None, end_of_turn
        )

    def _whole(self, sources: list[Source], fraction: float | None, seq_len: int, most: int | None) -> Any:
        column, rules = sources[0].options.text_column, []
        if self.template:
            encode, rules = (
                chat_encoder(self.template, column, self.train_on),
                [self.choice.chat_template, self.train_on],
            )
            key = [cache_key(self.choice), self.template.loaded.special_tokens_map, rules]
        else:
            encode, key = functools.partial(encode_ids, column, self.vocab_size), [self.vocab_size]
        dtype = "<u2" if self.vocab_size <= 1 << 16 else "<u4"
        loaded = [load_examples(self.cache, source, self.form, encode, key, dtype) for source in sources]
        train, validation = loaded[0], loaded[-1]
        if most is not None:
            seq_len = length_for(np.concatenate([each.lengths for each in loaded]), seq_len, most)
        chosen = train.fitting(seq_len)
        if validation is train:
            held = hold_out(train, chosen, fraction)
            held_out = chosen[held]
        else:
            held, held_out = np.isin(train.digests[chosen], validation.digests), validation.fitting(seq_len)
        if held.all():
            raise ValueError(
                f"the validation set has all of {sources[0].label}, which leaves nothing to train on"
            )
        rows = Packed(train, chosen[~held], seq_len, max(self.end, 0))
        filled = 100 * rows.tokens / (len(rows) * seq_len)
        summary = "%s: %d records fill %.1f%% of %d sequences of %d tokens, and %d are held out"
        logger.info(summary, sources[0].label, len(rows.chosen), filled, len(rows), seq_len, len(held_out))
        content = [[each.content for each in loaded], rules]
        return content, seq_len, rows, Packed(validation, held_out, seq_len, max(self.end, 0))

    def _joined(self, sources: list[Source], fraction: float | None, seq_len: int) -> Any:
        opener = open_arrays if self.form == "arrays" else functools.partial(open_column, end=self.end)
        opened = [opener(self.cache, source, self.vocab_size) for source in sources]
        spans: list[list[Span]] = [each for each, _ in opened]
        if len(spans) == 1:  # Each file gives up the same share of its end.
            total = max(1, sum(span.length for span in spans[0]))
            kept = total - held_out_size(total, fraction)
            pairs = [span.split(span.length * kept // total) for span in spans[0]]
            spans = [[pair[0] for pair in pairs], [pair[1] for pair in pairs]]
        train, held_out = (Joined(each, seq_len) for each in spans)
        _require_sequence(int(train.starts[-1]), "train", seq_len, sources[0].label)
        if fraction != 0:
            _require_sequence(
                int(held_out.starts[-1]), "validation", seq_len, sources[-1].label, _MORE_HELD_OUT
            )
        return [content for _, content in opened], train, held_out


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
    folder, built = earlier or cache.entry("tokens", [*key, *reading, options.markers, options.strict], build)
    skipped, where = built.get("skipped", "an uncounted number of"), " at its start" if streaming else ""
    if skipped:
        logger.warning("%s: skipped %s null or blank records%s", label, skipped, where)

    data = content = built["content"]
    if streaming:  # A broken line far into a stream gets mended, and the run must then go on.
        seen = [keys, reading, options.markers]
        data = fingerprint(cache.remember("openings", seen, lambda: list(map(opening, sources))), content)
        if not options.markers:  # Runs begun on format 2 know their files by their first sizes too.
            data = cache.remember("streams", [data, label], lambda: fingerprint(keys, content))
    ready = BpeTokenizer.load(folder, options.markers) if isinstance(choice, int) else choice
    return folder, ready, {"data": data, "tokenizer": ready.identity}


def _planner(train: Source, validation: Source | None, fraction: float | None) -> Callable[[Path], Plan]:
    plan = _plan_stream if train.options.streaming else _plan_tokens
    return functools.partial(plan, train, validation, fraction)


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
    _require_sequence(len(tokens), file.stem, seq_len, label, advice)
    return pack(tokens, seq_len)


def _require_sequence(tokens: int, split: str, seq_len: int, label: str, advice: str = "") -> None:
    if tokens <= seq_len:
        raise ValueError(
            f"{label} is too short: its {split} split has {tokens} tokens, and one sequence takes "
            f"{seq_len + 1}; add text or lower seq_len{advice}"
        )
