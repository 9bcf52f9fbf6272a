"""FP8 linear layers, and the conversion of a model to them.

All three GEMMs of a layer run in E4M3. Activations and gradients have a scale for every 128 values along
the summed dimension, and weights one for each 128×128 block, so an outlier costs precision only in its
own block. The weights themselves stay in their dtype and are quantized on each call.
"""

import math
from collections.abc import Iterable

import torch
from torch import Tensor, nn

from galore_fp8.ops import linear
from galore_fp8.ops.conversion import change_class
from galore_fp8.ops.grouped_linear import grouped_linear


def fp8_linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`F.linear` with blockwise FP8 GEMMs forward and backward. Returns the dtype of `x`, or autocast's."""
    return linear(x, weight, bias, fp8=True)


class FP8Linear(nn.Linear):
    """`nn.Linear` on `fp8_linear`, with the same arguments and `state_dict`."""

    honours_subspace = True

    def forward(self, input: Tensor) -> Tensor:
        return fp8_linear(input, self.weight, self.bias)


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


def convert_to_fp8(model: nn.Module, skip: Iterable[str] | str = ("lm_head",)) -> nn.Module:
    """Turn the model's `nn.Linear` layers into `FP8Linear`, in place, and return it.

    Parameter objects, hooks and the `state_dict` stay as they are. Other subclasses of `nn.Linear` have
    their own forward, and are left alone.

    Args:
        skip: Modules to leave, with all inside them. Each is one or more whole parts of a dotted name:
            `"lm_head"`, `"layers.0"`, `"mlp.down_proj"`.
    """
    patterns = [skip] if isinstance(skip, str) else list(skip)
    named = list(model.named_modules(remove_duplicate=False))
    layers = {module for _, module in named if is_standard_linear(module)}
    if not layers:
        raise ValueError(f"{type(model).__name__} has no nn.Linear layer to convert")
    skipped = set()
    for pattern in patterns:
        matches = {module for name, module in named if f".{pattern}." in f".{name}."}
        inside = {inner for module in matches for inner in module.modules()}
        if not matches and pattern != "lm_head":
            raise ValueError(f"skip names {pattern!r}, which is no module of {type(model).__name__}")
        skipped |= inside
    if layers <= skipped:
        raise ValueError(f"{type(model).__name__} has no nn.Linear layer to convert outside {patterns}")
    for layer in layers - skipped:
        change_class(layer, FP8Linear)
    return model


def is_standard_linear(module: nn.Module) -> bool:
    """An `nn.Linear`, or one of this package's own stand-ins for it."""
    return type(module) is nn.Linear or "honours_subspace" in vars(type(module))
