"""GaLoreAdamW: torch's optimizer protocol over buckets of parameters."""

import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.optimizer import Optimizer, ParamsT

from galore_fp8.ops.subspace import attach_subspace, subspace_of
from galore_fp8.optim import clipping, state
from galore_fp8.optim.bases import BasisFinder, find_bases
from galore_fp8.optim.bucket import PlainBucket
from galore_fp8.optim.first_bases import find_first_bases
from galore_fp8.optim.low_rank import LowRankBucket
from galore_fp8.optim.matrix import Matrix, stagger
from galore_fp8.optim.options import Group, check_group, check_projectable
from galore_fp8.optim.shards import shard_of, whole_shape


class GaLoreAdamW(Optimizer):
    """AdamW whose moments, for the weights in a group with a `rank`, live in a subspace of the gradient.

    With `refresh="svd"` it equals galore-torch 1.0 step for step. Groups take that library's keys (`rank`,
    `update_proj_gap`, `scale`, `proj_type`) and may override any argument below but `max_grad_norm`. A group
    without a rank is plain AdamW, at `lr * scale`. docs/optimizer.md gives the formulas.

    Args:
        refresh: How bases are found: "subspace" iteration, or an exact "svd".
        no_deprecation_warning: Accepted from galore-torch's callers, and ignored.
        seed: Of the refreshes and of stochastic rounding.
        max_grad_norm: Clip in `step`, for trainers that do not call `clip_grad_norm_`.
        moments: Their storage: "param" (the parameter's dtype, but fp32 for fp16), "fp32", "bf16" or "8bit".
        stochastic_rounding: Of BF16 weights and moments, so that small updates survive on average.
        allow_tf32: In the projections of fp32 weights.
        cohorts: Refresh a group in this many parts, spread evenly over the gap. None refreshes it at once.
        carry_moments: Rotate the moments into the new bases at a refresh.
        rule: "adam", or "orthogonal": orthogonalised momentum with entries of RMS `orthogonal_rms`.
        residual: Also apply what the subspace misses, normalised to entries of RMS `residual_scale`.
        residual_share: Below 1, only this rotating share of its columns, which needs no full gradient.

    Attributes:
        grad_norm: What the last clipping measured, a device scalar; None before any.
        find_bases: Computes every new basis. Parallel training replaces it to do so on one rank only.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-6,
        weight_decay: float = 0.0,
        correct_bias: bool = True,
        refresh: str = "subspace",
        *,
        no_deprecation_warning: bool = False,
        seed: int = 0,
        max_grad_norm: float | None = None,
        moments: str = "param",
        stochastic_rounding: bool = True,
        allow_tf32: bool = False,
        cohorts: int | None = None,
        carry_moments: bool = False,
        rule: str = "adam",
        orthogonal_rms: float = 0.25,
        residual: bool = False,
        residual_scale: float = 0.25,
        residual_share: float = 1.0,
    ) -> None:
        clipping.check_max_norm(max_grad_norm)
        self.max_grad_norm = max_grad_norm
        self.grad_norm: Tensor | None = None
        self.find_bases: BasisFinder = find_bases
        self._gain: Tensor | None = None
        self._plain: list[PlainBucket] = []
        self._low_rank: list[LowRankBucket] = []
        self._homes: dict[Tensor, state.Home] = {}
        self._hooked: set[Tensor] = set()
        self._replaying = self._warned_of_rank = False
        defaults = {
            "lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay, "correct_bias": correct_bias,
            "update_proj_gap": 200, "scale": 1.0, "proj_type": "std", "refresh": refresh, "seed": seed,
            "moments": moments, "stochastic_rounding": stochastic_rounding, "allow_tf32": allow_tf32,
            "cohorts": cohorts, "carry_moments": carry_moments, "rule": rule,
            "orthogonal_rms": orthogonal_rms, "residual": residual, "residual_scale": residual_scale,
            "residual_share": residual_share, "state_version": state.VERSION,
        }  # fmt: skip
        super().__init__(params, defaults)

    def add_param_group(self, param_group: Group) -> None:
        super().add_param_group(param_group)
        group = self.param_groups.pop()
        check_group(group, len(self.param_groups))
        group["betas"] = tuple(group["betas"])
        self.param_groups.append(group)
        self._warn_of_rank(group)
        self._add_buckets(group)

    # One step, in the order of a training loop.

    def initialize_bases(self, replay: Callable[[], None], passes: int = 4) -> None:
        """Find the first bases from a whole batch, with only 1/`passes` of the full gradients at a time.

        `replay` runs forward and backward of that batch. It is called up to `passes` times, and never if
        all bases exist. The gradients are left zero.
        """
        if passes < 1:
            raise ValueError(f"passes must be at least 1, got {passes}")
        self._follow_parameters()
        self.zero_grad(set_to_none=False)
        self._replaying = True
        try:
            find_first_bases(self._low_rank, replay, passes, self.find_bases)
        finally:
            self._replaying = False
            self.zero_grad(set_to_none=False)
        # The moments come next, in blocks too large for the room that the gradients have left in the cache.
        torch.cuda.empty_cache()

    @property
    def refresh_due(self) -> bool:
        """Whether the coming step refreshes any bases. With projected gradients its backward then differs."""
        return any(matrix.due and matrix.param.requires_grad for matrix in self._matrices())

    def cohorts(self) -> list[list[Tensor]]:
        """The low-rank weights, in the sets whose refreshes fall on the same step of the gap."""
        by_offset = defaultdict(list)
        for matrix in self._matrices():
            by_offset[matrix.offset].append(matrix.param)
        return list(by_offset.values())

    def gradient_of(self, param: Tensor) -> Tensor | None:
        """Where backward has put this parameter's gradient: R, or `.grad` if it is plain, full or due."""
        bucket, slot = self._homes[param]
        return bucket.gradient(slot)

    def named_gradients(self, model: nn.Module) -> Iterator[tuple[str, Tensor]]:
        """`gradient_of` each parameter that has one; after `clip_grad_norm_`, just what it measured."""
        for name, (bucket, slot) in self._named_homes(model).items():
            if (grad := bucket.gradient(slot)) is not None:
                yield name, grad

    @torch.no_grad()
    def energy_kept(self) -> Tensor | None:
        """‖R‖² / ‖G‖² in the present bases, over the weights that have a full gradient now; else None.

        Call it between backward and clipping. It costs a projection of each of those gradients.
        """
        known = [
            (m.bases, grad) for m in self._matrices() if m.has_bases and (grad := m.full_grad) is not None
        ]
        if not known:
            return None
        kept = [clipping.total_norm([bases.project(grad)], grad.device) for bases, grad in known]
        return (self._norm(kept) / self._norm([grad for _, grad in known])) ** 2

    @torch.no_grad()
    def clip_grad_norm_(self, max_norm: float | None) -> Tensor:
        """Return the gradients' norm as a device scalar, and have the next `step` clip it to `max_norm`.

        The gradients are not rewritten. If the norm is not finite, that step changes no weight, moment or
        basis. With projected gradients the norm is that of the Rs and the plain gradients.
        """
        clipping.check_max_norm(max_norm)
        self._collect()
        grads = [grad for bucket, slot in self._homes.values() if (grad := bucket.gradient(slot)) is not None]
        self.grad_norm = self._norm(grads)
        self._gain = clipping.clipping_gain(self.grad_norm, max_norm)
        return self.grad_norm

    def skip_unless(self, ok: Tensor) -> None:
        """After `clip_grad_norm_`: also skip the next step if the device boolean `ok` is false."""
        if self._gain is None:
            raise RuntimeError("call clip_grad_norm_ before skip_unless; with None it does not clip")
        self._gain = torch.where(ok.reshape(()), self._gain, torch.nan)

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Update the parameters, with no host sync. Projected gradients are left zero."""
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        if self._gain is None:
            if self.max_grad_norm is None:
                self._collect()
            else:
                self.clip_grad_norm_(self.max_grad_norm)
        gain, self._gain = self._gain, None
        for bucket in self._low_rank:
            bucket.step(None if gain is None else gain.to(bucket.device), self.find_bases)
        for plain in self._plain:
            plain.step(None if gain is None else gain.to(plain.device))
        self._publish_state(rebuild=False)
        return loss

    @torch.no_grad()
    def zero_grad(self, set_to_none: bool = True) -> None:
        """Also clears the Rs, in place, and always: a CUDA graph may have filled them unseen."""
        self._gain = None
        for bucket in self._low_rank:
            bucket.discard()
        if set_to_none:
            for param in self._homes:
                param.grad = None
            return
        for grads in clipping.by_device_and_dtype([p.grad for p in self._homes if p.grad is not None]):
            torch._foreach_zero_(grads)

    def _norm(self, grads: list[Tensor]) -> Tensor:
        """Of all of `grads` together, and if the parameters are shards, of the other ranks' too."""
        first = next(iter(self._homes))
        norm, shard = clipping.total_norm(grads, first.device), shard_of(first)
        return norm if shard is None else shard.norm(norm)

    # Saving and loading.

    def export_state(self, model: nn.Module) -> tuple[dict[str, Tensor], dict[str, Any]]:
        """Live views keyed "<parameter name>/<field>", and the rest of the state as JSON values."""
        return state.export_named(self._named_homes(model))

    def import_state(self, model: nn.Module, tensors: Mapping[str, Tensor], meta: Mapping[str, Any]) -> None:
        """Undo `export_state`, reading each tensor once. The groups' options stay as they are."""
        self._follow_parameters()
        state.import_named(self._named_homes(model), tensors, meta)
        self._publish_state(rebuild=True)

    def state_dict(self) -> dict[str, Any]:
        self._publish_state(rebuild=True)
        return super().state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        state.check_saved_groups(state_dict["param_groups"], self.param_groups)
        self._follow_parameters()
        groups = self.param_groups
        # Torch would cast every tensor to its parameter's dtype, so it gets only the groups.
        super().load_state_dict({**state_dict, "state": {}})
        # The buckets hold the dictionaries that torch has just replaced.
        for group, loaded in zip(groups, self.param_groups, strict=True):
            group.update(loaded)
            self._stagger(group)
        self.param_groups = groups
        keys = [key for saved in state_dict["param_groups"] for key in saved["params"]]
        for key, param in zip(keys, (p for group in groups for p in group["params"]), strict=True):
            self._homes[param].load(f"parameter {key}", state_dict["state"].get(key, {}))
        self._publish_state(rebuild=True)

    def __getstate__(self) -> dict[str, Any]:
        ours = ("max_grad_norm", "grad_norm", "find_bases", "_gain", "_plain", "_low_rank", "_homes")
        flags = {"_hooked": set(), "_replaying": False, "_warned_of_rank": True}
        return super().__getstate__() | {name: getattr(self, name) for name in ours} | flags

    def _publish_state(self, *, rebuild: bool) -> None:
        """Mirror the buckets in `self.state`, where torch and its users look."""
        if rebuild:
            self.state.clear()
        for param, home in self._homes.items():
            if home.slot.steps > 1 and param in self.state:
                self.state[param]["step"] = home.slot.steps
            elif snapshot := home.snapshot():
                self.state[param] = snapshot

    def _named_homes(self, model: nn.Module) -> dict[str, state.Home]:
        homes = {name: self._homes[param] for name, param in model.named_parameters() if param in self._homes}
        if len(homes) < len(self._homes):
            raise ValueError(
                f"{len(self._homes) - len(homes)} of the optimizer's parameters are not the model's"
            )
        return homes

    # Buckets.

    def _add_buckets(self, group: Group) -> None:
        plain = group.get("rank") is None
        alike: dict[Any, dict[int, Tensor]] = defaultdict(dict)
        for index, param in enumerate(group["params"], start=len(self._homes)):
            alike[param.device, param.dtype, None if plain else whole_shape(param)][index] = param
            if subspace_of(param) is not None:
                attach_subspace(param, None)  # An earlier optimizer's would go on taking the gradient.
        for params in alike.values():
            bucket = PlainBucket(group, params) if plain else LowRankBucket(group, params)
            if isinstance(bucket, PlainBucket):
                self._plain.append(bucket)
            else:
                self._low_rank.append(bucket)
            self._homes |= {slot.param: state.Home(bucket, slot) for slot in bucket.slots}
        self._stagger(group)

    def _stagger(self, group: Group) -> None:
        if group.get("rank") is not None:
            slots = [self._homes[param].slot for param in group["params"]]
            stagger([m for m in slots if isinstance(m, Matrix)], group["cohorts"], group["update_proj_gap"])

    def _matrices(self) -> Iterator[Matrix]:
        return (matrix for bucket in self._low_rank for matrix in bucket.slots)

    def _follow_parameters(self) -> None:
        """Build the buckets anew, with their state, if the model was moved or cast since."""
        if all(
            p.dtype == home.bucket.dtype and p.device == home.bucket.device for p, home in self._homes.items()
        ):
            return
        snapshots = {param: home.snapshot() for param, home in self._homes.items()}
        projected = {matrix.param for matrix in self._matrices() if matrix.subspace is not None}
        self._plain, self._low_rank, self._homes = [], [], {}
        for group in self.param_groups:
            self._add_buckets(group)
        for param, home in self._homes.items():
            home.load(f"parameter {home.slot.index}", snapshots[param])
        for bucket in self._low_rank:
            if bucket.slots[0].param in projected:
                bucket.project_in_backward()
        self._publish_state(rebuild=True)

    def _warn_of_rank(self, group: Group) -> None:
        rank = group.get("rank")
        narrow = (
            [] if rank is None else [param for param in group["params"] if rank >= min(whole_shape(param))]
        )
        if narrow and not self._warned_of_rank:
            self._warned_of_rank = True
            warnings.warn(
                f"rank {rank} is not below the smaller dimension of {len(narrow)} weights, such as "
                f"{tuple(whole_shape(narrow[0]))}; they train at full rank, which saves no memory",
                stacklevel=2,
            )

    # Projected gradients; `project_gradients` is their way in.

    def _project_in_backward(self, managed: bool) -> list[Tensor]:
        """Attach the subspaces. Returns the weights that now need `_receive_gradient` as their hook."""
        for bucket in self._low_rank:
            check_projectable(bucket.group)
        if not managed:
            _refuse_several_ranks()
        self._follow_parameters()
        for bucket in self._low_rank:
            bucket.project_in_backward()
        unhooked = [] if managed else [m.param for m in self._matrices() if m.param not in self._hooked]
        self._hooked.update(unhooked)
        return unhooked

    @torch.no_grad()
    def _receive_gradient(self, weight: Tensor) -> None:
        """Take a full gradient from under a foreign trainer, whose own clipping would scale it but no R."""
        bucket, matrix = self._homes[weight]
        assert isinstance(bucket, LowRankBucket) and isinstance(matrix, Matrix)
        if subspace_of(weight) is not matrix.subspace:
            return
        in_cohort = (
            matrix.due and matrix.has_bases and not matrix.refreshed and (bucket.group["cohorts"] or 1) > 1
        )
        if in_cohort or self._replaying:
            matrix.hold_grad()
        else:
            # Every weight is due at once, so none may wait for the other micro-batches.
            bucket.absorb([matrix], self.find_bases)

    @property
    def _step_supports_amp_scaling(self) -> bool:
        # Makes a GradScaler announce itself by setting `found_inf`, so that `_collect` can refuse it.
        return any(bucket.grads is not None for bucket in self._low_rank)

    def _collect(self) -> None:
        """Check the gradients, and bring the projected ones into their Rs."""
        if hasattr(self, "found_inf"):
            raise ValueError("a GradScaler cannot unscale projected gradients; train in BF16 or fp32")
        if self._hooked:
            _refuse_several_ranks()
        if any(param.grad is not None and param.grad.is_sparse for param in self._homes):
            raise ValueError("GaLoreAdamW takes no sparse gradients; build the embedding with sparse=False")
        self._follow_parameters()
        for bucket in self._low_rank:
            bucket.absorb(bucket.slots, self.find_bases)


def _refuse_several_ranks() -> None:
    distributed = torch.distributed
    if distributed.is_available() and distributed.is_initialized() and distributed.get_world_size() > 1:
        raise ValueError(
            "with several ranks, nothing would average the projected gradients: leave out project_gradients, "
            "or pass managed=True and all-reduce optimizer.gradient_of(parameter) yourself"
        )
