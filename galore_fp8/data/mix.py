"""Several corpora as one. Which source a sequence comes from depends only on its place in the order."""

import dataclasses
import math
from collections.abc import Sequence
from fractions import Fraction
from typing import Any

import numpy as np
import torch

from galore_fp8.data.cache import fingerprint
from galore_fp8.data.corpus import Corpus, Part
from galore_fp8.data.loader import Loader, with_marks


@dataclasses.dataclass(eq=False)
class Mix(Corpus):
    members: Sequence[Part] = ()

    @property
    def parts(self) -> Sequence[Part]:
        return self.members

    @property
    def train_sequences(self) -> int | None:
        """As many as the sources hold together; None if one is a stream."""
        counts = [part.corpus.train_sequences for part in self.parts]
        return None if None in counts else sum(filter(None, counts))

    def train_loader(self, batch_size: int, seed: int = 0) -> Loader:
        return MixLoader(self, batch_size, seed)

    def validation(self, max_sequences: int | None = None) -> torch.Tensor:
        raise ValueError("each source of a mix has its own held-out text; take it from `parts`")


def mix(parts: Sequence[Part]) -> Mix:
    """Of corpora with the same tokenizer and `seq_len`. Their weights are their shares of the tokens."""
    total = sum(part.weight for part in parts)
    parts = [part._replace(weight=part.weight / total) for part in parts]
    first = max((part.corpus for part in parts), key=lambda corpus: (corpus.whole, bool(corpus._tokenizer)))
    for name, _, corpus in parts:
        if (corpus.identity["tokenizer"], corpus.seq_len) != (first.identity["tokenizer"], first.seq_len):
            raise ValueError(
                f"{name} has another tokenizer or length than the mix's others; set data.tokenizer"
            )
    data = fingerprint([(part.corpus.identity["data"], round(part.weight, 12)) for part in parts])
    shared = {field.name: getattr(first, field.name) for field in dataclasses.fields(Corpus)}
    shared.update(identity=first.identity | {"data": data}, stream=None)
    return Mix(**shared, members=parts)


class MixLoader(Loader):
    """The sources take turns, each in its own endless order, so any stretch has their shares."""

    def __init__(self, corpus: Mix, batch_size: int, seed: int) -> None:
        super().__init__(batch_size, seed)
        self.corpus = corpus
        self.loaders = [part.corpus.train_loader(1, seed) for part in corpus.parts]
        weights = [
            Fraction(max(part.weight / part.corpus.fill, 2**-30)).limit_denominator(1 << 30)
            for part in corpus.parts
        ]
        self.shares = [weight / sum(weights[index:]) for index, weight in enumerate(weights)]

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"sources": [loader.state_dict() for loader in self.loaders]}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        for loader, saved in zip(self.loaders, state["sources"], strict=True):
            loader.load_state_dict(saved)

    def _rows(self, first: int, start: int, stop: int) -> np.ndarray:
        if self.corpus.train_sequences is None:  # Every rank must fetch a stream's windows.
            return super()._rows(first, 0, self.batch_size)[start:stop]
        return super()._rows(first, start, stop)

    def _sequences(self, position: int, count: int) -> np.ndarray:
        # Each source takes its share of the places that the earlier ones left. The last one's is 1.
        for loader, share in zip(self.loaders, self.shares, strict=True):  # noqa: B007
            taken = math.ceil(position * share)
            if math.ceil((position + 1) * share) > taken:
                break
            position -= taken
        row = loader.at(taken)
        return with_marks(row, self.corpus.eos_token_id) if self.corpus.whole and row.ndim == 2 else row
