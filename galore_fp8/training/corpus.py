"""A run's text: from the `data` settings to a corpus that every rank can read."""

import contextlib
import dataclasses
import functools
import shutil
from pathlib import Path

from galore_fp8.data import Corpus, load_corpus
from galore_fp8.models.hf import GENERATION_FILE, open_pretrained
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
    corpus.save_tokenizer(folder)
    settings = folder / GENERATION_FILE
    settings.unlink(missing_ok=True)  # an abandoned attempt's
    if config.uses_pretrained_tokenizer:
        with contextlib.suppress(FileNotFoundError):
            shutil.copyfile(open_once(config.model.pretrained).folder / GENERATION_FILE, settings)
