import inspect

import pytest
import torch

from galore_fp8.compat import deep_gemm
from galore_fp8.compat.deep_gemm import (
    bench_kineto,
    calc_diff,
    get_col_major_tma_aligned_tensor,
    per_block_cast_to_fp8,
    per_token_cast_to_fp8,
)
from galore_fp8.compat.deep_gemm.jit_kernels.utils import (
    get_m_alignment_for_contiguous_layout,
    get_tma_aligned_size,
)
from galore_fp8.kernels import Quantized
from tests.support.accuracy import randn
from tests.support.blockwise import ROWS, SQUARES, UNTOUCHED, assert_product, exact, spread

N, K = 144, 272
BF16 = torch.bfloat16


@pytest.fixture(params=["row-major scales", "column-major scales"])
def cast(request):
    """Casts a matrix, or each of a stack, as DeepGEMM's scripts do."""

    def cast(x, block):
        function = per_token_cast_to_fp8 if block == ROWS else per_block_cast_to_fp8
        data, scale = function(x) if x.dim() == 2 else map(torch.stack, zip(*map(function, x), strict=True))
        return data, scale if request.param.startswith("row") else get_col_major_tma_aligned_tensor(scale)

    return cast


def inputs(rows, groups, device):
    return randn(*rows, K, device=device, dtype=BF16), randn(*groups, N, K, seed=1, device=device, dtype=BF16)


def untouched(*shape, device):
    return torch.full(shape, UNTOUCHED, dtype=BF16, device=device)


def assert_right(out, x, weight, block=SQUARES):
    assert calc_diff(out, x.float() @ weight.float().T) < 1e-3
    rhs = per_block_cast_to_fp8(weight) if block == SQUARES else per_token_cast_to_fp8(weight)
    assert_product(out, exact(Quantized(*per_token_cast_to_fp8(x), ROWS)), exact(Quantized(*rhs, block)))


def test_dense(real_device, cast):
    (x, weight), out = inputs([70], [], real_device), untouched(70, N, device=real_device)
    deep_gemm.gemm_fp8_fp8_bf16_nt(cast(x, ROWS), cast(weight, SQUARES), out)
    assert_right(out, x, weight)


def test_the_weight_gradient_accumulates_with_scales_of_either_shape(real_device, cast):
    (x, y), out = inputs([70], [], real_device), torch.zeros(70, N, device=real_device)
    lhs, rhs = cast(x, ROWS), cast(y, ROWS)
    deep_gemm.wgrad_gemm_fp8_fp8_fp32_nt(lhs, rhs, out)
    deep_gemm.wgrad_gemm_fp8_fp8_fp32_nt(*((data, scale.T) for data, scale in (lhs, rhs)), out)
    assert_right(out / 2, x, y, ROWS)


def test_square_scales_lie_as_the_other_operands_do(real_device):
    x, y = inputs([3], [], real_device)
    lhs, rhs = per_token_cast_to_fp8(x), per_token_cast_to_fp8(y)
    assert lhs[1].shape == (3, 3)
    plain, transposed = torch.zeros(2, 3, N, device=real_device)
    deep_gemm.wgrad_gemm_fp8_fp8_fp32_nt(lhs, rhs, plain)
    deep_gemm.wgrad_gemm_fp8_fp8_fp32_nt(*((data, scale.T) for data, scale in (lhs, rhs)), transposed)
    assert_right(plain, x, y, ROWS)
    assert torch.equal(transposed, plain)


def test_weight_gradients_grouped_along_k(real_device):
    depths = [144, 0, 128]
    xs, ys = (matrix.split(depths, 1) for matrix in inputs([70], [], real_device))

    def packed(matrices):
        data, scales = zip(*map(per_token_cast_to_fp8, matrices), strict=True)
        return torch.cat([values.flatten() for values in data]), torch.cat([scale.T for scale in scales])

    out = torch.zeros(3, 70, N, device=real_device)
    for _ in range(2):
        deep_gemm.k_grouped_wgrad_gemm_fp8_fp8_fp32_nt(packed(xs), packed(ys), out, depths)
    for total, x, y in zip(out, xs, ys, strict=True):
        assert_right(total / 2, x, y, ROWS)


def test_contiguous(real_device, cast):
    alignment = get_m_alignment_for_contiguous_layout()
    (x, weight), out = inputs([2 * alignment], [2], real_device), untouched(256, N, device=real_device)
    indices = torch.tensor([0] * 100 + [-1] * 28 + [1] * 128, dtype=torch.int32, device=real_device)
    deep_gemm.m_grouped_gemm_fp8_fp8_bf16_nt_contiguous(cast(x, ROWS), cast(weight, SQUARES), out, indices)
    assert_right(out[:100], x[:100], weight[0])
    assert_right(out[128:], x[128:], weight[1])
    assert (out[100:128] == UNTOUCHED).all()


def test_masked(real_device, cast):
    (x, weight), out = inputs([3, 30], [3], real_device), untouched(3, 30, N, device=real_device)
    counts = torch.tensor([30, 0, 7], dtype=torch.int32, device=real_device)
    deep_gemm.m_grouped_gemm_fp8_fp8_bf16_nt_masked(cast(x, ROWS), cast(weight, SQUARES), out, counts, 16)
    for group, count in enumerate(counts.tolist()):
        assert_right(out[group, :count], x[group, :count], weight[group])
        assert (out[group, count:] == UNTOUCHED).all()


def test_offset(real_device, cast):
    (x, weight), out = inputs([70], [3], real_device), untouched(70, N, device=real_device)
    offsets = torch.tensor([0, 32, 32, 70], dtype=torch.int32, device=real_device)
    deep_gemm.m_grouped_gemm_fp8_fp8_bf16_nt_offset(cast(x, ROWS), cast(weight, SQUARES), offsets, out, 32)
    assert_right(out[:32], x[:32], weight[0])
    assert_right(out[32:], x[32:], weight[2])


@pytest.mark.parametrize(
    ("function", "block"), [(per_token_cast_to_fp8, ROWS), (per_block_cast_to_fp8, SQUARES)]
)
def test_casts_floor_amax(function, block):
    x = randn(130, 200)
    x[:128, :128] *= 1e-6
    data, scale = function(x)
    assert (data.shape, scale.shape) == (x.shape, (deep_gemm.ceil_div(130, block[0]), 2))
    assert data.is_contiguous() and scale.is_contiguous()
    assert scale[0, 0].item() == pytest.approx(1e-4 / 448, rel=1e-6)
    assert scale[0, 1].item() == pytest.approx(x[: block[0], 128:].abs().max().item() / 448, rel=1e-6)
    torch.testing.assert_close(data.float(), x / spread(scale, block, 130, 200), rtol=2**-4, atol=2**-10)


@pytest.mark.parametrize(("shape", "strides"), [((5, 3), (1, 8)), ((2, 8, 3), (24, 1, 8))])
def test_column_major_scales(shape, strides):
    x = randn(*shape)
    aligned = get_col_major_tma_aligned_tensor(x)
    assert torch.equal(aligned, x) and aligned.stride() == strides
    assert get_col_major_tma_aligned_tensor(aligned) is aligned


def test_calc_diff():
    x = torch.tensor([1.0, 2.0], dtype=BF16)
    assert [calc_diff(x, y).item() for y in (x, -x, 0 * x)] == [0, 2, 1]
    assert calc_diff(x, 2 * x).item() == pytest.approx(0.2, abs=1e-15)
    assert calc_diff(0 * x, 0 * x) == 0 and calc_diff(x, x * torch.nan).isnan()


PARAMETERS = {
    "bench_kineto": "fn kernel_names num_tests suppress_kineto_output trace_path flush_l2 "
    "with_multiple_kernels",
    "calc_diff": "x y",
    "ceil_div": "x y",
    "gemm_fp8_fp8_bf16_nt": "lhs rhs out",
    "get_col_major_tma_aligned_tensor": "x",
    "get_m_alignment_for_contiguous_layout": "",
    "get_tma_aligned_size": "x element_size",
    "k_grouped_wgrad_gemm_fp8_fp8_fp32_nt": "lhs rhs out batch_sizes",
    "m_grouped_gemm_fp8_fp8_bf16_nt_contiguous": "lhs rhs out m_indices",
    "m_grouped_gemm_fp8_fp8_bf16_nt_masked": "lhs rhs out masked_m expected_m",
    "m_grouped_gemm_fp8_fp8_bf16_nt_offset": "lhs rhs offsets out expected_m",
    "per_block_cast_to_fp8": "x",
    "per_token_cast_to_fp8": "x",
    "wgrad_gemm_fp8_fp8_fp32_nt": "lhs rhs out",
}


def test_every_function_takes_deep_gemms_arguments_by_name_or_position():
    for function in [get_tma_aligned_size, *(getattr(deep_gemm, name) for name in deep_gemm.__all__)]:
        parameters = inspect.signature(function).parameters
        assert list(parameters) == PARAMETERS[function.__name__].split()
        assert all(parameter.kind == parameter.POSITIONAL_OR_KEYWORD for parameter in parameters.values())


def test_bench_kineto_finds_our_kernels():
    device = "cuda" if torch.cuda.is_available() else "cpu"
    (x, weight), out = inputs([70], [], device), untouched(70, N, device=device)
    lhs, rhs = per_token_cast_to_fp8(x), per_block_cast_to_fp8(weight)

    def call():
        deep_gemm.gemm_fp8_fp8_bf16_nt(lhs, rhs, out)

    assert bench_kineto(call, "fp8_gemm", suppress_kineto_output=True) > 0
    first, second = bench_kineto(call, kernel_names=("fp8_gemm", "fp8_wgrad_gemm"), num_tests=2)
    assert first == second > 0


@pytest.mark.gpu
def test_bench_kineto_refuses_a_name_that_matches_nothing():
    with pytest.raises(ValueError, match="no kernel named like 'fp8_gemm'"):
        bench_kineto(lambda: torch.ones(8, device="cuda"), "fp8_gemm")


def test_bad_operands():
    (x, weight), out = inputs([70], [], "cpu"), untouched(70, N, device="cpu")
    with pytest.raises(ValueError, match="rhs must be a pair"):
        deep_gemm.gemm_fp8_fp8_bf16_nt(per_token_cast_to_fp8(x), weight, out)
    with pytest.raises(ValueError, match=r"needs fp32 scales \[2, 3\]"):
        deep_gemm.gemm_fp8_fp8_bf16_nt(per_token_cast_to_fp8(x), per_token_cast_to_fp8(weight), out)
