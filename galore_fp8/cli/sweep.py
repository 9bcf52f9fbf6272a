"""`galore-fp8 sweep` and `report`: run a grid of trials, and compare runs."""

import argparse
import csv
import dataclasses
import fnmatch
import functools
import io
import logging
import re
import signal
from pathlib import Path

from galore_fp8.cli.config import CONFIG_DIR, load_config
from galore_fp8.cli.main import main as run_command
from galore_fp8.cli.tables import format_table
from galore_fp8.tools.sweep.grid import Trial, read_trials
from galore_fp8.tools.sweep.summary import Result, Summary, summarize
from galore_fp8.training.config import Config

logger = logging.getLogger(__name__)

_SWEEP_HELP = """\
Run a grid of trials, each in its own process, over the GPUs at hand, and then write their report.
The same command skips the trials that are finished and resumes the others."""
_SWEEPS = CONFIG_DIR / "sweep"
_REPORT_HELP = "Compare the runs under DIR: write report.md, report.csv, loss_tokens.png and loss_time.png."
_CSV_COLUMNS = (
    "name", "seeds", "loss_mean", "loss_std", "loss_min", "loss_max", "tokens", "tokens_per_s", "seconds",
    "peak_memory_gib", "target_loss", "seconds_to_target", "shared_device", "settings", "problem",
)  # fmt: skip


def sweep(argv: list[str]) -> int:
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
        report([str(folder.absolute())])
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
    parser = argparse.ArgumentParser(prog="galore-fp8 sweep", description=_SWEEP_HELP)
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


def report(argv: list[str]) -> int:
    """Names and messages come from users, and must stay text in Markdown and in CSV."""
    parser = argparse.ArgumentParser(prog="galore-fp8 report", description=_REPORT_HELP)
    parser.add_argument("folder", type=Path, metavar="DIR")
    parser.add_argument("--out", type=Path, metavar="DIR", help="where to write (default: DIR)")
    parser.add_argument(
        "--target",
        metavar="LOSS",
        help="time the runs to this loss, or to the final one of the row with this name "
        "(default: that of the best AdamW, or else of the last row)",
    )
    arguments = parser.parse_args(argv)

    from galore_fp8.tools.sweep.plots import write_plots  # Only now, since matplotlib is slow to load.

    summary = summarize(arguments.folder.expanduser(), arguments.target, _presets)
    out = (arguments.out or arguments.folder).expanduser()
    out.mkdir(parents=True, exist_ok=True)
    figures = write_plots(summary, out)
    text = markdown(summary)
    links = "".join(f"\n![{caption}]({name})\n" for name, caption in figures.items())
    (out / "report.md").write_text(text + links, encoding="utf-8")
    (out / "report.csv").write_text(csv_text(summary), encoding="utf-8", newline="")
    print(f"{text}\nThe tables and plots are in {out}")
    return 0


@functools.cache
def _presets() -> dict[str, Config]:
    files = [file for group in ("model", "optim") for file in sorted((CONFIG_DIR / group).glob("*.yaml"))]
    return {choice: load_config([choice]) for choice in (f"{file.parent.name}={file.stem}" for file in files)}


def markdown(summary: Summary) -> str:
    lines = [f"# {_escaped(summary.title)}", ""]
    if summary.target is not None:
        titles = ["Run", "Seeds", summary.metric_name, "Tokens/s", "Peak GiB", "Time"]
        titles.append(f"Time to {summary.target:.3f}")
        rows = [_cells(result, summary.target) for result in summary.results]
        lines.append(format_table([titles, *rows], markdown=True))
        lines += ["", "Loss is the mean ± the standard deviation over seeds, and memory the peak reserved."]
        lines.append("Times leave out start-up and evaluation.")
        if any(result.shared for result in summary.results):
            lines.append("† Trials ran side by side on one device, so their speeds and times do not compare.")
        if len({(r.circumstances["data"], r.circumstances["tokenizer"]) for r in summary.results}) > 1:
            lines.append("The rows differ in their text or their tokenizer, so their losses do not compare.")
        lines.append("")
    if summary.problems:
        lines += ["Left out:", ""]
        lines += [*(f"- {_escaped(name)}: {_escaped(why)}" for name, why in summary.problems.items()), ""]
    return "\n".join(lines)


def csv_text(summary: Summary) -> str:
    rows = [_record(result, summary) for result in summary.results]
    rows += [{"name": name, "seeds": 0, "problem": why} for name, why in summary.problems.items()]
    text = io.StringIO()
    writer = csv.DictWriter(text, _CSV_COLUMNS, quoting=csv.QUOTE_NONNUMERIC)
    writer.writeheader()
    writer.writerows({column: _inert(value) for column, value in row.items()} for row in rows)
    return text.getvalue()


def _cells(result: Result, target: float) -> list[str]:
    reached = result.seconds_to(target)
    return [
        _escaped(result.name),
        str(len(result.losses)),
        f"{result.loss:.4f}" + ("" if result.spread is None else f" ± {result.spread:.4f}"),
        f"{result.tokens_per_s:,.0f}" + "†" * result.shared,
        "–" if result.peak_memory_gib is None else f"{result.peak_memory_gib:.1f}",
        _duration(result.seconds[-1]),
        "not reached" if reached is None else _duration(reached),
    ]


def _record(result: Result, summary: Summary) -> dict[str, object]:
    finals = result.losses[:, -1].tolist()
    assert summary.target is not None
    return {
        "name": result.name,
        "seeds": len(finals),
        "loss_mean": result.loss,
        "loss_std": result.spread,
        "loss_min": min(finals),
        "loss_max": max(finals),
        "tokens": round(result.tokens[-1]),
        "tokens_per_s": result.tokens_per_s,
        "seconds": float(result.seconds[-1]),
        "peak_memory_gib": result.peak_memory_gib,
        "target_loss": summary.target,
        "seconds_to_target": result.seconds_to(summary.target),
        "shared_device": int(result.shared),
        "settings": " ".join(result.differences(summary.results).values()),
    }


def _duration(seconds: float) -> str:
    if seconds < 600:
        return f"{seconds:.1f} s"
    return f"{seconds / 60:.1f} min" if seconds < 36_000 else f"{seconds / 3600:.1f} h"


def _escaped(text: str) -> str:
    """One line with no markup. An underscore inside a word is none."""
    line = " ".join(text.split()).replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")
    return re.sub(r"[\\`*\[\]|~$#]|^[-+]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", line)


def _inert(value: object) -> object:
    """A spreadsheet runs a cell that starts like a formula, unless an apostrophe comes first."""
    if isinstance(value, str) and re.match(r"[\t\r\n]|\s*[=+\-@]", value):
        return f"'{value}"
    return value
