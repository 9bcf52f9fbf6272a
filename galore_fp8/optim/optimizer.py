"""GaLoreAdamW: torch's optimizer protocol over buckets of weights."""

import contextlib
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.optim.optimizer import Optimizer, ParamsT

from galore_fp8.ops.weight import Weight
from galore_fp8.optim import state
from galore_fp8.optim.bases import BasisFinder, find_bases
from galore_fp8.optim.bucket import Bucket, PlainBucket
from galore_fp8.optim.experts import ExpertBucket
from galore_fp8.optim.galore import Matrix, MatrixBucket
from galore_fp8.optim.into_momentum import MomentumBucket
from galore_fp8.optim.lean import LeanBucket
from galore_fp8.optim.options import DEFAULTS, Group, Options, check_options

if TYPE_CHECKING:
    from galore_fp8.optim.escort import Escort


class GaLoreAdamW(Optimizer):
    """AdamW, except that a group with a `rank` follows its `rule` in a subspace of the gradient.

    With `refresh="svd"` it equals galore-torch 1.0 step for step. docs/optimizer.md gives the formulas.

    Args:
        no_deprecation_warning: Accepted from galore-torch's callers, and ignored.
        max_grad_norm: Clip in `step`, for trainers that do not call `clip_grad_norm_`.
        options: Any other of `optim.options`. A group may override each of them.

    Attributes:
        grad_norm: What the last clipping measured, a device scalar; None before any.
        find_bases: Computes every new basis. Parallel training replaces it to do so on one rank only.
        escort: Looks after projected gradients in a training loop that knows nothing of them.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float = Options.lr,
        betas: tuple[float, float] = Options.betas,
        eps: float = Options.eps,
        weight_decay: float = Options.weight_decay,
        correct_bias: bool = DEFAULTS["correct_bias"],
        refresh: str = Options.refresh,
        *,
        no_deprecation_warning: bool = False,
        max_grad_norm: float | None = None,
        **options: Any,
    ) -> None:
        if unknown := sorted(options.keys() - DEFAULTS.keys()):
            raise TypeError(
                f"{unknown[0]} is not an option of GaLoreAdamW; choose from {', '.join(DEFAULTS)}"
            )
        _check_max_norm(max_grad_norm)
        self.max_grad_norm = max_grad_norm
        self.grad_norm: Tensor | None = None
        self.find_bases: BasisFinder = find_bases
        self.escort: Escort | None = None
        self.plain_buckets: list[PlainBucket | LeanBucket] = []
        self.matrix_buckets: list[MatrixBucket] = []
        self.homes: dict[Tensor, state.Home] = {}
        self._gain: Tensor | None = None
        given = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay, "refresh": refresh}
        defaults = DEFAULTS | given | options | {"correct_bias": correct_bias, "state_version": state.VERSION}
        if defaults["rank"] is None:
            del defaults["rank"]  # Programs tell the low-rank groups by this key, as in galore-torch.
        super().__init__(params, defaults)

    def add_param_group(self, param_group: Group) -> None:
        super().add_param_group(param_group)
        group = self.param_groups.pop()
        try:
            _check_group(group)
        except ValueError as error:
            raise ValueError(f"{error} (parameter group {len(self.param_groups)})") from None
        group["betas"] = tuple(group["betas"])
        self.param_groups.append(group)
        self._add_buckets(group)

    def project_in_backward(self) -> None:
        """Have every layer that goes through its `Weight` add to R, in place of `.grad`."""
        for bucket in self.matrix_buckets:
            check_options(bucket.group, projected=True)
        self.follow_parameters()
        for bucket in self.matrix_buckets:
            bucket.project_in_backward()

    # One step, in the order of a training loop.

    def initialize_bases(self, replay: Callable[[], None], passes: int = 4) -> None:
        """Find the first bases from a whole batch, with only 1/`passes` of the full gradients at a time.

        `replay` runs forward and backward of that batch. It is called up to `passes` times, and never if
        all bases exist. The gradients are left zero.
        """
        if passes < 1:
            raise ValueError(f"passes must be at least 1, got {passes}")
        self.follow_parameters()
        self.zero_grad(set_to_none=False)
        matrices = sorted(self.matrices(), key=lambda matrix: matrix.index)
        pending = [m for m in matrices if m.awaits_bases and not m.has_bases and m.param.requires_grad]
        # A backward pass that does not project forms every full gradient anyway.
        passes = min(passes if any(m.subspace.grad is not None for m in pending) else 1, len(pending))
        if self.escort is not None:
            self.escort.waits_for_whole_batch = True
        try:
            for i in range(passes):
                chosen = set(pending[i * len(pending) // passes : (i + 1) * len(pending) // passes])
                for matrix in matrices:
                    matrix.subspace.paused = matrix not in chosen
                replay()
                with torch.no_grad():
                    for bucket in self.matrix_buckets:
                        bucket.refresh(
                            [matrix for matrix in bucket.slots if matrix in chosen], self.find_bases
                        )
                        for matrix in bucket.slots:
                            matrix.plan(bucket.group["update_proj_gap"])
                self.discard()
        finally:
            for matrix in matrices:
                matrix.subspace.paused = False
            if self.escort is not None:
                self.escort.waits_for_whole_batch = False
            self.zero_grad(set_to_none=False)
        # The moments come next, in blocks too large for the room that the gradients have left in the cache.
        torch.cuda.empty_cache()

    @property
    def refresh_due(self) -> bool:
        """Whether the coming step refreshes any bases. With projected gradients its backward then differs."""
        return any(matrix.subspace.refresh_due and matrix.param.requires_grad for matrix in self.matrices())

    @contextlib.contextmanager
    def looking_ahead(self) -> Iterator[None]:
        """Inside, backward takes the form that it will have in the step after the coming one."""
        now = {matrix: matrix.subspace.refresh_due for matrix in self.matrices()}
        for bucket in self.matrix_buckets:
            for matrix in bucket.slots:
                matrix.subspace.refresh_due = matrix.is_due(matrix.steps + 1, bucket.group["update_proj_gap"])
        try:
            yield
        finally:
            for matrix, is_due in now.items():
                matrix.subspace.refresh_due = is_due

    def cohorts(self) -> list[list[Tensor]]:
        """The low-rank weights, in the sets whose refreshes fall on the same step of the gap."""
        by_offset = defaultdict(list)
        for matrix in self.matrices():
            by_offset[matrix.offset].append(matrix.param)
        return list(by_offset.values())

    def gradient_of(self, param: Tensor) -> Tensor | None:
        """Where backward has put this parameter's gradient: R, or `.grad` if it is plain, full or due."""
        grad = self.homes[param].slot.gradient
        return grad if self.escort is None else self.escort.plain(grad)

    def named_gradients(self, model: nn.Module) -> Iterator[tuple[str, Tensor]]:
        """`gradient_of` each parameter that has one; after `clip_grad_norm_`, just what it measured."""
        for name, home in self._named_homes(model).items():
            if (grad := self.gradient_of(home.slot.param)) is not None:
                yield name, grad

    @torch.no_grad()
    def energy_kept(self) -> Tensor | None:
        """‖R‖² / ‖G‖² in the present bases, over the weights that have a full gradient now; else None.

        Call it between backward and clipping. It costs a projection of each of those gradients.
        """
        known = {m: grad for m in self.matrices() if m.has_bases and (grad := m.full_grad) is not None}
        if not known:
            return None
        kept = [(m.weight, _local_norm([m.bases.project(grad)], grad.device)) for m, grad in known.items()]
        return (self._norm(kept) / self._norm((m.weight, grad) for m, grad in known.items())) ** 2

    @torch.no_grad()
    def finish_gradients(self) -> None:
        """Find the bases that are due where backward projects, and bring those gradients into their Rs."""
        if hasattr(self, "found_inf"):
            raise ValueError("a GradScaler cannot unscale projected gradients; train in BF16 or fp32")
        if self.escort is not None:
            self.escort.settle()
        if any(param.grad is not None and param.grad.is_sparse for param in self.homes):
            raise ValueError("GaLoreAdamW takes no sparse gradients; build the embedding with sparse=False")
        self.follow_parameters()
        for bucket in self.matrix_buckets:
            bucket.absorb(bucket.slots, self.find_bases)

    @torch.no_grad()
    def clip_grad_norm_(self, max_norm: float | None) -> Tensor:
        """Return the finished gradients' norm, a device scalar, and have the next `step` clip it.

        The gradients are not rewritten. If the norm is not finite, that step changes no weight, moment or
        basis. With projected gradients the norm is that of the Rs and the plain gradients.
        """
        _check_max_norm(max_norm)
        self.finish_gradients()
        grads = ((home.slot.weight, self.gradient_of(param)) for param, home in self.homes.items())
        self.grad_norm = norm = self._norm(grads)
        # NaN, which skips the step, unless the norm is finite.
        self._gain = norm * 0 + (1.0 if max_norm is None else (max_norm / (norm + 1e-6)).clamp_(max=1))
        return norm

    def skip_unless(self, ok: Tensor) -> None:
        """After `clip_grad_norm_`: also skip the next step if the device boolean `ok` is false."""
        if self._gain is None:
            raise RuntimeError("call clip_grad_norm_ before skip_unless; with None it does not clip")
        self._gain = torch.where(ok.reshape(()), self._gain, torch.nan)

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Update the parameters, with no host sync. Projected gradients are left zero."""
        with torch.enable_grad():
            loss = None if closure is None else closure()
        if self._gain is None and self.max_grad_norm is not None:
            self.clip_grad_norm_(self.max_grad_norm)
        elif self._gain is None or self.escort is not None:
            self.finish_gradients()
        if self.escort is not None:
            self.escort.dismiss()
        gain, self._gain = self._gain, None
        for bucket in self.matrix_buckets:
            bucket.step(None if gain is None else gain.to(bucket.device), self.find_bases)
        for plain in self.plain_buckets:
            plain.step(None if gain is None else gain.to(plain.device))
        self._publish_state(rebuild=False)
        return loss

    @torch.no_grad()
    def discard(self) -> None:
        """Forget all of the coming step that is not in a `.grad`: the Rs, new bases, and clipping."""
        self._gain = None
        if self.escort is not None:
            self.escort.dismiss()
        for bucket in self.matrix_buckets:
            bucket.discard()

    @torch.no_grad()
    def zero_grad(self, set_to_none: bool = True) -> None:
        """Also clears the Rs, in place, and always: a CUDA graph may have filled them unseen."""
        self.discard()
        if set_to_none:
            for param in self.homes:
                param.grad = None
        else:
            self.zero_full_gradients()

    @torch.no_grad()
    def zero_full_gradients(self) -> None:
        """Zero each `.grad` in place. Right after `step`, that is all that `zero_grad` has left to do."""
        for grads in _by_device_and_dtype([p.grad for p in self.homes if p.grad is not None]):
            torch._foreach_zero_(grads)

    def _norm(self, grads: Iterable[tuple[Weight, Tensor | None]]) -> Tensor:
        """Of all of these together, and where they are shards, of the other ranks' too."""
        present = [(weight.shard, grad) for weight, grad in grads if grad is not None]
        device = next(iter(self.homes)).device
        norm = _local_norm([grad for shard, grad in present if shard is None], device)
        if shard := next((shard for shard, _ in present if shard is not None), None):
            parts = _local_norm([grad for shard, grad in present if shard is not None], device)
            return norm.hypot(shard.norm(parts))
        return norm

    @property
    def _step_supports_amp_scaling(self) -> bool:
        # Makes a GradScaler announce itself by setting `found_inf`, so that it can be refused.
        return any(bucket.grads is not None for bucket in self.matrix_buckets)

    # Saving and loading.

    def footprint(self) -> Counter[str]:
        """The bytes of the "gradients", "moments" and "bases" that it holds from step to step."""
        buckets: list[Bucket[Any]] = [*self.matrix_buckets, *self.plain_buckets]
        return sum((bucket.footprint() for bucket in buckets), Counter())

    def export_state(self, model: nn.Module) -> tuple[dict[str, Tensor], dict[str, Any]]:
        """Live views keyed "<parameter name>/<field>", and the rest of the state as JSON values."""
        return state.export_named(self._named_homes(model))

    def import_state(self, model: nn.Module, tensors: Mapping[str, Tensor], meta: Mapping[str, Any]) -> None:
        """Undo `export_state`, reading each tensor once. The groups' options stay as they are."""
        self.follow_parameters()
        state.import_named(self._named_homes(model), tensors, meta)
        self._publish_state(rebuild=True)

    def state_dict(self) -> dict[str, Any]:
        self._publish_state(rebuild=True)
        return super().state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        state.check_saved_groups(state_dict["param_groups"], self.param_groups)
        self.follow_parameters()
        groups, version = self.param_groups, state_dict["param_groups"][0]["state_version"]
        # Torch would cast every tensor to its parameter's dtype, so it gets only the groups.
        super().load_state_dict({**state_dict, "state": {}})
        # The buckets hold the dictionaries that torch has just replaced.
        for group, loaded in zip(groups, self.param_groups, strict=True):
            group.update(loaded, state_version=state.VERSION)
            self._stagger(group)
        self.param_groups = groups
        keys = [key for saved in state_dict["param_groups"] for key in saved["params"]]
        for key, param in zip(keys, (p for group in groups for p in group["params"]), strict=True):
            self.homes[param].load(f"parameter {key}", state_dict["state"].get(key, {}), version)
        self._publish_state(rebuild=True)

    def __getstate__(self) -> dict[str, Any]:
        ours = (
            "max_grad_norm",
            "grad_norm",
            "find_bases",
            "_gain",
            "plain_buckets",
            "matrix_buckets",
            "homes",
        )
        return super().__getstate__() | {name: getattr(self, name) for name in ours} | {"escort": None}

    def _publish_state(self, *, rebuild: bool) -> None:
        """Mirror the buckets in `self.state`, where torch and its users look."""
        if rebuild:
            self.state.clear()
        for param, home in self.homes.items():
            if home.slot.steps > 1 and param in self.state:
                self.state[param]["step"] = home.slot.steps
            elif snapshot := home.snapshot():
                self.state[param] = snapshot

    def _named_homes(self, model: nn.Module) -> dict[str, state.Home]:
        homes = {name: self.homes[param] for name, param in model.named_parameters() if param in self.homes}
        if len(homes) < len(self.homes):
            raise ValueError(
                f"{len(self.homes) - len(homes)} of the optimizer's parameters are not the model's"
            )
        return homes

    # Buckets.

    def matrices(self) -> Iterator[Matrix]:
        return (matrix for bucket in self.matrix_buckets for matrix in bucket.slots)

    def follow_parameters(self) -> None:
        """Build the buckets anew, with their state, if the model was moved or cast since."""
        if all(
            (p.dtype, p.device) == (home.bucket.dtype, home.bucket.device) for p, home in self.homes.items()
        ):
            return
        snapshots = {param: home.snapshot() for param, home in self.homes.items()}
        projected = {m.weight for m in self.matrices() if m.subspace.grad is not None}
        self.plain_buckets, self.matrix_buckets, self.homes = [], [], {}
        for group in self.param_groups:
            self._add_buckets(group)
        for param, home in self.homes.items():
            home.load(f"parameter {home.slot.index}", snapshots[param])
        for bucket in self.matrix_buckets:
            if bucket.slots[0].weight in projected:
                bucket.project_in_backward()
        self._publish_state(rebuild=True)

    def _add_buckets(self, group: Group) -> None:
        plain = group.get("rank") is None
        alike: dict[Any, dict[int, Weight]] = defaultdict(dict)
        for index, param in enumerate(group["params"], start=len(self.homes)):
            weight = Weight.of(param)
            weight.subspace = None  # An earlier optimizer's would go on taking the gradient.
            form = None if plain else index if param.dim() == 3 else (weight.shape, weight.coded is None)
            alike[_kind_of_bucket(group, param), param.device, param.dtype, form][index] = weight
        for (kind, *_), weights in alike.items():
            bucket: Any = kind(group, weights)
            (self.plain_buckets if plain else self.matrix_buckets).append(bucket)
            self.homes |= {slot.param: state.Home(bucket, slot) for slot in bucket.slots}
        self._stagger(group)

    def _stagger(self, group: Group) -> None:
        """Deal consecutive matrices into cohorts, whose refreshes are spread evenly over the gap."""
        matrices = [slot for param in group["params"] if isinstance(slot := self.homes[param].slot, Matrix)]
        count = min(group["cohorts"] or 1, len(matrices))
        for position, matrix in enumerate(matrices):
            matrix.offset = position * count // len(matrices) * group["update_proj_gap"] // count


def _kind_of_bucket(group: Group, param: Tensor) -> type[Bucket[Any]]:
    if group.get("rank") is not None:
        if param.dim() == 3:
            return ExpertBucket
        return MomentumBucket if group["into_momentum"] else MatrixBucket
    return LeanBucket if group["lean"] and param.dim() == 2 and param.numel() else PlainBucket


def _check_group(group: Group) -> None:
    check_options(group)
    if "max_grad_norm" in group:
        raise ValueError("max_grad_norm is an argument of the optimizer, not of a group")
    if len(set(group["params"])) < len(group["params"]):
        raise ValueError("a parameter is listed twice")
    for index, param in enumerate(group["params"]):
        if group.get("rank") is None and Weight.of(param).coded is not None:
            raise ValueError('8-bit weights need a group with a rank; with "full", the adam rule is AdamW')
        if group.get("rank") is not None and param.dim() == 3 and group["into_momentum"]:
            raise ValueError("into_momentum does not take stacks of experts; store their gradients")
        if group.get("rank") is not None and (param.dim() not in (2, 3) or param.numel() == 0):
            name = group["param_names"][index] if "param_names" in group else index
            raise ValueError(
                f"parameter {name} has shape {tuple(param.shape)}, but a group with a rank takes only 2-D "
                "weights and stacks of them; move it to a group without one"
            )


def _check_max_norm(max_norm: float | None) -> None:
    if max_norm is not None and not max_norm > 0:
        raise ValueError(
            f"the gradient norm to clip at must be above 0, or None for no clipping; got {max_norm}"
        )


def _by_device_and_dtype(tensors: list[Tensor]) -> list[list[Tensor]]:
    """Lists that torch's multi-tensor kernels take in one launch."""
    alike = defaultdict(list)
    for tensor in tensors:
        alike[tensor.device, tensor.dtype].append(tensor)
    return list(alike.values())


def _local_norm(grads: list[Tensor], device: torch.device) -> Tensor:
    """The fp32 L2 norm of all of `grads` together, on `device`, with no copy of any."""
    if not grads:
        return torch.zeros((), dtype=torch.float32, device=device)
    norms = []
    for alike in _by_device_and_dtype(grads):
        each = torch._foreach_norm(alike, 2, dtype=torch.promote_types(alike[0].dtype, torch.float32))
        norms.append(torch.stack(each).to(device, torch.float32))
    return torch.linalg.vector_norm(torch.cat(norms))
