"""What the training loop needs of a strategy. As it stands, this is the strategy of a lone process."""

import contextlib
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from galore_fp8 import ops
from galore_fp8.optim import GaLoreAdamW
from galore_fp8.training.parallel.wire import Wire
from galore_fp8.training.parallel.world import World

if TYPE_CHECKING:
    from galore_fp8.models import Llama

Initializer = Callable[[Any], None]


class Parallel:
    """Call `place`, build the optimizer on what it returns, then `connect`.

    Attributes:
        model: What runs forward.
        owned: The parameters that this rank updates, under the model's names.
        allows_graphs: Forward and backward may be captured in a CUDA graph.
    """

    model: "Llama"
    owned: nn.Module
    optimizer: GaLoreAdamW
    allows_graphs = True

    def __init__(self, world: World, reuse_weights: bool = True) -> None:
        self.world = world
        self._weight_scope: Callable[[], Any] = ops.reuse_weights if reuse_weights else contextlib.nullcontext
        self.wire = Wire(world.size)

    @property
    def bytes_sent(self) -> int:
        return self.wire.bytes_sent

    def place(self, model: "Llama", initialize: Initializer) -> nn.Module:
        """Move `model` from the meta device to this rank's, and return `owned`.

        `initialize(model)` gives values to the plain parameters that are not on the meta device.
        """
        self.model = self.owned = model.to_empty(device=self.world.device)
        initialize(model)
        return self.owned

    def connect(self, optimizer: GaLoreAdamW) -> None:
        self.optimizer = optimizer

    @contextlib.contextmanager
    def step(self) -> Iterator[None]:
        """Wraps a step's micro-batches. After it, the optimizer's gradients are means over the ranks."""
        with self._weight_scope():
            yield

    def last_micro_batch(self) -> None:
        """Say that the coming forward and backward complete the step's gradients."""

    @contextlib.contextmanager
    def evaluating(self) -> Iterator[None]:
        """Wraps forward passes with no backward. Every rank must run equally many."""
        with torch.no_grad(), self._weight_scope():
            yield
