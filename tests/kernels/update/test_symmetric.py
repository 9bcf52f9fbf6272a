import contextlib

import pytest
import torch

from galore_fp8.kernels.dispatch import Tier, force_tier
from galore_fp8.kernels.update import symmetric
from galore_fp8.kernels.update.symmetric import polynomial, symmetric_product
from tests.support.accuracy import randn, relative_error
from tests.support.offline import compile_for, spilled_bytes


@pytest.fixture
def on_kernel(request, device, monkeypatch):
    """Small sides go through the kernel too. The interpreter also gets small tiles."""
    monkeypatch.setattr(symmetric, "SMALLEST_SIDE", 8)
    interpreted = request.node.get_closest_marker("interpreter")
    if interpreted:
        monkeypatch.setattr(symmetric, "TILE", {"ROWS": 128, "COLUMNS": 64, "DEPTH": 128})
    with force_tier(Tier.HOPPER) if interpreted else contextlib.nullcontext():
        yield device


@pytest.mark.parametrize(("side", "depth"), [(8, 24), (264, 136), (520, 75)])
@pytest.mark.parametrize("wide", [False, True])
def test_a_gram_matrix_and_its_polynomial_match_fp64(on_kernel, side, depth, wide):
    x = (randn(2, depth, side, device=on_kernel) / depth**0.5).half()
    x = x.mT.contiguous().mT if wide else x
    gram = symmetric_product(x.mT, x)
    assert relative_error(gram, x.double().mT @ x.double()) < 2**-11
    exact = gram.double()
    # A quartic squares the rounding of its first product, and adds that of its second.
    for coefficients, roundings in [((3.0, -0.5, 2.0), 1), ((3.0, -0.5, 2.0, -0.25, 0.125), 3)]:
        expected = sum(each * exact.matrix_power(power) for power, each in enumerate(coefficients))
        assert relative_error(polynomial(gram, coefficients), expected) < roundings * 2**-11


def test_it_compiles_for_hopper_without_spills():
    x = torch.empty(2, 2048, 1024, dtype=torch.float16)
    with compile_for(90) as kernels:
        gram = symmetric_product(x.mT, x)
        symmetric_product(x, x.mT), symmetric_product(gram, gram), polynomial(gram, (1.0,) * 5)
    assert len(kernels) == 4
    assert all("wgmma" in kernel.asm["ptx"] and not spilled_bytes(kernel) for kernel in kernels)
