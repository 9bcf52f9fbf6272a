"""Split a model's parameters into the low-rank matrices and the rest."""

import re
from collections import Counter
from collections.abc import Sequence
from typing import Any

from torch import nn

from galore_fp8.optim.options import OPTION_NAMES

_ATTENTION_AND_MLP = ("attn", "attention", "mlp", "feed_forward", "ffn")


def is_linear(module: nn.Module) -> bool:
    return isinstance(module, nn.Linear) or getattr(module, "honours_subspace", False)


def galore_param_groups(
    model: nn.Module,
    rank: int | None,
    *,
    target_modules: str | Sequence[str] | None = None,
    **group_options: Any,
) -> list[dict[str, Any]]:
    """Two groups for `GaLoreAdamW`: the attention and MLP matrices at `rank`, then all else, plain.

    Frozen parameters are left out, and a weight that several modules share stays plain.

    Args:
        rank: None gives the same split with no projection.
        target_modules: Regular expressions, searched for in the linear layers' names. Each must match.
        group_options: For the first group: `update_proj_gap`, `scale`, `proj_type`, `lr` and so on.
    """
    if unknown := [key for key in group_options if key not in (*OPTION_NAMES, "name")]:
        raise ValueError(f"{unknown[0]} is not an option of a group; choose from {', '.join(OPTION_NAMES)}")
    owners = Counter(param for module in model.modules() for param in module.parameters(recurse=False))
    weights = {
        name: weight
        for name, module in model.named_modules()
        if is_linear(module)
        and (weight := dict(module.named_parameters(recurse=False)).get("weight")) is not None
        and weight.dim() == 2
        and weight.requires_grad
        and owners[weight] == 1
    }
    matrices = [weights[name] for name in _targeted(list(weights), target_modules)]
    chosen = set(matrices)
    others = [param for param in model.parameters() if param.requires_grad and param not in chosen]
    projection = {} if rank is None else {"rank": rank}
    return [{"params": matrices, **projection, **group_options}, {"params": others}]


def _targeted(names: list[str], target_modules: str | Sequence[str] | None) -> list[str]:
    if target_modules is None:
        patterns = ["(?i)" + "|".join(_ATTENTION_AND_MLP)]
    else:
        patterns = [target_modules] if isinstance(target_modules, str) else list(target_modules)
    if not patterns:
        raise ValueError("target_modules is empty")
    for pattern in patterns:
        try:
            matches = any(re.search(pattern, name) for name in names)
        except re.error as error:
            raise ValueError(f"target_modules: {pattern!r} is not a regular expression: {error}") from None
        if not matches:
            known = f"they have names like {', '.join(names[:4])}" if names else "the model has none"
            raise ValueError(
                f"target_modules: {pattern!r} matches no linear layer with its own trainable weight; {known}"
            )
    return [name for name in names if any(re.search(pattern, name) for pattern in patterns)]
