"""A run's text: from the `data` settings to a corpus that every rank can read."""

import contextlib
import dataclasses
import functools
import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from galore_fp8.data import Corpus, load_corpus
from galore_fp8.data.stream import Bookmark, Stream, Window
from galore_fp8.models.hf import GENERATION_FILE, copy_original_files, open_pretrained
from galore_fp8.training.config import Config
from galore_fp8.training.parallel import World

T = TypeVar("T")

# Each job of a multirun, and each rank, opens a pretrained model once.
open_once = functools.lru_cache(maxsize=1)(open_pretrained)


def load_on_all(config: Config, world: World) -> Corpus:
    """Rank 0 alone opens and tokenizes a stream. Every rank must then ask its loader for the same steps."""
    if not config.data.streaming or world.size == 1 or str(config.data.path).startswith("random:"):
        with world.main_first():
            return load_data(config)

    portable = functools.partial(dataclasses.replace, stream=None, _tokenizer=None)
    corpus = _broadcast(world, lambda: load_data(config), portable)

    def open_stream(seed: int) -> Callable[[Bookmark], Window]:
        read: Any = corpus.stream and corpus.stream.open(seed)
        return lambda start: _broadcast(world, lambda: read(start))

    return dataclasses.replace(corpus, stream=Stream(config.train.seq_len, open_stream))


def _broadcast(world: World, make: Callable[[], T], for_others: Callable[[T], T] = lambda value: value) -> T:
    """What rank 0 makes, or its error. `from_main` alone would pad every rank's message to this size."""
    made: list[Any] = []
    world.from_main(lambda: made.append(make()))
    message: list[Any] = [for_others(made[0]) if made else None]
    dist.broadcast_object_list(message, src=0, group=world.setup.group, device=torch.device("cpu"))
    return (made or message)[0]


def load_data(config: Config) -> Corpus:
    options = dataclasses.asdict(config.data)
    del options["mask_documents"]
    if config.data.tokenizer is None:
        pretrained = config.model.pretrained
        options["tokenizer"] = "bytes" if pretrained is None else open_once(pretrained).folder
    return load_corpus(seq_len=config.train.seq_len, **options)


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
        if folder.exists():
            shutil.rmtree(folder)  # An abandoned attempt's files would be read along with these.
        new.rename(folder)
