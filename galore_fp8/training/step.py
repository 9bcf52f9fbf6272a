"""One optimizer step, queued on the device without waiting for it."""

import contextlib
import logging
import math
import time
from collections.abc import Sequence

import torch
from torch import Tensor

from galore_fp8.data.loader import Batch
from galore_fp8.errors import BatchError
from galore_fp8.models import Architecture
from galore_fp8.models.mixture import Choices
from galore_fp8.ops.weight import watching_underflow
from galore_fp8.optim.rules import RULES
from galore_fp8.optim.rules.adam import Adam
from galore_fp8.training.build import Run, learning_rate, summed_loss
from galore_fp8.training.config import Config
from galore_fp8.training.evaluation import mean_loss
from galore_fp8.training.graphs import FullGradients, Graphs
from galore_fp8.training.guards import Guard
from galore_fp8.training.routing import Balancer

logger = logging.getLogger(__name__)

# Tokens × width² of a micro-batch, up to which a layer takes less time to run than to launch.
_LAUNCH_BOUND = 2**36


class Instant:
    """A point in the device's queue of work."""

    def __init__(self, device: torch.device) -> None:
        self._clock = time.perf_counter()
        self._event = torch.cuda.Event(enable_timing=True) if device.type == "cuda" else None
        if self._event is not None:
            self._event.record()

    def seconds_since(self, earlier: "Instant") -> float:
        """Waits until the device has come this far."""
        if self._event is None or earlier._event is None:
            return self._clock - earlier._clock
        self._event.synchronize()
        return earlier._event.elapsed_time(self._event) / 1000


class StepResult:
    """A step's numbers on their way to the host. Read them a step late, and the device never runs dry."""

    def __init__(self, step: int, known: dict[str, float], values: dict[str, Tensor], start: Instant) -> None:
        self.step, self._known, self._names, self._start = step, known, list(values), start
        stacked = torch.stack([value.float() for value in values.values()])
        self._values = stacked.to("cpu", non_blocking=True)  # torch pins the target of such a copy.
        self.end = Instant(stacked.device)

    def read(self) -> dict[str, float]:
        """Waits for this step alone: `seconds`, `lr`, `bytes_sent`, `loss`, `grad_norm`, `applied`, ..."""
        seconds = self.end.seconds_since(self._start)
        return self._known | dict(zip(self._names, self._values.tolist(), strict=True), seconds=seconds)


class Stepper:
    """`stepper(step)` trains on the batch of step number `step`, from 1.

    A micro-batch's forward and backward read and write fixed buffers, so they can be a CUDA graph.
    """

    def __init__(self, run: Run, guard: Guard | None = None) -> None:
        train, device = run.config.train, run.world.device
        self.run = run
        self.guard = guard or Guard(run.config.guard, device)
        capturable = device.type == "cuda" and run.parallel.allows_graphs
        self.uses_graph = capturable and prefers_graph(run.config, run.model_config.hidden_size)
        if train.cuda_graph is True and not self.uses_graph:
            logger.warning(
                "train.cuda_graph=true is ignored: it needs one GPU, parallel=ddp and stored gradients"
            )
        self._batches: list[Batch] = []
        self._offsets = 0  # How many each micro-batch has. Shapes change seldom, since this only grows.
        self._loss, self._count = torch.zeros((), device=device), torch.ones((), device=device)
        self._balancer = Balancer(run) if run.model_config.num_experts else None
        self._graphs: Graphs | None = None
        self._full_gradients: FullGradients | None = None
        self._last_end: Instant | None = None
        self._weights = run.model.weights()
        self._needs_bases = run.config.optim.projected
        # Backward then adds in place from the start, so a resumed run's first step is like any other.
        for weight in self._weights:
            if weight.param.grad is None and weight.subspace is None:
                weight.param.grad = torch.zeros_like(weight.param)

    def __call__(self, step: int, *, diagnose: bool = False) -> StepResult:
        run, optimizer, config = self.run, self.run.optimizer, self.run.config
        start = self._last_end or Instant(run.world.device)
        self._load(step)
        if self._needs_bases:
            passes = first_bases_passes(config, run.model_config)
            optimizer.initialize_bases(self.forward_backward, passes)
            self._needs_bases = False

        values = self._find_gradients(diagnose)
        loss = run.world.sum(self._loss)
        if self._balancer is not None:
            values |= self._balancer.metrics()
        grad_norm = optimizer.clip_grad_norm_(config.train.clip or None)
        applied = self.guard.admit(loss, grad_norm)
        optimizer.skip_unless(applied)
        lr = learning_rate(config, step)
        for group in optimizer.param_groups:
            group["lr"] = lr
        optimizer.step()
        optimizer.zero_full_gradients()

        values |= {"loss": loss, "grad_norm": grad_norm, "applied": applied}
        outcome = StepResult(step, {"lr": lr, "bytes_sent": run.parallel.bytes_sent}, values, start)
        self._last_end = outcome.end
        return outcome

    def forward_backward(self) -> None:
        """Add up the gradients of the batch last loaded, and sum them over the ranks.

        It runs outside the graphs, and gives them up to have their memory.
        """
        self._drop_graphs()
        self._run_eagerly()

    def batch_loss(self) -> float:
        """The loss of the weights as they are now, on the batch last loaded."""
        run = self.run
        with run.parallel.evaluating():
            return mean_loss(run.model, self._cpu_batches, run.precision, run.world)

    def make_room(self) -> None:
        """Before other passes through the model. Under a memory cap, they get the graphs' memory."""
        if self.run.config.train.memory_limit_gib is not None:
            self._drop_graphs()

    def pause_clock(self) -> None:
        """The time until the next step starts is no part of training."""
        self._last_end = None

    def _load(self, step: int) -> None:
        run, world = self.run, self.run.world
        try:
            sequences = run.loader.batch(step - 1, world.rank, world.size)
        except ValueError as error:
            raise BatchError(str(error)) from error
        batches = [run.batch(part) for part in sequences.split(run.config.train.micro_batch_size)]
        offsets = max(0 if batch.offsets is None else len(batch.offsets) for batch in batches)
        if offsets > self._offsets:
            self._offsets = 2 * offsets
            self._drop_graphs()
        self._cpu_batches = batches
        self._batches = [batch.padded(self._offsets).to(world.device) for batch in batches]
        # Every counted token weighs the same, whichever rank and micro-batch it falls to.
        world.sum(self._count.fill_(sum(batch.counted for batch in batches))).clamp_(min=1)

    def _find_gradients(self, diagnose: bool) -> dict[str, Tensor]:
        """Run forward and backward in the cheapest way that this step allows. Returns any diagnostics."""
        run = self.run
        forms_full_gradients = run.config.optim.projected and run.optimizer.refresh_due
        watch = diagnose and run.precision == "fp8"
        diagnostics = {}
        if self.uses_graph and not watch:
            self._run_graphs()
        else:
            self._lend_gradients()
            with watching_underflow(self._weights) if watch else contextlib.nullcontext() as underflow:
                self._run_eagerly()
            if underflow is not None:
                diagnostics["fp8_underflow"] = underflow.share()
        # With projected gradients, only a refresh has a full gradient to measure against.
        measure = diagnose or (forms_full_gradients and run.config.train.diagnostics)
        if measure and (energy := run.optimizer.energy_kept()) is not None:
            diagnostics["energy_kept"] = energy
        return diagnostics

    def _drop_graphs(self) -> None:
        if self._graphs is not None:
            torch.cuda.synchronize()
            self._graphs = self._full_gradients = None
            torch.cuda.empty_cache()

    def _run_eagerly(self) -> None:
        self._clear_sums()
        with self.run.parallel.step():
            for batch, on_host in zip(self._batches, self._cpu_batches, strict=True):
                if batch is self._batches[-1]:
                    self.run.parallel.last_micro_batch()
                # A graph's shapes are fixed, and a run that has graphs rounds alike in every step.
                self._micro_batch(batch, None if self.uses_graph else on_host.counted)

    def _run_graphs(self) -> None:
        run, batches = self.run, self._batches
        if self._graphs is None:
            reuses = run.config.reuses_weights(run.precision) and len(batches) > 1
            self._graphs = Graphs(self._micro_batch, batches[0], run.parallel.step, reuses)
            self._lend_gradients()
            self._graphs.rehearse()
            run.optimizer.zero_grad(set_to_none=False)
            logger.info("each micro-batch runs as a CUDA graph")
        due = self._lend_gradients()
        self._clear_sums()
        self._graphs.run(tuple(map(id, due)), batches)
        with run.optimizer.looking_ahead():
            due = self._due()
            if due and self._graphs.lacks(kind := tuple(map(id, due))):
                with self._gradient_buffer().promised(due):
                    self._graphs.prepare(kind)

    def _clear_sums(self) -> None:
        self._loss.zero_()
        if self._balancer is not None:
            self._balancer.clear()

    def _micro_batch(self, batch: Batch, counted: int | None = None) -> None:
        run = self.run
        choices: Choices = {}
        loss = summed_loss(run.model, batch, run.precision, self._count, choices, counted) / self._count
        (loss if self._balancer is None else loss + self._balancer.penalty(choices, batch.targets)).backward()
        self._loss += loss.detach()

    def _lend_gradients(self) -> Sequence[Tensor]:
        """With graphs, give the weights that are due a place for their gradients, and return them."""
        if due := self._due():
            self._gradient_buffer().lend(due)
        return due

    def _due(self) -> list[Tensor]:
        learning = (weight for weight in self._weights if self.uses_graph and weight.learns)
        return [w.param for w in learning if w.subspace and w.subspace.refresh_due]

    def _gradient_buffer(self) -> FullGradients:
        self._full_gradients = self._full_gradients or FullGradients(self.run.optimizer.cohorts())
        return self._full_gradients


def first_bases_passes(config: Config, model: Architecture) -> int:
    """The fewest replays for which one's full gradients fit where the moments, or a cohort's, will be."""
    optim, width = config.optim, model.hidden_size
    if model.num_experts:  # Their rank, and so their moments, are lower than the width would say.
        return max(2, optim.cohorts)
    moments = (2 if issubclass(RULES[optim.rule], Adam) else 1) * (0.5 if optim.moments == "8bit" else 1)
    rank = optim.rank_for(width)
    return max(
        2, min(optim.cohorts, math.ceil(width / (moments * (rank if isinstance(rank, int) else width))))
    )


def prefers_graph(config: Config, width: int) -> bool:
    """Whether forward and backward are CUDA graphs when they run on one GPU."""
    train = config.train
    if config.parallel.strategy == "fsdp" or config.optim.gradient == "momentum":
        return False
    if train.cuda_graph != "auto":
        return train.cuda_graph
    # Graphs keep their activations' memory to themselves, so a step with diagnostics needs as much again.
    if train.diagnostics and train.memory_limit_gib is not None:
        return False
    return train.micro_batch_size * train.seq_len * width**2 <= _LAUNCH_BOUND
