"""Save and restore parameters' state: a step count and named tensors each."""

from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from galore_fp8.optim.bucket import Bucket, Slot

VERSION = 2  # In version 1, the orthogonal rule kept its momentum in BF16 when asked for 8 bits.
# The options that decide what a state's tensors mean.
LAYOUT_KEYS = ("rank", "expert_rank", "proj_type", "moments", "rule", "residual", "residual_share")


class Home(NamedTuple):
    """Where the optimizer keeps one parameter."""

    bucket: Bucket[Any]
    slot: Slot

    def snapshot(self) -> dict[str, Any]:
        """The step count and live views of the tensors; empty for a parameter that has no state yet."""
        tensors = self.bucket.tensors(self.slot)
        return {"step": self.slot.steps, **tensors} if tensors else {}

    @torch.no_grad()
    def restore(
        self, name: str, steps: int, fields: Collection[str], read: Callable[[str], Tensor], version: int
    ) -> None:
        """Copy a saved state in, one tensor at a time, so that every buffer keeps its address."""
        self.bucket.reset(self.slot, steps, bool(fields))
        tensors = self.bucket.tensors(self.slot)
        coded = getattr(getattr(self.bucket, "rule", None), "coded", None)
        if version == 1 and coded and set(fields) ^ set(tensors) == {"exp_avg", *coded.tensors()}:
            momentum, own = read("exp_avg"), coded[self.slot.position]
            if momentum.shape == own.codes.shape:
                own.store(momentum.to(own.codes.device, torch.float32), None, None)
                fields = tensors = {field: live for field, live in tensors.items() if field in fields}
        if set(fields) != set(tensors):
            raise ValueError(
                f"the saved optimizer state of {name} holds {sorted(fields)}, "
                f"but its options need {sorted(tensors)}"
            )
        for field, live in tensors.items():
            saved = read(field)
            if saved.shape != live.shape:
                raise ValueError(
                    f"the saved {field} of {name} has shape {tuple(saved.shape)}, not {tuple(live.shape)}: "
                    "the model or the rank differs"
                )
            live.copy_(saved)

    def load(self, name: str, snapshot: Mapping[str, Any], version: int = VERSION) -> None:
        fields = snapshot.keys() - {"step"}
        self.restore(name, int(snapshot.get("step", 0)), fields, snapshot.__getitem__, version)


def check_version(version: Any) -> None:
    if version not in range(1, VERSION + 1):
        found = "was not written by this optimizer" if version is None else f"has format version {version}"
        raise ValueError(f"the saved optimizer state {found}; this release reads up to {VERSION}")


def check_saved_groups(saved_groups: list[dict[str, Any]], groups: list[dict[str, Any]]) -> None:
    for position, (saved, group) in enumerate(zip(saved_groups, groups, strict=False)):
        check_version(saved.get("state_version"))
        for key in LAYOUT_KEYS:
            if saved.get(key) != group.get(key):
                raise ValueError(
                    f"parameter group {position} was saved with {key}={saved.get(key)!r}, "
                    f"but has {key}={group.get(key)!r}"
                )


def export_named(homes: Mapping[str, Home]) -> tuple[dict[str, Tensor], dict[str, Any]]:
    tensors: dict[str, Tensor] = {}
    parameters = {}
    for name, (bucket, slot) in homes.items():
        fields = bucket.tensors(slot)
        tensors |= {f"{name}/{field}": tensor for field, tensor in fields.items()}
        parameters[name] = {"step": slot.steps, "fields": list(fields)}
    return tensors, {"version": VERSION, "parameters": parameters}


def import_named(homes: Mapping[str, Home], tensors: Mapping[str, Tensor], meta: Mapping[str, Any]) -> None:
    check_version(meta.get("version"))
    saved = meta["parameters"]
    if odd := sorted(saved.keys() ^ homes.keys()):
        where = "the saved optimizer state" if odd[0] in saved else "the optimizer"
        raise ValueError(f"parameter {odd[0]} is only in {where} ({len(odd)} differ)")
    if missing := {f"{name}/{field}" for name in saved for field in saved[name]["fields"]} - set(tensors):
        raise ValueError(f"the saved optimizer state lacks {min(missing)}")
    for name, home in homes.items():
        home.restore(
            name, saved[name]["step"], saved[name]["fields"], _reader(tensors, name), meta["version"]
        )


def _reader(tensors: Mapping[str, Tensor], name: str) -> Callable[[str], Tensor]:
    return lambda field: tensors[f"{name}/{field}"]
