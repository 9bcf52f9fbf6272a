"""A decoder block and its parts. Each part is a plain module, and may also offer its fused op."""

import math
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.modules import module as torch_module

from galore_fp8.kernels.layers.rope import Rotary, rotate
from galore_fp8.models.config import ROPE_SCALING_KEYS, Architecture
from galore_fp8.nn.linear import FP8Linear, Linear
from galore_fp8.ops.block import GatedMLP, RotatedHeads, add_norm_and
from galore_fp8.ops.linear import Affine
from galore_fp8.ops.operands import compute_dtype, fp8_or_warn


class Positions(NamedTuple):
    """Where a batch's tokens stand: their angles, and with documents which of them see which."""

    rotary: Rotary
    mask: Tensor | None

    @staticmethod
    def of(tokens: Tensor, offsets: Tensor | None, config: Architecture, dtype: torch.dtype) -> "Positions":
        """For activations of `dtype`. Beside BF16 the table is fp16: as small, and finer from −1 to 1."""
        device, size, mask = tokens.device, config.head_size, None
        frequencies = 1.0 / config.rope_theta ** (torch.arange(0, size, 2, device=device).float() / size)
        if config.rope_scaling is not None:
            # Llama 3 slows the long waves by `factor`, keeps the short ones, and blends those between.
            factor, low, high, context = (config.rope_scaling[key] for key in ROPE_SCALING_KEYS)
            kept = ((context * frequencies / (2 * math.pi) - low) / (high - low)).clamp(0, 1)
            frequencies = torch.lerp(frequencies / factor, frequencies, kept)
        angles = torch.arange(tokens.shape[1], dtype=torch.float32, device=device)[:, None] * frequencies
        table_dtype = torch.float16 if dtype == torch.bfloat16 else dtype
        if offsets is not None:
            places = torch.arange(tokens.numel(), device=device).view_as(tokens)
            documents = torch.bucketize(places, offsets, right=True)
            mask = (documents[:, None, :, None] == documents[:, None, None]).tril()
        return Positions(Rotary(angles.cos().to(table_dtype), angles.sin().to(table_dtype)), mask)


class RMSNorm(nn.Module):
    def __init__(self, config: Architecture) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(config.hidden_size))
        self.eps = config.rms_norm_eps

    def forward(self, x: Tensor) -> Tensor:
        return F.rms_norm(x, self.weight.shape, self.weight, self.eps)


class Attention(nn.Module):
    def __init__(self, config: Architecture, linear: type[Linear]) -> None:
        super().__init__()
        self.head_size = config.head_size
        queries, keys = (n * config.head_size for n in (config.num_attention_heads, config.key_value_heads))
        self.q_proj = linear(config.hidden_size, queries, bias=False)
        self.k_proj = linear(config.hidden_size, keys, bias=False)
        self.v_proj = linear(config.hidden_size, keys, bias=False)
        self.o_proj = linear(queries, config.hidden_size, bias=False)

    def forward(self, x: Tensor, positions: Positions) -> Tensor:
        q, k = rotate(self.q_proj(x), positions.rotary), rotate(self.k_proj(x), positions.rotary)
        return self.o_proj(self.attend(q, k, self.v_proj(x), positions))

    def gemms(self) -> list[list[Linear]]:
        return [[self.q_proj, self.k_proj, self.v_proj], [self.o_proj]]

    def attend(self, q: Tensor, k: Tensor, v: Tensor, positions: Positions) -> Tensor:
        """Each is [sequences × length, heads × head_size], as the result is."""
        length, mask = len(positions.rotary.cos), positions.mask
        heads = [
            x.view(-1, length, x.shape[1] // self.head_size, self.head_size).transpose(1, 2)
            for x in (q, k, v)
        ]
        mixed = F.scaled_dot_product_attention(
            heads[0], heads[1], heads[2], mask, is_causal=mask is None, enable_gqa=q.shape != k.shape
        )
        return mixed.transpose(1, 2).reshape(q.shape)


class SwiGLU(nn.Module):
    def __init__(self, config: Architecture, linear: type[Linear]) -> None:
        super().__init__()
        self.gate_proj = linear(config.hidden_size, config.intermediate_size, bias=False)
        self.up_proj = linear(config.hidden_size, config.intermediate_size, bias=False)
        self.down_proj = linear(config.intermediate_size, config.hidden_size, bias=False)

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
    """

    architecture: str
    fixed: Mapping[str, Any]
    attention: Callable[[Architecture, type[Linear]], Attention] = Attention
    mlp: Callable[[Architecture, type[Linear]], nn.Module] = SwiGLU


class Block(nn.Module):
    def __init__(self, config: Architecture, family: Family, linear: type[Linear]) -> None:
        super().__init__()
        self.self_attn = family.attention(config, linear)
        self.mlp = family.mlp(config, linear)
        self.input_layernorm = RMSNorm(config)
        self.post_attention_layernorm = RMSNorm(config)

    def forward(
        self, hidden: Tensor, pending: Tensor | None, positions: Positions, fused: bool
    ) -> tuple[Tensor, ...]:
        """The residual stream [tokens, width] comes and goes as `hidden + pending`: a norm does the add."""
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
            return hidden, self.mlp(second_norm(hidden))

        q, k, v, out, gate, up, down = (Affine(x.weight, x.bias) for gemm in self.gemms() for x in gemm)
        fp8, dtype = attention.o_proj.fp8 and fp8_or_warn(hidden.device), compute_dtype(hidden)
        heads = RotatedHeads([q, k, v], positions.rotary, fp8, dtype)
        hidden, queries, keys, values = add_norm_and(
            heads, hidden, pending, first_norm.weight, first_norm.eps
        )
        mixed = attention.attend(queries, keys, values, positions)
        mlp = GatedMLP(gate, up, down, fp8, dtype)
        return add_norm_and(mlp, hidden, mixed, second_norm.weight, second_norm.eps, projection=out)

    def gemms(self) -> list[list[Linear]]:
        """Its linear layers, in the sets that the fused ops run as one GEMM."""
        if isinstance(self.mlp, SwiGLU):
            return self.self_attn.gemms() + self.mlp.gemms()
        return [[layer] for layer in self.modules() if isinstance(layer, Linear)]

    def obstacle_to_fusing(self) -> str | None:
        _, *parts = self.modules()
        if len({type(part) for part in parts if isinstance(part, nn.Linear)}) > 1:
            return "it mixes kinds of linear layers"
        return obstacle_to_skipping(parts)


def obstacle_to_skipping(modules: list[nn.Module]) -> str | None:
    """The fused ops read parameters and call no module, so they must not pass over one that does more."""
    if torch_module._has_any_global_hook():
        return "every module has a hook"
    for module in modules:
        kind = type(module)
        if kind not in (Linear, FP8Linear, RMSNorm, Attention, SwiGLU) or "forward" in vars(module):
            return f"{kind.__name__} has no fused op"
        if (
            module._forward_hooks
            or module._forward_pre_hooks
            or module._backward_hooks
            or module._backward_pre_hooks
        ):
            return f"a {kind.__name__} has a hook"
    return None
