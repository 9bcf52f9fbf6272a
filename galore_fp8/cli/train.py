"""`galore-fp8 train`: a Hydra application, so its flags, launchers and sweepers all apply."""

import argparse
import contextlib
import os
import sys
from collections.abc import Iterator
from urllib.parse import quote

import hydra
from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf

from galore_fp8.cli.config import (
    CONFIG_DIR,
    load_config,
    plain_errors,
    quote_text,
    stand_in_for_deleted_presets,
    to_config,
)

# A run keeps its files in run_dir, so Hydra needs no folder and no log of its own. These are not in
# train.yaml, since they must also hold for a run's saved config.
_NO_HYDRA_OUTPUT = (
    "hydra/job_logging=none", "hydra/hydra_logging=none", "hydra.output_subdir=null", "hydra.run.dir=.",
    "hydra.sweep.dir=runs", "hydra.sweep.subdir=.",
)  # fmt: skip
_FLAGS_WITH_A_VALUE = (
    ("--cfg", "-c"), ("--package", "-p"), ("--config-dir", "-cd"), ("--config-name", "-cn"),
    ("--config-path", "-cp"), ("--info", "-i"), ("--experimental-rerun",),
)  # fmt: skip


def main(argv: list[str]) -> int:
    flags, overrides, options = _separate(argv)
    overrides = quote_text(overrides, multirun=bool({"-m", "--multirun"} & set(flags)))
    if options.cfg == "job" and not (options.package or options.config_name or options.config_path):
        # Hydra would print the preset's rates, before they are fitted to the model.
        with contextlib.suppress(ValueError):
            print(OmegaConf.to_yaml(load_config(overrides, options.config_dir).to_dict()), end="")
            return 0
    if not {"-h", "--help"} & set(flags):
        stand_in_for_deleted_presets(options.config_dir)
    failures: list[Exception] = []

    @hydra.main(str(CONFIG_DIR), "train", version_base="1.3")
    def job(composed: DictConfig) -> float | None:
        if HydraConfig.get().mode == RunMode.MULTIRUN:
            return _run(composed, _job_name(composed, overrides))
        try:
            return _run(composed)
        except Exception as error:  # Hydra would add a line that names the job, and there is only one.
            failures.append(error)
            return None

    with plain_errors(), _command_line([*_NO_HYDRA_OUTPUT, *overrides, *flags]):
        job()
        if failures:
            raise failures[0]
    return 0


def _separate(argv: list[str]) -> tuple[list[str], list[str], argparse.Namespace]:
    """The flags, the overrides, and the flags' values. Hydra refuses a flag between two overrides."""
    parser = argparse.ArgumentParser(prog="galore-fp8 train", add_help=False)
    for names in _FLAGS_WITH_A_VALUE:
        parser.add_argument(*names, nargs="?")
    options, rest = parser.parse_known_args(argv)
    overrides = [argument for argument in rest if not argument.startswith("-")]
    return [argument for argument in argv if argument not in overrides], overrides, options


def _run(composed: DictConfig, subfolder: str = "") -> float | None:
    """Returns the validation loss: the objective, for a sweeper that wants one."""
    config = to_config(composed, HydraConfig.get(), subfolder)

    from galore_fp8.training.loop import train  # Only now, since torch takes seconds to load.

    result = train(config)
    if result is None:
        sys.exit(0)  # A signal has stopped this job, and is meant for the other jobs too.
    return result.get("val_loss")


@contextlib.contextmanager
def _command_line(arguments: list[str]) -> Iterator[None]:
    """Hydra reads sys.argv, and reports errors itself unless told not to."""
    previous = sys.argv, os.environ.get("HYDRA_FULL_ERROR", "0")
    sys.argv, os.environ["HYDRA_FULL_ERROR"] = ["galore-fp8 train", *arguments], "1"
    try:
        yield
    finally:
        sys.argv, os.environ["HYDRA_FULL_ERROR"] = previous


def _job_name(composed: DictConfig, overrides: list[str]) -> str:
    """The subfolder of `run_dir` for one job of a multirun, named by the values that vary."""
    job = dict(given.split("=", 1) for given in HydraConfig.get().overrides.task if "=" in given)
    typed = OverridesParser.create().parse_overrides([o for o in overrides if o.partition("=")[0] in job])
    fixed = {override.get_key_element() for override in typed if not override.is_sweep_override()}
    varied = {key: value.strip("'") for key, value in job.items() if key not in fixed}
    if "run_dir" in varied or OmegaConf.is_interpolation(composed, "run_dir"):
        return ""
    return ",".join(f"{key}={quote(value, safe='')}" for key, value in varied.items())
