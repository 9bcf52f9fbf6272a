"""The global gradient norm and the factor that clips it, without a host sync or a copy of any gradient."""

from collections import defaultdict

import torch
from torch import Tensor


def by_device_and_dtype(tensors: list[Tensor]) -> list[list[Tensor]]:
    """Lists that torch's multi-tensor kernels take in one launch."""
    alike = defaultdict(list)
    for tensor in tensors:
        alike[tensor.device, tensor.dtype].append(tensor)
    return list(alike.values())


def total_norm(grads: list[Tensor], device: torch.device) -> Tensor:
    """The fp32 L2 norm of all of `grads` together, on `device`."""
    if not grads:
        return torch.zeros((), dtype=torch.float32, device=device)
    norms = []
    for alike in by_device_and_dtype(grads):
        each = torch._foreach_norm(alike, 2, dtype=torch.promote_types(alike[0].dtype, torch.float32))
        norms.append(torch.stack(each).to(device, torch.float32))
    return torch.linalg.vector_norm(torch.cat(norms))


def clipping_gain(norm: Tensor, max_norm: float | None) -> Tensor:
    """What multiplies the gradients: at most 1, or NaN, which skips the step, if `norm` is not finite."""
    gain = 1.0 if max_norm is None else (max_norm / (norm + 1e-6)).clamp_(max=1)
    return norm * 0 + gain


def check_max_norm(max_norm: float | None) -> None:
    if max_norm is not None and not max_norm > 0:
        raise ValueError(
            f"the gradient norm to clip at must be above 0, or None for no clipping; got {max_norm}"
        )
