"""What a check is given, and what it hands back."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from galore_fp8.kernels.fp8.forms import Form, Forms
from galore_fp8.kernels.fp8.quantized import dequantize
from galore_fp8.models import Architecture

# Bounds on any one element's error, as a share of the largest element. A wrong tile is off by about a half.
E4M3_ERROR = 2**-4
BF16_ERROR = 2**-7
FP8_SUM_ERROR = 2**-9  # the FP8 tensor cores add with fewer bits than fp32 has
FP32_ERROR = 2**-13  # TF32 would exceed it

# Enough on a GPU to choose the tiles that training will, which are then compiled already.
GPU_TOKENS, CPU_TOKENS = 4096, 160


class Inputs:
    """The sizes of a model's layers, and seeded inputs that leave torch's own generators alone."""

    def __init__(self, model: Architecture, fp8: bool, device: torch.device, most_tokens: int) -> None:
        self.model, self.fp8, self.device = model, fp8, device
        self.width, self.inner = model.hidden_size, model.moe_intermediate_size or model.intermediate_size
        self.tokens = min(most_tokens, GPU_TOKENS if device.type == "cuda" else CPU_TOKENS)
        self.rank = max(1, min(self.width, self.inner) // 4)
        self.forms = Form.ROWS | Form.COLUMNS if fp8 else Form.PLAIN
        self.forms_error = E4M3_ERROR if fp8 else BF16_ERROR
        self._generator = torch.Generator(device).manual_seed(0)

    def normal(self, *shape: int, dtype: torch.dtype = torch.bfloat16) -> Tensor:
        return torch.randn(shape, generator=self._generator, device=self.device, dtype=dtype)

    def integers(self, values: Sequence[int]) -> Tensor:
        return torch.tensor(values, dtype=torch.int32, device=self.device)


@dataclass(frozen=True, eq=False)
class Probe:
    """One kernel's first run.

    Attributes:
        call: Runs it again, for timing. On a GPU that is inside a CUDA graph.
        results: Pairs of what it gave and what plain fp32 arithmetic gives.
    """

    sizes: Sequence[int]
    call: Callable[[], object]
    results: Sequence[tuple[Tensor, Tensor]]
    tolerance: float

    def error(self) -> float:
        """NaN if any result holds one."""
        errors = [(actual.float() - exact).abs().max() / exact.abs().max() for actual, exact in self.results]
        return torch.stack(errors).max().item()


def each_form(forms: Forms, expected: Tensor) -> list[tuple[Tensor, Tensor]]:
    results = [] if forms.plain is None else [(forms.plain, expected)]
    if forms.rows is not None:
        results.append((dequantize(forms.rows), expected))
    if forms.columns is not None:
        results.append((dequantize(forms.columns), expected.mT))
    return results
