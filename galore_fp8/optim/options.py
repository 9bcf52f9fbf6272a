"""What a parameter group may say, checked when it is added."""

import math
from collections.abc import Callable, Collection
from numbers import Integral, Real
from typing import Any

from galore_fp8.optim.bases import Side
from galore_fp8.optim.rules import RULES

Group = dict[str, Any]
_Check = tuple[Callable[[Any], bool], str]

# The side for out ≥ in, and for out < in.
SIDES: dict[str, tuple[Side, Side]] = {
    "std": ("right", "left"),
    "reverse_std": ("left", "right"),
    "left": ("left", "left"),
    "right": ("right", "right"),
    "full": ("both", "both"),
}


def _one_of(choices: Collection[str]) -> _Check:
    return lambda value: isinstance(value, str) and value in choices, f"one of {', '.join(choices)}"


def _or_none(check: _Check) -> _Check:
    return lambda value: value is None or check[0](value), f"None or {check[1]}"


def _are_betas(betas: Any) -> bool:
    return isinstance(betas, Collection) and len(betas) == 2 and all(0 <= beta < 1 for beta in betas)


_COUNT: _Check = (
    lambda x: isinstance(x, Integral) and not isinstance(x, bool) and int(x) > 0,
    "a positive integer",
)
_SIZE: _Check = (lambda x: isinstance(x, Real) and 0 <= float(x) < math.inf, "a finite number, 0 or more")
_FLAG: _Check = (lambda x: isinstance(x, bool), "True or False")
_CHECKS: dict[str, _Check] = {
    "lr": _SIZE,
    "betas": (_are_betas, "two numbers in [0, 1)"),
    "eps": _SIZE,
    "weight_decay": _SIZE,
    "scale": _SIZE,
    "seed": (lambda x: isinstance(x, int), "an integer"),
    "moments": _one_of(("param", "fp32", "bf16", "8bit")),
    "stochastic_rounding": _FLAG,
    "allow_tf32": _FLAG,
    "rank": _or_none(_COUNT),
    "update_proj_gap": _COUNT,
    "proj_type": _one_of(SIDES),
    "refresh": _one_of(("subspace", "svd")),
    "cohorts": _or_none(_COUNT),
    "carry_moments": _FLAG,
    "rule": _one_of(RULES),
    "orthogonal_rms": (lambda x: _SIZE[0](x) and x > 0, "a finite number above 0"),
    "residual": _FLAG,
    "residual_scale": _SIZE,
    "residual_share": (lambda x: isinstance(x, Real) and 0 < float(x) <= 1, "a fraction in (0, 1]"),
}
OPTION_NAMES = (*_CHECKS, "correct_bias")


def check_group(group: Group, position: int) -> None:
    """Raise a ValueError that names the first bad option or parameter of group number `position`."""
    for key, (holds, expected) in _CHECKS.items():
        if not holds(group.get(key)):
            raise ValueError(f"{key} must be {expected}, got {group[key]!r} (parameter group {position})")
    if "max_grad_norm" in group:
        raise ValueError(f"max_grad_norm is an argument of the optimizer, not of parameter group {position}")
    if len(set(group["params"])) < len(group["params"]):
        raise ValueError(f"parameter group {position} lists a parameter twice")
    if group.get("rank") is None:
        return
    if group["residual"] and group["proj_type"] == "full":
        raise ValueError("residual=True needs a projection on one side, so not proj_type='full'")
    for index, param in enumerate(group["params"]):
        if param.dim() != 2 or param.numel() == 0:
            name = group["param_names"][index] if "param_names" in group else index
            raise ValueError(
                f"parameter {name} of group {position} has shape {tuple(param.shape)}, but a group with a "
                "rank takes only 2-D weights; move it to a group without one"
            )


def check_projectable(group: Group) -> None:
    """Raise a ValueError if the group needs more of a gradient than backward's projection gives."""
    if group["refresh"] == "svd":
        raise ValueError("refresh='svd' needs full gradients; use refresh='subspace' with projected ones")
    if group["residual"] and group["residual_share"] == 1:
        raise ValueError(
            "the whole residual needs full gradients; with projected ones set residual_share below 1, "
            "or residual=False"
        )
