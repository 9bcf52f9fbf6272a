"""How a preset's rates, which are for training from scratch at one width, carry over to the model at hand."""

from collections.abc import Container
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from galore_fp8.training.config import ModelConfig, OptimConfig

_TUNED_WIDTH = 512  # at which the presets give their rates
_ADAM_RULE_DIVISOR = 2  # from the default preset's rate to that rule's best, at widths 512 and 1024
_HEAD_WIDTH = 128  # up to which the head learns at the embedding's rate
_LEAN_HEAD_SHARE = 0.25  # With no momentum to average its steps, a head at Adam's rate overshoots.
# The default of transformers' Trainer. With a scale of 1, `optim.lr` alone means what it does there.
_FINE_TUNING_RATES = {"lr": 5e-5, "scale": 1.0}


def widening(width: int) -> float:
    """How many times wider a model is than those on which the rates were chosen; at least 1."""
    return max(1, width / _TUNED_WIDTH)


def default_rates(optim: "OptimConfig", model: "ModelConfig", given: Container[str]) -> dict[str, Any]:
    """Values for the fields of `optim`, except those whose dotted keys are `given`."""
    rates: dict[str, Any]
    if model.pretrained is None:
        rates = _from_scratch(optim, model.hidden_size, given)
    elif model.dtype == "8bit":
        rates = _FINE_TUNING_RATES | {"track_drift": True}  # Those rates' steps are far finer than the codes.
    else:
        rates = _FINE_TUNING_RATES
    return {name: value for name, value in rates.items() if f"optim.{name}" not in given}


def _from_scratch(optim: "OptimConfig", width: int, given: Container[str]) -> dict[str, float]:
    rates = {"scale": optim.scale / _scale_divisor(optim, width, given)}
    gave_both = "optim.lr" in given and "optim.scale" in given  # Who gives both gets no third.
    if optim.width_exponent and not gave_both:
        # Adam moves every entry by about its rate, and a logit sums as many entries as the model is wide.
        share = optim.head_scale / max(1, width / _HEAD_WIDTH)
        rates["head_scale"] = share * _LEAN_HEAD_SHARE if optim.lean else share
    return rates


def _scale_divisor(optim: "OptimConfig", width: int, given: Container[str]) -> float:
    """The preset's own law, unless Adam is swapped in: an orthogonalising preset's rate is high for it."""
    wider = widening(width)
    if optim.width_exponent and "optim.width_exponent" not in given:
        if optim.method == "adamw" and "optim.method" in given:
            return wider
        if optim.method == "galore" and optim.rule == "adam" and "optim.rule" in given:
            return max(wider, _ADAM_RULE_DIVISOR)
    return wider**optim.width_exponent
