"""A cheaper launch, for the kernels that an eager linear layer calls several times in each pass.

On every launch Triton works out which compiled variant the arguments need, which takes the host longer than
the launch itself. Here the variant is remembered under a key that is quick to form and at least as fine.
"""

from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor

_MOST_REMEMBERED = 4096  # sizes that change with every batch would otherwise pile up
_compiled: dict[Hashable, Any] = {}


def launch(kernel: Any, device: torch.device, programs: int, *arguments: Any, **options: int) -> None:
    """`kernel[(programs,)](*arguments, **options)` on the current device, which must be `device`.

    Compile-time arguments are positional too. An argument of a class of our own gives its `traits`.
    """
    key = (id(kernel), device, _traits(arguments), *options.items())
    if (compiled := _compiled.get(key)) is not None:
        compiled[programs, 1, 1](*arguments)
        return
    compiled = kernel[(programs,)](*arguments, **options)
    if device.type == "cuda":  # elsewhere a kernel is only interpreted, or compiled and not run
        if len(_compiled) == _MOST_REMEMBERED:
            _compiled.clear()
        _compiled[key] = compiled


def _traits(arguments: tuple[Any, ...]) -> tuple[Hashable, ...]:
    """All that Triton may specialise on: integers' values, and tensors' types and alignment."""
    traits: list[Hashable] = []
    for argument in arguments:
        if argument is None or isinstance(argument, int):
            traits.append(argument)
        elif isinstance(argument, tuple):
            traits.append(_traits(argument))
        elif isinstance(argument, Tensor):
            traits.append((argument.dtype, argument.data_ptr() % 16))
        else:
            traits.append(argument.traits)
    return tuple(traits)
