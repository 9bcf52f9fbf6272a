"""Parameters that step together, in a few launches; and the simplest such bucket, plain AdamW."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Generic, TypeVar

import torch
from torch import Tensor

from galore_fp8.kernels.update.adam import adamw_update
from galore_fp8.kernels.update.moments import Moments
from galore_fp8.optim.options import Group
from galore_fp8.optim.rules.rule import Storage
from galore_fp8.optim.shards import shard_of
from galore_fp8.optim.step import Step


@dataclass(eq=False)
class Slot:
    """A parameter, with its `index` in the optimizer (which seeds it) and its `position` in its bucket."""

    param: Tensor
    index: int
    position: int
    steps: int = 0


S = TypeVar("S", bound=Slot)


class Bucket(ABC, Generic[S]):
    """Parameters of one group, dtype and device. Moments are allocated when they are first needed."""

    def __init__(self, group: Group, slots: list[S]) -> None:
        self.group = group
        self.slots = slots
        self.dtype, self.device = slots[0].param.dtype, slots[0].param.device
        self.streams = torch.tensor([slot.index for slot in slots], dtype=torch.int32, device=self.device)

    @property
    def storage(self) -> Storage:
        choices: dict[str, Storage] = {"fp32": torch.float32, "bf16": torch.bfloat16, "8bit": "8bit"}
        # The square of an ordinary gradient underflows in fp16.
        return choices.get(
            self.group["moments"], torch.float32 if self.dtype == torch.float16 else self.dtype
        )

    def gradient(self, slot: S) -> Tensor | None:
        """What the next step would apply to this parameter, or None if it would pass it over."""
        return slot.param.grad

    @abstractmethod
    def tensors(self, slot: S) -> dict[str, Tensor]:
        """Live views of one parameter's state."""

    @abstractmethod
    def reset(self, slot: S, steps: int, started: bool) -> None:
        """Make `tensors(slot)` ready to take a saved state, or with `started` false start afresh."""

    def _runs(self, gain: Tensor | None, longest: int) -> Iterator[tuple[slice, Step]]:
        """Neighbours that have gradients and have taken equally many steps: as a rule, the whole bucket."""
        counts = [None if self.gradient(slot) is None else slot.steps + 1 for slot in self.slots]
        start = 0
        for stop in range(1, len(counts) + 1):
            count = counts[start]
            if stop == len(counts) or counts[stop] != count or stop - start == longest:
                if count is not None:
                    shard = shard_of(self.slots[start].param)
                    yield slice(start, stop), Step(self.group, count, gain, self.streams[start:stop], shard)
                start = stop


class PlainBucket(Bucket[Slot]):
    def __init__(self, group: Group, params: dict[int, Tensor]) -> None:
        super().__init__(group, [Slot(param, index, i) for i, (index, param) in enumerate(params.items())])
        self.moments: dict[Slot, Moments] = {}

    def step(self, gain: Tensor | None) -> None:
        for span, step in self._runs(gain, len(self.slots)):
            slots = self.slots[span]
            adamw_update(
                [slot.param for slot in slots],
                [grad for slot in slots if (grad := slot.param.grad) is not None],
                [self._moments_of(slot) for slot in slots],
                step_size=step.rate * step.bias_correction,
                decay=step.decay,
                betas=self.group["betas"],
                eps=self.group["eps"],
                gain=gain,
                seeds=step.seeds,
            )
            for slot in slots:
                slot.steps += 1

    def tensors(self, slot: Slot) -> dict[str, Tensor]:
        return self.moments[slot].tensors() if slot.steps else {}

    def reset(self, slot: Slot, steps: int, started: bool) -> None:
        slot.steps = steps
        if steps:
            self._moments_of(slot)
        else:
            self.moments.pop(slot, None)

    def _moments_of(self, slot: Slot) -> Moments:
        if slot not in self.moments:
            self.moments[slot] = Moments.zeros(tuple(slot.param.shape), self.storage, self.device)
        return self.moments[slot]
