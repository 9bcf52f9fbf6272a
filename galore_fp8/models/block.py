"""A decoder block and its parts. Each part is a plain module, and may also offer its fused op."""

import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.modules import module as torch_module

from galore_fp8.kernels.layers.rope import rotate
from galore_fp8.models.config import Architecture
from galore_fp8.models.mixture import Choices, Mixture, Router
from galore_fp8.models.positions import Positions
from galore_fp8.nn.experts import Experts
from galore_fp8.nn.linear import FP8Linear, Linear
from galore_fp8.ops.block import GatedMLP, NormAlone, NormedHeads, RotatedHeads, add_norm_and
from galore_fp8.ops.linear import Affine
from galore_fp8.ops.operands import compute_dtype, fp8_or_warn
from galore_fp8.ops.weight import Weight


class Embedding(nn.Embedding):
    def forward(self, input: Tensor) -> Tensor:
        return F.embedding(input, Weight.of(self.weight).value())


class RMSNorm(nn.Module):
    def __init__(self, config: Architecture, width: int | None = None) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(width or config.hidden_size))
        self.eps = config.rms_norm_eps

    def forward(self, x: Tensor) -> Tensor:
        return F.rms_norm(x.to(self.weight.dtype), self.weight.shape, self.weight, self.eps)


class Attention(nn.Module):
    """Its block sets the sliding `window`."""

    def __init__(self, config: Architecture, linear: type[Linear], qkv_bias: bool = False) -> None:
        super().__init__()
        self.head_size = config.head_size
        self.window: int | None = None
        queries, keys = (n * config.head_size for n in (config.num_attention_heads, config.key_value_heads))
        qkv_bias = qkv_bias or config.attention_bias
        self.q_proj = linear(config.hidden_size, queries, bias=qkv_bias)
        self.k_proj = linear(config.hidden_size, keys, bias=qkv_bias)
        self.v_proj = linear(config.hidden_size, keys, bias=qkv_bias)
        self.o_proj = linear(queries, config.hidden_size, bias=config.attention_bias)

    def forward(self, x: Tensor, positions: Positions) -> Tensor:
        q, k = (rotate(each, positions.rotary) for each in self.queries_and_keys(x))
        v = self.v_proj(x)
        return self.o_proj(self.attend(q.to(v.dtype), k.to(v.dtype), v, positions))

    def queries_and_keys(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Before RoPE."""
        return self.q_proj(x), self.k_proj(x)

    def fused_heads(self, positions: Positions, fp8: bool, dtype: torch.dtype) -> RotatedHeads:
        return RotatedHeads([Affine(x.weight, x.bias) for x in self.gemms()[0]], positions.rotary, fp8, dtype)

    def gemms(self) -> list[list[Linear]]:
        return [[self.q_proj, self.k_proj, self.v_proj], [self.o_proj]]

    def attend(self, q: Tensor, k: Tensor, v: Tensor, positions: Positions) -> Tensor:
        """Each is [tokens, heads × head_size], as the result is."""
        q, k, v = (x.unflatten(1, (-1, self.head_size)) for x in (q, k, v))
        return positions.documents.attend(q, k, v, self.window).flatten(1)


class NormedAttention(Attention):
    """With QK norm: each head of the queries and of the keys is normalized before RoPE."""

    def __init__(self, config: Architecture, linear: type[Linear]) -> None:
        super().__init__(config, linear)
        self.q_norm, self.k_norm = RMSNorm(config, self.head_size), RMSNorm(config, self.head_size)

    def queries_and_keys(self, x: Tensor) -> tuple[Tensor, Tensor]:
        q, k = (each.unflatten(1, (-1, self.head_size)) for each in super().queries_and_keys(x))
        return self.q_norm(q).flatten(1), self.k_norm(k).flatten(1)

    def fused_heads(self, positions: Positions, fp8: bool, dtype: torch.dtype) -> RotatedHeads:
        layers = [Affine(x.weight, x.bias) for x in self.gemms()[0]]
        norms = [(norm.weight, norm.eps) for norm in (self.q_norm, self.k_norm)]
        return NormedHeads(layers, norms, positions.rotary, fp8, dtype)


class SwiGLU(nn.Module):
    def __init__(self, config: Architecture, linear: type[Linear]) -> None:
        super().__init__()
        self.gate_proj = linear(config.hidden_size, config.intermediate_size, bias=config.mlp_bias)
        self.up_proj = linear(config.hidden_size, config.intermediate_size, bias=config.mlp_bias)
        self.down_proj = linear(config.intermediate_size, config.hidden_size, bias=config.mlp_bias)

    def forward(self, x: Tensor) -> Tensor:
        return self.down_proj(F.silu(self.gate_proj(x)) * self.up_proj(x))

    def gemms(self) -> list[list[Linear]]:
        return [[self.gate_proj, self.up_proj], [self.down_proj]]


@dataclass(frozen=True)
class Family:
    """An architecture, as a choice of parts. Each is built from the config and the class of its linears.

    Attributes:
        architecture: Its class in transformers.
        fixed: Settings that transformers has for it and we lack, each with the value at which the two agree.
        options: Those of the config's `OPTIONS` that it has.
    """

    architecture: str
    fixed: Mapping[str, Any]
    attention: Callable[[Architecture, type[Linear]], Attention] = Attention
    mlp: Callable[[Architecture, type[Linear]], nn.Module] = SwiGLU
    options: tuple[str, ...] = ()


class Block(nn.Module):
    def __init__(
        self, config: Architecture, family: Family, linear: type[Linear], window: int | None
    ) -> None:
        super().__init__()
        self.self_attn = family.attention(config, linear)
        self.self_attn.window = window
        self.mlp = family.mlp(config, linear)
        self.input_layernorm = RMSNorm(config)
        self.post_attention_layernorm = RMSNorm(config)

    def forward(
        self,
        hidden: Tensor,
        pending: Tensor | None,
        positions: Positions,
        fused: bool,
        choices: Choices | None = None,
    ) -> tuple[Tensor, ...]:
        """The residual stream [tokens, width] comes and goes as `hidden + pending`: a norm does the add."""
        mlp = partial(self.mlp, choices=choices) if isinstance(self.mlp, Mixture) else self.mlp
        attention, first_norm, second_norm = (
            self.self_attn,
            self.input_layernorm,
            self.post_attention_layernorm,
        )
        if fused and (obstacle := self.obstacle_to_fusing()):
            warnings.warn(f"a decoder block runs unfused, since {obstacle}", stacklevel=1)
            fused = False
        if not fused:
            hidden = hidden if pending is None else hidden + pending
            hidden = hidden + attention(first_norm(hidden), positions)
            return hidden, mlp(second_norm(hidden))

        out, *layers = (Affine(x.weight, x.bias) for gemm in self.gemms()[1:] for x in gemm)
        fp8, dtype = attention.o_proj.fp8 and fp8_or_warn(hidden.device), compute_dtype(hidden)
        heads = attention.fused_heads(positions, fp8, dtype)
        hidden, queries, keys, values = add_norm_and(
            heads, hidden, pending, first_norm.weight, first_norm.eps
        )
        mixed = attention.attend(queries, keys, values, positions)
        part = GatedMLP(layers[0], layers[1], layers[2], fp8, dtype) if layers else NormAlone(fp8, dtype)
        hidden, result = add_norm_and(
            part, hidden, mixed, second_norm.weight, second_norm.eps, projection=out
        )
        return hidden, result if layers else mlp(result)

    def gemms(self) -> list[list[Linear]]:
        """Its linear layers, in the sets that the fused ops run as one GEMM."""
        if isinstance(self.mlp, SwiGLU):
            return self.self_attn.gemms() + self.mlp.gemms()
        if isinstance(self.mlp, Mixture):
            return self.self_attn.gemms()
        return [[layer] for layer in self.modules() if isinstance(layer, Linear)]

    def obstacle_to_fusing(self) -> str | None:
        _, *parts = self.modules()
        if len({type(part) for part in parts if isinstance(part, nn.Linear)}) > 1:
            return "it mixes kinds of linear layers"
        return obstacle_to_skipping(parts)


_FUSABLE = (
    Linear,
    FP8Linear,
    Embedding,
    RMSNorm,
    Attention,
    NormedAttention,
    SwiGLU,
    Mixture,
    Router,
    Experts,
)


def obstacle_to_skipping(modules: list[nn.Module]) -> str | None:
    """The fused ops read parameters and call no module, so they must not pass over one that does more."""
    if torch_module._has_any_global_hook():
        return "every module has a hook"
    for module in modules:
        kind = type(module)
        if kind not in _FUSABLE or "forward" in vars(module):
            return f"{kind.__name__} has no fused op"
        if (
            module._forward_hooks
            or module._forward_pre_hooks
            or module._backward_hooks
            or module._backward_pre_hooks
        ):
            return f"a {kind.__name__} has a hook"
    return None
