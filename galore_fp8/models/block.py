"""One decoder layer of a Llama, twice over: in plain modules, and on the fused ops."""

import warnings

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from galore_fp8.kernels.layers.rope import Rotary, rotate
from galore_fp8.models.config import LlamaConfig
from galore_fp8.nn.linear import FP8Linear, is_standard_linear
from galore_fp8.ops.decoder import after_attention, before_attention
from galore_fp8.ops.precision import fp8_or_warn


class RMSNorm(nn.Module):
    def __init__(self, config: LlamaConfig) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(config.hidden_size))
        self.eps = config.rms_norm_eps

    def forward(self, x: Tensor) -> Tensor:
        return F.rms_norm(x, self.weight.shape, self.weight, self.eps)


class Attention(nn.Module):
    def __init__(self, config: LlamaConfig) -> None:
        super().__init__()
        self.head_size = config.head_size
        queries, keys = (n * config.head_size for n in (config.num_attention_heads, config.key_value_heads))
        self.q_proj = nn.Linear(config.hidden_size, queries, bias=False)
        self.k_proj = nn.Linear(config.hidden_size, keys, bias=False)
        self.v_proj = nn.Linear(config.hidden_size, keys, bias=False)
        self.o_proj = nn.Linear(queries, config.hidden_size, bias=False)

    def forward(self, x: Tensor, rotary: Rotary, mask: Tensor | None) -> Tensor:
        q, k = rotate(self.q_proj(x), rotary), rotate(self.k_proj(x), rotary)
        return self.o_proj(self.attend(q, k, self.v_proj(x), len(rotary.cos), mask))

    def attend(self, q: Tensor, k: Tensor, v: Tensor, length: int, mask: Tensor | None) -> Tensor:
        """Each is [sequences × length, heads × head_size], as the result is."""
        heads = [
            x.view(-1, length, x.shape[1] // self.head_size, self.head_size).transpose(1, 2)
            for x in (q, k, v)
        ]
        mixed = F.scaled_dot_product_attention(
            heads[0], heads[1], heads[2], mask, is_causal=mask is None, enable_gqa=q.shape != k.shape
        )
        return mixed.transpose(1, 2).reshape(q.shape)


class MLP(nn.Module):
    def __init__(self, config: LlamaConfig) -> None:
        super().__init__()
        self.gate_proj = nn.Linear(config.hidden_size, config.intermediate_size, bias=False)
        self.up_proj = nn.Linear(config.hidden_size, config.intermediate_size, bias=False)
        self.down_proj = nn.Linear(config.intermediate_size, config.hidden_size, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        return self.down_proj(F.silu(self.gate_proj(x)) * self.up_proj(x))


class DecoderLayer(nn.Module):
    def __init__(self, config: LlamaConfig) -> None:
        super().__init__()
        self.self_attn = Attention(config)
        self.mlp = MLP(config)
        self.input_layernorm = RMSNorm(config)
        self.post_attention_layernorm = RMSNorm(config)

    def forward(
        self, hidden: Tensor, pending: Tensor | None, rotary: Rotary, mask: Tensor | None, fused: bool
    ) -> tuple[Tensor, Tensor]:
        """The residual stream [tokens, width] comes and goes as `hidden + pending`: a norm does the add."""
        attention, mlp = self.self_attn, self.mlp
        linears = [*attention.children(), *mlp.children()]
        if not (fused and _can_fuse(linears)):
            hidden = hidden if pending is None else hidden + pending
            hidden = hidden + attention(self.input_layernorm(hidden), rotary, mask)
            return hidden, mlp(self.post_attention_layernorm(hidden))

        fp8 = isinstance(mlp.up_proj, FP8Linear) and fp8_or_warn(hidden.device)
        first_norm, second_norm = self.input_layernorm, self.post_attention_layernorm
        qkv = (attention.q_proj.weight, attention.k_proj.weight, attention.v_proj.weight)
        hidden, q, k, v = before_attention(
            hidden, pending, first_norm.weight, qkv, rotary, first_norm.eps, fp8
        )
        mixed = attention.attend(q, k, v, len(rotary.cos), mask)
        rest = (attention.o_proj.weight, mlp.gate_proj.weight, mlp.up_proj.weight, mlp.down_proj.weight)
        return after_attention(hidden, mixed, second_norm.weight, rest, second_norm.eps, fp8)


def _can_fuse(linears: list[nn.Module]) -> bool:
    """The fused ops read the weights alone, so they must not pass over a layer that does something else."""
    is_uniform = len({isinstance(layer, FP8Linear) for layer in linears}) == 1
    if is_uniform and all(map(is_standard_linear, linears)):
        return True
    warnings.warn("a decoder layer mixes kinds of linear layers, and runs unfused", stacklevel=1)
    return False
