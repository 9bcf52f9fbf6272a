"""From a sweep's YAML file to its trials. docs/ablations.md describes the file."""

import hashlib
import itertools
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

# A key's one value, or the values that it takes in turn.
Settings = dict[str, str | list[str]]

# Paths and names, in which a comma is just a comma.
_NEVER_SPLIT = ("data.", "logger.", "model.pretrained")
_LONGEST_NAME = 120


@dataclass(frozen=True)
class Trial:
    """`name` is that of its folder. Trials that differ only in their seed have one `label`."""

    name: str
    label: str
    overrides: tuple[str, ...]


def read_trials(file: Path, arguments: Sequence[str] = ()) -> list[Trial]:
    """Every variant at every point of the grid, seed by seed, so that half a sweep already compares all.

    `arguments` are KEY=VALUE or KEY=VALUE,VALUE, and replace what the file says of those keys.
    """
    grid, variants = _read(file)
    given = dict(map(_parse_argument, arguments))
    ranked: list[tuple[int, Trial]] = []
    for variant, changes in variants.items():
        settings = grid | changes
        if "run_dir" in settings | given:
            raise ValueError("a sweep chooses each trial's run_dir; give the sweep's folder as --out DIR")
        # An axis that an argument narrows to one value stays in the names, so a wider rerun finds the trials.
        settings |= {
            key: values if len(values) > 1 or isinstance(settings.get(key), list) else values[0]
            for key, values in given.items()
        }
        axes = {key: values for key, values in settings.items() if isinstance(values, list)}
        for values in itertools.product(*axes.values()):
            point = dict(zip(axes, values, strict=True))
            turn = axes["seed"].index(point["seed"]) if "seed" in axes else 0
            ranked.append((turn, _trial(variant, point, settings | point)))
    trials = [trial for _, trial in sorted(ranked, key=lambda entry: entry[0])]
    names = [trial.name for trial in trials]
    if repeated := next((name for name in names if names.count(name) > 1), None):
        raise ValueError(f"the sweep has the trial {repeated} twice")
    return trials


def _trial(variant: str, point: dict[str, str], settings: Settings) -> Trial:
    words = [variant] * bool(variant) + [f"{key}={value}" for key, value in point.items() if key != "seed"]
    seed = [f"seed={point['seed']}"] if "seed" in point else []
    wanted = ",".join(words + seed) or "trial"
    name = re.sub(r"^\.|[^\w.,=+-]", "_", wanted, flags=re.ASCII)[:_LONGEST_NAME]
    if name != wanted:
        name += f"-{hashlib.sha256(wanted.encode()).hexdigest()[:6]}"
    return Trial(name, " ".join(words), tuple(f"{key}={value}" for key, value in settings.items()))


def _parse_argument(argument: str) -> tuple[str, list[str]]:
    key, equals, value = argument.partition("=")
    if not equals:
        raise ValueError(f"cannot read {argument!r} as KEY=VALUE")
    is_whole = key.startswith(_NEVER_SPLIT) or value.startswith(("[", "{", "'", '"'))
    return key, [value] if is_whole else value.split(",")


def _read(file: Path) -> tuple[Settings, dict[str, Settings]]:
    try:
        # Values stay the text that was typed. Hydra gives them their types.
        content = yaml.load(file.read_bytes(), yaml.BaseLoader)
        if not isinstance(content, dict) or not content or content.keys() - {"grid", "variants"}:
            raise ValueError("a sweep has the sections `grid` and `variants`, and no other")
        variants = _mapping(content.get("variants"), "variants") or {"": {}}
        named = {name: _settings(changes, f"variants.{name}") for name, changes in variants.items()}
        return _settings(content.get("grid"), "grid"), named
    except (ValueError, yaml.YAMLError) as error:
        raise ValueError(f"{file}: {error}") from error


def _mapping(section: Any, where: str) -> dict[str, Any]:
    if section and not isinstance(section, dict):
        raise ValueError(f"{where} must be a mapping, with a line `key: value` for each entry")
    return section or {}


def _settings(section: Any, where: str) -> Settings:
    settings: Settings = {}
    for key, value in _mapping(section, where).items():
        if isinstance(value, dict):
            raise ValueError(f"{where}.{key} is nested; write its keys with dots, as in optim.rank")
        if value == []:
            raise ValueError(f"{where}.{key} has no values")
        settings[key] = [_text(each) for each in value] if isinstance(value, list) else value
    return settings


def _text(value: Any) -> str:
    return f"[{','.join(map(_text, value))}]" if isinstance(value, list) else str(value)
