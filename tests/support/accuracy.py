"""Error measures against a higher-precision reference."""

import torch


def relative_error(actual, expected):
    """‖actual − expected‖ / ‖expected‖ in fp64. NaN if `actual` holds one, so no bound passes."""
    expected = expected.detach().double().cpu()
    return ((actual.detach().double().cpu() - expected).norm() / expected.norm()).item()


def randn(*shape, seed=0, device="cpu", dtype=torch.float32):
    """Seeded normal values, the same on every device."""
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(device, dtype)
