"""A cheaper launch, for the kernels that an eager linear layer calls several times in each pass.

On every launch Triton works out which compiled variant the arguments need, which takes the host longer than
the launch itself. Here the variant is remembered under a key that is quick to form and at least as fine.
"""

from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor

Launch = Callable[..., None]

_MOST_REMEMBERED = 4096


class Memo(dict[Hashable, Any]):
    """Starts afresh when it is full, since sizes that change with every batch would pile up."""

    def __setitem__(self, key: Hashable, value: Any) -> None:
        if len(self) >= _MOST_REMEMBERED:
            self.clear()
        super().__setitem__(key, value)


_compiled = Memo()


def launch(
    kernel: Any, device: torch.device, programs: int, *arguments: Any, **options: int
) -> Launch | None:
    """`kernel[(programs,)](*arguments, **options)` on the current device, which must be `device`.

    Compile-time arguments are positional too. An argument that cannot be a key itself gives its `traits`.
    Returns what launches the same variant and grid on other arguments; None where kernels do not really run.
    """
    key = (id(kernel), device, programs, _traits(arguments), *options.items())
    if (again := _compiled.get(key)) is not None:
        again(*arguments)
        return again
    compiled = kernel[(programs,)](*arguments, **options)
    if device.type == "cuda" and compiled is not None:
        again = _compiled[key] = compiled[programs, 1, 1]
    return again


def _traits(arguments: tuple[Any, ...]) -> tuple[Hashable, ...]:
    """All that Triton may specialise on: constants' values, and tensors' types and alignment."""
    traits: list[Hashable] = []
    for argument in arguments:
        if argument is None or isinstance(argument, int):
            traits.append(argument)
        elif isinstance(argument, tuple):
            traits.append(_traits(argument))
        elif isinstance(argument, Tensor):
            traits.append((argument.dtype, argument.data_ptr() % 16))
        else:
            traits.append(getattr(argument, "traits", argument))
    return tuple(traits)
