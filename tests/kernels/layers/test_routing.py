from itertools import pairwise

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from galore_fp8.kernels.fp8.coded import CodedMatrix, decode_into
from galore_fp8.kernels.fp8.forms import Form, Forms
from galore_fp8.kernels.fp8.quantize import forms_of
from galore_fp8.kernels.fp8.quantized import SQUARE_BLOCK, dequantize
from galore_fp8.kernels.gemm.unquantized import grouped_product
from galore_fp8.kernels.layers.routing import combine_rows, gather_tokens, plan_route
from galore_fp8.kernels.layers.swiglu import swiglu_backward
from tests.support.accuracy import randn, relative_error
from tests.support.forms import EVERY_FORM, assert_forms


def route_on(device, tokens=150):
    """Of three experts, the second has no token."""
    return plan_route(torch.tensor([[0, 2], [2, 0]], device=device)[randn(tokens).gt(0).long()], 3)


@given(st.integers(1, 300), st.integers(1, 9), st.integers(1, 4), st.floats(0, 9), st.integers(0, 99))
def test_every_choice_has_a_row_of_its_own_among_its_experts(tokens, experts, top_k, skew, seed):
    chosen = (randn(tokens, experts, seed=seed) + skew * randn(experts)).topk(min(top_k, experts)).indices
    offsets, sources, places = plan_route(chosen, experts)
    assert offsets[0] == 0 and offsets[-1] <= len(sources) and not (offsets % 128).any()
    assert ((offsets[chosen] <= places) & (places < offsets[chosen + 1])).all()
    assert torch.equal(sources[places].flatten(), torch.arange(chosen.numel(), dtype=torch.int32))
    assert (sources == chosen.numel()).sum() == len(sources) - chosen.numel()
    assert (offsets.diff() - chosen.flatten().bincount(minlength=experts) < 128).all()


@pytest.mark.parametrize(
    ("width", "dtype", "wanted", "weighs"),
    [
        (256, torch.bfloat16, Form.ROWS, False),
        (640, torch.bfloat16, Form.ROWS, False),
        (640, torch.bfloat16, Form.ROWS | Form.COLUMNS, True),
        (136, torch.bfloat16, Form.ROWS | Form.COLUMNS, True),
        (128, torch.bfloat16, EVERY_FORM, False),
        (128, torch.bfloat16, Form.COLUMNS | Form.SQUARE, False),
        (37, torch.float32, Form.PLAIN, True),
    ],
)
def test_gathering_matches_fp64(device, width, dtype, wanted, weighs):
    route, x = route_on(device), randn(150, width, device=device, dtype=dtype)
    weights = randn(150, 2, seed=1, device=device) * 1e-12 if weighs else None
    exact = torch.zeros(len(route.sources), width, dtype=torch.float64, device=device)
    exact[route.places] = x.double()[:, None] * (weights[..., None] if weighs else 1)
    assert_forms(gather_tokens(x, route, wanted, weights), wanted, exact)


@pytest.mark.parametrize(
    ("width", "dtype", "weighs"), [(520, torch.bfloat16, True), (37, torch.float32, False)]
)
def test_combining_matches_fp64(device, width, dtype, weighs):
    route, weights = route_on(device, 23), randn(23, 2, seed=1, device=device)
    rows = randn(len(route.sources), width, device=device, dtype=dtype)
    exact = (rows.double()[route.places] * (weights[..., None] if weighs else 1)).sum(1)
    assert_forms(Forms(combine_rows(rows, route, weights if weighs else None)), Form.PLAIN, exact)


@pytest.mark.parametrize("wanted", [Form.PLAIN, Form.ROWS, Form.ROWS | Form.COLUMNS])
def test_the_dot_with_inner_matches_fp64(device, wanted):
    plain, grad = (randn(139, width, seed=width, device=device, dtype=torch.bfloat16) for width in (512, 256))
    kept = forms_of(plain, Form.ROWS).rows if Form.ROWS in wanted else plain
    seen = (plain if kept is plain else dequantize(kept)).double().requires_grad_()
    gate, up = seen.chunk(2, 1)
    exact, dots = (grad * F.silu(gate) * up).sum(1), torch.full((139,), torch.nan, device=device)
    found, _ = swiglu_backward(grad, kept, wanted, Form.NONE, dots)
    assert relative_error(dots, exact) < 1e-5
    assert_forms(found, wanted, *torch.autograd.grad(exact.sum(), seen))


@pytest.mark.parametrize(("dtype", "bound"), [(torch.float32, 1e-6), (torch.bfloat16, 2**-8)])
def test_unquantized_grouped_products_match_fp64(device, dtype, bound):
    offsets = torch.tensor([0, 256, 256, 384], dtype=torch.int32, device=device)
    x, grad, stack = (
        randn(*size, device=device, dtype=dtype) for size in ((512, 72), (512, 130), (3, 72, 130))
    )
    y, total = torch.full_like(grad, torch.nan), randn(3, 130, 72, seed=1, device=device, dtype=dtype)
    exact_y, exact_total = torch.zeros_like(y, dtype=torch.float64), total.double()
    for group, (first, last) in enumerate(pairwise(offsets.tolist())):
        exact_y[first:last] = x[first:last].double() @ stack[group].double()
        exact_total[group] += grad[first:last].double().T @ x[first:last].double()
    grouped_product(x, stack.mT, offsets, y)
    grouped_product(grad.T, x.T, offsets, total, accumulate=True)
    assert relative_error(y, exact_y) < bound and relative_error(total, exact_total) < bound
    grouped_product(grad.T, x.T, offsets, total.fill_(torch.nan))
    assert not total[1].any() and total.isfinite().all()


def test_a_stack_in_8_bits_decodes_as_its_matrices_do(device):
    coded = CodedMatrix.zeros((2, 130, 140), device)
    coded.store(randn(2, 130, 140))
    stack = Forms.empty(coded.shape, Form.ROWS | Form.COLUMNS, coded.codes, SQUARE_BLOCK)
    decode_into(coded, stack)
    for expert in range(2):
        alone = Forms.empty(coded.shape[1:], Form.ROWS | Form.COLUMNS, coded.codes, SQUARE_BLOCK)
        decode_into(coded[expert], alone)
        assert torch.equal(dequantize(stack.rows)[expert], dequantize(alone.rows))
        assert torch.equal(dequantize(stack.columns)[expert], dequantize(alone.columns))
