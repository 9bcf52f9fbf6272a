"""Linear layers that go through their `Weight`, in FP8 or not.

In FP8, all three GEMMs of a layer run in E4M3. Activations and gradients have a scale for every 128 values
along the summed dimension, and weights one for each 128×128 block, so an outlier costs precision only in its
own block. The weights themselves stay in their dtype and are quantized on each call.
"""

import inspect
import math
import warnings
from collections.abc import Callable, Iterable, Sequence
from typing import Any, ClassVar, Self

import torch
import torch.nn.functional as F
import torch.utils.checkpoint
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from galore_fp8.ops.experts import grouped_linear
from galore_fp8.ops.linear import linear


def fp8_linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`F.linear` with blockwise FP8 GEMMs forward and backward. Returns the dtype of `x`, or autocast's."""
    return linear(x, weight, bias, fp8=True)


class Linear(nn.Linear):
    """`nn.Linear` that heeds its weight's subspace and shard.

    Attributes:
        compilable: False once it projects its gradient. A subspace changes between steps and is written in
            backward, which a compiled graph cannot follow.
    """

    fp8: ClassVar[bool] = False
    compilable = True

    def forward(self, input: Tensor) -> Tensor:
        leaves_graph = torch.compiler.is_compiling() and not self.compilable
        op = torch.compiler.disable(linear) if leaves_graph else linear
        return op(input, self.weight, self.bias, fp8=self.fp8)


class FP8Linear(Linear):
    """`nn.Linear` on `fp8_linear`, with the same arguments and `state_dict`."""

    fp8 = True


def is_standard_linear(module: nn.Module) -> bool:
    """Not a subclass with a forward of its own."""
    return type(module) in (nn.Linear, Linear, FP8Linear)


class GroupedFP8Linear(nn.Module):
    """The experts of a mixture-of-experts layer: `weight` is [groups, out_features, in_features]."""

    def __init__(
        self,
        groups: int,
        in_features: int,
        out_features: int,
        *,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        if min(groups, in_features, out_features) < 1:
            raise ValueError(f"sizes must be at least 1, not {groups=}, {in_features=}, {out_features=}")
        self.groups, self.in_features, self.out_features = groups, in_features, out_features
        self.weight = nn.Parameter(torch.empty(groups, out_features, in_features, device=device, dtype=dtype))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Each expert starts as an `nn.Linear` would."""
        bound = 1 / math.sqrt(self.in_features)
        nn.init.uniform_(self.weight, -bound, bound)

    def forward(self, x: Tensor, offsets: Tensor) -> Tensor:
        """Rows `offsets[g]:offsets[g+1]` of x [M, in_features] go through expert g. Others give zeros."""
        return grouped_linear(x, self.weight, offsets)

    def extra_repr(self) -> str:
        return f"groups={self.groups}, in_features={self.in_features}, out_features={self.out_features}"


class fp8_mode(TorchFunctionMode):
    """Inside `with fp8_mode() as mode:`, every `F.linear` goes through `fp8_linear`.

    Args:
        skip: Weights to leave unquantized, such as `[model.lm_head.weight]`.

    Attributes:
        rerouted: How many calls ran in FP8.
        skipped: How many were left because of `skip`.
    """

    open: ClassVar[int] = 0  # How many have been entered and not left.

    def __init__(self, skip: Iterable[Tensor] = ()) -> None:
        super().__init__()
        self._skip = [skip] if isinstance(skip, Tensor) else list(skip)
        if not all(isinstance(weight, Tensor) for weight in self._skip):
            raise ValueError("fp8_mode's skip takes weights, such as [model.lm_head.weight]")
        self.rerouted = self.skipped = 0

    def __enter__(self) -> Self:
        fp8_mode.open += 1
        self._outer_checkpoints = _open_checkpoints()
        super().__enter__()
        return self

    def __exit__(self, *exception: Any) -> None:
        fp8_mode.open -= 1
        super().__exit__(*exception)

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Any,
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        if func is not F.linear and func is not linear:
            if "grouped_mm" in getattr(func, "__name__", ""):
                warnings.warn(
                    "fp8_mode leaves experts unquantized, and cannot spare their router; use convert_to_fp8",
                    stacklevel=1,
                )
            return func(*args, **kwargs)
        x, weight, bias = _arguments(*args, **kwargs)
        if any(weight is other for other in self._skip):
            self.skipped += 1
            return func(*args, **kwargs)
        if _open_checkpoints() > self._outer_checkpoints:
            raise RuntimeError(
                "activation checkpointing would recompute this layer outside fp8_mode, without FP8: "
                "use convert_to_fp8, or enter fp8_mode inside the checkpointed function"
            )
        self.rerouted += 1
        return linear(x, weight, bias, fp8=True)


def _arguments(
    input: Tensor, weight: Tensor, bias: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor | None]:
    return input, weight, bias


def _open_checkpoints() -> int:
    """How many of the callers are torch's checkpointing, which has no public way to ask."""
    if torch.compiler.is_compiling():
        return 0  # a compiled graph recomputes what it traced
    count, frame = 0, inspect.currentframe()
    while frame is not None:
        count += frame.f_globals is vars(torch.utils.checkpoint)
        frame = frame.f_back
    return count
