"""Projected gradients in a training loop that knows only `.grad`.

Such a loop clips with torch's `clip_grad_norm_` and drops a batch with `model.zero_grad()`, and neither can
see R. So while the Rs hold anything, one other parameter is their witness: its `.grad` is a `_Carrier`,
whose norm includes theirs, whose scaling reaches them, and whose loss discards them.
"""

import functools
import weakref
from collections.abc import Callable, Sequence
from types import MappingProxyType
from typing import Any

import torch
from torch import Tensor, nn

from galore_fp8.optim.optimizer import GaLoreAdamW


class Escort:
    """Its optimizer owns it, and all else links to it weakly: a model may outlive the optimizer.

    Attributes:
        waits_for_whole_batch: Keep every full gradient until the optimizer asks for it.
        sees_resets: This optimizer trains the witness, so only dropping the batch clears its gradient. Any
            other witness serves for clipping alone.
    """

    def __init__(self, optimizer: GaLoreAdamW) -> None:
        self.optimizer: GaLoreAdamW = weakref.proxy(optimizer)
        self.waits_for_whole_batch = self.sees_resets = False
        self.witness: Tensor | None = None
        self._has_gradients = False
        self._hooked: set[Tensor] = set()

    @staticmethod
    def check_ranks() -> None:
        distributed = torch.distributed
        if distributed.is_available() and distributed.is_initialized() and distributed.get_world_size() > 1:
            raise ValueError(
                "with several ranks, nothing would average the projected gradients: leave out "
                "project_gradients, or pass managed=True and all-reduce each optimizer.gradient_of(parameter)"
            )

    def watch(self, model: nn.Module) -> None:
        plain = {slot.param for bucket in self.optimizer.plain_buckets for slot in bucket.slots}
        projected = {matrix.param for matrix in self.optimizer.matrices()}
        others = [
            param for param in model.parameters() if param not in projected and param.is_floating_point()
        ]
        if not self.sees_resets:
            self.witness = min(
                others, key=lambda p: (not p.requires_grad, p not in plain, p.numel()), default=None
            )
            if self.witness is not None and self.witness.requires_grad and self.witness in plain:
                self.sees_resets = True
                self.witness.register_hook(_WeakCall(self._notice_reset))
        for bucket in self.optimizer.matrix_buckets:
            bucket.may_idle = True
        for matrix in self.optimizer.matrices():
            matrix.weight.before_gradient = _WeakCall(self._expect_gradient)
            if matrix.param.requires_grad and matrix.param not in self._hooked:
                self._hooked.add(matrix.param)
                matrix.param.register_post_accumulate_grad_hook(_WeakCall(self._receive))
        model.register_forward_pre_hook(_WeakCall(self._before_forward))

    def settle(self) -> None:
        """Before the optimizer reads the gradients."""
        self.check_ranks()
        self._notice_reset()

    def dismiss(self) -> None:
        """The Rs are about to be used up or cleared, so the witness's gradient is its own again."""
        self._has_gradients = False
        if self.witness is not None:
            self.witness.grad = self.plain(self.witness.grad) if self.witness.requires_grad else None

    @staticmethod
    def plain(grad: Tensor | None) -> Tensor | None:
        return grad.as_subclass(Tensor) if isinstance(grad, _Carrier) else grad

    def _before_forward(self, module: nn.Module, args: object) -> None:
        """Trainers move a model to its device after its optimizer is built."""
        if torch.is_grad_enabled():
            self.optimizer.follow_parameters()

    def _notice_reset(self, grad: Tensor | None = None) -> None:
        if (
            self._has_gradients
            and self.sees_resets
            and self.witness is not None
            and self.witness.grad is None
        ):
            self.optimizer.discard()

    def _expect_gradient(self) -> None:
        self._notice_reset()
        self._has_gradients = True
        if self.witness is not None and not isinstance(grad := self.witness.grad, _Carrier):
            carrier = (torch.zeros_like(self.witness) if grad is None else grad).as_subclass(_Carrier)
            carrier.extend = _WeakCall(self._extend)
            self.witness.grad = carrier

    @torch.no_grad()
    def _receive(self, param: Tensor) -> None:
        """Take a full gradient out of the trainer's sight, as soon as backward has formed it."""
        bucket: Any
        matrix: Any
        bucket, matrix = self.optimizer.homes[param]
        grad = param.grad
        if grad is None or matrix.weight.subspace is not matrix.subspace:
            return
        self._expect_gradient()
        param.grad = None
        matrix.held_grad = grad if matrix.held_grad is None else matrix.held_grad.add_(grad)
        # Without cohorts every weight is due at once, so none may wait for the other micro-batches.
        in_cohort = matrix.awaits_bases and matrix.has_bases and (bucket.group["cohorts"] or 1) > 1
        if not (in_cohort or self.waits_for_whole_batch):
            bucket.absorb([matrix], self.optimizer.find_bases)

    @torch.no_grad()
    def _extend(self, operation: str, arguments: Sequence[Any], result: Tensor) -> None:
        """Do to the Rs what was just done to the witness's gradient. Their norm is added to its `result`."""
        if operation == "zero_":
            if self.sees_resets:
                self.optimizer.discard()
            return
        if operation == "clamp_":
            raise ValueError("projected gradients cannot be clipped by value; clip their norm")
        self.optimizer.finish_gradients()
        stacks = [bucket.grads for bucket in self.optimizer.matrix_buckets if bucket.grads is not None]
        if operation == "norm":
            norms = [torch.linalg.vector_norm(stack, *arguments, dtype=torch.float32) for stack in stacks]
            joined = torch.stack([norm.to(result.device, torch.float32) for norm in (result, *norms)])
            result.copy_(torch.linalg.vector_norm(joined, *arguments))
            return
        for stack in stacks:
            getattr(stack, operation)(
                *(x.to(stack.device) if isinstance(x, Tensor) else x for x in arguments)
            )


class _Carrier(Tensor):
    """A plain gradient in every respect but those by which torch's utilities clip, scale and clear one."""

    extend: "_WeakCall"
    _OPERATIONS = MappingProxyType(
        {"linalg_vector_norm": "norm", "_foreach_norm": "norm", "_foreach_clamp_min_": "clamp_"}
        | {
            prefix + name: name
            for name in ("mul_", "div_", "zero_", "clamp_")
            for prefix in ("", "_foreach_")
        }
    )

    @classmethod
    def __torch_function__(
        cls,
        func: Callable[..., Any],
        types: Any,
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        with torch._C.DisableTorchFunctionSubclass():
            result = func(*args, **(kwargs or {}))
            if args and (operation := cls._OPERATIONS.get(getattr(func, "__name__", ""))):
                is_foreach = not isinstance(args[0], Tensor)
                for index, grad in enumerate(args[0] if is_foreach else args[:1]):
                    if isinstance(grad, cls):
                        own = result[index] if is_foreach and operation == "norm" else result
                        grad.extend(operation, args[1:2], own)
            return result


class _WeakCall:
    """Calls a method for as long as its object lives. A copy, or a pickled one, calls nothing."""

    def __init__(self, method: Callable[..., Any] | None = None) -> None:
        self._method = None if method is None else weakref.WeakMethod(method)

    def __call__(self, *args: Any) -> Any:
        if not torch.compiler.is_compiling() and (method := self._method and self._method()):
            return method(*args)
        return None

    def __reduce__(self) -> tuple[Any, ...]:
        return _WeakCall, ()


def extend_zero_grad(model: nn.Module, optimizer: GaLoreAdamW) -> None:
    """Where no witness sees it, the model's own `zero_grad` has to discard the Rs."""
    model.zero_grad = functools.partial(_zero_grad, model, _WeakCall(optimizer.discard))  # type: ignore[method-assign]


def _zero_grad(model: nn.Module, discard: _WeakCall, set_to_none: bool = True) -> None:
    discard()
    type(model).zero_grad(model, set_to_none)
