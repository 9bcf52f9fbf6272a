"""GaLore Adam: the optimizer, its parameter groups, and gradients projected in backward."""

from galore_fp8.optim.galore_adamw import GaLoreAdamW
from galore_fp8.optim.groups import galore_param_groups
from galore_fp8.optim.projection import project_gradients

__all__ = ["GaLoreAdamW", "galore_param_groups", "project_gradients"]
