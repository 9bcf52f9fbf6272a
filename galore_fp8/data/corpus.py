"""`Corpus`: tokenized text in sequences, for training and for validation."""

import dataclasses
import functools
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from galore_fp8.data.examples import Packed
from galore_fp8.data.loader import Loader, MappedLoader, Rows
from galore_fp8.data.sources import StrPath
from galore_fp8.data.stream import Stream, StreamLoader
from galore_fp8.data.tokens import Tokenizer

logger = logging.getLogger(__name__)


class Part(NamedTuple):
    """One source of a mix."""

    name: str
    weight: float
    corpus: "Corpus"


@dataclasses.dataclass(eq=False)
class Corpus:
    """Tokenized text, packed into sequences of seq_len + 1 tokens: inputs [:-1] and targets [1:]."""

    vocab_size: int
    eos_token_id: int
    identity: dict[str, str]  # fingerprints of the "data" and the "tokenizer", the same on any machine
    seq_len: int
    _train: Rows = dataclasses.field(repr=False)
    _validation: Rows = dataclasses.field(repr=False)
    _tokenizer: Tokenizer | None = dataclasses.field(repr=False)
    stream: Stream | None = None  # in place of `_train`
    end_of_turn: int | None = None  # the token with which the assistant of a chat stops

    @property
    def parts(self) -> Sequence[Part]:
        """The sources, with weights that add up to 1. Only those of a mix have names."""
        return [Part("", 1.0, self)]

    @property
    def whole(self) -> bool:
        """Whether sequences hold whole documents, as of chats, and so come with marks."""
        return isinstance(self._train, Packed)

    @property
    def fill(self) -> float:
        """The share of the training sequences' positions that are not padding."""
        rows = self._train
        return rows.tokens / (len(rows) * self.seq_len) if isinstance(rows, Packed) and len(rows) else 1.0

    def totals(self, held_out: bool = False) -> dict[str, int]:
        """Of one split: its sequences, its tokens, those that count, and any whole documents."""
        rows = self._validation if held_out else self._train
        if not isinstance(rows, Packed):
            return {"sequences": len(rows), **dict.fromkeys(("tokens", "counted"), len(rows) * self.seq_len)}
        return {
            "sequences": len(rows),
            "tokens": rows.tokens,
            "counted": rows.counted(),
            "documents": len(rows.chosen),
        }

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
