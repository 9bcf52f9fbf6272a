"""A whole run: take the folder, build, resume, train."""

import contextlib
import dataclasses
import logging
import math
from pathlib import Path
from typing import Any

from galore_fp8.errors import BatchError, TrainingError
from galore_fp8.smoke import preflight
from galore_fp8.training import resume
from galore_fp8.training.build import Run, build, describe, start_world
from galore_fp8.training.checkpoint import Checkpoints
from galore_fp8.training.command import find_run
from galore_fp8.training.config import Config, choose_defaults
from galore_fp8.training.corpus import fit_to_data, load_on_all
from galore_fp8.training.device import configure_torch
from galore_fp8.training.evaluation import combine_losses, validation_loss
from galore_fp8.training.folder import (
    CHECKPOINTS,
    RESULT,
    TOKENIZER,
    Divergence,
    Row,
    RunRecord,
    claim,
    has_work,
)
from galore_fp8.training.guards import first_non_finite, huge_weights, require_room
from galore_fp8.training.monitor import Monitor
from galore_fp8.training.plan import explain_out_of_memory
from galore_fp8.training.samples import Sampler
from galore_fp8.training.signals import StopSignals
from galore_fp8.training.step import Stepper

logger = logging.getLogger(__name__)


def train(config: Config) -> Row | None:
    """Train to `train.steps`, from the newest good checkpoint if there is one.

    Returns the last row of metrics, or None if a signal asked to stop, even during the last step.
    """
    config.given().check()
    asked, world = choose_defaults(config), start_world(config)
    folder, config = world.from_main(lambda: find_run(asked, world.size))
    configure_torch(config)
    if "train.micro_batch_size" in config.given().keys:  # Otherwise chats choose one that fits.
        config.train.sequences(world.size)  # Refuse a batch that the ranks cannot share before reading data.
    with contextlib.ExitStack() as stack:
        world.from_main(lambda: stack.enter_context(claim(folder)))
        stack.enter_context(resume.naming_run_dir(folder, config))
        resumed = world.from_main(lambda: has_work(folder))
        corpus = load_on_all(config, world, resumed)
        asked, config = (
            fit_to_data(asked, corpus, world.size),
            fit_to_data(config, corpus, world.size, resumed),
        )
        record, last_good = world.from_main(lambda: resume.plan_run(config, corpus, world.size, folder))
        require_room(record.config, record.model, world)
        # Only now are a pretrained model's weights worth fetching.
        record = world.from_main(lambda: resume.with_fitted_scale(folder, record))
        config = record.config
        stack.enter_context(explain_out_of_memory(config, record.model, world.size, folder))

        run = build(config, world, corpus, record.model)
        checkpoints = Checkpoints(folder / CHECKPOINTS, run.parallel, keep=config.checkpoint.keep)
        saved = checkpoints.latest(up_to=last_good)
        start = world.from_main(lambda: resume.starting_step(folder, config, saved.step if saved else 0))
        if start == config.train.steps:
            return world.from_main(lambda: resume.report_complete(folder, config))

        describe(run)
        if config.train.preflight:
            preflight(run.model_config, run.precision, world.device, config.model.dtype == "8bit")
        if saved:
            with resume.naming_optim_changes(folder, config):
                checkpoints.restore(saved)
        stepper = Stepper(run)
        record = world.from_main(lambda: resume.begin_run(folder, record, asked, corpus, start))
        monitor = stack.enter_context(Monitor(run, stepper.guard, folder, record.wandb_id, start))
        training = _Training(run, stepper, monitor, checkpoints, folder, record)
        return training.go_on(start, saved.extra if saved else None)


@dataclasses.dataclass
class _Training:
    """The steps of a run, and their saves. No save costs the folder good weights or a result."""

    run: Run
    stepper: Stepper
    monitor: Monitor
    checkpoints: Checkpoints
    folder: Path
    record: RunRecord

    def __post_init__(self) -> None:
        run, folder, self.guard = self.run, self.folder, self.stepper.guard
        self.stateful: dict[str, Any] = {"loader": run.loader, "guard": self.guard, "monitor": self.monitor}
        self.sampler = Sampler(run, folder / TOKENIZER) if run.config.train.sample_prompts else None
        held_out = (
            (part, part.corpus.validation(run.config.train.eval_sequences)) for part in run.corpus.parts
        )
        self.held_out = [(part, sequences) for part, sequences in held_out if len(sequences)]
        self.guard.start_loss = self.record.start_loss
        self.checkpoints.spared = run.world.from_main(lambda: resume.completed_step(folder))
        # A complete run's files stay as they are until its extension has a good checkpoint.
        self.extending = run.world.from_main((folder / RESULT).exists)

    def go_on(self, start: int, extra: dict[str, Any] | None) -> Row | None:
        """Train on after step `start`, whose checkpoint has `extra`."""
        if not self.extending:
            self.monitor.start_writing()
        if extra is not None:
            for name, part in self.stateful.items():
                part.load_state_dict(extra[name])
        elif self.run.config.model.pretrained is not None and (val_loss := self._validate()) is not None:
            self.guard.start_loss = val_loss
            self._sample(0)
            self.monitor.log_start(val_loss)
        with StopSignals(self.run.world) as stop:
            try:
                complete = self._loop(start, stop)
            except (BatchError, TrainingError):  # All ranks are here, so a save under way can finish.
                self.checkpoints.wait()
                raise
            self.checkpoints.wait()
            if not complete:
                return None
            result = self.run.world.from_main(lambda: resume.finish(self.folder, self.run.config))
            self.checkpoints.spared = None
            self.run.world.from_main(self.checkpoints.prune)
            return None if stop.requested() else result

    def _loop(self, start: int, stop: StopSignals) -> bool:
        """Returns whether it reached the last step."""
        train, saving = self.run.config.train, self.run.config.checkpoint
        stepper, monitor, guard = self.stepper, self.monitor, self.guard
        save_due = False
        for step in range(start + 1, train.steps + 1):
            try:
                monitor.add(stepper(step, diagnose=train.diagnostics and monitor.logs(step)))
            except BatchError:
                if saving.enabled and step > start + 1:
                    monitor.catch_up()
                    self._save(step - 1, self._ruin(None))
                raise
            last, signal, stuck = step == train.steps, stop.requested(), guard.stuck(train.steps - step)

            val_loss = None
            if last or _every(train.eval_every, step):
                val_loss = self._validate()
                self._sample(step)
            save_due = saving.enabled and (save_due or _every(saving.every, step))
            if val_loss is not None or last or signal or stuck or save_due or guard.last_chance:
                monitor.catch_up(val_loss)
            if guard.exhausted:
                place = first_non_finite(self.run, stepper.forward_backward)
                cause = f"{guard.streak} steps in a row were not finite, up to step {step}"
                self._record(step, cause)
                raise TrainingError(f"{cause}; the first bad value is in {place}")

            # Judging costs an evaluation, so a save that has had to wait first wants a sign of recovery.
            evaluated = val_loss is not None
            may_save = save_due and (evaluated or not guard.high or _every(saving.every, step))
            if last:
                finite = not guard.streak and math.isfinite(val_loss or 0)
                self._end(step, self._ruin(val_loss) if finite else "the loss or its gradient is not finite")
            elif (signal or stuck) and (ruin := self._ruin(val_loss)):
                self._end(step, ruin)
            elif (may_save or evaluated) and not guard.streak and (ruin := huge_weights(self.run)):
                self._end(step, ruin)  # There is no way back from those.
            elif saving.enabled and (signal or (may_save and not guard.streak and not self._ruin(val_loss))):
                self._save(step, None)
                save_due = False
            elif saving.enabled and step == start + 1:
                self.checkpoints.reserve()
                stepper.pause_clock()
            self.checkpoints.check()
            if signal:
                logger.info("stopping on %s after step %d", signal, step)
                break
        return last

    def _validate(self) -> float | None:
        if not self.held_out:
            return None
        self.stepper.make_room()
        self.stepper.pause_clock()
        losses = [(part, validation_loss(self.run, sequences)) for part, sequences in self.held_out]
        val_loss, self.monitor.source_losses = combine_losses(losses, "val_loss")
        return val_loss

    def _sample(self, step: int) -> None:
        if self.sampler is not None:
            self.stepper.make_room()
            self.stepper.pause_clock()
            self.monitor.add_samples(step, self.sampler())

    def _ruin(self, val_loss: float | None) -> str | None:
        """What is wrong with the weights as they are now. A step's own loss is from before its update.

        One sound loss clears them: the held-out one also rises from overfitting, and a batch may be odd.
        """
        self.stepper.pause_clock()
        if ruin := huge_weights(self.run):
            return ruin
        if val_loss is not None and self.guard.judge(val_loss) is None:
            return None
        self.stepper.make_room()
        ruin = self.guard.judge(self.stepper.batch_loss())
        if ruin and val_loss is None and (val_loss := self._validate()) is not None:
            return self.guard.judge(val_loss)
        return ruin

    def _end(self, step: int, ruin: str | None) -> None:
        self.monitor.flush()  # The run's result is its last row.
        self._save(step, ruin)
        if ruin:
            kept = "; its earlier result is as it was" if self.extending else ""
            raise TrainingError(f"{self.folder} has diverged by step {step}: {ruin}{kept}. Lower optim.lr")

    def _save(self, step: int, ruin: str | None) -> None:
        """Ruined weights are marked before they are saved, and push no others out."""
        if self.extending and ruin:
            return
        self._record(step, ruin)
        if self.run.config.checkpoint.enabled:
            extra = {name: part.state_dict() for name, part in self.stateful.items()}
            self.checkpoints.save(step, extra, prune=not (ruin or self.guard.streak))
        if self.extending:
            self.checkpoints.wait()
            self.extending = False
            self._record(step, None)
            self.monitor.start_writing()
            self.monitor.flush()

    def _record(self, step: int, ruin: str | None) -> None:
        if not self.extending:
            diverged = None if ruin is None else Divergence(step, ruin)
            record = dataclasses.replace(self.record, start_loss=self.guard.start_loss, diverged=diverged)
            self.run.world.from_main(lambda: resume.update_record(self.folder, record))


def _every(period: int, step: int) -> bool:
    return period > 0 and step % period == 0
