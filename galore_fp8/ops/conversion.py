"""Give an existing layer another forward, keeping its parameters and hooks."""

from types import MethodType

from torch import nn


def change_class(layer: nn.Module, new: type[nn.Module]) -> None:
    old_forward = MethodType(type(layer).forward, layer)
    layer.__class__ = new
    # A wrapper such as accelerate's `device_map` keeps the bound forward, and would still call it.
    for name, value in vars(layer).items():
        if isinstance(value, MethodType) and value == old_forward:
            vars(layer)[name] = MethodType(new.forward, layer)
