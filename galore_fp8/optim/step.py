"""The numbers that one step of one parameter group comes to."""

import hashlib
import math
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from galore_fp8.kernels.rounding import Seeds
from galore_fp8.optim.shards import Shard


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
        shard: How the first of them is cut, if it is. A low-rank bucket's are all cut alike.
    """

    group: dict[str, Any]
    count: int
    gain: Tensor | None
    streams: Tensor
    shard: Shard | None = None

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
