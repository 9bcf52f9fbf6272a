"""`galore-fp8 bench`: run benchmarks, print their tables and save their figures as JSON."""

import argparse
import json
import logging
import platform
import statistics
import time
import traceback
import warnings
from collections.abc import Callable, Sequence
from importlib import import_module, metadata
from pathlib import Path
from typing import Any

from galore_fp8 import __version__
from galore_fp8.cli.tables import format_seconds, format_table

logger = logging.getLogger(__name__)

Row = dict[str, Any]

FORMAT_VERSION = 1
# Each is a module of tools.bench with `run(device, quick=) -> rows`, and maybe `plot(rows, folder)`.
# A row has "case", "seconds" by contender, and the names of "ours" and its "peer". It may name its "table"
# and its work in "flops" or "bytes". Any other number or text in it becomes a column.
BENCHMARKS = {
    "gemm": "the dense FP8 GEMM",
    "weight_gradient": "the weight gradient's FP8 GEMM",
    "grouped": "the masked, offset and contiguous grouped GEMMs",
    "quantize": "the quantizers, against a device copy",
    "experts": "GroupedFP8Linear, forward and backward",
    "galore_step": "galore_adam_step over ranks and dtypes",
    "matmul": "the mixed-dtype matmul",
    "refresh": "the subspace refresh, against an exact SVD",
    "data": "tokenizing and loading",
    "trainer": "a stock model under transformers' Trainer",
}
TRAINING = "training"  # runs in processes of its own, and has its own command line
_ALL = BENCHMARKS | {TRAINING: "whole training steps; see `galore-fp8 bench training --help`"}
_SUMMARIES: dict[str, Callable[[list[float]], float]] = {
    "geometric mean": statistics.geometric_mean,
    "least": min,
}
_RATES = {"flops": "TFLOP/s", "bytes": "TB/s"}
_STANDARD_KEYS = {"case", "seconds", "ours", "peer", "table", *_RATES}
_PACKAGES = ("torch", "triton", "transformers", "sgl-deep-gemm", "torchao", "liger-kernel", "galore-torch")


def main(argv: list[str]) -> int:
    if argv[:1] == [TRAINING]:
        return _train(argv[1:])
    parser = argparse.ArgumentParser(
        "galore-fp8 bench",
        description="Time our code beside other libraries. A ratio above 1 means that ours is faster.",
        epilog="benchmarks:\n" + "".join(f"  {name:17}{about}\n" for name, about in _ALL.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("names", nargs="*", metavar="NAME", help="the benchmarks to run (default: all)")
    parser.add_argument("--out", type=Path, default=Path("runs/bench"), metavar="DIR", help="(%(default)s)")
    parser.add_argument("--quick", action="store_true", help="fewer cases, and training only if named")
    options = parser.parse_intermixed_args(argv)
    for name in options.names:
        if name not in _ALL:
            raise ValueError(f"unknown benchmark {name!r}; choose from {', '.join(_ALL)}")
    from galore_fp8.training.device import choose_device  # torch takes seconds to load

    choose_device()  # A GPU that cannot be used is one error, not one for each benchmark.
    options.out.mkdir(parents=True, exist_ok=True)

    status = 0
    for name in dict.fromkeys(options.names or (BENCHMARKS if options.quick else _ALL)):
        try:
            if name == TRAINING:
                status |= _train(["--out", str(options.out)])
            else:
                _run(name, options.out, options.quick)
        except Exception:  # the others' figures are still worth having
            logger.error("the %s benchmark failed\n%s", name, traceback.format_exc())
            status = 1
    return status


def _train(argv: list[str]) -> int:
    from galore_fp8.cli import bench_training

    return bench_training.main(argv)


def _run(name: str, folder: Path, quick: bool) -> None:
    import torch  # takes seconds, which --help should not wait for

    from galore_fp8.training.device import choose_device, device_name

    device = choose_device()
    module, start = import_module(f"galore_fp8.tools.bench.{name}"), time.perf_counter()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        rows = module.run(device, quick=quick)
    notes = list(dict.fromkeys(str(warning.message) for warning in caught))
    print(f"\n{name} on {device_name(device)}, measured in {time.perf_counter() - start:.0f} s")
    print(format_rows(rows), *(f"note: {note}" for note in notes), sep="\n", flush=True)

    versions = {"galore-fp8": __version__, "python": platform.python_version(), "cuda": torch.version.cuda}
    versions |= {package: _version_of(package) for package in _PACKAGES}
    record = {"version": FORMAT_VERSION, "benchmark": name, "quick": quick, "device": device_name(device)}
    record |= {"versions": versions, "notes": notes, "rows": rows}
    path = folder / f"{name}.json"
    path.write_text(json.dumps(record, indent=1) + "\n")
    print(f"wrote {path}")
    if hasattr(module, "plot"):
        print(f"wrote {module.plot(rows, folder)}")
    if device.type == "cuda":
        torch.cuda.empty_cache()  # the training benchmark's processes need the whole card


def _version_of(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


def format_rows(rows: Sequence[Row]) -> str:
    titles = dict.fromkeys(row.get("table") for row in rows)
    return "\n\n".join(_table(title, [row for row in rows if row.get("table") == title]) for title in titles)


def _table(title: str | None, rows: Sequence[Row]) -> str:
    columns = {title or "case": [row["case"] for row in rows]}
    columns["time"] = [_time(row["seconds"].get(row["ours"])) for row in rows]
    for key, unit in _RATES.items():
        if any(key in row for row in rows):
            columns[unit] = [_rate(row, key) for row in rows]
    for key in dict.fromkeys(key for row in rows for key in row if key not in _STANDARD_KEYS):
        if not any(isinstance(row.get(key), dict | list) for row in rows):
            columns[key] = [_text(row.get(key)) for row in rows]

    rivals = dict.fromkeys(name for row in rows for name in row["seconds"] if name != row["ours"])
    ratios = {f"vs {name}": [_ratio(row, name) for row in rows] for name in rivals}
    if len({row["peer"] for row in rows}) > 1:
        ratios["vs peer"] = [_ratio(row, row["peer"]) for row in rows]
    summaries = _SUMMARIES if len(rows) > 1 and ratios else {}
    for index, cells in enumerate(columns.values()):
        cells += summaries if index == 0 else [""] * len(summaries)
    for header, values in ratios.items():
        known = [value for value in values if value is not None]
        values += [summarize(known) if known else None for summarize in summaries.values()]
        columns[header] = ["-" if value is None else f"{value:.3f}x" for value in values]
    return format_table([list(columns), *zip(*columns.values(), strict=True)])


def _ratio(row: Row, rival: str | None) -> float | None:
    ours, theirs = row["seconds"].get(row["ours"]), row["seconds"].get(rival)
    return theirs / ours if ours and theirs else None


def _rate(row: Row, key: str) -> str:
    seconds = row["seconds"].get(row["ours"])
    return _text(row[key] / seconds / 1e12 if seconds and key in row else None)


def _time(seconds: float | None) -> str:
    return "-" if seconds is None else format_seconds(seconds)


def _text(value: object) -> str:
    if isinstance(value, float):
        return f"{value:.4g}" if abs(value) < 1e4 else f"{value:,.0f}"
    return "-" if value is None else str(value)
