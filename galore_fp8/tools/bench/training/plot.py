"""Speed and peak memory as bars: one row of the figure for each workload on which a peer was measured."""

from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from galore_fp8.tools.bench.training.plan import CONTENDERS
from galore_fp8.tools.bench.training.results import Row, by_workload

FILE = "training.png"
_OURS, _PEER = "#1f6feb", "#9aa4af"
# A refresh that takes more of the time than this gets the speed without it noted too.
_NOTABLE_SHARE = 0.1


def plot(rows: list[Row], folder: Path) -> None:
    groups = {
        workload: sorted(group, key=lambda row: row.get("tokens_per_s", 0))
        for workload, group in by_workload(rows).items()
        if any(row["status"] == "ok" for row in group)
    }
    compared = {w: g for w, g in groups.items() if any(not CONTENDERS[row["contender"]].ours for row in g)}
    groups = compared or groups
    if not groups:
        return
    heights = [len(group) + 2.5 for group in groups.values()]
    figure = Figure(figsize=(10, 0.3 * sum(heights)), layout="constrained")
    grid = figure.subplots(len(groups), 2, squeeze=False, sharey="row", height_ratios=heights)
    for (workload, group), (speed, memory) in zip(groups.items(), grid, strict=True):
        card = next(row["device"] for row in group if "device" in row)
        _bars(speed, group, "tokens_per_s", [_speed_label(row) for row in group])
        speed.set_title(
            f"{workload} on {card}: tokens/s", loc="left", fontsize=10, weight="bold", parse_math=False
        )
        sizes = [f"{row['allocated_gib']:.1f}" if row.get("allocated_gib") else "" for row in group]
        _bars(memory, group, "allocated_gib", sizes)
        memory.set_title("peak memory allocated, GiB", loc="left", fontsize=10, weight="bold")
    figure.savefig(folder / FILE, dpi=150)


def _speed_label(row: Row) -> str:
    if row["status"] != "ok":
        return row["status"].partition(":")[0]
    label = f"{row['tokens_per_s']:,.0f}"
    if row["refresh_share"] > _NOTABLE_SHARE:
        label += f" ({row['plain_tokens_per_s']:,.0f} between refreshes)"
    return label


def _bars(axes: Any, rows: list[Row], key: str, labels: list[str]) -> None:
    contenders, values = [CONTENDERS[row["contender"]] for row in rows], [row.get(key) or 0 for row in rows]
    colors = [_OURS if contender.ours else _PEER for contender in contenders]
    names = ["ours: " * contender.ours + contender.label for contender in contenders]
    bars = axes.barh(names, values, color=colors, height=0.7)
    axes.bar_label(bars, labels, padding=4, fontsize=9)
    axes.set(xlim=(0, 1.2 * max(values) or 1), xticks=[])
    axes.tick_params(length=0)
    axes.spines[["top", "right", "bottom"]].set_visible(False)
