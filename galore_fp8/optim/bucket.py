"""Parameters that step together, in a few launches; and the simplest such bucket, plain AdamW."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Generic, TypeVar

import torch
from torch import Tensor

from galore_fp8.kernels.update.adam import adamw_update
from galore_fp8.kernels.update.moments import Moments
from galore_fp8.ops.weight import Weight
from galore_fp8.optim.options import Group
from galore_fp8.optim.rules.rule import Step, Storage, Team


@dataclass(eq=False)
class Slot:
    """A weight, with its `index` in the optimizer (which seeds it) and its `position` in its bucket."""

    weight: Weight
    index: int
    position: int
    steps: int = 0

    @property
    def param(self) -> Tensor:
        return self.weight.param

    @property
    def gradient(self) -> Tensor | None:
        """What the next step would apply to this weight, or None if it would pass it over."""
        return self.param.grad


S = TypeVar("S", bound=Slot)


class Bucket(ABC, Generic[S]):
    """Parameters of one group, dtype and device. Moments are allocated when they are first needed."""

    def __init__(self, group: Group, slots: list[S]) -> None:
        self.group = group
        self.slots = slots
        self.team: Team | None = None
        self.dtype, self.device = slots[0].param.dtype, slots[0].param.device
        self.streams = torch.tensor([slot.index for slot in slots], dtype=torch.int32, device=self.device)

    @property
    def storage(self) -> Storage:
        choices: dict[str, Storage] = {"fp32": torch.float32, "bf16": torch.bfloat16, "8bit": "8bit"}
        # The square of an ordinary gradient underflows in fp16.
        return choices.get(
            self.group["moments"], torch.float32 if self.dtype == torch.float16 else self.dtype
        )

    @abstractmethod
    def tensors(self, slot: S) -> dict[str, Tensor]:
        """Live views of one parameter's state."""

    @abstractmethod
    def reset(self, slot: S, steps: int, started: bool) -> None:
        """Make `tensors(slot)` ready to take a saved state, or with `started` false start afresh."""

    @abstractmethod
    def footprint(self) -> Counter[str]:
        """The bytes of its "gradients", "moments" and "bases", once it has stepped."""

    def _runs(self, gain: Tensor | None, longest: int) -> Iterator[tuple[slice, Step]]:
        """Neighbours that have gradients and have taken equally many steps: as a rule, the whole bucket."""
        counts = [None if slot.gradient is None else slot.steps + 1 for slot in self.slots]
        start = 0
        for stop in range(1, len(counts) + 1):
            count = counts[start]
            if stop == len(counts) or counts[stop] != count or stop - start == longest:
                if count is not None:
                    streams, shard = self.streams[start:stop], self.slots[start].weight.shard
                    yield slice(start, stop), Step(self.group, count, gain, streams, shard, self.team)
                start = stop


def size_of(tensors: dict[str, Tensor]) -> int:
    return sum(tensor.nbytes for tensor in tensors.values())


class PlainBucket(Bucket[Slot]):
    """AdamW in one pass, for parameters of any shapes."""

    def __init__(self, group: Group, weights: dict[int, Weight]) -> None:
        super().__init__(group, [Slot(weight, index, i) for i, (index, weight) in enumerate(weights.items())])
        self.moments: dict[Slot, Moments] = {}

    def step(self, gain: Tensor | None) -> None:
        for span, step in self._runs(gain, len(self.slots)):
            slots = self.slots[span]
            adamw_update(
                [slot.param for slot in slots],
                [grad for slot in slots if (grad := slot.gradient) is not None],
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

    def footprint(self) -> Counter[str]:
        params = [slot.param for slot in self.slots]
        moments = (size_of(Moments.zeros(param.shape, self.storage, "meta").tensors()) for param in params)
        return Counter(gradients=sum(param.nbytes for param in params), moments=sum(moments))

    def _moments_of(self, slot: Slot) -> Moments:
        if slot not in self.moments:
            self.moments[slot] = Moments.zeros(tuple(slot.param.shape), self.storage, self.device)
        return self.moments[slot]
