"""FP8 for a model that is left as it is: a torch function mode that reroutes `F.linear`."""

import inspect
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Self

import torch
import torch.nn.functional as F
import torch.utils.checkpoint
from torch import Tensor
from torch.overrides import TorchFunctionMode

from galore_fp8.ops import linear

_open_modes = 0


class fp8_mode(TorchFunctionMode):
    """Inside `with fp8_mode() as mode:`, every `F.linear` goes through `fp8_linear`.

    Args:
        skip: Weights to leave unquantized, such as `[model.lm_head.weight]`.

    Attributes:
        rerouted: How many calls ran in FP8.
        skipped: How many were left because of `skip`.
    """

    def __init__(self, skip: Iterable[Tensor] = ()) -> None:
        super().__init__()
        self._skip = [skip] if isinstance(skip, Tensor) else list(skip)
        if not all(isinstance(weight, Tensor) for weight in self._skip):
            raise ValueError("fp8_mode's skip takes weights, such as [model.lm_head.weight]")
        self.rerouted = self.skipped = 0

    def __enter__(self) -> Self:
        global _open_modes
        _open_modes += 1
        self._outer_checkpoints = _open_checkpoints()
        super().__enter__()
        return self

    def __exit__(self, *exception: Any) -> None:
        global _open_modes
        _open_modes -= 1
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


def in_fp8_mode() -> bool:
    return _open_modes > 0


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
