"""What an update rule provides."""

from collections.abc import Callable
from typing import Literal, Protocol

import torch
from torch import Tensor

from galore_fp8.optim.step import Step

Storage = torch.dtype | Literal["8bit"]


class Rule(Protocol):
    """The state and the arithmetic of one rule, for a stack [n, a, b] of low-rank gradients."""

    # How many elements `direction` may be given at once: fewer, the more temporaries it makes.
    chunk_elements: int

    def __init__(self, shape: tuple[int, ...], storage: Storage, device: torch.device) -> None:
        """Allocate the state, as zeros."""

    def tensors(self, index: int) -> dict[str, Tensor]:
        """Live views of the state of one matrix."""

    def rate_factor(self, step: Step) -> float:
        """What multiplies the learning rate, for this step's direction."""

    def direction(self, grad: Tensor, span: slice, step: Step) -> None:
        """Advance the matrices `span`, and overwrite `grad`, which may be strided, with the direction."""

    def carry(self, index: int, rotate: Callable[[Tensor, int], Tensor], gain: Tensor | None) -> None:
        """Move one matrix's state into a new basis. `rotate(x, p)` moves an fp32 moment of order p."""
