"""Our trainer's own step, built from the config as `train.py` builds it."""

import time
from dataclasses import replace

from galore_fp8.tools.bench import BenchRow
from galore_fp8.tools.bench.timing import FEWEST_SECONDS, memory, speed, whole_run
from galore_fp8.tools.bench.training.jobs import Job, check_unrepeated, shallow
from galore_fp8.tools.bench.training.profile import profile_step
from galore_fp8.training.build import Run, build
from galore_fp8.training.config import Config
from galore_fp8.training.device import GIB
from galore_fp8.training.estimate import Sizes, estimate, model_without_data
from galore_fp8.training.evaluation import validation_loss
from galore_fp8.training.graphs import KEPT
from galore_fp8.training.plan import differences, fit_to_memory, spell
from galore_fp8.training.step import Stepper

# A refresh costs the same however rare it is, so here a cohort is due every third step.
_STEPS_PER_REFRESH = 3
# A first layer and a later one launch different kernels.
_REHEARSED_LAYERS = 2


def rehearse(job: Job) -> None:
    _time_steps(Stepper(build(_hastened(shallow(_planned(job), _REHEARSED_LAYERS)))), 1, 0.0)


def measure(job: Job) -> BenchRow:
    planned = _planned(job)
    run = build(_hastened(planned))
    config, stepper = replace(run.config, optim=planned.optim), Stepper(run)
    seconds, untimed = FEWEST_SECONDS if run.world.device.type == "cuda" else 0.0, _untimed_steps(stepper)
    steps = _time_steps(stepper, job.steps, seconds, untimed)
    if not all(step["applied"] for step in steps):
        raise FloatingPointError("a step was not finite")
    plain, refreshing = ([s["seconds"] for s in steps[1 + untimed :] if s["refreshes"] == k] for k in (0, 1))
    row = speed(_tokens(run), plain, refreshing, _cohorts(config) / config.optim.update_proj_gap)
    row |= memory(run.world.device)
    if stepper.uses_graph:  # torch counts the memory that graphs work in as free.
        row["allocated_gib"] = row["reserved_gib"]
    unevaluated = replace(config, train=replace(config.train, eval_sequences=0))
    row["estimated_gib"] = sum(estimate(unevaluated, run.model_config).values()) / GIB
    row["planned"] = spell(differences(job.config, planned))
    row |= {"loss": steps[-1]["loss"], "first_step_seconds": steps[0]["seconds"], "graph": stepper.uses_graph}
    if job.profile and plain and run.world.device.type == "cuda":
        number = len(steps) + 1
        while run.optimizer.refresh_due:
            stepper(number)
            number += 1
        row["profile"] = profile_step(stepper, number, _tokens(run) / row["plain_tokens_per_s"])
    return row


def train(job: Job) -> BenchRow:
    run = build(_planned(job))
    check_unrepeated(job, run.config, run.corpus.train_sequences)
    stepper = Stepper(run)
    queued = [stepper(step) for step in range(1, run.config.train.steps + 1)]
    steps, held = [result.read() for result in queued], memory(run.world.device)
    skipped = {"skipped_steps": sum(not step["applied"] for step in steps)}
    loss = validation_loss(run, run.corpus.validation(job.config.train.eval_sequences))
    return whole_run(_tokens(run), [step["seconds"] for step in steps], loss) | held | skipped


def _planned(job: Job) -> Config:
    return fit_to_memory(job.config, model_without_data(job.config), 1)


def _tokens(run: Run) -> float:
    """Of a step, without padding."""
    return run.tokens_per_step * run.corpus.fill


def _cohorts(config: Config) -> int:
    """How many steps of a gap refresh."""
    optim = config.optim
    if optim.method == "adamw" or optim.rank == "full":
        return 0
    return min(optim.cohorts, len(Sizes(config, model_without_data(config)).matrices), optim.update_proj_gap)


def _hastened(config: Config) -> Config:
    gap = min(config.optim.update_proj_gap, max(1, _cohorts(config)) * _STEPS_PER_REFRESH)
    return replace(config, optim=replace(config.optim, update_proj_gap=gap))


def _untimed_steps(stepper: Stepper) -> int:
    """After the first step, those that capture graphs which a long run goes on using."""
    config = stepper.run.config
    if not (stepper.uses_graph and config.optim.projected):
        return 0
    # With more cohorts, captures are a lasting cost. They are timed, once there is a step to overlap.
    return config.optim.update_proj_gap if _cohorts(config) < KEPT else 1


def _time_steps(stepper: Stepper, count: int, seconds: float, untimed: int = 0) -> list[dict[str, float]]:
    """The first step and `untimed` more, then `count` plain ones and a refresh at least, read a step late."""
    optimizer, has_refreshes = stepper.run.optimizer, _cohorts(stepper.run.config) > 0
    steps = [stepper(1).read() | {"refreshes": has_refreshes}]
    stepper.pause_clock()
    due: list[bool] = []
    pending, end = None, time.perf_counter() + seconds
    while (
        len(due) < untimed + count + has_refreshes
        or any(due[untimed:]) != has_refreshes
        or time.perf_counter() < end
    ):
        if len(due) == untimed:
            end = time.perf_counter() + seconds
        due.append(optimizer.refresh_due)
        queued = stepper(len(due) + 1)
        if pending is not None:
            steps.append(pending.read() | {"refreshes": due[-2]})
        pending = queued
    assert pending is not None
    return [*steps, pending.read() | {"refreshes": due[-1]}]
