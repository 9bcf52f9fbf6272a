"""Make a model's backward pass form only low-rank gradients."""

import functools
import warnings
from collections import defaultdict
from collections.abc import Iterable

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from galore_fp8 import ops
from galore_fp8.ops.conversion import change_class
from galore_fp8.ops.subspace import WeakLink
from galore_fp8.optim.galore_adamw import GaLoreAdamW
from galore_fp8.optim.groups import is_linear


class ProjectedLinear(nn.Linear):
    """What `project_gradients` turns an `nn.Linear` into: the same layer, heeding its weight's subspace."""

    honours_subspace = True

    def forward(self, input: Tensor) -> Tensor:
        return ops.linear(input, self.weight, self.bias)


def project_gradients(model: nn.Module, optimizer: Optimizer, *, managed: bool = False) -> None:
    """From now on, backward adds each low-rank weight's gradient to a buffer of the optimizer, projected.

    Those weights' `.grad` stays None, so clip with the optimizer's `max_grad_norm` or `clip_grad_norm_`.
    Parameter objects and the `state_dict` are unchanged. Call it again after `add_param_group`.

    Args:
        optimizer: A `GaLoreAdamW`, or accelerate's wrapper around one.
        managed: The training loop knows this optimizer: the model is on its final device, the loop calls
            `initialize_bases`, and with several ranks it averages `optimizer.gradient_of` each parameter.
            No hooks are set, and a refresh's full gradients accumulate in `.grad`.
    """
    inner = getattr(optimizer, "optimizer", optimizer)
    if not isinstance(inner, GaLoreAdamW):
        raise ValueError(f"project_gradients needs a GaLoreAdamW, got {type(inner).__name__}")
    weights = [p for group in inner.param_groups if group.get("rank") is not None for p in group["params"]]
    if not weights:
        raise ValueError("project_gradients found no parameter group with a rank; see galore_param_groups")
    layers = _layers_of(weights, model)
    unhooked = inner._project_in_backward(managed)

    slow = [name for name, layer in layers.items() if not route_layer(layer)]
    if slow:
        warnings.warn(
            f"{len(slow)} layers, such as {slow[0]}, are nn.Linear subclasses that cannot be rerouted: "
            "their full gradients are formed first and projected after",
            stacklevel=2,
        )
    if unhooked:
        _set_hooks(model, unhooked, WeakLink(inner))
    # torch 2.11 would keep a graph compiled before now, and with it the full gradients. The public
    # `torch.compiler.reset` would also tear down other models' CUDA graphs.
    torch._dynamo.reset_code_caches()


def _layers_of(weights: Iterable[Tensor], model: nn.Module) -> dict[str, nn.Module]:
    """The one linear layer that owns each weight, by name."""
    owners = defaultdict(list)
    for prefix, module in model.named_modules():
        for name, param in module.named_parameters(prefix, recurse=False, remove_duplicate=False):
            owners[param].append((name, module))
    layers = {}
    for weight in weights:
        if weight not in owners:
            raise ValueError(
                f"a low-rank weight of shape {tuple(weight.shape)} is not a parameter of the model"
            )
        (name, module), *others = owners[weight]
        remedy = "so backward cannot project its gradient; move it to a group without a rank"
        if others:
            raise ValueError(f"{name} is also used as {others[0][0]}, {remedy}")
        if not is_linear(module) or module.weight is not weight:
            raise ValueError(f"{name} is not the weight of a linear layer, {remedy}")
        layers[name] = module
    return layers


def route_layer(layer: nn.Module) -> bool:
    """Send the layer through the op that projects, if that can be done."""
    if type(layer) is nn.Linear:
        change_class(layer, ProjectedLinear)
    return getattr(layer, "honours_subspace", False)


def _set_hooks(model: nn.Module, weights: list[Tensor], link: WeakLink[GaLoreAdamW]) -> None:
    for weight in weights:
        if weight.requires_grad:
            weight.register_post_accumulate_grad_hook(functools.partial(_receive_gradient, link))
    # Trainers move a model to its device after its optimizer is built.
    model.register_forward_pre_hook(functools.partial(_follow_parameters, link))


def _receive_gradient(link: WeakLink[GaLoreAdamW], weight: Tensor) -> None:
    if (optimizer := link.get()) is not None:
        optimizer._receive_gradient(weight)


def _follow_parameters(link: WeakLink[GaLoreAdamW], module: nn.Module, args: object) -> None:
    if torch.compiler.is_compiling() or not torch.is_grad_enabled():
        return
    if (optimizer := link.get()) is not None:
        optimizer._follow_parameters()
