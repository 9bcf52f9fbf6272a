"""`galore-fp8 bench training`."""

import argparse
import datetime
import os
from pathlib import Path

from galore_fp8.cli.config import load_config
from galore_fp8.tools.bench.training import results
from galore_fp8.tools.bench.training.plan import CONTENDERS, CPU_DEFAULT, GPU_DEFAULT, WORKLOADS, Job
from galore_fp8.tools.bench.training.processes import run_jobs

DESCRIPTION = f"""\
Time whole training steps, ours beside other libraries', each in its own process.

A CASE is WORKLOAD or WORKLOAD:CONTENDER,CONTENDER. A KEY=VALUE changes the case before it, or every
case if it comes first. Example: 7b:projected,torchao 1b:projected train.micro_batch_size=16

workloads:  {" ".join(WORKLOADS)}
contenders: {" ".join(CONTENDERS)}"""
# Each process of a wave holds a CUDA context, and for a moment a shallow model.
_MOST_AT_ONCE = 12


def main(argv: list[str]) -> int:
    arguments = _parse(argv)
    folder = arguments.out.expanduser()
    rows = results.read_rows(folder)
    jobs = [] if arguments.plot_only else plan_jobs(arguments.cases, arguments.steps, arguments.profile)
    if jobs:
        from galore_fp8.training.device import choose_device  # torch takes seconds to load

        choose_device()  # A GPU that cannot be used is one error, not one for each job.
    folder.mkdir(parents=True, exist_ok=True)

    started, fresh = datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds"), []
    for job, measured in run_jobs(jobs, arguments.at_once, arguments.timeout):
        row = {"workload": job.workload, "contender": job.contender, "started": started, **measured}
        outcome = f"{row['tokens_per_s']:,.0f} tokens/s" if row["status"] == "ok" else row["status"]
        print(f"{job.workload}, {job.contender}: {outcome}", flush=True)
        fresh.append(row)
        rows = results.merge(rows, row)
        results.write_rows(folder, rows)

    for row in fresh:
        if "profile" in row:
            print(f"\n{results.profile_table(row)}")
    for workload, group in results.by_workload(rows).items():
        print(f"\n{results.table(workload, group)}", flush=True)

    from galore_fp8.tools.bench.training.plot import plot  # matplotlib takes a second to load

    plot(rows, folder)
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
    for case, *own in cases or [[name] for name in _default_workloads()]:
        name, _, chosen = case.partition(":")
        _check("workload", name, list(WORKLOADS))
        for contender in chosen.split(",") if chosen else WORKLOADS[name].contenders:
            _check("contender", contender, list(CONTENDERS))
            presets = f"{WORKLOADS[name].overrides} {CONTENDERS[contender].overrides}".split()
            config = load_config([*presets, *shared, *own])
            workload = " ".join([name, *shared, *own])
            jobs[workload, contender] = Job(workload, contender, config, steps, profile)
    return sorted(jobs.values(), key=lambda job: list(CONTENDERS).index(job.contender))


def _default_workloads() -> tuple[str, ...]:
    import torch

    from galore_fp8.training.device import choose_device

    torch.cuda.empty_cache()  # This process may have run the kernels' benchmarks.
    return GPU_DEFAULT if choose_device().type == "cuda" else CPU_DEFAULT


def _check(kind: str, name: str, known: list[str]) -> None:
    if name not in known:
        raise ValueError(f"unknown {kind} {name!r}; choose from {', '.join(known)}")


def _parse(argv: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="galore-fp8 bench training",
        description=DESCRIPTION,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add, at_once = parser.add_argument, min(_MOST_AT_ONCE, os.cpu_count() or 1)
    add("cases", nargs="*", metavar="CASE", help=f"default: {' '.join(GPU_DEFAULT)}; without a GPU, tiny")
    add("--out", type=Path, default=Path("runs/bench"), metavar="DIR", help="earlier figures there are kept")
    add("--steps", type=int, default=4, metavar="N", help="the fewest timed steps (default: 4)")
    add("--profile", action="store_true", help="also split one step of ours by family of kernels")
    add("--at-once", type=int, default=at_once, metavar="N", help="processes that compile side by side")
    add("--timeout", type=float, default=900, metavar="SECONDS", help="for compiling, and for each contender")
    add("--plot-only", action="store_true", help="measure nothing, and show the figures in DIR")
    arguments = parser.parse_intermixed_args(argv)
    for name in ("steps", "at_once", "timeout"):
        if not getattr(arguments, name) > 0:
            raise ValueError(f"--{name.replace('_', '-')} must be above 0")
    return arguments
