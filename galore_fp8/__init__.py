"""FP8 blockwise linear layers and GaLore Adam for PyTorch.

The names load on first use, so that `galore-fp8 --help` does not wait for torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from galore_fp8.nn import FP8Linear, GroupedFP8Linear, convert_to_fp8, fp8_linear, fp8_mode
    from galore_fp8.optim import GaLoreAdamW, galore_param_groups, project_gradients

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
_OPTIMIZER_NAMES = ("GaLoreAdamW", "galore_param_groups", "project_gradients")


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    value = getattr(import_module(f"{__name__}.{'optim' if name in _OPTIMIZER_NAMES else 'nn'}"), name)
    globals()[name] = value
    return value


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
