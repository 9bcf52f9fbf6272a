"""The rows of the training benchmark: kept in `training.json`, printed as tables, and plotted."""

import json
from pathlib import Path
from typing import Any

from galore_fp8.tools.bench import BenchRow
from galore_fp8.tools.bench.training.jobs import CONTENDERS, WORKLOADS

VERSION = 1
FILE = "training.json"
_COLUMNS = {
    "tokens_per_s": ("tokens/s", ",.0f"),
    "plain_tokens_per_s": ("no refresh", ",.0f"),
    "refresh_share": ("refresh", ".2%"),
    "speedup": ("× best peer", ".2f"),
    "allocated_gib": ("allocated", ".1f"),
    "reserved_gib": ("reserved", ".1f"),
    "estimated_gib": ("estimated", ".1f"),
    "busy": ("GPU busy", ".0%"),
    "run_seconds": ("seconds", ".1f"),
    "skipped_steps": ("skipped", "d"),
    "val_loss": ("val_loss", ".4f"),
}
_OUR_COLOR, _PEER_COLOR = "#1f6feb", "#9aa4af"
# A refresh that takes more of the time than this gets the speed without it noted too.
_NOTABLE_SHARE = 0.1


def read_rows(folder: Path) -> list[BenchRow]:
    file = folder / FILE
    if not file.exists():
        return []
    try:
        saved = json.loads(file.read_text(encoding="utf-8"))
        if saved["version"] != VERSION:
            raise ValueError(f"it has version {saved['version']}, and this release reads {VERSION}")
        return list(saved["rows"])
    except (ValueError, KeyError, TypeError) as error:
        raise ValueError(f"cannot add to {file}: {error}") from error


def merge(rows: list[BenchRow], new: BenchRow) -> list[BenchRow]:
    """`new` replaces the row of the same measurement on the same card, but a crash replaces no figures."""
    keys = ("device", "workload", "contender", "whole")
    same = [row for row in rows if all(row.get(key) == new.get(key) for key in keys)]
    if new["status"] not in ("ok", "out of memory", "diverged") and any(
        row["status"] == "ok" for row in same
    ):
        return rows
    return [*(row for row in rows if row not in same), new]


def write_rows(folder: Path, rows: list[BenchRow]) -> None:
    partial = folder / f".{FILE}.partial"
    partial.write_text(json.dumps({"version": VERSION, "rows": rows}, indent=1) + "\n", encoding="utf-8")
    partial.replace(folder / FILE)


def by_workload(rows: list[BenchRow]) -> dict[str, list[BenchRow]]:
    """The rows from the card that was measured last, since cards do not compare."""
    card = next((row["device"] for row in reversed(rows) if "device" in row), None)
    groups: dict[str, list[BenchRow]] = {}
    for row in sorted(rows, key=_place):
        if row.get("device", card) == card:
            groups.setdefault(row["workload"], []).append(row)
    return groups


def _place(row: BenchRow) -> tuple[int, int]:
    return list(WORKLOADS).index(row["workload"].split()[0]), list(CONTENDERS).index(row["contender"])


def table(workload: str, rows: list[BenchRow]) -> str:
    """Memory is the peak, in GiB. A peer counts at its speed between refreshes, if it trains every weight."""
    rivals = [name for name, each in CONTENDERS.items() if each.trains_all_weights and not each.ours]
    peers = [row for row in rows if row["status"] == "ok" and row["contender"] in rivals]
    best = max((row["plain_tokens_per_s"] for row in peers), default=None)
    lines = [f"{workload} on {rows[0].get('device', '?')}".ljust(30)]
    lines[0] += "".join(f"{title:>12}" for title, _ in _COLUMNS.values())
    for row in rows:
        line = f"  {row['contender']}".ljust(30)
        if row["status"] != "ok":
            lines.append(f"{line}  {row['status']}")
            continue
        values = row | row.get("profile", {}) | {"speedup": best and row["tokens_per_s"] / best}
        cells = (format(values[key], spec) if values.get(key) else "-" for key, (_, spec) in _COLUMNS.items())
        lines.append(line + "".join(f"{cell:>12}" for cell in cells))
    return "\n".join(lines)


def profile_table(row: BenchRow) -> str:
    profile = row["profile"]
    ceilings = profile["ceilings"]
    lines = [
        f"{row['workload']}, {row['contender']}: {profile['launches']} launches in a step of "
        f"{1e3 * profile['step_seconds']:.1f} ms; ceilings {ceilings['fp8_flops'] / 1e12:.0f} TFLOP/s FP8, "
        f"{ceilings['bf16_flops'] / 1e12:.0f} BF16, {ceilings['bytes_per_s'] / 1e12:.2f} TB/s",
        f"  {'family':16}{'ms':>9}{'of step':>9}{'floor':>9}",
    ]
    for family in profile["families"]:
        floor = f"{1e3 * family['floor_seconds']:.1f}" if family["floor_seconds"] else "-"
        share = family["seconds"] / profile["step_seconds"]
        lines.append(f"  {family['family']:16}{1e3 * family['seconds']:9.1f}{share:9.1%}{floor:>9}")
    return "\n".join(lines)


def plot(rows: list[BenchRow], folder: Path) -> None:
    """Speed and peak memory as bars: a row of the figure for each workload on which a peer was measured."""
    from matplotlib.figure import Figure  # takes a second to load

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
    figure.savefig(folder / "training.png", dpi=150)


def _speed_label(row: BenchRow) -> str:
    if row["status"] != "ok":
        return row["status"].partition(":")[0]
    label = f"{row['tokens_per_s']:,.0f}"
    if row["refresh_share"] > _NOTABLE_SHARE:
        label += f" ({row['plain_tokens_per_s']:,.0f} between refreshes)"
    return label


def _bars(axes: Any, rows: list[BenchRow], key: str, labels: list[str]) -> None:
    contenders, values = [CONTENDERS[row["contender"]] for row in rows], [row.get(key) or 0 for row in rows]
    colors = [_OUR_COLOR if contender.ours else _PEER_COLOR for contender in contenders]
    names = [contender.legend for contender in contenders]
    bars = axes.barh(names, values, color=colors, height=0.7)
    axes.bar_label(bars, labels, padding=4, fontsize=9)
    axes.set(xlim=(0, 1.2 * max(values) or 1), xticks=[])
    axes.tick_params(length=0)
    axes.spines[["top", "right", "bottom"]].set_visible(False)
