"""Time to a loss, from the whole runs of the training benchmark.

A contender reaches a peer's loss in its shortest run that ends at or below the peer's lowest. Nothing is
interpolated: the loss halfway through a schedule says little of where a shorter run would end.
"""

from collections import defaultdict
from pathlib import Path
from statistics import mean
from typing import NamedTuple

from galore_fp8.tools.bench import BenchRow
from galore_fp8.tools.bench.training.jobs import CONTENDERS
from galore_fp8.tools.bench.training.results import by_workload

FIGURE = "time_to_loss.png"
# Runs that differ in these alone learn the same text with the same model, so their losses compare.
_RATES, _LENGTH, _SEED = ("optim.",), ("train.steps=", "train.epochs="), ("seed=",)


class Finish(NamedTuple):
    """A contender's runs of one length under one tuning, by their seeds."""

    contender: str
    length: str
    tuning: str
    runs: dict[str, BenchRow]

    @property
    def name(self) -> str:
        return f"{self.contender} {self.length}".strip()

    @property
    def changes(self) -> str:
        """What sets it apart from the contender as shipped."""
        return f"{self.length} {self.tuning}".strip()

    def mean(self, key: str) -> float:
        return mean(row[key] or 0.0 for row in self.runs.values())  # A CPU has no figure for its memory.

    @property
    def loss(self) -> float:
        return self.mean("val_loss")

    @property
    def seconds(self) -> float:
        return self.mean("run_seconds")


class Race(NamedTuple):
    name: str
    finishes: list[Finish]

    @property
    def contenders(self) -> list[str]:
        return [name for name in CONTENDERS if any(each.contender == name for each in self.finishes)]

    @property
    def goals(self) -> list[Finish]:
        """Each peer's lowest loss at each length."""
        peers = (each for each in self.finishes if not CONTENDERS[each.contender].ours)
        lowest = {each.name: each for each in sorted(peers, key=lambda each: each.loss, reverse=True)}
        return [lowest[key] for key in sorted(lowest)]

    def soonest(self, contender: str, goal: Finish) -> Finish | None:
        """On the goal's own seeds, all of them."""
        rivals = (
            each._replace(runs={seed: each.runs[seed] for seed in goal.runs})
            for each in self.finishes
            if each.contender == contender and each.runs.keys() >= goal.runs.keys()
        )
        return min((x for x in rivals if x.loss <= goal.loss), key=lambda x: x.seconds, default=None)

    def cells(self) -> list[list[str]]:
        """A table with each contender's soonest run to each goal."""
        table = [["the loss of", "seeds", "by", "val_loss", "seconds", "of the peer's", "with"]]
        for goal in self.goals:
            for name in self.contenders:
                figures = ["", "not reached", "", ""]
                if run := self.soonest(name, goal):
                    share = run.seconds / goal.seconds
                    figures = [f"{run.loss:.4f}", f"{run.seconds:.1f}", f"{share:.2f}", run.changes]
                table.append([goal.name, str(len(goal.runs)), name, *figures])
        return table


def races(rows: list[BenchRow]) -> list[Race]:
    """Those in which a peer has finished."""
    found: dict[str, dict[tuple[str, ...], Finish]] = defaultdict(dict)
    for workload, group in by_workload(rows).items():
        words = workload.split()
        rates, length, seed = (
            " ".join(sorted(word for word in words if word.startswith(kind)))
            for kind in (_RATES, _LENGTH, _SEED)
        )
        name = " ".join(word for word in words if not word.startswith(_RATES + _LENGTH + _SEED))
        for row in group:
            if "val_loss" in row:
                finishes, contender = found[f"{name} on {row['device']}"], row["contender"]
                key = (contender, length, rates)
                finishes.setdefault(key, Finish(*key, {})).runs[seed or "seed=0"] = row
    return [race for name, each in found.items() if (race := Race(name, list(each.values()))).goals]


def plot(all_races: list[Race], folder: Path) -> None:
    """Time against memory: a row of panels for each race, and in it a panel for each goal."""
    from matplotlib.figure import Figure  # takes a second to load

    columns = max(len(race.goals) for race in all_races)
    figure = Figure(figsize=(5.5 * columns, 4 * len(all_races)), layout="constrained")
    for race, panels in zip(all_races, figure.subfigures(len(all_races), squeeze=False)[:, 0], strict=True):
        panels.suptitle(race.name, weight="bold", fontsize=10, parse_math=False)
        for goal, axes in zip(race.goals, panels.subplots(1, len(race.goals), squeeze=False)[0], strict=True):
            for name in race.contenders:
                contender, run = CONTENDERS[name], race.soonest(name, goal)
                note = f"ends at {run.loss:.3f}" if run else "not reached"
                changes = f" ({run.changes})" if run and run.changes else ""
                axes.plot(
                    *(([run.mean("reserved_gib")], [run.seconds]) if run else ([], [])),
                    "o" if contender.ours else "s",
                    label=f"{contender.legend}{changes} {note}",
                )
            axes.update_datalim([(0, 0)])
            axes.margins(0.15)
            axes.set(xlabel="GiB reserved", ylabel=f"seconds of a run that ends at {goal.loss:.3f} or below")
            axes.set(xlim=(0, None), ylim=(0, None))
            axes.set_title(f"the loss of {CONTENDERS[goal.contender].label}", fontsize=10)
            for text in axes.legend(fontsize=8, loc="lower left").get_texts():
                text.set_parse_math(False)
            axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(folder / FIGURE, dpi=150)
