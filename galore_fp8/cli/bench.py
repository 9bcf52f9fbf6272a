"""`galore-fp8 bench`: run benchmarks, print their tables and save their figures as JSON."""

import argparse
import datetime
import json
import logging
import os
import platform
import statistics
import time
import traceback
import warnings
from collections.abc import Callable, Sequence
from importlib import import_module
from importlib.metadata import distributions
from pathlib import Path

from galore_fp8 import __version__
from galore_fp8.cli.config import load_config
from galore_fp8.cli.tables import NOISE_NOTE, format_seconds, format_table
from galore_fp8.tools.bench import BenchRow
from galore_fp8.tools.bench.training import races, results
from galore_fp8.tools.bench.training.jobs import (
    CONTENDERS,
    CPU_DEFAULT,
    GPU_DEFAULT,
    WORKLOADS,
    Job,
    check_comparable,
    measure_jobs,
)

logger = logging.getLogger(__name__)

FORMAT_VERSION = 1
# Each is `bench_NAME(device, quick=) -> rows` in a module of tools.bench, maybe with a `plot_NAME`.
BENCHMARKS = {
    "gemm": ("fp8", "the dense FP8 GEMM"),
    "weight_gradient": ("fp8", "the weight gradient's FP8 GEMM"),
    "grouped": ("fp8", "the masked, offset and contiguous grouped GEMMs"),
    "overlap": ("overlap", "the dense GEMM while another kernel holds SMs, as a collective's does"),
    "quantize": ("fp8", "the quantizers, against a device copy"),
    "experts": ("fp8", "GroupedFP8Linear, forward and backward"),
    "galore_step": ("optimizer", "galore_adam_step over ranks and dtypes"),
    "matmul": ("optimizer", "the mixed-dtype matmul"),
    "refresh": ("optimizer", "the subspace refresh, against an exact SVD"),
    "newton_schulz": ("optimizer", "the muon rule's step, against torch.optim.Muon"),
    "data": ("data", "tokenizing and loading"),
    "trainer": ("trainer", "a stock model under transformers' Trainer"),
    "fine_tuning": ("fine_tuning", "the loss of a chat fine-tune beside TRL's; only if named"),
    "training": ("training", "whole training steps; see `galore-fp8 bench training --help`"),
}
TRAINING = "training"  # runs in processes of its own, and has its own command line
FINE_TUNING = "fine_tuning"  # downloads a model, and composes a config as `train` does
_SUMMARIES: dict[str, Callable] = {"geometric mean": statistics.geometric_mean, "least": min}
_RATES = {"flops": "TFLOP/s", "bytes": "TB/s"}
_STANDARD_KEYS = {"case", "seconds", "ours", "peer", "table", *_RATES}
_PACKAGES = (
    "torch",
    "triton",
    "transformers",
    "sgl-deep-gemm",
    "torchao",
    "liger-kernel",
    "galore-torch",
    "trl",
    "peft",
)
_TRAINING_HELP = f"""\
Time whole training steps, ours beside other libraries', each in its own process.

A CASE is WORKLOAD or WORKLOAD:CONTENDER,CONTENDER. A KEY=VALUE changes the case before it, or every
case if it comes first. Example: 7b:default,torchao 1b:default train.micro_batch_size=16

workloads:  {" ".join(WORKLOADS)}
contenders: {" ".join(CONTENDERS)}"""
# Each process of a wave holds a CUDA context, and for a moment a shallow model.
_MOST_AT_ONCE = 12


def main(argv: list[str]) -> int:
    if argv[:1] == [TRAINING]:
        return _training(argv[1:])
    parser = argparse.ArgumentParser(
        "galore-fp8 bench",
        description="Time our code beside other libraries. A ratio above 1 means that ours is faster.",
        epilog="benchmarks:\n" + "".join(f"  {name:17}{about}\n" for name, (_, about) in BENCHMARKS.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("names", nargs="*", metavar="NAME", help="the benchmarks to run (default: all)")
    parser.add_argument("--out", type=Path, default=Path("runs/bench"), metavar="DIR", help="(%(default)s)")
    parser.add_argument("--quick", action="store_true", help="fewer cases, and training only if named")
    options = parser.parse_intermixed_args(argv)
    for name in options.names:
        _check("benchmark", name, list(BENCHMARKS))
    import torch  # takes seconds, which --help should not wait for

    _on_gpu()  # A GPU that cannot be used is one error, not one for each benchmark.
    options.out.mkdir(parents=True, exist_ok=True)

    status = 0
    usual = [name for name in BENCHMARKS if name != FINE_TUNING and (name != TRAINING or not options.quick)]
    for name in dict.fromkeys(options.names or usual):
        try:
            if name == TRAINING:
                torch.cuda.empty_cache()  # Its processes need the whole card.
                status |= _training(["--out", str(options.out)])
            else:
                _run(name, options.out, options.quick)
        except Exception:  # the others' figures are still worth having
            logger.error("the %s benchmark failed\n%s", name, traceback.format_exc())
            status = 1
    return status


def _on_gpu() -> bool:
    from galore_fp8.training.device import choose_device  # torch takes seconds to load

    return choose_device().type == "cuda"


def _run(name: str, folder: Path, quick: bool) -> None:
    import torch

    from galore_fp8.training.device import choose_device, device_name

    device = choose_device()
    module, start = import_module(f"galore_fp8.tools.bench.{BENCHMARKS[name][0]}"), time.perf_counter()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        extra = {"load_config": load_config} if name == FINE_TUNING else {}
        rows = getattr(module, f"bench_{name}")(device, quick=quick, **extra)
    notes = list(dict.fromkeys(str(warning.message) for warning in caught))
    notes += [NOISE_NOTE] if any(0 in row["seconds"].values() for row in rows) else []
    print(f"\n{name} on {device_name(device)}, measured in {time.perf_counter() - start:.0f} s")
    print(format_rows(rows), *(f"note: {note}" for note in notes), sep="\n", flush=True)

    versions = {"galore-fp8": __version__, "python": platform.python_version(), "cuda": torch.version.cuda}
    versions |= {p: next((d.version for d in distributions(name=p)), None) for p in _PACKAGES}
    record = {"version": FORMAT_VERSION, "benchmark": name, "quick": quick, "device": device_name(device)}
    record |= {"versions": versions, "notes": notes, "rows": rows}
    path = folder / f"{name}.json"
    path.write_text(json.dumps(record, indent=1) + "\n")
    print(f"wrote {path}")
    if plot := getattr(module, f"plot_{name}", None):
        print(f"wrote {plot(rows, folder)}")


def format_rows(rows: Sequence[BenchRow]) -> str:
    titles = dict.fromkeys(row.get("table") for row in rows)
    return "\n\n".join(_table(title, [row for row in rows if row.get("table") == title]) for title in titles)


def _table(title: str | None, rows: Sequence[BenchRow]) -> str:
    columns = {title or "case": [row["case"] for row in rows]}
    columns["time"] = [format_seconds(row["seconds"][row["ours"]]) for row in rows]
    for key, unit in _RATES.items():
        if any(key in row for row in rows):
            columns[unit] = [_rate(row, key) for row in rows]
    for key in dict.fromkeys(key for row in rows for key in row if key not in _STANDARD_KEYS):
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


def _ratio(row: BenchRow, rival: str | None) -> float | None:
    ours, theirs = row["seconds"][row["ours"]], row["seconds"].get(rival)
    return theirs / ours if ours and theirs else None


def _rate(row: BenchRow, key: str) -> str:
    seconds = row["seconds"][row["ours"]]
    return _text(row[key] / seconds / 1e12 if seconds and key in row else None)


def _text(value: object) -> str:
    if isinstance(value, float):
        return f"{value:.4g}" if abs(value) < 1e4 else f"{value:,.0f}"
    return "-" if value is None else str(value)


def _training(argv: list[str]) -> int:
    arguments = _parse_training(argv)
    folder = arguments.out.expanduser()
    rows = results.read_rows(folder)
    jobs = [] if arguments.plot_only else plan_jobs(arguments.cases, arguments.steps, arguments.profile)
    jobs = [job._replace(whole=arguments.whole) for job in jobs]
    for job in jobs:
        check_comparable(job, job.config)
    if jobs:
        _on_gpu()  # A GPU that cannot be used is one error, not one for each job.
    folder.mkdir(parents=True, exist_ok=True)

    started, fresh = datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds"), []
    for job, measured in measure_jobs(jobs, arguments.at_once, arguments.timeout):
        row = {"workload": job.workload, "contender": job.contender, "started": started, **measured}
        row |= {"whole": True} if job.whole else {}
        outcome = f"{row['tokens_per_s']:,.0f} tokens/s" if row["status"] == "ok" else row["status"]
        outcome += f", {row['reserved_gib']:.1f} GiB reserved" if row.get("reserved_gib") else ""
        outcome += f", with {row['planned']}" if row.get("planned") else ""
        outcome += f", val_loss {row['val_loss']:.4f}" if "val_loss" in row else ""
        print(f"{job.workload}, {job.contender}: {outcome}", flush=True)
        fresh.append(row)
        rows = results.merge(rows, row)
        results.write_rows(folder, rows)

    for row in fresh:
        if "profile" in row:
            print(f"\n{results.profile_table(row)}")
    for workload, group in results.by_workload(rows).items():
        print(f"\n{results.table(workload, group)}", flush=True)
    results.plot(rows, folder)
    if finished := races.races(rows):
        for race in finished:
            print(f"\nTime to a loss: {race.name}\n{format_table(race.cells(), 3)}")
        races.plot(finished, folder)
    print(f"\nMemory is the peak in GiB. Figures and plot: {folder}")
    return int(any(row["status"] != "ok" and CONTENDERS[row["contender"]].ours for row in fresh))


def plan_jobs(words: list[str], steps: int, profile: bool) -> list[Job]:
    """Every config is composed here, so that a mistake shows before anything runs."""
    shared: list[str] = []
    cases: list[list[str]] = []
    for word in words:
        if "=" not in word:
            cases.append([word])
        else:
            (cases[-1] if cases else shared).append(word)
    jobs = {}
    for case, *own in cases or [[name] for name in (GPU_DEFAULT if _on_gpu() else CPU_DEFAULT)]:
        name, _, chosen = case.partition(":")
        _check("workload", name, list(WORKLOADS))
        for contender in chosen.split(",") if chosen else WORKLOADS[name].contenders:
            _check("contender", contender, list(CONTENDERS))
            presets = f"{WORKLOADS[name].overrides} {CONTENDERS[contender].overrides}".split()
            config = load_config([*presets, *shared, *own])
            workload = " ".join([name, *shared, *own])
            jobs[workload, contender] = Job(workload, contender, config, steps, profile)
    return sorted(jobs.values(), key=lambda job: list(CONTENDERS).index(job.contender))


def _check(kind: str, name: str, known: list[str]) -> None:
    if name not in known:
        raise ValueError(f"unknown {kind} {name!r}; choose from {', '.join(known)}")


def _parse_training(argv: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="galore-fp8 bench training",
        description=_TRAINING_HELP,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add, at_once = parser.add_argument, min(_MOST_AT_ONCE, os.cpu_count() or 1)
    add("cases", nargs="*", metavar="CASE", help=f"default: {' '.join(GPU_DEFAULT)}; without a GPU, tiny")
    add("--out", type=Path, default=Path("runs/bench"), metavar="DIR", help="earlier figures there are kept")
    add("--steps", type=int, default=4, metavar="N", help="the fewest timed steps (default: 4)")
    add("--profile", action="store_true", help="also split one step of ours by family of kernels")
    add("--whole", action="store_true", help="train every step, and give the time to each peer's loss")
    add("--at-once", type=int, default=at_once, metavar="N", help="processes that compile side by side")
    add("--timeout", type=float, default=900, metavar="SECONDS", help="for compiling, and for each contender")
    add("--plot-only", action="store_true", help="measure nothing, and show the figures in DIR")
    arguments = parser.parse_intermixed_args(argv)
    for name in ("steps", "at_once", "timeout"):
        if not getattr(arguments, name) > 0:
            raise ValueError(f"--{name.replace('_', '-')} must be above 0")
    return arguments
