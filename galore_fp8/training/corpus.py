"""A run's text: from the `data` settings to a corpus that every rank can read."""

import contextlib
import dataclasses
import functools
import json
import math
import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from galore_fp8.data import Corpus, load_corpus
from galore_fp8.data.corpus import Part
from galore_fp8.data.load import train_tokenizer
from galore_fp8.data.mix import mix
from galore_fp8.data.stream import Bookmark, Stream, Window
from galore_fp8.models.hf import GENERATION_FILE, copy_original_files, open_pretrained
from galore_fp8.training.config import Config, DataConfig, TrainConfig
from galore_fp8.training.parallel import World

T = TypeVar("T")
Arguments = dict[str, Any]  # of `load_corpus`

# For fine-tuning, as measured on chats: at the default rate a second epoch learns the answers by heart,
# but a style takes some steps.
_FEWEST_STEPS, _MOST_EPOCHS = 24, 3
_MICRO_BATCH_TOKENS = 8192
_STEPS_AN_EPOCH = 16  # where there is so little data that larger batches would leave fewer

# Each job of a multirun, and each rank, opens a pretrained model once.
open_once = functools.lru_cache(maxsize=1)(open_pretrained)


def load_on_all(config: Config, world: World, resumed: bool = False) -> Corpus:
    """Rank 0 alone opens and tokenizes a stream. Every rank must then ask its loader for the same steps."""
    if world.size == 1 or not any(source.streaming for source in config.data.sources()):
        with world.main_first():
            return load_data(config, resumed)
    tokenizer = world.from_main(lambda: _tokenizer(config))
    return _load(config, resumed, tokenizer, functools.partial(_load_shared, world))


def load_data(config: Config, resumed: bool = False) -> Corpus:
    """Unless the run is `resumed`, chats choose a `train.seq_len` that the user has not."""
    return _load(config, resumed, _tokenizer(config), lambda arguments: load_corpus(**arguments))


def fit_to_data(config: Config, corpus: Corpus, world_size: int, resumed: bool = False) -> Config:
    """With the settings that follow from the data filled in. `train.epochs` becomes `train.steps`."""
    train, sequences = config.train, corpus.train_sequences
    if corpus.whole and not resumed and _is_open(config, "seq_len"):
        train = dataclasses.replace(train, seq_len=corpus.seq_len)
    if corpus.whole and not resumed and _is_open(config, "micro_batch_size"):
        few = sequences // (_STEPS_AN_EPOCH * world_size) if sequences else math.inf
        size = 1 << int(
            math.log2(max(1, min(train.micro_batch_size, _MICRO_BATCH_TOKENS / train.seq_len, few)))
        )
        train = dataclasses.replace(
            train, micro_batch_size=math.gcd(size, (train.batch_size or 0) // world_size)
        )
    chats_alone = all(part.corpus.whole for part in corpus.parts)
    open_length = not resumed and _is_open(config, "steps")
    if train.epochs or (open_length and chats_alone):
        train = dataclasses.replace(train, steps=_steps(train, sequences, world_size), epochs=None)
    elif open_length and config.model.pretrained is not None and sequences is not None:
        train = dataclasses.replace(train, steps=min(train.steps, _steps(train, sequences, world_size)))
    data = dataclasses.replace(config.data, mask_documents=config.data.mask_documents or corpus.whole)
    return dataclasses.replace(config, train=train, data=data).given_by(config.given())


def _steps(train: TrainConfig, sequences: int | None, world_size: int) -> int:
    """Those of `train.epochs`, or else of a fine-tune."""
    if sequences is None:
        raise ValueError("a stream's length is not known, so it has no train.epochs; give train.steps")
    epoch = sequences / train.sequences(world_size)
    epochs = train.epochs or min(max(1, _FEWEST_STEPS / epoch), _MOST_EPOCHS)
    return max(1, math.ceil(round(epochs * epoch, 9)))


def _is_open(config: Config, name: str) -> bool:
    """Whether neither the user nor a preset has set this key of `train`."""
    unchanged = getattr(config.train, name) == getattr(TrainConfig(), name)
    return unchanged and f"train.{name}" not in config.given().keys


def _tokenizer(config: Config) -> str | Path:
    data, pretrained = config.data, config.model.pretrained
    if data.tokenizer is None:
        return "bytes" if pretrained is None else open_once(pretrained).folder
    if data.mix and data.tokenizer.partition(":")[0] == "bpe":
        return train_tokenizer(list(map(dataclasses.asdict, data.sources())), data.tokenizer, data.cache_dir)
    return data.tokenizer


def _load(
    config: Config, resumed: bool, tokenizer: str | Path, load: Callable[[Arguments], Corpus]
) -> Corpus:
    model, sources = config.model, config.data.sources()
    shared: Arguments = {"seq_len": config.train.seq_len, "tokenizer": tokenizer}
    if config.data.tokenizer is None and model.pretrained is None:
        shared["vocab_size"] = model.vocab_size

    def load_source(source: DataConfig, **changes: Any) -> Corpus:
        arguments = dataclasses.asdict(source) | shared | changes
        del arguments["mask_documents"], arguments["mix"]
        return load(arguments)

    most = None
    if not resumed and _is_open(config, "seq_len"):
        own = model.pretrained is None or "model.max_position_embeddings" in config.given().keys
        most = (model if own else open_once(model.pretrained).config).max_position_embeddings
    corpora = [load_source(source, max_seq_len=most) for source in sources]
    if config.data.mix is None:
        return corpora[0]
    seq_len = max(corpus.seq_len for corpus in corpora)
    parts = zip(_source_names(sources), config.data.mix, sources, corpora, strict=True)
    return mix(
        [
            Part(
                name,
                entry.weight,
                corpus if corpus.seq_len == seq_len else load_source(source, seq_len=seq_len),
            )
            for name, entry, source, corpus in parts
        ]
    )


def _source_names(sources: list[DataConfig]) -> list[str]:
    """The shortest ends of their paths that tell them apart, else their numbers too."""
    paths = [source.path if isinstance(source.path, str) else (source.path or [""])[0] for source in sources]
    parts = [
        (*Path(path).parts, *filter(None, [source.name])) for path, source in zip(paths, sources, strict=True)
    ]
    for depth in range(1, max(map(len, parts)) + 1):
        if len(set(names := ["-".join(each[-depth:]) for each in parts])) == len(names):
            return names
    return [f"{number}-{Path(path).name}" for number, path in enumerate(paths)]


def _load_shared(world: World, arguments: Arguments) -> Corpus:
    if not arguments["streaming"] or str(arguments["path"]).startswith("random:"):
        with world.main_first():
            return load_corpus(**arguments)

    portable = functools.partial(dataclasses.replace, stream=None, _tokenizer=None)
    corpus = _broadcast(world, lambda: load_corpus(**arguments), portable)

    def open_stream(seed: int) -> Callable[[Bookmark], Window]:
        read: Any = corpus.stream and corpus.stream.open(seed)
        return lambda start: _broadcast(world, lambda: read(start))

    return dataclasses.replace(corpus, stream=Stream(corpus.seq_len, open_stream))


def _broadcast(world: World, make: Callable[[], T], for_others: Callable[[T], T] = lambda value: value) -> T:
    """What rank 0 makes, or its error. `from_main` alone would pad every rank's message to this size."""
    made: list[Any] = []
    world.from_main(lambda: made.append(make()))
    message: list[Any] = [for_others(made[0]) if made else None]
    dist.broadcast_object_list(message, src=0, group=world.setup.group, device=torch.device("cpu"))
    return (made or message)[0]


def save_tokenizer(config: Config, corpus: Corpus, folder: Path) -> None:
    """A pretrained model's stop tokens and sampling settings go with its own tokenizer."""
    with tempfile.TemporaryDirectory(prefix=f".{folder.name}.", dir=folder.parent) as scratch:
        new = Path(scratch, folder.name)
        corpus.save_tokenizer(new)
        source = config.data.tokenizer or config.model.pretrained or "bytes"
        if source.partition(":")[0] not in ("bytes", "bpe") and corpus.tokenizer is not None:
            copy_original_files(corpus.tokenizer, new)
        if config.uses_pretrained_tokenizer:
            original = open_once(config.model.pretrained).folder
            with contextlib.suppress(FileNotFoundError):
                shutil.copyfile(original / GENERATION_FILE, new / GENERATION_FILE)
        if corpus.end_of_turn is not None:
            _stop_at(corpus, new / GENERATION_FILE)
        if folder.exists():
            shutil.rmtree(folder)  # An abandoned attempt's files would be read along with these.
        new.rename(folder)


def _stop_at(corpus: Corpus, file: Path) -> None:
    """A base model knows nothing of the token with which it now learns to end its turn."""
    settings = json.loads(file.read_bytes()) if file.exists() else {}
    known = settings.get("eos_token_id", corpus.eos_token_id)
    stops = known if isinstance(known, list) else [corpus.eos_token_id if known is None else known]
    if corpus.end_of_turn not in stops:
        file.write_text(json.dumps(settings | {"eos_token_id": [corpus.end_of_turn, *stops]}, indent=1))
