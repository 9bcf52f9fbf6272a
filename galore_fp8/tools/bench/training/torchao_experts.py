"""transformers' experts on torchao's rowwise FP8 grouped GEMM, whose groups must be multiples of 16 rows."""

import importlib
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

_NAME = "torchao_rowwise"
_MULTIPLE = 16


def register() -> str:
    """Returns the `experts_implementation` to ask transformers for."""
    from transformers.integrations.moe import ExpertsInterface

    scaled = importlib.import_module("torchao.prototype.moe_training")._to_fp8_rowwise_then_scaled_grouped_mm

    def product(rows: Tensor, weight: Tensor, ends: Tensor) -> Tensor:
        return scaled(rows, weight.mT, ends, pad_token_groups_for_grouped_mm=False)

    def forward(module: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        return mix(module, hidden_states, top_k_index, top_k_weights, product)

    ExpertsInterface.register(_NAME, forward)
    return _NAME


def mix(module: Any, x: Tensor, chosen: Tensor, weights: Tensor, product: Any) -> Tensor:
    """`product(rows, weight, ends)` is the grouped GEMM. No group is empty, and the last takes the slack."""
    experts, choices = len(module.down_proj), chosen.numel()
    height = (choices // _MULTIPLE + experts) * _MULTIPLE
    owners, order = chosen.flatten().sort()
    bounds = torch.searchsorted(owners, torch.arange(experts + 1, device=x.device))
    starts = F.pad(((bounds.diff() // _MULTIPLE + 1) * _MULTIPLE).cumsum(0), (1, 0))
    rows = (starts - bounds)[owners] + torch.arange(choices, device=x.device)
    sources = order.new_full((height,), choices).scatter(0, rows, order)
    places = torch.empty_like(rows).scatter(0, order, rows).view(chosen.shape)
    ends = F.pad(starts[1:-1], (0, 1), value=height).int()

    gate, up = product(_Gather.apply(x, sources // chosen.shape[1], places), module.gate_up_proj, ends).chunk(
        2, 1
    )
    results = product(F.silu(gate) * up, module.down_proj, ends)
    own = _Gather.apply(results, places.flatten(), sources[:, None]).unflatten(0, chosen.shape)
    return (own * weights[..., None]).sum(1).to(x.dtype)


class _Gather(torch.autograd.Function):
    """The rows `wanted` of x, with zeros past its end. Told where each goes, backward needs no atomics."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, wanted: Tensor, places: Tensor) -> Tensor:
        ctx.save_for_backward(places)
        return _rows(x, wanted)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return _rows(grad, *ctx.saved_tensors).sum(1), None, None


def _rows(x: Tensor, wanted: Tensor) -> Tensor:
    return torch.where(wanted[..., None] < len(x), x[wanted.clamp(max=len(x) - 1)], 0)
