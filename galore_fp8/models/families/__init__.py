"""The architectures. Each file here is one, named as transformers' `model_type`."""

import pkgutil
from importlib import import_module

from galore_fp8.models.block import Family, NormedAttention
from galore_fp8.models.config import Architecture

FAMILIES: dict[str, Family] = {
    module.name: import_module(f"{__name__}.{module.name}").FAMILY
    for module in pkgutil.iter_modules(__path__)
}


def family_of(model_type: str) -> Family:
    if model_type not in FAMILIES:
        raise ValueError(f"model_type must be {' or '.join(FAMILIES)}, not {model_type!r}")
    return FAMILIES[model_type]


def has_qk_norm(config: Architecture) -> bool:
    return family_of(config.model_type).attention is NormedAttention
