"""Time to a loss, from the whole runs of the training benchmark.

A contender reaches a peer's loss in its shortest run that ends at or below the peer's lowest. Nothing is
interpolated: the loss halfway through a schedule says little of where a shorter run would end.
"""

import math
from collections import defaultdict
from pathlib import Path
from statistics import mean
from typing import NamedTuple

from galore_fp8.tools.bench import BenchRow
from galore_fp8.tools.bench.training.jobs import CONTENDERS
from galore_fp8.tools.bench.training.results import by_workload

FIGURE = "time_to_loss.png"
# Runs that differ in these alone learn the same text with the same model, so their losses compare.
_TUNING, _SEED = ("optim.", "train.steps="), "seed="


class Finish(NamedTuple):
    """A contender's runs under one tuning, averaged over their seeds. A CPU has no `gib`."""

    contender: str
    loss: float
    seconds: float
    gib: float
    seeds: int


class Race(NamedTuple):
    name: str
    finishes: list[Finish]

    @property
    def best(self) -> list[Finish]:
        """Each contender's lowest loss."""
        lowest = {each.contender: each for each in sorted(self.finishes, key=lambda x: x.loss, reverse=True)}
        return [lowest[name] for name in CONTENDERS if name in lowest]

    @property
    def goals(self) -> list[Finish]:
        return [each for each in self.best if not CONTENDERS[each.contender].ours]

    def soonest(self, contender: str, goal: Finish) -> Finish | None:
        reaching = [each for each in self.finishes if each.contender == contender and each.loss <= goal.loss]
        return min(reaching, key=lambda each: each.seconds, default=None)

    def cells(self) -> list[list[str]]:
        """A table, header first. A time is followed by its ratio to the peer's own."""
        titles = [f"seconds to {goal.contender}'s loss" for goal in self.goals]
        table = [[self.name, "lowest val_loss", "seeds", "GiB", *titles]]
        for best in self.best:
            row = [
                best.contender,
                f"{best.loss:.4f}",
                str(best.seeds),
                f"{best.gib:.1f}" if best.gib else "-",
            ]
            for goal in self.goals:
                run = self.soonest(best.contender, goal)
                row.append(f"{run.seconds:.1f} ({run.seconds / goal.seconds:.2f})" if run else "not reached")
            table.append(row)
        return table


def races(rows: list[BenchRow]) -> list[Race]:
    """Those in which a peer has finished. A tuning that diverged on any seed is left out."""
    runs: dict[tuple[str, str, frozenset[str]], list[BenchRow]] = defaultdict(list)
    for workload, group in by_workload(rows).items():
        words = [word for word in workload.split() if not word.startswith(_SEED)]
        tuning = frozenset(word for word in words if word.startswith(_TUNING))
        name = " ".join(word for word in words if word not in tuning)
        for row in group:
            if "val_loss" in row:
                runs[f"{name} on {row['device']}", row["contender"], tuning].append(row)
    finishes = defaultdict(list)
    for (name, contender, _), seeds in runs.items():
        loss, seconds, gib = (
            mean(row[key] or 0.0 for row in seeds) for key in ("val_loss", "run_seconds", "reserved_gib")
        )
        if math.isfinite(loss):
            finishes[name].append(Finish(contender, loss, seconds, gib, len(seeds)))
    return [race for race in (Race(*each) for each in finishes.items()) if race.goals]


def plot(all_races: list[Race], folder: Path) -> None:
    """Time against memory: a row of panels for each race, and in it a panel for each peer's loss."""
    from matplotlib.figure import Figure  # takes a second to load

    columns = max(len(race.goals) for race in all_races)
    figure = Figure(figsize=(5.5 * columns, 4 * len(all_races)), layout="constrained")
    for race, panels in zip(all_races, figure.subfigures(len(all_races), squeeze=False)[:, 0], strict=True):
        panels.suptitle(race.name, weight="bold", fontsize=10, parse_math=False)
        for goal, axes in zip(race.goals, panels.subplots(1, len(race.goals), squeeze=False)[0], strict=True):
            for best in race.best:
                contender, run = CONTENDERS[best.contender], race.soonest(best.contender, goal)
                axes.plot(
                    *(([run.gib], [run.seconds]) if run else ([], [])),
                    "o" if contender.ours else "s",
                    label="ours: " * contender.ours + contender.label + ("" if run else " (not reached)"),
                )
            axes.update_datalim([(0, 0)])
            axes.margins(0.15)
            axes.set(xlabel="GiB reserved", ylabel=f"seconds to a loss of {goal.loss:.3f}")
            axes.set(xlim=(0, None), ylim=(0, None))
            axes.legend(fontsize=8, loc="lower left")
            axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(folder / FIGURE, dpi=150)
