"""The rows of the training benchmark: kept in `training.json`, and printed as tables."""

import json
from pathlib import Path
from typing import Any

from galore_fp8.tools.bench.training.plan import CONTENDERS, WORKLOADS

Row = dict[str, Any]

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
}


def read_rows(folder: Path) -> list[Row]:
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


def merge(rows: list[Row], new: Row) -> list[Row]:
    """`new` replaces the row of the same card, workload and contender, but a crash replaces no figures."""
    same = [row for row in rows if all(row.get(k) == new.get(k) for k in ("device", "workload", "contender"))]
    if new["status"] not in ("ok", "out of memory") and any(row["status"] == "ok" for row in same):
        return rows
    return [*(row for row in rows if row not in same), new]


def write_rows(folder: Path, rows: list[Row]) -> None:
    partial = folder / f".{FILE}.partial"
    partial.write_text(json.dumps({"version": VERSION, "rows": rows}, indent=1) + "\n", encoding="utf-8")
    partial.replace(folder / FILE)


def by_workload(rows: list[Row]) -> dict[str, list[Row]]:
    """The rows from the card that was measured last, since cards do not compare."""
    card = next((row["device"] for row in reversed(rows) if "device" in row), None)
    groups: dict[str, list[Row]] = {}
    for row in sorted(rows, key=_place):
        if row.get("device", card) == card:
            groups.setdefault(row["workload"], []).append(row)
    return groups


def _place(row: Row) -> tuple[int, int]:
    return list(WORKLOADS).index(row["workload"].split()[0]), list(CONTENDERS).index(row["contender"])


def table(workload: str, rows: list[Row]) -> str:
    """Memory is the peak, in GiB. A peer counts at its speed between refreshes."""
    peers = [row for row in rows if row["status"] == "ok" and not CONTENDERS[row["contender"]].ours]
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


def profile_table(row: Row) -> str:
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
