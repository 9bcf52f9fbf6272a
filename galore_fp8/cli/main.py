"""The `galore-fp8` command. A subcommand's module is imported only when it runs, so `--help` is quick."""

import difflib
import errno
import logging
import os
import sys
from pathlib import Path
from pkgutil import resolve_name

from galore_fp8 import __version__
from galore_fp8.errors import TrainingError
from galore_fp8.training.launch import is_first_to_report

# Each is a function `(argv) -> exit status` in a module of this package.
COMMANDS = {
    "train": ("train:main", "train a model, or resume a run"),
    "data": ("data:main", "print training sequences as the model will see them"),
    "smoke": ("tools:smoke", "check every kernel against its reference on this device"),
    "bench": ("bench:main", "time the kernels and the training step beside other libraries"),
    "sweep": ("sweep:sweep", "run a grid of trials"),
    "report": ("sweep:report", "write tables and plots for a folder of runs"),
    "estimate": ("tools:estimate", "print the GPU memory that a config needs"),
    "eval": ("tools:evaluate", "measure the loss of a trained model"),
    "generate": ("tools:generate", "print what a run or a model makes of a prompt"),
    "export": ("tools:export", "write a run's weights as a transformers model"),
}


def main(argv: list[str] | None = None) -> int:
    name, *arguments = (sys.argv[1:] if argv is None else argv) or ["--help"]
    if name in ("-h", "--help", "--version"):
        print(f"galore-fp8 {__version__}" if name == "--version" else _usage())
        return 0
    _log_to_stderr()
    try:
        return resolve_name(f"galore_fp8.cli.{_function_of(name)}")(arguments)
    except (ValueError, OSError, TrainingError) as error:
        if os.environ.get("HYDRA_FULL_ERROR") == "1":
            raise
        if is_first_to_report(str(error)):
            print("error:", *(line.strip() for line in str(error).splitlines()), file=sys.stderr)
        return 2 if isinstance(error, ValueError) else 1
    except KeyboardInterrupt:
        return 130


def _function_of(name: str) -> str:
    if name not in COMMANDS:
        nearest = difflib.get_close_matches(name, COMMANDS, n=1)
        advice = f"did you mean {nearest[0]}?" if nearest else f"choose from {', '.join(COMMANDS)}"
        raise ValueError(f"unknown command {name!r}; {advice}")
    return COMMANDS[name][0]


def _usage() -> str:
    commands = "".join(f"  {name:10}{summary}\n" for name, (_, summary) in COMMANDS.items())
    return f"usage: galore-fp8 COMMAND [ARGUMENTS]\n\n{commands}\nEach command takes --help."


class _Console(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        from tqdm import tqdm

        level = "" if record.levelno <= logging.INFO else f"{record.levelname.lower()}: "
        try:
            tqdm.write(level + record.getMessage(), file=sys.stderr)  # above any progress bar
        except OSError as error:  # No line is worth a run, which may be about to save.
            if error.errno in (errno.EPIPE, errno.EIO):  # Ctrl-C has ended a `tee`, or the terminal is gone.
                with Path(os.devnull).open("wb") as nowhere:
                    os.dup2(nowhere.fileno(), sys.stderr.fileno())


def _log_to_stderr() -> None:
    logger = logging.getLogger("galore_fp8")
    # The other ranks would only repeat the first.
    logger.setLevel(logging.INFO if os.environ.get("RANK", "0") == "0" else logging.ERROR)
    if not any(isinstance(handler, _Console) for handler in logger.handlers):
        logger.addHandler(_Console())
