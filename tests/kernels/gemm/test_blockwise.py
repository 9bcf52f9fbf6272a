import dataclasses

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from galore_fp8.kernels.dispatch import sparing_multiprocessors
from galore_fp8.kernels.fp8.quantize import quantize
from galore_fp8.kernels.fp8.quantized import Quantized
from galore_fp8.kernels.gemm import blockwise
from galore_fp8.kernels.gemm.blockwise import blockwise_gemm
from galore_fp8.kernels.gemm.schedule import choose_tiling, first_launch_rows
from tests.support.blockwise import (
    ROWS,
    SQUARES,
    assert_product,
    captured,
    compiled,
    each_tiling,
    exact,
    fenced,
    operand,
    quantized,
    uneven,
)

both_blocks = pytest.mark.parametrize("block", [SQUARES, ROWS], ids=["128x128", "1x128"])
BF16, FP32 = torch.bfloat16, torch.float32
SIZES = (80, 144, 272)  # off the tiles; shared, since each kind of shape compiles anew on a GPU
DEEP = (20, 40, 4096)
EDGES = [(1, 1, 1), (1, 128, 128), (107, 233, 83), (65, 16, 768), (4, 16, 11008)]
WIDTHS = [(3, 576, 576), (5, 1376, 128), (5, 64, 1376), (2, 5461, 32), (2, 16, 5461)]


def operands(M, N, K, device, block=SQUARES):
    return operand(M, K, device=device), operand(N, K, block=block, seed=1, device=device)


def check(a, b, dtype=BF16):
    with fenced(a.shape[0], b.shape[0], dtype=dtype, device=a.data.device) as out:
        assert blockwise_gemm(a, b, out=out) is out
    assert_product(out, exact(a), exact(b))
    return out


@both_blocks
@pytest.mark.parametrize("sizes", EDGES + WIDTHS, ids=str)
def test_any_size(gemm_device, block, sizes):
    check(*operands(*sizes, gemm_device, block))


@pytest.mark.parametrize("spared", [16, 1000])
def test_with_sms_spared(gemm_device, spared):
    a, b = operands(*SIZES, gemm_device)
    with sparing_multiprocessors(spared):
        check(a, b)


@pytest.mark.parametrize("sizes", [(0, 128, 128), (4, 0, 128), (4, 16, 0)], ids=str)
def test_an_empty_dimension(gemm_device, sizes):
    check(*operands(*sizes, gemm_device))


@pytest.mark.parametrize("dtype", [BF16, torch.float16, FP32])
def test_output_dtypes(gemm_device, dtype):
    a, b = operands(*SIZES, gemm_device)
    out = blockwise_gemm(a, b, out_dtype=dtype)
    assert out.dtype == dtype
    assert_product(out, exact(a), exact(b))


@pytest.mark.parametrize("dtype", [FP32, BF16])
@pytest.mark.parametrize("sizes", [SIZES, (107, 233, 83), DEEP], ids=str)
def test_the_weight_gradient_accumulates(gemm_device, dtype, sizes):
    a, b = operands(*sizes, gemm_device, ROWS)
    before = uneven(*sizes[:2], seed=2, device=gemm_device).to(dtype) * 16
    with fenced(*sizes[:2], dtype=dtype, device=gemm_device) as out:
        blockwise_gemm(a, b, out=out.copy_(before), accumulate=True)
    assert_product(out, exact(a), exact(b), added=before)


def test_few_tiles_over_a_long_k_are_split_and_stay_deterministic(gemm_device):
    assert choose_tiling(*DEEP, 1, False, 132, True)[1] > 1
    a, b = operands(*DEEP, gemm_device)
    assert torch.equal(check(a, b, FP32), check(a, b, FP32))


def test_a_thin_last_wave_gets_its_own_launch(gemm_device, monkeypatch):
    monkeypatch.setattr(blockwise, "free_multiprocessors", lambda device: 2)
    assert first_launch_rows(530, 128, 4096, True, 2) == 512
    a, b = operand(530, 4096, device=gemm_device), operand(128, 4096, seed=1, device=gemm_device)
    with fenced(530, 128, dtype=torch.float32, device=gemm_device) as out:
        before = out.clone()
        blockwise_gemm(a, b, out=out, accumulate=True)
    assert_product(out, exact(a), exact(b), added=before)


def test_zeros_give_exact_zeros(gemm_device):
    M, N, K = SIZES
    x, weight = uneven(M, K, device=gemm_device), uneven(N, K, seed=1, device=gemm_device)
    x[3] = x[:, 128:256] = weight[128:] = 0
    out = check(quantized(x), quantized(weight, SQUARES))
    assert not out[3].any() and not out[:, 128:].any()
    assert not check(quantized(x * 0), quantized(weight * 0, SQUARES)).any()


@both_blocks
@pytest.mark.parametrize(("left", "right"), [(1e-20, 1), (1, 1e-20), (1e30, 1), (1e-20, 1e30)])
def test_tiny_and_huge_values(gemm_device, block, left, right):
    M, N, K = SIZES
    x, weight = uneven(M, K, device=gemm_device), uneven(N, K, seed=1, device=gemm_device)
    check(quantized(x * left), quantized(weight * right, block))


@both_blocks
@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_a_non_finite_value_spoils_only_what_uses_it(gemm_device, block, value):
    M, N, K = SIZES
    x, weight = uneven(M, K, device=gemm_device), uneven(N, K, seed=1, device=gemm_device)
    x[70, 130] = weight[9, 271] = value
    spoilt = torch.zeros(M, N, dtype=torch.bool, device=gemm_device)
    spoilt[70] = spoilt[:, 9] = True
    assert torch.equal(~blockwise_gemm(quantized(x), quantized(weight, block)).isfinite(), spoilt)


def column_major(x):
    return x.T.contiguous().T


def unaligned(x):
    """Within a buffer of NaNs, which would show if the kernel read past an edge."""
    buffer = torch.full((x.shape[0] + 2, x.shape[1] + 3), torch.nan, device=x.device).to(x.dtype)
    return buffer[1:-1, 2:-1].copy_(x)


def aligned_slice(x):
    buffer = torch.full((x.shape[0] + 16, 512), torch.nan, device=x.device).to(x.dtype)
    return buffer[: x.shape[0], 16 : 16 + x.shape[1]].copy_(x)


@both_blocks
@pytest.mark.parametrize("layout", [torch.Tensor.contiguous, column_major, unaligned, aligned_slice])
def test_operands_in_any_layout(gemm_device, block, layout):
    check(
        *(Quantized(layout(q.data), layout(q.scale), q.block) for q in operands(*SIZES, gemm_device, block))
    )


def test_operands_narrowed_to_blocks(gemm_device):
    a, b = operands(200, 400, 528, gemm_device)
    check(a.narrow(0, 7, 80).narrow(1, 128, 272), b.narrow(0, 128, 144).narrow(1, 256, 272))


@pytest.mark.parametrize(
    "view", [lambda x: x[:144, :80].T, lambda x: x[1:81, 1:145], lambda x: x[:160:2, ::2]]
)
def test_a_strided_output(gemm_device, view):
    a, b = operands(*SIZES, gemm_device)
    buffer = torch.zeros(288, 288, dtype=BF16, device=gemm_device)
    assert_product(blockwise_gemm(a, b, out=view(buffer)), exact(a), exact(b))
    view(buffer).zero_()
    assert not buffer.any()


@given(st.integers(1, 200), st.integers(1, 280), st.integers(1, 400), st.sampled_from([SQUARES, ROWS]))
def test_random_sizes(gemm_device, M, N, K, block):
    check(*operands(M, N, K, gemm_device, block))


def test_compiled(real_device):
    def both_passes(x, weight, total):
        blockwise_gemm(quantize(x), quantize(weight), out=total, accumulate=True)
        return blockwise_gemm(quantize(x), quantize(weight, SQUARES))

    M, N, K = SIZES
    x, weight = uneven(M, K, device=real_device), uneven(N, K, seed=1, device=real_device)
    totals = [torch.ones(M, N, device=real_device) for _ in range(2)]
    assert torch.equal(
        compiled(both_passes, real_device)(x, weight, totals[0]), both_passes(x, weight, totals[1])
    )
    assert torch.equal(*totals)


@pytest.mark.gpu
@pytest.mark.parametrize("sizes", [SIZES, DEEP], ids=str)
def test_a_graph_replays_on_new_values(sizes):
    a, b = operands(*sizes, "cuda")
    graph, out = captured(lambda: blockwise_gemm(a, b))
    b.scale.mul_(3)
    graph.replay()
    assert torch.equal(out, blockwise_gemm(a, b))


@pytest.mark.gpu
@pytest.mark.parametrize("index", range(len(each_tiling(ROWS))))
@pytest.mark.parametrize(
    ("block", "dtype"), [(SQUARES, BF16), (ROWS, FP32)], ids=["forward", "weight gradient"]
)
def test_many_tiles_a_processor_give_the_same_bits_every_time(index, block, dtype):
    a, b = operands(4200, 4504, 1376, "cuda", block)
    with each_tiling(block)[index]:
        first = check(a, b, dtype)
        assert all(torch.equal(blockwise_gemm(a, b, out_dtype=dtype), first) for _ in range(20))


@pytest.mark.gpu
@pytest.mark.parametrize("gemm_device", ["cuda", "portable"], indirect=True)
def test_more_than_2_31_elements(gemm_device):
    tail, b = operands(256, 4096, 4096, gemm_device)
    a = Quantized.empty((524_416, 4096), ROWS, gemm_device)
    a.data.view(torch.uint8).zero_()
    a.scale.fill_(1)
    a.data[-256:], a.scale[-256:] = tail.data, tail.scale
    out = blockwise_gemm(a, b)
    assert_product(out[-256:], exact(tail), exact(b))
    assert not out[:256].any()


A, B = operands(4, 8, 128, "cpu")


@pytest.mark.parametrize(
    ("a", "b", "options", "message"),
    [
        (torch.ones(4, 128), B, {}, r"a must be a result of quantize\(\)"),
        (B, B, {}, r"a must be quantized in \(1, 128\)"),
        (A, operand(8, 256), {}, "differ in K"),
        (A, operand(2, 8, 128), {}, "b must be 2-D"),
        (A, dataclasses.replace(B, scale=torch.ones(8, 1)), {}, r"needs fp32 scales \[1, 1\]"),
        (A, B, {"accumulate": True}, "needs an `out`"),
        (A, B, {"out": torch.ones(8, 4)}, r"out must be \[4, 8\]"),
        (A, B, {"out_dtype": torch.int32}, "BF16, fp16 or fp32"),
    ],
)
def test_bad_input(a, b, options, message):
    with pytest.raises(ValueError, match=message):
        blockwise_gemm(a, b, **options)
