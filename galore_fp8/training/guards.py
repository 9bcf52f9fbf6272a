"""Which steps to skip, when to give up, and where the trouble began."""

import functools
import logging
import math
import statistics
from collections.abc import Callable
from typing import Any

import psutil
import torch
from torch import Tensor, nn

from galore_fp8.models import Architecture, Decoder
from galore_fp8.training.build import Run
from galore_fp8.training.config import Config, GuardConfig
from galore_fp8.training.device import GIB
from galore_fp8.training.parallel import World

logger = logging.getLogger(__name__)

# The length of the running mean that a spike is measured against, and the steps before it counts.
_MEMORY = 20
_LARGEST_WEIGHT = 2**16
# The steps over which a high loss is averaged, to see how fast it comes down.
_WINDOW = 100


class Guard:
    """`admit` decides on the device, so no step waits for the host; `record` counts a step later.

    Attributes:
        skipped: All steps skipped so far.
        streak: Non-finite steps in a row, up to the last one recorded.
        start_loss: Where the run began.
        high: The latest losses, as far back as each is too high.
    """

    def __init__(self, config: GuardConfig, device: torch.device) -> None:
        self.config = config
        self.skipped = self.streak = 0
        self.start_loss: float | None = None
        self.high: list[float] = []
        self._history = torch.zeros(2, device=device)  # The running mean of the loss, and its steps.

    def admit(self, loss: Tensor, grad_norm: Tensor) -> Tensor:
        """A device boolean: whether to apply this step."""
        finite = (loss + grad_norm).isfinite()
        if self.config.spike_factor is None:
            return finite
        mean, count = self._history
        limit = torch.where(count >= _MEMORY, mean * self.config.spike_factor, torch.inf)
        # A spike counts up to the limit, so that a lasting rise is admitted in the end.
        moved = mean.lerp(loss.minimum(limit), 1 / (count + 1).clamp(max=_MEMORY))
        self._history = torch.where(finite, torch.stack([moved, count + 1]), self._history)
        return finite & (loss <= limit)

    def record(self, step: int, loss: float, grad_norm: float, applied: bool) -> None:
        finite = math.isfinite(loss + grad_norm)
        self.streak = 0 if finite else self.streak + 1
        if step == 1 and finite:
            self.start_loss = max(loss, self.start_loss or 0)
        if finite:
            self.high = [*self.high, loss] if self.judge(loss) else []
        if not applied:
            self.skipped += 1
            reason = "a loss spike" if finite else "not finite"
            logger.warning(
                "skipped step %d: %s (loss %.4g, gradient norm %.4g)", step, reason, loss, grad_norm
            )

    def judge(self, loss: float) -> str | None:
        """Why weights that give this loss are ruined, or None."""
        if not math.isfinite(loss):
            return "the loss is not finite"
        # Batches differ, and a rate that warms up again costs some tenths.
        if self.start_loss is not None and loss > self.start_loss + max(1.0, self.start_loss / 4):
            return f"the loss has risen from {self.start_loss:.3g} to {loss:.5g}"
        return None

    def stuck(self, steps_left: int) -> bool:
        """Once a window: whether the loss has been too high for two, and at its pace will end so."""
        if len(self.high) < 2 * _WINDOW:
            return False
        earlier, self.high = self.high[:_WINDOW], self.high[_WINDOW:]
        before, now = statistics.fmean(earlier), statistics.fmean(self.high)
        return self.judge(now - max(0, before - now) * (steps_left / _WINDOW + 1)) is not None

    @property
    def last_chance(self) -> bool:
        """One more non-finite step ends the run."""
        return self.streak + 1 >= self.config.max_non_finite

    @property
    def exhausted(self) -> bool:
        return self.streak >= self.config.max_non_finite

    def state_dict(self) -> dict[str, Any]:
        return {"skipped": self.skipped, "streak": self.streak, "history": self._history.tolist()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.skipped, self.streak = state["skipped"], state["streak"]
        self._history = self._history.new_tensor(state["history"])


def huge_weights(run: Run) -> str | None:
    """Such weights overflow the norms, whose output is then zero: the loss looks like a new model's."""
    sound = bool(torch.stack([weight.peak() for weight in run.model.weights()]).max() < _LARGEST_WEIGHT)
    return f"a weight is not finite, or past {_LARGEST_WEIGHT}" if run.world.steps.max(1 - sound) else None


def require_room(config: Config, sizes: Architecture, world: World) -> None:
    """Refuse a model whose weights and gradients alone are too large, before the system kills the process."""
    with torch.device("meta"):
        parameters = sum(parameter.numel() for parameter in Decoder(sizes).parameters())
    weight, gradient = {"fp32": (4, 4), "bf16": (2, 2), "8bit": (1, 2)}[config.model.dtype]
    needed = parameters * (weight + (0 if config.optim.projected else gradient))
    needed //= world.size if config.parallel.strategy == "fsdp" else 1
    on_gpu = world.device.type == "cuda"
    memory = psutil.virtual_memory().total
    if on_gpu:
        memory = torch.cuda.get_device_properties(world.device).total_memory
    if needed > memory:
        raise ValueError(
            f"a model of {parameters:,} parameters needs over {needed / GIB:,.0f} GiB on each rank, and the "
            f"{'GPU' if on_gpu else 'machine'} has {memory / GIB:.0f}; see `galore-fp8 estimate`"
        )


def first_non_finite(run: Run, replay: Callable[[], None]) -> str:
    """Where a bad step goes wrong, in words. `replay` repeats its forward and backward, on every rank."""
    checks = {f"the weight {weight.name}": _is_finite(weight.peak()) for weight in run.model.weights()}
    body = run.model.model
    stages = {f"model.layers.{index}": layer for index, layer in enumerate(body.layers)}

    def check_output(name: str, module: nn.Module, inputs: Any, output: Any) -> None:
        outputs = output if isinstance(output, tuple) else (output,)
        finite = all(_is_finite(tensor) for tensor in outputs if isinstance(tensor, Tensor))
        checks[name] = checks.get(name, True) and finite

    hooks = [
        module.register_forward_hook(functools.partial(check_output, f"the output of {name}"))
        for name, module in (stages | {"lm_head": run.model}).items()
    ]
    try:
        replay()
    finally:
        for hook in hooks:
            hook.remove()
    for name, gradient in reversed(list(run.optimizer.named_gradients(run.model))):
        checks[f"the gradient of {name}"] = _is_finite(gradient)
    run.optimizer.zero_grad(set_to_none=False)
    # Only one rank may have seen where it began. The others got it with the gradients.
    for theirs in run.world.steps.gather(checks):
        checks = {name: finite and theirs.get(name, True) for name, finite in checks.items()}
    return next((name for name, finite in checks.items() if not finite), "the gradient norm, which overflows")


def _is_finite(tensor: Tensor) -> bool:
    """By its extremes, which a NaN spreads to. The card may have no room for a mask of every element."""
    return bool(torch.stack(tensor.aminmax()).isfinite().all())
