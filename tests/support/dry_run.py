"""The allocations of the GPU's code path, at full size, on a CPU.

Kernels are not launched and large torch ops only allocate their results, so no page is ever touched.
"""

import contextlib
import weakref
from unittest import mock

import torch
import triton
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from galore_fp8.kernels.dispatch import Tier, force_tier

_SMALL = 4096


class Allocations(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.bytes = self.peak = 0
        self._known = weakref.WeakSet()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = _without_computing(op, args, kwargs or {})
        for tensor in _tensors(result):
            storage = tensor.untyped_storage()
            if not tensor.is_meta and storage not in self._known:
                self._known.add(storage)
                self._add(storage.nbytes())
                weakref.finalize(storage, self._add, -storage.nbytes())
        return result

    def _add(self, size):
        self.bytes += size
        self.peak = max(self.peak, self.bytes)


@contextlib.contextmanager
def dry_run():
    with (
        force_tier(Tier.FP8),
        mock.patch.object(triton.JITFunction, "run", lambda *args, **kwargs: None),
        mock.patch.object(torch.Tensor, "is_cuda", property(torch.Tensor.is_floating_point)),
        Allocations() as allocations,
    ):
        yield allocations


def _tensors(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def _without_computing(op, args, kwargs):
    name, inputs = op.overloadpacket.__name__, _tensors((args, kwargs))
    if "zeros" in name:
        return getattr(torch.ops.aten, name.replace("zeros", "empty"))(*args, **kwargs)
    if op.is_view or "empty" in name or "view" in name or any(tensor.is_meta for tensor in inputs):
        return op(*args, **kwargs)
    if all(tensor.numel() <= _SMALL for tensor in inputs):
        return op(*args, **kwargs)
    if op._schema.is_mutable:
        return kwargs.get("out", args[0]) if op._schema.returns else None
    args, kwargs = tree_map_only(torch.Tensor, lambda tensor: _like(tensor, "meta"), (args, kwargs))
    if "device" in kwargs:
        kwargs["device"] = "meta"
    return tree_map_only(torch.Tensor, lambda tensor: _like(tensor, "cpu"), op(*args, **kwargs))


def _like(tensor, device):
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=device)
