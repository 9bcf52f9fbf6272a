"""One optimizer step, queued on the device without waiting for it."""

import contextlib
import gc
import logging
import math
import time

import torch
from torch import Tensor

from galore_fp8 import ops
from galore_fp8.ops.subspace import subspace_of
from galore_fp8.training.build import Run, learning_rate
from galore_fp8.training.config import Config
from galore_fp8.training.guards import Guard

logger = logging.getLogger(__name__)

# Tokens × width² of a micro-batch, up to which a layer takes less time to run than to launch.
_LAUNCH_BOUND = 2**34


class Moment:
    """A point in the device's queue of work."""

    def __init__(self, device: torch.device) -> None:
        self._clock = time.perf_counter()
        self._event = torch.cuda.Event(enable_timing=True) if device.type == "cuda" else None
        if self._event is not None:
            self._event.record()

    def seconds_since(self, earlier: "Moment") -> float:
        """Waits until the device has come this far."""
        if self._event is None or earlier._event is None:
            return self._clock - earlier._clock
        self._event.synchronize()
        return earlier._event.elapsed_time(self._event) / 1000


class Outcome:
    """A step's numbers on their way to the host. Read them a step late, and the device never runs dry."""

    def __init__(self, step: int, known: dict[str, float], values: dict[str, Tensor], start: Moment) -> None:
        self.step, self._known, self._names, self._start = step, known, list(values), start
        stacked = torch.stack([value.float() for value in values.values()])
        self._values = stacked.to("cpu", non_blocking=True)  # torch pins the target of such a copy.
        self.end = Moment(stacked.device)

    def read(self) -> dict[str, float]:
        """Waits for this step alone: `seconds`, `lr`, `bytes_sent`, `loss`, `grad_norm`, `applied`, ..."""
        seconds = self.end.seconds_since(self._start)
        return self._known | dict(zip(self._names, self._values.tolist(), strict=True), seconds=seconds)


class Stepper:
    """`stepper(step)` trains on the batch of step number `step`, from 1.

    Forward and backward of all micro-batches read and write fixed buffers, so they can be one CUDA graph.
    """

    def __init__(self, run: Run, guard: Guard | None = None) -> None:
        train, device = run.config.train, run.world.device
        self.run = run
        self.guard = guard or Guard(run.config.guard, device)
        capturable = device.type == "cuda" and run.parallel.allows_graphs
        self.uses_graph = capturable and prefers_graph(run.config, run.model_config.hidden_size)
        if train.cuda_graph is True and not self.uses_graph:
            logger.warning("train.cuda_graph=true is ignored: it needs one GPU and parallel=ddp")
        # Inputs and targets, each contiguous: [2, micro-batches, sequences, tokens].
        shape = (2, train.micro_batches(run.world.size), train.micro_batch_size, train.seq_len)
        self._tokens = torch.zeros(shape, dtype=torch.int64, device=device)
        self._loss = torch.zeros((), device=device)
        self._graph: torch.cuda.CUDAGraph | None = None
        self._last_end: Moment | None = None
        self._needs_bases = run.config.optim.projected
        if run.owned is run.model:
            # Backward then adds in place from the start, so a resumed run's first step is like any other.
            for parameter in run.model.parameters():
                if parameter.grad is None and subspace_of(parameter) is None:
                    parameter.grad = torch.zeros_like(parameter)

    def __call__(self, step: int, *, diagnose: bool = False) -> Outcome:
        run, optimizer, config = self.run, self.run.optimizer, self.run.config
        start = self._last_end or Moment(run.world.device)
        self._load(step)
        if self._needs_bases:
            passes = first_bases_passes(config, run.model_config.hidden_size)
            optimizer.initialize_bases(self.forward_backward, passes)
            self._needs_bases = False

        values = self._find_gradients(diagnose)
        loss = run.world.mean(self._loss)
        grad_norm = optimizer.clip_grad_norm_(config.train.clip or None)
        applied = self.guard.admit(loss, grad_norm)
        optimizer.skip_unless(applied)
        lr = learning_rate(config, step)
        for group in optimizer.param_groups:
            group["lr"] = lr
        optimizer.step()
        optimizer.zero_grad(set_to_none=False)

        values |= {"loss": loss, "grad_norm": grad_norm, "applied": applied}
        outcome = Outcome(step, {"lr": lr, "bytes_sent": run.parallel.bytes_sent}, values, start)
        self._last_end = outcome.end
        return outcome

    def forward_backward(self) -> None:
        """Add up the gradients of the batch last loaded, and average them over the ranks."""
        run, count = self.run, self._tokens.shape[1]
        self._loss.zero_()
        with run.parallel.step():
            for index, (inputs, targets) in enumerate(zip(*self._tokens, strict=True)):
                if index == count - 1:
                    run.parallel.last_micro_batch()
                loss = run.loss(inputs, targets) / count
                loss.backward()
                self._loss += loss.detach()

    def pause_clock(self) -> None:
        """The time until the next step starts is no part of training."""
        self._last_end = None

    def _load(self, step: int) -> None:
        world = self.run.world
        batch = self.run.loader.batch(step - 1, world.rank, world.size)
        # torch hands out a pinned block again only once the copy from it has finished.
        staged = torch.empty(self._tokens.shape, dtype=torch.int64, pin_memory=self._tokens.is_cuda)
        # NumPy copies on this thread, where torch would wake its whole pool for a few kilobytes.
        inputs, targets = staged.view(2, len(batch), -1).numpy()
        inputs[:], targets[:] = batch.numpy()[:, :-1], batch.numpy()[:, 1:]
        self._tokens.copy_(staged, non_blocking=True)

    def _find_gradients(self, diagnose: bool) -> dict[str, Tensor]:
        """Run forward and backward in the cheapest way that this step allows. Returns any diagnostics."""
        run = self.run
        forms_full_gradients = run.config.optim.projected and run.optimizer.refresh_due
        watch = diagnose and run.precision == "fp8"
        diagnostics = {}
        if self.uses_graph and not forms_full_gradients and not watch:
            self._graph = self._graph or self._capture()
            self._graph.replay()
        else:
            with ops.watch_underflow() if watch else contextlib.nullcontext() as underflow:
                self.forward_backward()
            if underflow is not None:
                diagnostics["fp8_underflow"] = underflow.share()
        # With projected gradients, only a refresh has a full gradient to measure against.
        measure = diagnose or (forms_full_gradients and run.config.train.diagnostics)
        if measure and (energy := run.optimizer.energy_kept()) is not None:
            diagnostics["energy_kept"] = energy
        return diagnostics

    def _capture(self) -> torch.cuda.CUDAGraph:
        # A rehearsal compiles the kernels and fills the caches, outside the graph's own memory.
        # It runs on the capture's stream, since cuBLAS and cuDNN set up a workspace for each stream.
        stream = torch.cuda.Stream()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            self.forward_backward()
        torch.cuda.current_stream().wait_stream(stream)
        self.run.optimizer.zero_grad(set_to_none=False)

        gc.collect()  # Collecting an earlier run's graph during the capture would end it.
        graph = torch.cuda.CUDAGraph()
        # A checkpoint's thread may call CUDA meanwhile.
        with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
            self.forward_backward()
        logger.info("forward and backward run as one CUDA graph")
        return graph


def first_bases_passes(config: Config, width: int) -> int:
    """The fewest replays for which one's full gradients fit where the moments, or a cohort's, will be."""
    optim = config.optim
    moments = 1 if optim.moments == "8bit" or optim.rule == "orthogonal" else 2
    return max(2, min(optim.cohorts, math.ceil(width / (moments * (optim.rank_for(width) or width)))))


def prefers_graph(config: Config, width: int) -> bool:
    """Whether forward and backward are a CUDA graph when they run on one GPU."""
    train = config.train
    if config.parallel.strategy == "fsdp":
        return False
    if train.cuda_graph != "auto":
        return train.cuda_graph
    # A graph keeps its activations' memory to itself, so a step outside it needs as much again.
    saves_memory = train.memory_limit_gib is not None or config.model.activation_checkpointing
    return not saves_memory and train.micro_batch_size * train.seq_len * width**2 <= _LAUNCH_BOUND
