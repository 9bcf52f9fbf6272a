"""What an update rule is given, and what it provides."""

import abc
import hashlib
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, Protocol

import torch
from torch import Tensor

from galore_fp8.kernels.rounding import Seeds
from galore_fp8.kernels.stacks import assign_unless_skipped
from galore_fp8.kernels.update.normalize import Scaled
from galore_fp8.ops.weight import Shard
from galore_fp8.optim.options import Group

# Newton-Schulz's rounds, in runs that each start from a fresh Gram matrix. A round maps a singular value s
# to s · p(s²), and is given as p's coefficients.
Runs = tuple[tuple[tuple[float, ...], ...], ...]
Storage = torch.dtype | Literal["8bit"]
Rotation = Callable[[Tensor, int], Tensor]


class StackShape(tuple[int, ...]):
    """[n, a, b], where a and b may be those of a rank's slices.

    Attributes:
        is_wide: b is the longer side of the whole matrices, and the one that FSDP cuts. Otherwise a is.
    """

    is_wide = False


class Team(Protocol):
    """Ranks that divide a stack's matrices among them."""

    size: int

    def sum(self, tensor: Tensor) -> Tensor:
        """Add a tensor up over the ranks, in place, and return it."""

    def divide(self, function: Callable[[Tensor], Tensor], stack: Tensor, *, summed: bool = False) -> Tensor:
        """`function(stack)`, which treats each matrix alone. With `summed`, of all ranks' stacks' sum."""


def derive_seed(*parts: int) -> int:
    """A 31-bit seed that depends on `parts` alone, so that replicas and resumed runs draw alike."""
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=4).digest(), "little") >> 1


@dataclass(frozen=True)
class Step:
    """Step number `count`, from 1, of some parameters of `group`.

    Attributes:
        gain: An fp32 device scalar that multiplies the gradients, or None for 1. If it is not finite the
            step must change nothing.
        streams: int32 [n], the parameters' positions in the optimizer.
        shard: How the first of them is cut, if it is. A rule's matrices are all cut alike.
        team: The ranks that take this step together, where dividing its work is worth the traffic.
        advanced: The gradient is in the momentum already, and the rule is given zeros.
    """

    group: Group
    count: int
    gain: Tensor | None
    streams: Tensor
    shard: Shard | None = None
    team: Team | None = None
    advanced: bool = False

    @property
    def rate(self) -> float:
        return float(self.group["lr"]) * self.group["scale"]

    @property
    def bias_correction(self) -> float:
        beta1, beta2 = self.group["betas"]
        return (
            math.sqrt(1 - beta2**self.count) / (1 - beta1**self.count) if self.group["correct_bias"] else 1.0
        )

    @property
    def decay(self) -> float:
        return float(self.group["lr"]) * self.group["weight_decay"]

    @property
    def seeds(self) -> Seeds | None:
        if not self.group["stochastic_rounding"]:
            return None
        return Seeds(derive_seed(self.group["seed"], self.count), self.streams)

    @property
    def join_norms(self) -> Callable[[Tensor], Tensor] | None:
        """What turns norms of this rank's shards into those of the wholes."""
        return None if self.shard is None else self.shard.norm


class Rule(abc.ABC):
    """The state and arithmetic of one rule, for a stack [n, a, b] of gradients. It never sees a basis.

    As it stands, the state is one `momentum`.
    """

    # How many elements `direction` may be given at once: fewer, the more temporaries it makes.
    chunk_elements = 2**25
    runs: Runs = ()  # if it orthogonalises

    def __init__(self, shape: StackShape, storage: Storage, device: torch.device) -> None:
        """Allocate the state, as zeros. One BF16 moment is as small as Adam's two in 8 bits."""
        dtype = storage if isinstance(storage, torch.dtype) else torch.bfloat16
        self.momentum = torch.zeros(shape, dtype=dtype, device=device)

    @staticmethod
    def workspace(rows: int, columns: int) -> int:
        """The bytes of `direction`'s temporaries for each matrix, for the estimate of memory."""
        return 0

    def tensors(self, index: int | slice) -> dict[str, Tensor]:
        """Live views of the state of one matrix, or of a run of experts."""
        return {"exp_avg": self.momentum[index]}

    def rate_factor(self, step: Step) -> float:
        """What multiplies the learning rate, for this step's direction."""
        return 1.0

    @abc.abstractmethod
    def direction(self, grad: Tensor, span: slice, step: Step) -> Tensor | Scaled | None:
        """Advance the matrices `span`, and overwrite `grad`, which may be strided, with the direction.

        Or return one with contiguous rows, which at full rank spares a pass. The caller may overwrite it.
        """

    def carry(self, index: int | slice, rotate: Rotation, gain: Tensor | None) -> None:
        """Move one matrix's state into a new basis. `rotate(x, p)` moves an fp32 moment of order p."""
        momentum = self.momentum[index]
        assign_unless_skipped(momentum, rotate(momentum.float(), 1), gain)
