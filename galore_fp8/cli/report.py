"""`galore-fp8 report`. Names and messages come from users, and must stay text in Markdown and in CSV."""

import argparse
import csv
import functools
import io
import re
from pathlib import Path

from galore_fp8.cli.config import CONFIG_DIR, load_config
from galore_fp8.cli.tables import format_table
from galore_fp8.tools.sweep.summary import Result, Summary, summarize
from galore_fp8.training.config import Config

DESCRIPTION = "Compare the runs under DIR: write report.md, report.csv, loss_tokens.png and loss_time.png."
_CSV_COLUMNS = (
    "name", "seeds", "loss_mean", "loss_std", "loss_min", "loss_max", "tokens", "tokens_per_s", "seconds",
    "peak_memory_gib", "target_loss", "seconds_to_target", "shared_device", "settings", "problem",
)  # fmt: skip


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(prog="galore-fp8 report", description=DESCRIPTION)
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
