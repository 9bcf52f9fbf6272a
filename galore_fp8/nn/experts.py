"""Stacks of experts on our grouped GEMMs: our own, and transformers' through its registry."""

import copy
import functools
import re
from typing import Any

import torch
from torch import Tensor, nn

from galore_fp8.ops.mixture import mix_experts
from galore_fp8.ops.operands import check_fp8_dtypes, compute_dtype

_IMPLEMENTATIONS = {True: "galore_fp8", False: "galore_fp8_unquantized"}
# What transformers notes on a class of experts, as it is for Qwen3-MoE, Mixtral and OLMoE.
_LAYOUT = {"has_gate": True, "is_concatenated": True, "is_transposed": False, "has_bias": False}
# One expert's matrix as transformers saves it: in Qwen3-MoE's and OLMoE's names, or Mixtral's.
_SAVED = re.compile(r"(.*experts)\.(\d+)\.(?:(gate_proj|w1)|(up_proj|w3)|down_proj|w2)\.weight")


class Experts(nn.Module):
    """Ours, with the parameters and the arguments of transformers'."""

    def __init__(self, width: int, experts: int, inner: int, fp8: bool) -> None:
        super().__init__()
        self.fp8 = fp8
        self.gate_up_proj = nn.Parameter(torch.empty(experts, 2 * inner, width))
        self.down_proj = nn.Parameter(torch.empty(experts, width, inner))

    def forward(self, x: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
        return mix_experts(x, chosen, weights, self.gate_up_proj, self.down_proj, fp8=self.fp8, in_place=True)


def is_standard_experts(module: nn.Module) -> bool:
    """Whether it is `down(silu(gate) · up)` for each expert, with nothing else."""
    if type(module) is Experts:
        return True
    if any(getattr(module, name, None) != value for name, value in _LAYOUT.items()):
        return False
    return (
        {name for name, _ in module.named_parameters()} == {"gate_up_proj", "down_proj"}
        and getattr(getattr(module, "_apply_gate", None), "__name__", "") == "_default_apply_gate"
        and type(getattr(module, "act_fn", None)).__name__ in ("SiLU", "SiLUActivation")
        and not any(getattr(module, name, False) for name in ("has_post_expert_norm", "_is_expert_parallel"))
    )


def reroute_experts(module: Any, *, fp8: bool) -> None:
    """Once in FP8, they stay so. A config of their own leaves the model's other experts as they are."""
    if isinstance(module, Experts):
        module.fp8 |= fp8
        return
    fp8 = fp8 or module.config._experts_implementation == _IMPLEMENTATIONS[True]
    module.config = copy.copy(module.config)
    module.config._experts_implementation_internal = _IMPLEMENTATIONS[fp8]
    module._galore_fp8_registration = _Registration()


def accept_saved_experts(model: nn.Module) -> None:
    """Let `load_state_dict` read what `save_pretrained` writes, which is a key for each expert.

    transformers' `Trainer` resumes that way, and would go on with the experts as they were before training.
    """
    if any(is_standard_experts(module) and not isinstance(module, Experts) for module in model.modules()):
        model.register_load_state_dict_pre_hook(_load_saved_experts)


def _load_saved_experts(model: nn.Module, state: dict[str, Any], prefix: str, *_: Any) -> None:
    """Each goes straight to its place, since a stack's others may be in another file."""
    own = model.state_dict(prefix=prefix)
    for key in [key for key in state if key not in own]:
        name = key.replace("block_sparse_moe.", "mlp.")
        if name in own:
            state[name] = state.pop(key)
        elif saved := _SAVED.fullmatch(name):
            experts, index, is_gate, is_up = saved.groups()
            stack = f"{experts}.{'gate_up_proj' if is_gate or is_up else 'down_proj'}"
            if stack in own:
                matrix = state.setdefault(stack, own[stack])[int(index)]
                (matrix.chunk(2)[bool(is_up)] if is_gate or is_up else matrix).copy_(state.pop(key))


class _Registration:
    """A module holds one so that unpickling it, in a new process too, registers its implementation."""

    def __init__(self) -> None:
        from transformers.integrations.moe import ExpertsInterface

        for fp8, name in _IMPLEMENTATIONS.items():
            ExpertsInterface.register(name, functools.partial(_forward, fp8))

    def __reduce__(self) -> tuple[Any, ...]:
        return _Registration, ()


@torch.compiler.disable
def _forward(
    fp8: bool, module: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor
) -> Tensor:
    gate_up, down = module.gate_up_proj, module.down_proj
    if fp8:
        check_fp8_dtypes(hidden_states, gate_up, compute_dtype(hidden_states))
    return mix_experts(hidden_states, top_k_index, top_k_weights, gate_up, down, fp8=fp8).to(
        hidden_states.dtype
    )
