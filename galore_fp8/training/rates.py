"""The default rate of a fine-tune follows the size of the weights that it starts from."""

import dataclasses
import math

from galore_fp8.training.config import Config
from galore_fp8.training.corpus import open_once
from galore_fp8.training.default_rates import widening

_SCALE_OVER_RMS = 200  # chosen on SmolLM2-135M-Instruct


def follows_weights(config: Config) -> bool:
    """Whether `optim.scale` is left to `fit_to_weights`."""
    has_rate = config.given().keys.keys() & {"optim.lr", "optim.scale"}
    return config.model.pretrained is not None and config.optim.orthogonalises and not has_rate


def fit_to_weights(config: Config) -> Config:
    """An orthogonalised step has the same size in every model, though their weights differ many times over.

    So the scale is in proportion to the weights, and falls with the width as it does in pretraining.
    """
    if not follows_weights(config):
        return config
    source = open_once(config.model.pretrained)
    scale = _SCALE_OVER_RMS * source.matrix_rms / math.sqrt(widening(source.config.hidden_size))
    if not 0 < scale < math.inf:  # Loading says what is wrong with such weights.
        return config
    optim = dataclasses.replace(config.optim, scale=float(f"{scale:.2g}"))
    return dataclasses.replace(config, optim=optim).given_by(config.given())
