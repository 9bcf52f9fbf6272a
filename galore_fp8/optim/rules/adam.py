"""Adam: in a subspace, it is GaLore as published."""

import torch
from torch import Tensor

from galore_fp8.kernels import stacks
from galore_fp8.kernels.update.adam import adam_direction
from galore_fp8.kernels.update.moments import Moments, load_moments, store_moments
from galore_fp8.kernels.update.normalize import Scaled
from galore_fp8.optim.rules.rule import Rotation, Rule, StackShape, Step, Storage


class Adam(Rule):
    def __init__(self, shape: StackShape, storage: Storage, device: torch.device) -> None:
        self.moments = Moments.zeros(shape, storage, device)

    def tensors(self, index: int | slice) -> dict[str, Tensor]:
        return self.moments[index].tensors()

    def rate_factor(self, step: Step) -> float:
        return step.bias_correction

    def direction(self, grad: Tensor, span: slice, step: Step) -> Scaled:
        betas, eps = step.group["betas"], step.group["eps"]
        with stacks.contiguous([grad]) as (dense,):
            adam_direction(
                dense, self.moments[span], dense, betas=betas, eps=eps, gain=step.gain, seeds=step.seeds
            )
        return Scaled(grad)

    def carry(self, index: int | slice, rotate: Rotation, gain: Tensor | None) -> None:
        moments = self.moments[index]
        mean, square = load_moments(moments)
        mean = rotate(mean, 1)  # The old one goes before the second's temporaries come.
        store_moments(moments, mean, rotate(square, 2), gain)


RULE = Adam
