"""From command-line overrides, through Hydra, to the typed `Config`."""

import contextlib
import re
import typing
from collections.abc import Iterator, Sequence
from pathlib import Path

import yaml
from hydra import compose, initialize_config_dir
from hydra.core.config_store import ConfigStore
from hydra.core.override_parser.types import Quote, QuotedString
from hydra.errors import HydraException, MissingConfigException, OverrideParseException
from omegaconf import MISSING, DictConfig, OmegaConf
from omegaconf.errors import MissingMandatoryValue, OmegaConfBaseException

from galore_fp8.training.config import KEY_TYPES, Config, unknown_key

_PACKAGE = Path(__file__).resolve().parents[1]
# A wheel carries the configs inside the package, and a checkout has them beside it.
CONFIG_DIR = _PACKAGE / "configs" if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent / "configs"

_TEXT_KEYS = {key for key, hint in KEY_TYPES.items() if str in (hint, *typing.get_args(hint))}
_LIST_KEYS = {key for key, hint in KEY_TYPES.items() if tuple[str, ...] in typing.get_args(hint)}
# One pair of brackets around it all. Any others are those of a glob.
_LIST = re.compile(r"\[((?:[^\[\]]|\[[^\[\]]*\])*)\]")
_COMMA_OUTSIDE_BRACKETS = re.compile(r",(?![^\[]*\])")
_OVERRIDE = re.compile(r"(\+{0,2})([\w.]+)=(.*)", re.DOTALL)
_KEY_FOR_A_PATH = {"data": "data.path", "model": "model.pretrained"}

_BASE = Config().to_dict()
_BASE["data"]["path"] = MISSING  # An experiment that chooses no data must not get the sample in silence.
ConfigStore.instance().store("base", _BASE)


def load_config(overrides: Sequence[str] = (), config_dir: str | Path | None = None) -> Config:
    """The config that `train.py` would run. `config_dir` holds further choices for the groups."""
    overrides = quote_text(overrides)
    if config_dir is not None:
        if not Path(config_dir).is_dir():
            raise ValueError(f"the config folder {config_dir} does not exist")
        overrides.append(f"hydra.searchpath=[{_quoted(f'file://{Path(config_dir).resolve()}')}]")
    with plain_errors(), initialize_config_dir(str(CONFIG_DIR), version_base="1.3"):
        return to_config(compose("train", overrides))


def to_config(composed: DictConfig) -> Config:
    if "experiment" in composed:
        raise ValueError("an experiment's file must start with the line `# @package _global_`")
    return Config.from_dict(OmegaConf.to_container(composed, resolve=True, throw_on_missing=True))


def quote_text(arguments: Sequence[str], *, multirun: bool = False) -> list[str]:
    """Quote the values of text keys, so that a path may hold spaces, `=`, commas and accents.

    In a multirun, commas still separate the values to try.
    """
    quoted = []
    for argument in arguments:
        match = _OVERRIDE.fullmatch(argument)
        if match and match[2] in _TEXT_KEYS | _LIST_KEYS and not match[3].startswith(("'", '"')):
            prefix, key, text = match.groups()
            values = _COMMA_OUTSIDE_BRACKETS.split(text) if multirun and key != "run_dir" else [text]
            argument = f"{prefix}{key}=" + ",".join(_quote_value(key, value) for value in values)
        quoted.append(argument)
    return quoted


@contextlib.contextmanager
def plain_errors() -> Iterator[None]:
    """Turn the complaints of Hydra, OmegaConf and YAML into a ValueError of one line."""
    try:
        yield
    except (HydraException, OmegaConfBaseException, yaml.YAMLError) as error:
        raise ValueError(_explain(error)) from error


def _quote_value(key: str, text: str) -> str:
    listed = _LIST.fullmatch(text) if key in _LIST_KEYS else None
    if listed is None:
        return text if text == "null" else _quoted(text)
    items = [item.strip() for item in listed[1].split(",")]
    if any(item.startswith(("'", '"')) for item in items):
        return text
    return f"[{','.join(_quoted(item) for item in items if item)}]"


def _quoted(text: str) -> str:
    return QuotedString(text, Quote.single).with_quotes()


def _explain(error: Exception) -> str:
    text = str(error).strip()
    if isinstance(error, MissingMandatoryValue):
        return f"{error.full_key} has no default in this config; give it as {error.full_key}=VALUE"
    if isinstance(error, OverrideParseException):
        return (
            f"cannot read {error.override!r} as KEY=VALUE; quote a value that has spaces, as in "
            "data.path='my text.txt', or through make ARGS=\"data.path='my text.txt'\""
        )
    if isinstance(error, MissingConfigException):
        group, _, choice = str(error.missing_cfg_file).partition("/")
        if (CONFIG_DIR / group).is_dir():
            shipped = sorted(file.stem for file in (CONFIG_DIR / group).glob("*.yaml"))
            own = f", or set {_KEY_FOR_A_PATH[group]}={choice}" if group in _KEY_FOR_A_PATH else ""
            return f"{group}={choice} does not exist; choose from {', '.join(error.options or shipped)}{own}"
    if match := re.search(r"Could not override '([\w.]+)'", text):
        groups = [folder.name for folder in CONFIG_DIR.iterdir() if folder.is_dir()]
        if match[1] in groups:
            return f"{match[1]}= chooses from a group, and this config has none; change its file instead"
        return unknown_key(match[1], [*KEY_TYPES, *groups])
    if match := re.search(r"Ambiguous value for argument '(.*)'", text):
        return f"{match[1]} gives several values; add -m to run each of them"
    if isinstance(error, OmegaConfBaseException) and error.full_key:
        return f"{error.full_key}: {text.splitlines()[0]}"
    cause = f": {str(error.__cause__).splitlines()[0]}" if error.__cause__ else ""
    return " ".join(text.split("Config search path")[0].split()) + cause
