"""`galore-fp8 sweep`."""

import argparse
import dataclasses
import fnmatch
import logging
import signal
from pathlib import Path

from galore_fp8.cli import report
from galore_fp8.cli.config import CONFIG_DIR, load_config
from galore_fp8.cli.main import main as run_command
from galore_fp8.tools.sweep.grid import Trial, read_trials
from galore_fp8.training.config import Config

logger = logging.getLogger(__name__)

DESCRIPTION = """\
Run a grid of trials, each in its own process, over the GPUs at hand, and then write their report.
The same command skips the trials that are finished and resumes the others."""
_SWEEPS = CONFIG_DIR / "sweep"


def main(argv: list[str]) -> int:
    arguments = _parse(argv)
    file = _find(arguments.sweep)
    folder = (arguments.out or Path("runs", "sweeps", file.stem)).expanduser()
    chosen = _select(read_trials(file, arguments.overrides), arguments.only)
    trials = dict(_compose(trial, folder, arguments.config_dir) for trial in chosen)
    if arguments.list:
        print(*(trial.name for trial in trials), sep="\n")
        return 0

    from galore_fp8.tools.sweep.launch import run_sweep  # Only now, since torch takes seconds to load.

    previous = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        failed = run_sweep(trials, folder, run_command, arguments.at_once)
    except KeyboardInterrupt:
        logger.info("stopped; the same command goes on from here")
        raise
    finally:
        signal.signal(signal.SIGTERM, previous)

    if len(failed) < len(trials):
        report.main([str(folder.absolute())])
    if failed:
        logger.error("%d of %d trials failed: %s", len(failed), len(trials), " ".join(failed))
    return int(bool(failed))


def _find(name: str) -> Path:
    for file in (_SWEEPS / f"{name}.yaml", Path(name).expanduser()):
        if file.is_file():
            return file
    raise ValueError(f"there is no sweep {name!r}; choose from {_names()}, or give a YAML file")


def _names() -> str:
    return ", ".join(sorted(file.stem for file in _SWEEPS.glob("*.yaml")))


def _select(trials: list[Trial], patterns: list[str]) -> list[Trial]:
    for pattern in patterns:
        if not any(fnmatch.fnmatchcase(trial.name, pattern) for trial in trials):
            raise ValueError(f"--only {pattern!r} matches no trial; --list shows their names")
    return [trial for trial in trials if any(fnmatch.fnmatchcase(trial.name, p) for p in patterns or ["*"])]


def _compose(trial: Trial, folder: Path, config_dir: Path | None) -> tuple[Trial, Config]:
    """The trial with all its arguments, and its config: a mistake shows before any trial runs."""
    # The W&B group comes first, so that a setting may replace it.
    overrides = (f"logger.group={folder.resolve().name}", *trial.overrides, f"run_dir={folder / trial.name}")
    try:
        config = load_config(overrides, config_dir)
    except ValueError as error:
        raise ValueError(f"trial {trial.name}: {error}") from error
    flags = () if config_dir is None else (f"--config-dir={config_dir}",)
    return dataclasses.replace(trial, overrides=(*flags, *overrides)), config


def _parse(argv: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="galore-fp8 sweep", description=DESCRIPTION)
    add = parser.add_argument
    add("sweep", metavar="SWEEP", help=f"a YAML file, or one of {_names()}")
    add("overrides", nargs="*", metavar="KEY=VALUE", help="for every trial; KEY=A,B,C is an axis of the grid")
    add("--out", type=Path, metavar="DIR", help="(default: runs/sweeps/SWEEP)")
    add("--at-once", type=int, default=1, metavar="N", help="trials that share each device (default: 1)")
    add("--only", action="append", default=[], metavar="PATTERN", help="trials to run: 'adamw*'; repeatable")
    add("--config-dir", type=Path, metavar="DIR", help="further choices for the groups, as for train")
    add("--list", action="store_true", help="check the trials' settings and print their names")
    arguments = parser.parse_intermixed_args(argv)
    if arguments.at_once < 1:
        raise ValueError(f"--at-once must be 1 or more, not {arguments.at_once}")
    return arguments
