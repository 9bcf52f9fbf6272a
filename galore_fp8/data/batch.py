"""What one forward pass takes."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from galore_fp8.kernels.layers.cross_entropy import IGNORED

# The bits of a token's mark: the loss counts it, it is the first of a document, it only fills the sequence.
COUNTED, STARTS, PADDING = 1, 2, 4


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
