"""FP8 blockwise linear layers and GaLore Adam for PyTorch.

The names load on first use, so that `galore-fp8 --help` does not wait for torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from galore_fp8.nn.foreign import convert_to_fp8, galore_param_groups, project_gradients
    from galore_fp8.nn.linear import FP8Linear, GroupedFP8Linear, fp8_linear, fp8_mode
    from galore_fp8.optim.optimizer import GaLoreAdamW

__version__ = "0.1.0"
__all__ = [
    "FP8Linear",
    "GaLoreAdamW",
    "GroupedFP8Linear",
    "convert_to_fp8",
    "fp8_linear",
    "fp8_mode",
    "galore_param_groups",
    "project_gradients",
]
_HOMES = ("nn.linear", "optim.optimizer", "nn.foreign")


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    homes = (import_module(f"{__name__}.{home}") for home in _HOMES)
    globals()[name] = next(getattr(home, name) for home in homes if hasattr(home, name))
    return globals()[name]


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
