"""Which run a command means, and with which settings.

Defaults and presets change from release to release. So a run is found by what its user gave, and goes on with
the settings that it recorded. Importing this does not load torch.
"""

import contextlib
import dataclasses
import hashlib
import itertools
import json
from pathlib import Path
from typing import Any

from galore_fp8.training.config import Command, Config, choose_defaults, flatten, nest
from galore_fp8.training.default_rates import widening
from galore_fp8.training.folder import FORMER_VALUES, RECORD, RESULT, RunRecord, has_work, read_json, read_run

_RUNS = Path("runs")
# Records of version 1 hold no command. These are the defaults and presets that release 0.1 made them from.
_PRESETS_0_1 = Path(__file__).with_name("presets_0_1.json")


def find_run(config: Config, world_size: int) -> tuple[Path, Config]:
    """The folder of the run that `config` asks for, and the settings to train it with."""
    command, values = config.given(), config.flat()
    folder = find_folder(command, values, world_size)
    if folder is None:
        stem = f"{config.precision}-{config.optim.method}-{_name_of(command, world_size)}"
        folders = (_RUNS / (stem if attempt == 1 else f"{stem}-{attempt}") for attempt in itertools.count(1))
        return next(folder for folder in folders if not (folder / RECORD).exists()), config
    if has_work(folder):
        config = _keeping_batch(folder, resumed_config(folder, command, values), world_size)
    return folder, config


def find_folder(command: Command, values: dict[str, Any], world_size: int) -> Path | None:
    """`run_dir`, or an unfinished run of this command. `values` are the settings that it gives today."""
    if values.get("run_dir") is not None:
        return Path(str(values["run_dir"])).expanduser()
    found = []
    for folder in sorted(file.parent for file in _RUNS.glob(f"*/{RECORD}")):
        with contextlib.suppress(ValueError, OSError):  # Someone else's folder is no reason to stop.
            if not (folder / RESULT).exists() and _is_run_of(folder, command, values, world_size):
                found.append(folder)
    return max(found, key=has_work, default=None)


def resumed_config(
    folder: Path, command: Command, values: dict[str, Any], *, new_presets: bool = True
) -> Config:
    """The recorded settings, with what `command` says for the first time laid over them."""
    record = read_run(folder)
    before = record.command or _command_of_version_1(record, command)
    keys = _keys_said(command, values, before)
    old_presets, presets = before.presets or {}, command.presets or {}
    # A preset that is chosen anew speaks for its whole section, and an experiment for all of them.
    groups = {group for group, _ in presets.items() - old_presets.items()}
    if groups and not new_presets:
        raise ValueError(f"{folder} did not begin with these presets")
    reset = {key: values[key] for key in values if groups & {"experiment", key.partition(".")[0]}}
    news = {key: value for key, value in keys.items() if (key, value) not in before.keys.items()}
    config = Config.from_dict(nest(record.config.flat() | reset | news | {"run_dir": values.get("run_dir")}))
    width = config.model.hidden_size
    if (
        "optim.lr" in reset
        and not config.model.pretrained
        and widening(width) != widening(values["model.hidden_size"])
    ):
        raise ValueError(
            f"a preset's rates follow the width, so with it name {folder}'s model too, of width {width}"
        )
    kept = {key: value for key, value in before.keys.items() if key not in reset}
    config = config.given_by(Command(None if command.presets is None else old_presets | presets, kept | keys))
    return choose_defaults(config) if "optim.lr" in reset else config  # Only the record may say `pretrained`.


def _keeping_batch(folder: Path, config: Config, world_size: int) -> Config:
    """A step's text follows from the global batch. So other ranks share the recorded one among them."""
    record, train = read_run(folder), config.train
    before, batch = record.config.train, record.batch_size
    keys = ("micro_batch_size", "grad_accum", "batch_size")
    if any(getattr(train, key) != getattr(before, key) for key in keys):
        return config
    if (folder / RESULT).exists() and train.steps == before.steps:
        return config
    with contextlib.suppress(ValueError):
        if train.sequences(world_size) == batch:
            return config
    share, rest = divmod(batch, world_size)
    if rest:
        other = train.micro_batch_size * world_size * max(1, share // train.micro_batch_size)
        raise ValueError(
            f"{folder} takes {batch} sequences a step, which {world_size} ranks cannot share; change NPROC, "
            f"or give train.batch_size={other} train.grad_accum=null, which repeats or skips some text"
        )
    size = max(size for size in range(1, train.micro_batch_size + 1) if share % size == 0)
    train = dataclasses.replace(train, micro_batch_size=size, grad_accum=None, batch_size=batch)
    return dataclasses.replace(config, train=train).given_by(config.given())


def _is_run_of(folder: Path, command: Command, values: dict[str, Any], world_size: int) -> bool:
    record = read_run(folder)
    if record.command is None:
        named_so = _digest(read_json(folder / RECORD)["config"], world_size) in folder.name
    else:
        automatic = record.config.run_dir is None or _name_of(command, world_size) in folder.name
        named_so = automatic and record.world_size == world_size
    before = record.command or _command_of_version_1(record, command)
    if command.presets is None and before.presets is None:
        recorded = record.config.flat()
        return named_so and all(recorded[key] == values[key] for key in _keys_said(command, values, before))
    return named_so and before == command


def _keys_said(command: Command, values: dict[str, Any], before: Command) -> dict[str, Any]:
    """A `Config` built in Python cannot tell a default from the same value given, so the record decides."""
    if command.presets is not None:
        return command.keys
    return {key: values[key] for key in before.keys if key in values} | command.keys


def _command_of_version_1(record: RunRecord, guess: Command) -> Command:
    """The command nearest to `guess` that gave the recorded settings. It is `guess` if that gave them."""
    release = read_json(_PRESETS_0_1)
    presets, expected = release["presets"], FORMER_VALUES | flatten(release["defaults"])
    if guess.presets is not None:
        experiment = presets.get(f"experiment/{guess.presets.get('experiment')}", {})
        for group, choice in (release["choices"] | experiment.get("choices", {}) | guess.presets).items():
            expected |= presets.get(f"{group}/{choice}", {})
    recorded = {key: value for key, value in record.config.flat().items() if key != "run_dir"}
    others = {key for key in recorded if key not in guess.keys and recorded[key] != expected.get(key)}
    keys = {key: value for key, value in recorded.items() if key in others or key in guess.keys}
    if guess.presets is None:
        return Command(None, keys)
    sections = {key.partition(".")[0] for key in others} | ({"experiment"} if others else set())
    fitting = {
        group: choice
        for group, choice in guess.presets.items()
        if group not in sections and (choice is None or f"{group}/{choice}" in presets)
    }
    return Command(fitting, keys)


def _name_of(command: Command, world_size: int) -> str:
    return _digest(json.dumps(dataclasses.asdict(command), sort_keys=True), world_size)


def _digest(settings: Any, world_size: int) -> str:
    return hashlib.sha256(json.dumps([settings, world_size]).encode()).hexdigest()[:8]
