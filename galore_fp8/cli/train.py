"""`galore-fp8 train`: a Hydra application, so its flags, launchers and sweepers all apply."""

import contextlib
import dataclasses
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from urllib.parse import quote

import hydra
from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf

from galore_fp8.cli.config import CONFIG_DIR, plain_errors, quote_text, to_config


def main(argv: list[str]) -> int:
    arguments = quote_text(argv, multirun=bool({"-m", "--multirun"} & set(argv)))
    failures: list[Exception] = []

    @hydra.main(str(CONFIG_DIR), "train", version_base="1.3")
    def job(composed: DictConfig) -> float | None:
        if HydraConfig.get().mode == RunMode.MULTIRUN:
            return _run(composed, _job_name(composed, arguments))
        try:
            return _run(composed)
        except Exception as error:  # Hydra would add a line that names the job, and there is only one.
            failures.append(error)
            return None

    with plain_errors(), _command_line(arguments):
        job()
        if failures:
            raise failures[0]
    return 0


def _run(composed: DictConfig, subfolder: str = "") -> float | None:
    """Returns the validation loss: the objective, for a sweeper that wants one."""
    config = to_config(composed)
    if config.run_dir is not None and subfolder:
        config = dataclasses.replace(config, run_dir=str(Path(config.run_dir) / subfolder))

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


def _job_name(composed: DictConfig, arguments: list[str]) -> str:
    """The subfolder of `run_dir` for one job of a multirun, named by the values that vary."""
    job = dict(given.split("=", 1) for given in HydraConfig.get().overrides.task if "=" in given)
    typed = OverridesParser.create().parse_overrides([a for a in arguments if a.partition("=")[0] in job])
    fixed = {override.get_key_element() for override in typed if not override.is_sweep_override()}
    varied = {key: value.strip("'") for key, value in job.items() if key not in fixed}
    if "run_dir" in varied or OmegaConf.is_interpolation(composed, "run_dir"):
        return ""
    return ",".join(f"{key}={quote(value, safe='')}" for key, value in varied.items())
