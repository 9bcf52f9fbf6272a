"""Every option of the optimizer, declared once: its name, its default and what it may be.

docs/optimizer.md explains them. The recipe's `optim.*` keys inherit `Options`. Nothing here imports torch.
"""

import dataclasses
import math
import typing
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from importlib import import_module
from numbers import Integral, Real
from pathlib import Path
from typing import Annotated, Any, Literal

Group = dict[str, Any]


@dataclass(frozen=True)
class Must:
    be: str
    holds: Callable[[Any], bool]


def _is_count(value: Any) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool) and int(value) > 0


def _is_size(value: Any) -> bool:
    return isinstance(value, Real) and 0 <= float(value) < math.inf


def _are_betas(betas: Any) -> bool:
    return isinstance(betas, Collection) and len(betas) == 2 and all(_is_size(b) and b < 1 for b in betas)


def _is_rule(name: Any) -> bool:
    """Only a name without a file of its own has to load the rules, and torch with them."""
    return name in _RULE_FILES or name in tuple(import_module(f"{__package__}.rules").RULES)


_RULE_FILES = sorted({file.stem for file in Path(__file__).with_name("rules").glob("[!_]*.py")} - {"rule"})
_COUNT = Must("a positive integer", _is_count)
Magnitude = Annotated[float, Must("a finite number, 0 or more", _is_size)]


@dataclass(frozen=True)
class Options:
    lr: Magnitude = 1e-3
    scale: Magnitude = 1.0
    betas: Annotated[tuple[float, float], Must("two numbers in [0, 1)", _are_betas)] = (0.9, 0.999)
    eps: Magnitude = 1e-6
    weight_decay: Magnitude = 0.0
    moments: Literal["param", "fp32", "bf16", "8bit"] = "param"
    allow_tf32: bool = False
    lean: bool = False
    # The rest has no meaning for plain AdamW.
    rank: Annotated[
        int | str | None, Must("a positive integer, or full", lambda x: x in (None, "full") or _is_count(x))
    ] = None
    expert_rank: Annotated[int | None, Must(_COUNT.be, lambda x: x is None or _is_count(x))] = None
    update_proj_gap: Annotated[int, _COUNT] = 200
    proj_type: Literal["std", "reverse_std", "left", "right", "full"] = "std"
    refresh: Literal["subspace", "sketch", "svd"] = "subspace"
    cohorts: Annotated[int | None, Must(_COUNT.be, lambda x: x is None or _is_count(x))] = None
    carry_moments: bool = False
    track_drift: bool = False
    rule: Annotated[str, Must(" or ".join(_RULE_FILES), _is_rule)] = "adam"
    orthogonal_rms: Annotated[float, Must("a finite number above 0", lambda x: _is_size(x) and x > 0)] = 0.25
    residual: bool = False
    residual_scale: Magnitude = 0.25
    residual_share: Annotated[float, Must("a fraction in (0, 1]", lambda x: _is_size(x) and 0 < x <= 1)] = 1.0


@dataclass(frozen=True)
class _LibraryOptions(Options):
    """With those for which the recipe has no key."""

    correct_bias: Annotated[bool, Must("anything", lambda x: True)] = True
    stochastic_rounding: bool = True
    into_momentum: bool = False
    seed: Annotated[int, Must("an integer", lambda x: isinstance(x, int))] = 0


DEFAULTS = dataclasses.asdict(_LibraryOptions())


def _requirement(hint: Any) -> Must:
    if hint is bool:
        return Must("True or False", lambda value: isinstance(value, bool))
    if typing.get_origin(hint) is Literal:
        return Must(f"one of {', '.join(typing.get_args(hint))}", typing.get_args(hint).__contains__)
    return hint.__metadata__[0]


_HINTS = typing.get_type_hints(_LibraryOptions, include_extras=True)
_REQUIREMENTS = {name: _requirement(hint) for name, hint in _HINTS.items()}


def check_options(values: Mapping[str, Any], *, projected: bool = False, prefix: str = "") -> None:
    """Raise a ValueError that names the first bad one. `projected` says that backward is to project."""
    for name, must in _REQUIREMENTS.items():
        if name in values and not must.holds(values[name]):
            raise ValueError(f"{prefix}{name} must be {must.be}, not {values[name]!r}")
    if values.get("into_momentum") and values.get("rank") is not None:
        key = f"{prefix}gradient=momentum" if prefix else "into_momentum"
        if values["rank"] != "full" or values["rule"] not in ("muon", "orthogonal"):
            raise ValueError(f"{key} needs {prefix}rank=full, and {prefix}rule=muon or orthogonal")
    if values.get("rank") in (None, "full"):
        return
    full = f"{prefix}gradient=full" if prefix else "full gradients"
    if values["residual"] and values["proj_type"] == "full":
        raise ValueError(f"{prefix}proj_type=full needs {prefix}residual=false: the residual is of one side")
    if projected and values["refresh"] == "svd":
        raise ValueError(f"{prefix}refresh=svd needs {full}")
    if projected and values["residual"] and values["residual_share"] == 1:
        raise ValueError(f"{prefix}residual_share=1 needs {full}; projected ones allow a smaller share")
