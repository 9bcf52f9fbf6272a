"""A run's text: from the `data` settings to a corpus that every rank can read."""

import contextlib
import dataclasses
import functools
import shutil
import tempfile
from pathlib import Path

from galore_fp8.data import Corpus, load_corpus
from galore_fp8.models.hf import GENERATION_FILE, copy_original_files, open_pretrained
from galore_fp8.training.config import Config
from galore_fp8.training.parallel import World

# Each job of a multirun, and each rank, opens a pretrained model once.
open_once = functools.lru_cache(maxsize=1)(open_pretrained)


def load_on_all(config: Config, world: World) -> Corpus:
    with world.main_first():
        return load_data(config)


def load_data(config: Config) -> Corpus:
    options = dataclasses.asdict(config.data)
    del options["mask_documents"], options["columns"], options["encoding"], options["special_tokens"]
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
