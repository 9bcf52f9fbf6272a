"""A whole run: take the folder, build, resume, train."""

import contextlib
import logging
from pathlib import Path

from galore_fp8.data import Loader
from galore_fp8.errors import TrainingError
from galore_fp8.smoke import preflight
from galore_fp8.training.build import Run, build, describe, start_world
from galore_fp8.training.checkpoint import Checkpoints
from galore_fp8.training.config import Config
from galore_fp8.training.corpus import load_on_all
from galore_fp8.training.device import explain_out_of_memory
from galore_fp8.training.evaluation import validation_loss
from galore_fp8.training.folder import CHECKPOINTS, RESULT, choose_folder, claim, write_json
from galore_fp8.training.guards import Guard, first_non_finite
from galore_fp8.training.metrics import Row, read_metrics
from galore_fp8.training.monitor import Monitor
from galore_fp8.training.resume import (
    begin_run,
    naming_optim_changes,
    plan_run,
    report_complete,
    starting_step,
)
from galore_fp8.training.signals import StopSignals
from galore_fp8.training.step import Stepper

logger = logging.getLogger(__name__)


def train(config: Config) -> Row | None:
    """Train to `train.steps`, from the newest checkpoint if there is one.

    Returns the last row of metrics, or None if a signal asked to stop, even during the last step.
    """
    world = start_world(config)
    folder = world.from_main(lambda: choose_folder(config, world.size))
    with contextlib.ExitStack() as stack:
        stack.enter_context(explain_out_of_memory(config))
        world.from_main(lambda: stack.enter_context(claim(folder)))
        corpus = load_on_all(config, world)
        record = world.from_main(lambda: plan_run(config, corpus, world.size, folder))

        run = build(config, world, corpus)
        checkpoints = Checkpoints(folder / CHECKPOINTS, run.parallel, keep=config.checkpoint.keep)
        saved = checkpoints.latest()
        start = world.from_main(lambda: starting_step(folder, config, saved.step if saved else None))
        if start == config.train.steps:
            report_complete(folder, config)
            return world.from_main(lambda: _finish(folder))

        describe(run)
        if config.train.preflight:
            preflight(run.model_config, run.precision, world.device)
        if saved:
            with naming_optim_changes(folder, config):
                checkpoints.restore(saved)
        world.from_main(lambda: begin_run(folder, record, corpus, start))
        stepper = Stepper(run)
        monitor = stack.enter_context(Monitor(run, stepper.guard, folder, record.wandb_id, start))
        if saved:
            for name, part in _stateful(run, monitor).items():
                part.load_state_dict(saved.extra[name])

        complete, signalled = _loop(run, stepper, monitor, checkpoints, start)
        result = world.from_main(lambda: _finish(folder)) if complete else None
        return None if signalled else result


def _loop(
    run: Run, stepper: Stepper, monitor: Monitor, checkpoints: Checkpoints, start: int
) -> tuple[bool, bool]:
    """Returns whether it reached the last step, and whether a signal came."""
    train, saving, guard = run.config.train, run.config.checkpoint, stepper.guard
    held_out = run.corpus.validation(train.eval_sequences)
    save_due = False
    with StopSignals(run.world) as stop:
        for step in range(start + 1, train.steps + 1):
            monitor.add(stepper(step, diagnose=train.diagnostics and monitor.logs(step)))
            last, signal = step == train.steps, stop.requested()

            if len(held_out) and (last or _every(train.eval_every, step)):
                stepper.make_room()
                monitor.catch_up(validation_loss(run, held_out))
                stepper.pause_clock()
            save_due = saving.enabled and (save_due or _every(saving.every, step))
            if last or signal or save_due or guard.last_chance:
                monitor.catch_up()
            if guard.exhausted:
                checkpoints.wait()
                raise TrainingError(
                    f"{guard.streak} steps in a row were not finite, up to step {step}; the first bad value "
                    f"is in {first_non_finite(run, stepper.forward_backward)}"
                )

            if last:
                monitor.flush()  # The run's result is its last row.
            # Weights that give no finite step may be past saving, and must not push good ones out.
            if saving.enabled and (last or signal or (save_due and not guard.streak)):
                extra = {name: part.state_dict() for name, part in _stateful(run, monitor).items()}
                checkpoints.save(step, extra, prune=not guard.streak)
                save_due = False
            elif saving.enabled and step == start + 1:
                checkpoints.reserve()
                stepper.pause_clock()
            checkpoints.check()
            if signal:
                logger.info("stopping on %s after step %d", signal, step)
                break
        checkpoints.wait()
        return last, stop.requested() is not None


def _stateful(run: Run, monitor: Monitor) -> dict[str, Loader | Guard | Monitor]:
    """What a checkpoint holds besides the model and the optimizer."""
    return {"loader": run.loader, "guard": monitor.guard, "monitor": monitor}


def _every(period: int, step: int) -> bool:
    return period > 0 and step % period == 0


def _finish(folder: Path) -> Row:
    rows = read_metrics(folder)
    result = rows[-1] if rows else {}
    write_json(folder / RESULT, result)
    return result
