"""The peers that train adapters: LoRA, and QLoRA on a model that never exists in 16 bits."""

import copy
import importlib
from typing import Any

from torch import nn

LORA_RANK = 16


def with_adapters(model: Any) -> Any:
    """LoRA on every matrix of the blocks."""
    peft = importlib.import_module("peft")
    lora = peft.LoraConfig("CAUSAL_LM", r=LORA_RANK, lora_alpha=2 * LORA_RANK, target_modules="all-linear")
    # By default the adapters of a BF16 model are fp32, and each casts its input there and back.
    return peft.get_peft_model(model, lora, autocast_adapter_dtype=False)


def deepened_in_4_bits(model: Any, layers: int) -> Any:
    """A model of one layer, as one of `layers` copies of it in NF4. Their values do not change the speed."""
    four_bit, (layer,) = importlib.import_module("bitsandbytes.nn"), model.model.layers
    for name, linear in list(layer.named_modules()):
        if isinstance(linear, nn.Linear):
            sizes, weight = (linear.in_features, linear.out_features), linear.weight.detach()
            packed = four_bit.LinearNF4(*sizes, False, weight.dtype, device="meta")
            packed.weight = four_bit.Params4bit(weight, quant_type="nf4", module=packed).to(weight.device)
            packed.bias = linear.bias
            layer.set_submodule(name, packed)
    model.model.layers.extend(copy.deepcopy(layer) for _ in range(layers - 1))
    model.config.num_hidden_layers = layers
    if getattr(model.config, "layer_types", None):
        model.config.layer_types *= layers
    model.is_loaded_in_4bit = True  # By this peft knows which adapters to use.
    return model
