"""galore-torch, for the benchmarks that time it."""

import importlib
import importlib.util
import sys
from typing import Any


def import_galore_torch() -> Any:
    """Its AdamW's module. The package's `__init__` is not run, since it needs bitsandbytes."""
    if "galore_torch" not in sys.modules:
        spec = importlib.util.find_spec("galore_torch")
        if spec is None:
            raise ModuleNotFoundError("galore-torch is not installed", name="galore_torch")
        sys.modules["galore_torch"] = importlib.util.module_from_spec(spec)
    adamw = importlib.import_module("galore_torch.adamw")
    # The names that transformers' Trainer imports.
    names = {"GaLoreAdamW": adamw.AdamW, "GaLoreAdamW8bit": None, "GaLoreAdafactor": None}
    for name, value in names.items():
        vars(sys.modules["galore_torch"]).setdefault(name, value)
    return adamw
