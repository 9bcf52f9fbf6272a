"""A summary's loss curves, against tokens and against time."""

import itertools
import textwrap
from pathlib import Path

import numpy as np
from matplotlib import colormaps, rc_context
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter

from galore_fp8.tools.sweep.summary import Summary

# Runs end within hundredths of each other, so the axis leaves out the steep part before this share of a run.
_STEEP_SHARE = 0.4
_TIME_UNITS = {"hours": 3600, "minutes": 60, "seconds": 1}


def write_plots(summary: Summary, folder: Path) -> dict[str, str]:
    """Returns the files' names, with a caption for each."""
    if not summary.results:
        return {}
    longest = max(result.seconds[-1] for result in summary.results)
    unit = next((name for name, size in _TIME_UNITS.items() if longest > 5 * size), "seconds")
    shared = ", on a shared device" if any(result.shared for result in summary.results) else ""
    with rc_context({"text.parse_math": False}):  # a name may hold dollar signs
        figure = _draw(summary, [result.tokens for result in summary.results], "Tokens")
        figure.axes[0].xaxis.set_major_formatter(EngFormatter(sep=""))
        figure.savefig(folder / "loss_tokens.png", dpi=150, bbox_inches="tight")
        times = [result.seconds / _TIME_UNITS[unit] for result in summary.results]
        figure = _draw(summary, times, f"Training time in {unit}{shared}")
        figure.savefig(folder / "loss_time.png", dpi=150, bbox_inches="tight")
    return {"loss_tokens.png": "Loss against tokens", "loss_time.png": "Loss against training time"}


def _draw(summary: Summary, positions: list[np.ndarray], x_label: str) -> Figure:
    """Each line is the mean over seeds, in a band from the lowest seed to the highest."""
    figure = Figure(figsize=(7, 4.5))
    axes = figure.subplots()
    styles = itertools.cycle(itertools.product(("-", "--", ":", "-."), colormaps["tab10"](range(10))))
    lines, labels = [], []
    for result, x, (dashes, color) in zip(summary.results, positions, styles, strict=False):
        lines += axes.plot(x, result.curve, color=color, ls=dashes, lw=1.5, marker="o", ms=4, markevery=[-1])
        axes.fill_between(x, result.losses.min(0), result.losses.max(0), color=color, alpha=0.15, lw=0)
        labels.append(textwrap.fill(f"{result.loss:.3f}  {result.name}", 50, subsequent_indent=" " * 11))
    if summary.target is not None:
        axes.axhline(summary.target, color="gray", ls="--", lw=0.8)
    axes.legend(lines, labels, loc="upper left", bbox_to_anchor=(1.01, 1), frameon=False, fontsize=9)
    axes.set(xlabel=x_label, ylabel=summary.metric_name, xlim=(0, None), ylim=_loss_range(summary))
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.25)
    return figure


def _loss_range(summary: Summary) -> tuple[float, float]:
    results = summary.results
    low = min(result.losses.min() for result in results)
    early = np.median([np.interp(_STEEP_SHARE * r.tokens[-1], r.tokens, r.curve) for r in results])
    # A run that went astray must not flatten the others. The legend still has its loss.
    high = max([early, *(result.loss for result in results if result.loss - low <= 3 * (early - low))])
    margin = 0.05 * (high - low) or 0.05
    return low - margin, high + margin
