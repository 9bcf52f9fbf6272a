"""A model that is not ours: the list of its weights, and the three calls that read it.

Nothing is left out in silence. What a call cannot cover, it refuses or warns of by name.
"""

import re
import warnings
from collections import defaultdict
from collections.abc import Iterable, Sequence
from types import MethodType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from galore_fp8.nn.experts import accept_saved_experts, is_standard_experts, reroute_experts
from galore_fp8.nn.linear import FP8Linear, GroupedFP8Linear, Linear, is_standard_linear
from galore_fp8.ops.weight import Role
from galore_fp8.optim.escort import Escort, extend_zero_grad
from galore_fp8.optim.optimizer import GaLoreAdamW
from galore_fp8.optim.options import DEFAULTS

_ATTENTION_OR_MLP = re.compile("attn|attention|mlp|feed_forward|ffn|expert", re.IGNORECASE)


class Listed(NamedTuple):
    """A parameter, with the first module that holds it and every name that it has."""

    names: list[str]
    module: nn.Module
    param: Tensor
    role: Role

    @property
    def is_own_linear_weight(self) -> bool:
        return (
            len(self.names) == 1 and isinstance(self.module, nn.Linear) and self.module.weight is self.param
        )

    @property
    def is_own_stack(self) -> bool:
        return len(self.names) == 1 and self.role is Role.EXPERTS


def list_weights(model: nn.Module) -> list[Listed]:
    names: dict[Tensor, list[str]] = defaultdict(list)
    homes: dict[Tensor, tuple[nn.Module, Role]] = {}
    for prefix, module in model.named_modules():
        for name, param in module.named_parameters(prefix, recurse=False, remove_duplicate=False):
            names[param].append(name)
            homes.setdefault(param, (module, _role(model, prefix, module, param)))
    return [Listed(names[param], module, param, role) for param, (module, role) in homes.items()]


def _role(model: nn.Module, prefix: str, module: nn.Module, param: Tensor) -> Role:
    if param.dim() == 3 and _holds_experts(prefix, module):
        return Role.EXPERTS
    if param.dim() != 2:
        return Role.OTHER
    if "router" in prefix:
        return Role.ROUTER
    # A gate beside experts is a router, or holds one.
    gate = re.fullmatch(r"(?:(.*)\.)?[^.]*gate(\.[^.]+)?", prefix)
    if gate and any(_holds_experts(*child) for child in model.get_submodule(gate[1] or "").named_children()):
        return Role.ROUTER
    return Role.MATRIX if _ATTENTION_OR_MLP.search(prefix) else Role.OTHER


def _holds_experts(name: str, module: nn.Module) -> bool:
    return isinstance(module, GroupedFP8Linear) or bool(re.search("expert|moe", name, re.IGNORECASE))


def convert_to_fp8(model: nn.Module, skip: Iterable[str] | str = ("lm_head",)) -> nn.Module:
    """Turn the model's `nn.Linear` layers into `FP8Linear`, and its experts to FP8, in place, and return it.

    Parameter objects, hooks and the `state_dict` stay as they are. A router stays in its dtype, since its
    choices are too sensitive for FP8.

    Args:
        skip: Modules to leave, with all inside them. Each is one or more whole parts of a dotted name:
            `"layers.0"`, `"mlp.down_proj"`. `"lm_head"` is also what `get_output_embeddings()` gives.
    """
    patterns = [skip] if isinstance(skip, str) else list(skip)
    named, listed = list(model.named_modules(remove_duplicate=False)), list_weights(model)
    skipped = {weight.module for weight in listed if weight.role is Role.ROUTER}
    for pattern in patterns:
        matches = {module for name, module in named if f".{pattern}." in f".{name}."}
        if pattern == "lm_head":
            heads = (getattr(module, "get_output_embeddings", lambda: None)() for _, module in named)
            matches |= {head for head in heads if isinstance(head, nn.Module)}
        elif not matches:
            raise ValueError(f"skip names {pattern!r}, which is no module of {type(model).__name__}")
        skipped |= {inner for module in matches for inner in module.modules()}
    layers = {module for _, module in named if is_standard_linear(module) or is_standard_experts(module)}
    if layers <= skipped:
        outside = f" outside {patterns}" if layers else ""
        raise ValueError(f"{type(model).__name__} has no nn.Linear layer to convert{outside}")
    others = [
        weight
        for weight in listed
        if not (
            weight.module in layers or weight.module in skipped or isinstance(weight.module, GroupedFP8Linear)
        )
    ]
    _account_for(others, "run in FP8", "name their modules in skip, beside 'lm_head'")
    for layer in layers - skipped:
        if is_standard_linear(layer):
            _change_class(layer, FP8Linear)
        else:
            reroute_experts(layer, fp8=True)
    accept_saved_experts(model)
    return model


def galore_param_groups(
    model: nn.Module,
    rank: int | str | None,
    *,
    target_modules: str | Sequence[str] | None = None,
    **group_options: Any,
) -> list[dict[str, Any]]:
    """Two groups for `GaLoreAdamW`: the matrices of attention, MLPs and experts at `rank`, then all else.

    Frozen parameters are left out. A router, and a weight that several modules share, stay plain.

    Args:
        rank: None gives the same split on plain AdamW, and "full" the group's rule with no projection.
        target_modules: Regular expressions, searched for in the names of linear layers and of stacks of
            experts. Each must match.
        group_options: For the first group: `update_proj_gap`, `scale`, `proj_type`, `lr` and so on.
    """
    if unknown := [key for key in group_options if key not in (*DEFAULTS, "name")]:
        raise ValueError(f"{unknown[0]} is not an option of a group; choose from {', '.join(DEFAULTS)}")
    listed = [weight for weight in list_weights(model) if weight.param.requires_grad]
    linears = {w.names[0].removesuffix("weight").rstrip("."): w for w in listed if w.is_own_linear_weight}
    linears |= {w.names[0].removesuffix(".weight"): w for w in listed if w.is_own_stack}
    if target_modules is None:
        matrices = [weight.param for weight in linears.values() if weight.role.is_matrix]
        if not matrices:
            raise ValueError(
                f"no layer is named like attention or an MLP; give target_modules{_like(linears)}"
            )
        others = [w for w in listed if len(w.names) == 1 and not (w.is_own_linear_weight or w.is_own_stack)]
        _account_for(others, "train at a low rank", "choose the other layers with target_modules")
        # BERT's and OPT's MLPs, most of their weights, have names that do not say what they are.
        if unnamed := [
            name for name, w in linears.items() if w.role is Role.OTHER and re.search(r"\.\d+\.", name)
        ]:
            warnings.warn(
                f"{len(unnamed)} layers, such as {unnamed[0]}, are not named like attention or an MLP, and "
                "do not train at a low rank unless target_modules chooses them",
                stacklevel=2,
            )
    else:
        names = _targeted(
            linears, [target_modules] if isinstance(target_modules, str) else list(target_modules)
        )
        matrices = [linears[name].param for name in names]
    accept_saved_experts(model)
    chosen = set(matrices)
    matrices = [weight.param for weight in listed if weight.param in chosen]  # layer by layer, for cohorts
    plain = [weight.param for weight in listed if weight.param not in chosen]
    projection = {} if rank is None else {"rank": rank}
    return [{"params": matrices, **projection, **group_options}, {"params": plain}]


def _targeted(linears: dict[str, Listed], patterns: list[str]) -> list[str]:
    """A router is taken only by a pattern that matches nothing else."""
    if not patterns:
        raise ValueError("target_modules is empty")
    chosen: set[str] = set()
    for pattern in patterns:
        try:
            matches = {name for name in linears if re.search(pattern, name)}
        except re.error as error:
            raise ValueError(f"target_modules: {pattern!r} is not a regular expression: {error}") from None
        if not matches:
            raise ValueError(
                f"target_modules: {pattern!r} matches no linear layer with its own trainable weight"
                + _like(linears)
            )
        chosen |= {name for name in matches if linears[name].role is not Role.ROUTER} or matches
    return [name for name in linears if name in chosen]


def _like(linears: dict[str, Listed]) -> str:
    return f"; they have names like {', '.join(list(linears)[:4])}" if linears else "; the model has none"


def _account_for(passed_over: list[Listed], service: str, remedy: str) -> None:
    """Experts are most of their model, so passing them over is an error. Other matrices get a warning."""
    for role in (Role.EXPERTS, Role.MATRIX):
        if found := [w for w in passed_over if w.role is role and not isinstance(w.module, nn.Embedding)]:
            size = sum(weight.param.numel() for weight in found)
            what = f"{len(found)} weights of {size:,} elements, such as {found[0].names[0]},"
            if role is Role.EXPERTS:
                raise ValueError(
                    f"{what} are stacks of experts, which cannot {service}; to leave them, {remedy}"
                )
            warnings.warn(f"{what} are no plain nn.Linear's, and do not {service}", stacklevel=3)


def project_gradients(model: nn.Module, optimizer: Optimizer, *, managed: bool = False) -> None:
    """From now on, backward adds each low-rank weight's gradient to a buffer of the optimizer, projected.

    Those weights' `.grad` stays None. Parameter objects and the `state_dict` are unchanged. Call it again
    after `add_param_group`.

    Args:
        optimizer: A `GaLoreAdamW`, or accelerate's wrapper around one.
        managed: The training loop knows this optimizer: the model is on its final device, the loop calls
            `initialize_bases` and clips through the optimizer, and with several ranks it averages
            `optimizer.gradient_of` each parameter. A refresh's full gradients accumulate in `.grad`.
    """
    inner = getattr(optimizer, "optimizer", optimizer)
    if not isinstance(inner, GaLoreAdamW):
        raise ValueError(f"project_gradients needs a GaLoreAdamW, got {type(inner).__name__}")
    params = [p for group in inner.param_groups if group.get("rank") is not None for p in group["params"]]
    if not params:
        raise ValueError("project_gradients found no parameter group with a rank; see galore_param_groups")
    listed = {weight.param: weight for weight in list_weights(model)}
    for param in params:
        if param not in listed:
            raise ValueError(
                f"a low-rank weight of shape {tuple(param.shape)} is not a parameter of the model"
            )
        if not (listed[param].is_own_linear_weight or listed[param].is_own_stack):
            name, *others = listed[param].names
            fault = f"is also used as {others[0]}" if others else "is not the weight of a linear layer"
            raise ValueError(
                f"{name} {fault}, so backward cannot project its gradient; move it to a group without a rank"
            )
    if not managed:
        Escort.check_ranks()
    inner.project_in_backward()
    if not managed:
        inner.escort = inner.escort or Escort(inner)
        inner.escort.watch(model)
    if inner.escort is None or not inner.escort.sees_resets:
        extend_zero_grad(model, inner)

    accept_saved_experts(model)
    slow = []
    for weight in map(listed.__getitem__, params):
        if type(weight.module) is nn.Linear:
            _change_class(weight.module, Linear)
        if isinstance(weight.module, Linear):
            weight.module.compilable = False
        elif is_standard_experts(weight.module):
            reroute_experts(weight.module, fp8=False)
        else:
            slow.append(weight.names[0])
    if slow:
        warnings.warn(
            f"{len(slow)} layers, such as {slow[0]}, have a forward that cannot be rerouted: "
            "their full gradients are formed first and projected after",
            stacklevel=2,
        )
    # torch 2.11 would keep a graph compiled before now, and with it the full gradients. The public
    # `torch.compiler.reset` would also tear down other models' CUDA graphs.
    torch._dynamo.reset_code_caches()


def _change_class(layer: nn.Module, new: type[nn.Module]) -> None:
    """Give a layer another forward, keeping its parameters and hooks."""
    old_forward = MethodType(type(layer).forward, layer)
    layer.__class__ = new
    # A wrapper such as accelerate's `device_map` keeps the bound forward, and would still call it.
    for name, value in vars(layer).items():
        if isinstance(value, MethodType) and value == old_forward:
            vars(layer)[name] = MethodType(new.forward, layer)
