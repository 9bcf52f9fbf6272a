"""`galore-fp8 eval`. Its settings are those config keys of training that bear on a model's loss."""

import argparse
import json
import math
from pathlib import Path
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser

from galore_fp8.cli.config import plain_errors, quote_text
from galore_fp8.training.config import Config, nest
from galore_fp8.training.folder import RECORD, read_run

_SOURCE_KEYS = ("path", "text_column", "columns", "encoding", "sample_by", "name", "revision", "streaming")
KEYS = (
    *(f"data.{name}" for name in (*_SOURCE_KEYS, "special_tokens", "cache_dir", "mask_documents")),
    "precision",
    "train.seq_len",
    "train.micro_batch_size",
    "train.eval_sequences",
    "train.reuse_weights",
)
# For a model that comes with no run's config.
_PRETRAINED = {"precision": "fp32", "train.seq_len": 1024, "train.micro_batch_size": 4}


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="galore-fp8 eval",
        description="Print a model's loss and perplexity as JSON, on data.path or its own held-out text.",
    )
    parser.add_argument("model", metavar="MODEL", help="a run's folder, a transformers folder or a Hub name")
    parser.add_argument("settings", nargs="*", default=[], metavar="KEY=VALUE", help=", ".join(KEYS))
    arguments = parser.parse_args(argv)
    given = {"train.eval_sequences": 0} | dict(map(_setting, arguments.settings))

    from galore_fp8.tools.evaluate import evaluate_pretrained, evaluate_run  # Only now: torch loads slowly.

    folder, own_data = Path(arguments.model).expanduser(), given.get("data.path") is None
    if (folder / RECORD).exists():
        if not own_data:  # how the run read its own data says nothing of this
            given = {f"data.{name}": getattr(Config().data, name) for name in _SOURCE_KEYS} | given
        result = evaluate_run(folder, _changed(read_run(folder).config, given), own_data=own_data)
    elif own_data:
        raise ValueError(
            f"{arguments.model} is not a run's folder, so it has no held-out text; give data.path"
        )
    else:
        result = evaluate_pretrained(arguments.model, _changed(Config(), _PRETRAINED | given))
    print(json.dumps({key: value if math.isfinite(value) else None for key, value in result.items()}))
    return 0


def _setting(argument: str) -> tuple[str, Any]:
    key, equals, _ = argument.partition("=")
    if not equals:
        raise ValueError(f"expected KEY=VALUE, such as data.path={argument}")
    if key not in KEYS:
        raise ValueError(f"eval does not take {key}; it takes {', '.join(KEYS)}")
    with plain_errors():
        return key, OverridesParser.create().parse_overrides(quote_text([argument]))[0].value()


def _changed(config: Config, settings: dict[str, Any]) -> Config:
    values = config.flat() | settings
    return Config.from_dict(nest(values | ({"model.dtype": "fp32"} if values["precision"] == "fp32" else {})))
