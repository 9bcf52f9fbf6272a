"""From a step's number to its sequences, and from those to the `Batch` of a forward pass.

The seed fixes one endless order of sequences. Step s takes the next `batch_size` of them from s × batch_size
on, and each rank a consecutive share of those. Nothing else has a say, so any number of ranks agree.
"""

import abc
import functools
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from galore_fp8.kernels.layers.cross_entropy import IGNORED

STATE_VERSION = 2
_ROUNDS = 6
_ORDER_BLOCK = 1 << 12
# The bits of a token's mark: the loss counts it, it is the first of a document, it only fills the sequence.
COUNTED, STARTS, PADDING = 1, 2, 4


class Rows(Protocol):
    """Sequences that are read by an array of indices, as those of an array are."""

    def __len__(self) -> int: ...

    def __getitem__(self, rows: np.ndarray, /) -> np.ndarray: ...


def map_array(path: Path, dtype: str) -> np.ndarray:
    return np.memmap(path, dtype, "r") if path.stat().st_size else np.empty(0, dtype)


def pack(tokens: np.ndarray, seq_len: int) -> np.ndarray:
    """A view [n, seq_len + 1] of tokens[T]. Each row starts on the last one's final target."""
    if len(tokens) <= seq_len:
        return np.empty((0, seq_len + 1), tokens.dtype)
    return np.lib.stride_tricks.sliding_window_view(tokens, seq_len + 1)[::seq_len]


class Loader(abc.ABC):
    def __init__(self, batch_size: int, seed: int) -> None:
        if batch_size < 1:
            raise ValueError(f"batch_size must be positive, got {batch_size}")
        self.batch_size, self.seed = batch_size, seed

    def batch(self, step: int, rank: int = 0, world_size: int = 1) -> Tensor:
        """This rank's share of a step (from 0): int64 [batch_size // world_size, seq_len + 1], on the CPU.

        With chats it is [batch_size // world_size, 2, seq_len + 1]: tokens and their marks. See `Batch.of`.
        """
        if step < 0 or not 0 <= rank < world_size:
            raise ValueError(f"there is no step {step} for rank {rank} of {world_size}")
        if self.batch_size % world_size:
            raise ValueError(f"{world_size} ranks cannot share a batch of {self.batch_size} sequences")
        share = self.batch_size // world_size
        rows = self._rows(step * self.batch_size, rank * share, (rank + 1) * share)
        return torch.from_numpy(rows.astype(np.int64))

    def at(self, position: int) -> np.ndarray:
        """One sequence of the endless order."""
        return self._sequences(position, 1)

    def state_dict(self) -> dict[str, Any]:
        """What lets a new loader reach the coming steps quickly. It never changes what they hold."""
        return {"version": STATE_VERSION}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state.get("version") not in (1, STATE_VERSION):
            raise ValueError(f"the loader's state has version {state.get('version')}, not {STATE_VERSION}")

    def _rows(self, first: int, start: int, stop: int) -> np.ndarray:
        """Rows `start` to `stop` of the batch that begins with sequence `first`."""
        parts = []
        while start < stop:
            parts.append(self._sequences(first + start, stop - start))
            start += len(parts[-1])
        return np.concatenate(parts)

    @abc.abstractmethod
    def _sequences(self, position: int, count: int) -> np.ndarray:
        """From 1 to `count` sequences of the endless order, starting at `position`."""


class MappedLoader(Loader):
    """Every sequence once an epoch, in a new order each epoch."""

    def __init__(self, sequences: Rows, batch_size: int, seed: int) -> None:
        super().__init__(batch_size, seed)
        self.sequences = sequences

    def _sequences(self, position: int, count: int) -> np.ndarray:
        epoch, index = divmod(position, len(self.sequences))
        block, offset = divmod(index, _ORDER_BLOCK)
        return self.sequences[_order(len(self.sequences), self.seed, epoch, block)[offset : offset + count]]


@functools.lru_cache(maxsize=8)
def _order(size: int, seed: int, epoch: int, block: int) -> np.ndarray:
    """Part of an epoch's order. A block costs little more to compute than a batch, and serves many."""
    start = block * _ORDER_BLOCK
    return permute(np.arange(start, min(start + _ORDER_BLOCK, size)), size, seed, epoch)


def permute(positions: np.ndarray, size: int, *seeds: int) -> np.ndarray:
    """The entries at `positions` of the permutation of range(size) that `seeds` select.

    Each round is a bijection on the integers below the next power of two. An entry that lands past `size` is
    sent through again until it lands inside (cycle walking), which keeps the whole a bijection.
    """
    bits = max((size - 1).bit_length(), 4)
    mask, shift = (1 << bits) - 1, bits // 2
    keys = np.random.SeedSequence([seed % (1 << 64) for seed in seeds]).generate_state(2 * _ROUNDS, np.uint64)
    values = positions.astype(np.uint64)
    pending = np.arange(len(values))
    while len(pending):
        walked = values[pending]
        for factor, offset in keys.reshape(_ROUNDS, 2):
            walked = (walked * (factor | 1) + offset) & mask
            walked ^= walked >> shift
        values[pending] = walked
        pending = pending[walked >= size]
    return values.astype(np.int64)


class Batch(NamedTuple):
    """Sequences of tokens, and which of them count.

    Attributes:
        inputs: int64 [sequences, length].
        targets: Likewise: each token's successor, or `IGNORED` where the loss does not count it.
        offsets: int32: where each document starts in the flattened inputs, then where the last one ends.
            A token attends only within its document. With None, each sequence is one.
    """

    inputs: Tensor
    targets: Tensor
    offsets: Tensor | None = None

    @staticmethod
    def of(tokens: Tensor, end_of_document: int | None = None) -> "Batch":
        """From tokens [sequences, length + 1]. An `end_of_document` token belongs to the one that it ends.

        Or from [sequences, 2, length + 1], as chats come: tokens, and marks that say all the rest.
        """
        if tokens.ndim == 3:
            ids, marks = tokens.unbind(1)
            starts = marks[:, :-1].flatten().bitwise_and(STARTS).nonzero()[:, 0]
            targets = ids[:, 1:].masked_fill(marks[:, 1:] & COUNTED == 0, IGNORED)
            return Batch(
                ids[:, :-1].contiguous(), targets, F.pad(starts, (0, 1), value=targets.numel()).int()
            )
        inputs, targets = tokens[:, :-1].contiguous(), tokens[:, 1:].contiguous()
        if end_of_document is None:
            return Batch(inputs, targets)
        ends = inputs == end_of_document
        ends[:, -1] = True
        return Batch(inputs, targets, F.pad(ends.flatten().nonzero()[:, 0] + 1, (1, 0)).int())

    @property
    def counted(self) -> int:
        """How many tokens the loss counts."""
        return int((self.targets != IGNORED).sum())

    def to(self, device: torch.device) -> "Batch":
        """Without waiting for the device. torch reuses a pinned block only once its copy has finished."""

        def send(part: Tensor) -> Tensor:
            return (part.pin_memory() if device.type == "cuda" else part).to(device, non_blocking=True)

        offsets = None if self.offsets is None else send(self.offsets)
        return Batch(send(self.inputs), send(self.targets), offsets)

    def padded(self, entries: int) -> "Batch":
        """With empty documents added until there are so many offsets: a CUDA graph needs fixed shapes."""
        if self.offsets is None:
            return self
        padding = (0, entries - len(self.offsets))
        return self._replace(offsets=F.pad(self.offsets, padding, value=self.inputs.numel()))

    def tensors(self) -> Sequence[Tensor]:
        return [part for part in self if part is not None]


def with_marks(tokens: np.ndarray, end_of_document: int | None) -> np.ndarray:
    """Sequences of text [n, length + 1] as [n, 2, length + 1]. They give the same `Batch`."""
    marks = np.full(tokens.shape, COUNTED)
    marks[:, 0] = STARTS
    marks[:, 1:] |= STARTS * (tokens[:, :-1] == end_of_document)
    return np.stack([tokens.astype(np.int64), marks], 1)


def spell_out(sequence: np.ndarray, end_of_document: int | None) -> dict[str, list[int]]:
    """A batch of one sequence as transformers would take it: each label lies under its own id."""
    ids, marks = (sequence if sequence.ndim == 3 else with_marks(sequence, end_of_document))[0]
    real = marks & PADDING == 0
    offsets = [*np.flatnonzero(real & (marks & STARTS > 0)).tolist(), int(real.sum())]
    labels, length = np.where(marks & COUNTED, ids, IGNORED), len(ids) - int(not real[-1])
    return {"input_ids": ids[:length].tolist(), "labels": labels[:length].tolist(), "offsets": offsets}
