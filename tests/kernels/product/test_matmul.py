import itertools

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from galore_fp8.kernels.dispatch import Tier, force_tier
from galore_fp8.kernels.product.kernel import launch_product
from galore_fp8.kernels.product.matmul import matmul
from galore_fp8.kernels.product.operands import operand
from galore_fp8.kernels.product.tiles import Tiles
from tests.support.accuracy import randn, relative_error

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2
RESULT_ORDER = [torch.int32, torch.float16, torch.bfloat16, torch.float32]
ALONE_GIVES = {torch.int8: torch.int32, E4M3: torch.float16, E5M2: torch.float16} | {
    dtype: dtype for dtype in RESULT_ORDER[1:]
}


def matrix(rows, columns, dtype, device, seed=0):
    values = randn(rows, columns, seed=seed)
    return ((values * 50).clamp(-128, 127) if dtype == torch.int8 else values).to(dtype).to(device)


def pair(M, K, N, device, a_dtype=torch.bfloat16, b_dtype=None):
    return matrix(M, K, a_dtype, device), matrix(K, N, b_dtype or a_dtype, device, seed=1)


def assert_within_one_rounding(result, a, b, alpha=1, source=0):
    """Every element: half a unit of the result's type, and what an fp32 sum may lose."""
    exact = alpha * (a.double() @ b.double()) + source
    if result.dtype == torch.int32:
        assert torch.equal(result.double(), exact)
        return
    slack = 2**-20 * abs(alpha) * (a.double().abs() @ b.double().abs())
    limit = exact.abs() * torch.finfo(result.dtype).eps / 2 + slack + torch.finfo(result.dtype).tiny / 1024
    assert ((result.double() - exact).abs() <= limit).all()


@pytest.mark.parametrize(("a_dtype", "b_dtype"), [*itertools.product(ALONE_GIVES, repeat=2)], ids=str)
def test_every_pair_of_types(device, a_dtype, b_dtype):
    a, b = pair(43, 83, 73, device, a_dtype, b_dtype)
    result = matmul(a, b)
    assert result.dtype == max(ALONE_GIVES[a_dtype], ALONE_GIVES[b_dtype], key=RESULT_ORDER.index)
    assert_within_one_rounding(result, a, b)


def test_int8_by_bf16_rounds_only_once(device):
    a, b = pair(32, 32, 32, device, torch.int8, torch.bfloat16)
    assert_within_one_rounding(matmul(a, b), a, b)


LAYOUTS = {
    "transposed": lambda x: x.mT.contiguous().mT,
    "strided": lambda x: torch.stack([x, x + 1], 2)[..., 0],
    "unaligned": lambda x: torch.cat([x[0, :1], x.flatten()])[1:].view(x.shape),
    "amid nan": lambda x: torch.nn.functional.pad(x, (16, 16 + -x.shape[1] % 16), value=torch.nan)[
        :, 16 : 16 + x.shape[1]
    ],
    "broadcast": lambda x: x[:1].expand_as(x),
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("shape", [(48, 80, 32), (107, 83, 233)])
def test_layouts(device, layout, shape):
    a, b = pair(*shape, device)
    other_a, other_b = LAYOUTS[layout](a), LAYOUTS[layout](b)
    for left, right in [(other_a, b), (a, other_b), (other_a, other_b)]:
        assert_within_one_rounding(matmul(left, right), left, right)


@pytest.mark.parametrize("shape", [(0, 5, 3), (5, 0, 3), (5, 3, 0), (1, 1, 1), (1, 768, 5), (3, 1376, 1)])
def test_degenerate_sizes(device, shape):
    a, b = pair(*shape, device)
    result = matmul(a, b)
    assert result.shape == shape[::2]
    assert_within_one_rounding(result, a, b)


@pytest.mark.parametrize(("precision", "limit"), [("ieee", 1e-6), ("tf32x3", 1e-6), ("tf32", 6e-4)])
@pytest.mark.parametrize("scale", [1e-20, 1.0, 1e30])
def test_fp32_precisions_at_any_scale(device, precision, limit, scale):
    a, b = pair(40, 300, 50, device, torch.float32)
    a *= scale
    assert relative_error(matmul(a, b, precision=precision), a.double() @ b.double()) < limit


@pytest.mark.parametrize("precision", ["ieee", "tf32x3", "tf32"])
@pytest.mark.parametrize("poison", [float("nan"), float("inf")])
def test_zeros_and_non_finite_values_stay_in_their_line(device, precision, poison):
    a, b = pair(40, 300, 50, device, torch.float32)
    a[3], a[7, 299], b[0, 49] = 0, poison, poison
    result = matmul(a, b, precision=precision)
    assert torch.equal(result.isfinite(), (a.double() @ b.double()).isfinite())
    assert not result[3, :49].any()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.int8])
@pytest.mark.parametrize("split_k", [1, 3])
def test_epilogue_with_and_without_split_k(device, dtype, split_k):
    a, b = pair(20, 450, 70, device, dtype)
    source = matrix(1, 70, dtype, device, seed=2)[0]
    result = matmul(a, b, alpha=-3, source=source, split_k=split_k)
    assert_within_one_rounding(result, a, b, -3, source.double())
    assert torch.equal(result, matmul(a, b, alpha=-3, source=source, split_k=split_k))


def test_accumulator_and_output_types(device):
    a, b = pair(20, 128, 48, device, torch.int8)
    assert_within_one_rounding(matmul(a, b, out_dtype=torch.float32, alpha=0.5), a, b, 0.5)
    assert_within_one_rounding(matmul(a, b, acc_dtype=torch.float32), a, b)
    a, b = pair(20, 128, 48, device, torch.float16)
    assert_within_one_rounding(matmul(a, b, out_dtype=torch.float32), a, b)
    short_sum = matmul(a, b, acc_dtype=torch.float16, out_dtype=torch.float32)
    assert torch.equal(short_sum, short_sum.half().float())
    assert relative_error(short_sum, a.double() @ b.double()) < 2e-3


def test_fp8_fast_accumulation(device):
    a, b = pair(64, 256, 48, device, E4M3, E5M2)
    assert relative_error(matmul(a, b, fast_accum=True), a.double() @ b.double()) < 2e-3


@pytest.mark.interpreter
@pytest.mark.parametrize("layout", ["transposed", "unaligned"])
def test_persistent_tma_tiles(layout, monkeypatch):
    """Twenty tiles, in a whole group of rows and a short one, for seven programs."""
    monkeypatch.setattr("galore_fp8.kernels.product.kernel.free_multiprocessors", lambda device: 7)
    a, b = (LAYOUTS[layout](x) for x in pair(152, 40, 30, "cpu"))
    out = torch.full((152, 30), torch.nan)
    launch_product(operand(a), operand(b.mT), [out], Tiles(16, 16, 32, 4, 3, 2, tma=True, resident=1))
    assert_within_one_rounding(out, a, b)


@pytest.mark.interpreter
def test_an_update_through_a_descriptor_stays_inside_its_matrix():
    a, b = pair(40, 24, 48, "cpu")
    frame = torch.ones(64, 64)
    out, tiles = frame[:40, :48], Tiles(32, 32, 32, 4, 3, 2, tma=True, tma_out=True)
    launch_product(operand(a), operand(b.mT), [out], tiles, alpha=-2.0, source=out)
    assert_within_one_rounding(out, a, b, -2, 1)
    assert (frame[40:] == 1).all() and (frame[:, 48:] == 1).all()


@pytest.mark.interpreter
@given(
    st.tuples(*[st.integers(1, 90)] * 3), st.sampled_from([torch.float32, torch.bfloat16, torch.int8]),
    st.booleans(), st.booleans(), st.integers(1, 4),
)  # fmt: skip
def test_any_size_and_transposition(shape, dtype, flip_a, flip_b, split_k):
    a, b = pair(*shape, "cpu", dtype)
    a, b = (LAYOUTS["transposed"](x) if flip else x for x, flip in [(a, flip_a), (b, flip_b)])
    with force_tier(Tier.FP8):
        assert_within_one_rounding(matmul(a, b, precision="tf32x3", split_k=split_k), a, b)


def test_under_compile_and_autocast(real_device):
    a, b = pair(48, 80, 32, real_device, torch.float32)
    expected = matmul(a, b, alpha=2, source=b[0])
    compiled = torch.compile(
        lambda a, b: matmul(a, b, alpha=2, source=b[0]), fullgraph=True, backend="aot_eager"
    )
    assert torch.equal(compiled(a, b), expected)
    with torch.autocast(real_device.type):
        assert torch.equal(matmul(a, b, alpha=2, source=b[0]), expected)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"b": torch.ones(3, 2)}, r"\[2, 4\] and \[3, 2\]"),
        ({"b": torch.ones(4, 2, dtype=torch.float64)}, "b is torch.float64"),
        ({"out_dtype": torch.int32}, "out_dtype"),
        ({"acc_dtype": torch.float16}, "acc_dtype"),
        ({"precision": "fast"}, "precision"),
        ({"split_k": 0}, "split_k"),
        ({"source": torch.ones(3)}, "source"),
        ({"a": torch.ones(2, 4).char(), "b": torch.ones(4, 2).char(), "alpha": 0.5}, "alpha"),
    ],
)
def test_mistakes_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        matmul(**{"a": torch.ones(2, 4), "b": torch.ones(4, 2)} | options)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("a_dtype", "b_dtype", "options"),
    [
        (torch.bfloat16, torch.bfloat16, {}),
        (torch.int8, torch.bfloat16, {}),
        (torch.int8, torch.int8, {}),
        (torch.float16, torch.bfloat16, {}),
        (torch.float32, torch.float32, {"precision": "tf32x3"}),
    ],
)
@pytest.mark.parametrize("shape", [(2048, 768, 4096), (2001, 1376, 5461)])
def test_large_tiles_eagerly_and_in_a_graph(a_dtype, b_dtype, options, shape):
    a, b = pair(*shape, "cuda", a_dtype, b_dtype)
    if shape[0] == 2001:
        a, b = LAYOUTS["transposed"](a), LAYOUTS["transposed"](b)
    result = matmul(a, b, **options)
    assert_within_one_rounding(result, a, b)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        replayed = matmul(a, b, **options)
    graph.replay()
    assert torch.equal(replayed, result)


@pytest.mark.gpu
@pytest.mark.parametrize("N", [16, 256])
def test_more_than_2_to_the_31_elements(N):
    a = torch.zeros(524_416, 4096, dtype=torch.bfloat16, device="cuda")
    a[-128:], b = pair(128, 4096, N, "cuda")
    result = matmul(a, b)
    assert not result[:-128].any()
    assert_within_one_rounding(result[-128:], a[-128:], b)
