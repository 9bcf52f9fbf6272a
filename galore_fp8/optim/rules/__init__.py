"""Update rules: how gradients become a direction. Each file here but `rule.py` is one, named as the file."""

import pkgutil
from importlib import import_module

from galore_fp8.optim.rules.rule import Rule

RULES: dict[str, type[Rule]] = {
    module.name: import_module(f"{__name__}.{module.name}").RULE
    for module in pkgutil.iter_modules(__path__)
    if module.name != "rule"
}
