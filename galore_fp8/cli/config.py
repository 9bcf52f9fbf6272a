"""From command-line overrides, through Hydra, to the typed `Config`."""

import contextlib
import os
import re
import typing
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import yaml
from hydra import compose, initialize_config_dir
from hydra.core.config_store import ConfigStore
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Quote, QuotedString
from hydra.errors import HydraException, MissingConfigException, OverrideParseException
from omegaconf import MISSING, DictConfig, OmegaConf
from omegaconf.errors import MissingMandatoryValue, OmegaConfBaseException

from galore_fp8.errors import first_line
from galore_fp8.training.command import find_folder, resumed_config
from galore_fp8.training.config import KEY_TYPES, Command, Config, flatten, unknown_key
from galore_fp8.training.folder import has_work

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

# Every preset that was ever shipped. Any other file is the user's own, and so part of their command.
# The name of a deleted preset stays, since a run that began with it must still be found.
PRESETS = {
    "model": "tiny llama_60m llama_130m llama_350m llama_1b llama_7b llama3_8b llama3_70b "
    "qwen3_0.6b qwen3_8b qwen3_32b moe_tiny moe_60m moe_7b qwen3_30b_a3b",
    "data": "moby_dick c4 random",
    "optim": "adamw galore galore_projected galore_orthogonal galore_quality galore_full galore_c4 "
    "galore_paper muon",
    "precision": "fp8 bf16 fp32",
    "parallel": "ddp fsdp",
    "logger": "wandb none",
    "experiment": "bench_1b bench_7b 7b_24gb 7b_16gb 7b_12gb 32b_80gb 70b_h200 moe_7b_42gb 30b_a3b_80gb "
    "quality_60m quality_1024 quality_2048 c4_60m c4_130m c4_350m c4_1b c4_7b",
}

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
    stand_in_for_deleted_presets(config_dir)
    with plain_errors(), initialize_config_dir(str(CONFIG_DIR), version_base="1.3"):
        composed = compose("train", overrides, return_hydra_config=True)
        return to_config(composed, composed.hydra)


def to_config(composed: DictConfig, hydra: Any, subfolder: str = "") -> Config:
    """`hydra` is Hydra's own config, which tells what `composed` was made from. `subfolder` is of run_dir."""
    if "experiment" in composed:
        raise ValueError("an experiment's file must start with the line `# @package _global_`")
    settings = OmegaConf.masked_copy(composed, [str(key) for key in composed if key != "hydra"])
    nested: Any = OmegaConf.to_container(settings, resolve=True, throw_on_missing=True)
    if subfolder and nested.get("run_dir"):
        nested["run_dir"] = str(Path(nested["run_dir"], subfolder))
    values = flatten(nested)
    command = _command(values, hydra)
    if (
        values.get("model.pretrained")
        and values.get("data.tokenizer")
        and "data.tokenizer" not in command.keys
    ):
        nested["data"]["tokenizer"] = None  # A preset's ids would mean nothing to trained weights.
    if (command.presets or {}).get("optim") == "muon" and "optim.rank" not in command.keys:
        # An experiment's rank is for the low-rank presets, though it is composed after them all.
        nested["optim"]["rank"] = values["optim.rank"] = "full"
    command.check()
    deleted = [f"{group}/{choice}" for group, choice in nested.get("deleted", {}).items()]
    try:
        if deleted:
            raise MissingConfigException("", deleted[0])
        return Config.from_dict(nested, command)
    except (ValueError, MissingConfigException):
        # What is a mistake today may be the command of a run that an earlier release began.
        with contextlib.suppress(ValueError):
            folder = find_folder(command, values, int(os.environ.get("WORLD_SIZE", 1)))
            if folder is not None and has_work(folder):
                return resumed_config(folder, command, values, new_presets=not deleted)
        raise


def _command(values: dict[str, Any], hydra: Any) -> Command:
    """The presets that the overrides and the user's own files choose, and the keys that they set."""
    folders = [Path(source.path) for source in hydra.runtime.config_sources if source.schema == "file"]
    choices = hydra.runtime.choices
    presets: dict[str, str | None] = {}
    keys: list[str] = []

    def read(group: str, name: str | None) -> None:
        name = name and name.removesuffix(".yaml")
        file = next(filter(Path.is_file, (folder / group / f"{name}.yaml" for folder in folders)), None)
        shipped = name in PRESETS.get(group, "train").split()
        if file is None or (shipped and file.is_relative_to(CONFIG_DIR)):
            presets.update({group: name} if group in PRESETS else {})
            return
        text = file.read_text(encoding="utf-8")
        content = yaml.safe_load(text) or {}
        for entry in content.pop("defaults", []):
            if isinstance(entry, dict):  # such as {"override /optim": "adamw"}
                named = next(iter(entry)).split()[-1].lstrip("/")
                read(named, choices.get(named))
            elif entry != "_self_":
                parent, _, stem = str(Path("/", group, entry)).rpartition("/")
                read(parent.lstrip("/"), stem)
        header = re.search(r"^#\s*@package\s+(\S+)", text, re.MULTILINE)
        package = header[1] if header else group
        keys.extend(flatten(content, f"{package}.".removeprefix("_global_").lstrip(".")))

    read("", hydra.job.config_name)
    for override in OverridesParser.create().parse_overrides(list(hydra.overrides.task)):
        key = override.key_or_group
        if key in choices and not isinstance(override.value(), dict):
            read(key, choices[key])
        else:
            keys.extend(flatten({key: override.value()}))
    given = {".".join(key.split(".")[:2]) for key in keys} - {"run_dir"}  # Some keys hold a dictionary.
    return Command(presets, {key: value for key, value in values.items() if key in given})


def stand_in_for_deleted_presets(config_dir: str | Path | None) -> None:
    """Let Hydra compose a command that names one, so that `to_config` can look for its run."""
    store = ConfigStore.instance()
    for group, names in PRESETS.items():
        store.repo.pop(group, None)  # Hydra would merge a stand-in into a file of the same name.
        for name in names.split():
            if not any(Path(top, group, f"{name}.yaml").exists() for top in (CONFIG_DIR, config_dir) if top):
                store.store(name, {"deleted": {group: name}}, group, "_global_")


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
            shipped = {file.stem for file in (CONFIG_DIR / group).glob("*.yaml")}
            options = sorted(shipped | set(error.options or ()) - set(PRESETS.get(group, "").split()))
            own = f", or set {_KEY_FOR_A_PATH[group]}={choice}" if group in _KEY_FOR_A_PATH else ""
            return f"{group}={choice} does not exist; choose from {', '.join(options)}{own}"
    if match := re.search(r"Could not override '([\w.]+)'", text):
        groups = [folder.name for folder in CONFIG_DIR.iterdir() if folder.is_dir()]
        if match[1] in groups:
            return f"{match[1]}= chooses from a group, and this config has none; change its file instead"
        return unknown_key(match[1], [*KEY_TYPES, *groups])
    if match := re.search(r"Ambiguous value for argument '(.*)'", text):
        return f"{match[1]} gives several values; add -m to run each of them"
    if isinstance(error, OmegaConfBaseException) and error.full_key:
        return f"{error.full_key}: {first_line(error)}"
    cause = f": {first_line(error.__cause__)}" if error.__cause__ else ""
    return " ".join(text.split("Config search path")[0].split()) + cause
