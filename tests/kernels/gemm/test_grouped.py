from itertools import accumulate, pairwise

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from galore_fp8.kernels.fp8.forms import Form
from galore_fp8.kernels.fp8.quantize import quantize, quantize_groups
from galore_fp8.kernels.fp8.quantized import Quantized
from galore_fp8.kernels.gemm import portable
from galore_fp8.kernels.gemm.grouped import (
    contiguous_grouped_gemm,
    group_blocks,
    grouped_gemm,
    grouped_weight_gradient,
    masked_grouped_gemm,
)
from tests.support.blockwise import (
    ROWS,
    SQUARES,
    UNTOUCHED,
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

N, K = 144, 272  # off the tiles; shared, since each kind of shape compiles anew on a GPU
OFFSETS = {
    "aligned": [0, 32, 160, 192],
    "ragged": [0, 1, 1, 70, 71, 210],
    "all empty": [0, 0, 0],
    "rows before and after": [5, 9, 9, 100],
}


@pytest.fixture(autouse=True)
def few_portable_programs(monkeypatch):
    """Each then walks several tiles and groups, as it does in a large problem."""
    monkeypatch.setattr(portable, "free_multiprocessors", lambda device: 2)


def indices(values, device, dtype=torch.int32):
    return torch.tensor(values, dtype=dtype, device=device)


def operands(rows, groups, device, n=N, k=K, block=SQUARES):
    """`rows` is M, or (G, M) for the masked layout."""
    a = operand(*rows if isinstance(rows, tuple) else (rows,), k, device=device)
    return a, operand(groups, n, k, block=block, seed=1, device=device)


def owners_of(offsets, rows):
    owners = [-1] * rows
    for group, (first, last) in enumerate(pairwise(offsets)):
        owners[first:last] = [group] * (last - first)
    return owners


def assert_rows(out, a, b, owners, rest):
    """Row i of `out` is a[i] @ b[owners[i]].T, or `rest` where its owner is −1."""
    owners, a = indices(owners, out.device), exact(a).flatten(0, -2)
    out = out.flatten(0, -2)
    for group, weight in enumerate(exact(b)):
        assert_product(out[owners == group], a[owners == group], weight)
    assert (out[owners == -1] == rest).all()


def masked_owners(counts, rows):
    return [group if row < count else -1 for group, count in enumerate(counts) for row in range(rows)]


def check_offsets(offsets, rows, device, dtype=torch.int32, **sizes):
    a, b = operands(rows, len(offsets) - 1, device, **sizes)
    with fenced(rows, b.shape[1], device=device) as out:
        assert grouped_gemm(a, b, indices(offsets, device, dtype), out=out) is out
    assert_rows(out, a, b, owners_of(offsets, rows), UNTOUCHED)


def check_masked(counts, rows, device, **sizes):
    a, b = operands((len(counts), rows), len(counts), device, **sizes)
    with fenced(len(counts), rows, b.shape[1], device=device) as out:
        masked_grouped_gemm(a, b, indices(counts, device), out=out)
    assert_rows(out, a, b, masked_owners(counts, rows), UNTOUCHED)


def check_weight_gradient(offsets, rows, device, n=N, k=K, accumulate=False):
    grad_output, x = (uneven(rows, width, seed=width, device=device).bfloat16() for width in (n, k))
    spans, block_offsets = group_blocks(indices(offsets, device), rows)
    forms = [quantize_groups(matrix, spans, Form.COLUMNS).columns for matrix in (grad_output, x)]
    with fenced(len(offsets) - 1, n, k, dtype=torch.float32, device=device) as out:
        before = out[0].clone() if accumulate else None
        grouped_weight_gradient(*forms, block_offsets, out=out, accumulate=accumulate)
    for gradient, (first, last) in zip(out, pairwise(offsets), strict=True):
        left, right = (exact(quantized(matrix[first:last].T)) for matrix in (grad_output, x))
        assert_product(gradient, left, right, added=before)


@pytest.mark.parametrize("name", OFFSETS)
def test_offsets(gemm_device, name):
    check_offsets(OFFSETS[name], 210, gemm_device)


def test_offsets_in_int64_with_ragged_widths(gemm_device):
    check_offsets(OFFSETS["ragged"], 210, gemm_device, torch.int64, n=107, k=83)


def test_offsets_with_a_scale_for_each_row_of_b(gemm_device):
    check_offsets(OFFSETS["ragged"], 210, gemm_device, block=ROWS)


def test_no_rows(gemm_device):
    check_offsets([0, 0, 0], 0, gemm_device)
    check_masked([0, 0], 0, gemm_device)
    check_weight_gradient([0, 0, 0], 0, gemm_device)
    assert contiguous_grouped_gemm(*operands(0, 2, gemm_device), indices([], gemm_device)).shape == (0, N)


@pytest.mark.parametrize("name", ["all empty", "rows before and after"])
def test_a_new_output_is_zero_outside_the_groups(gemm_device, name):
    offsets = OFFSETS[name]
    a, b = operands(210, len(offsets) - 1, gemm_device)
    torch.full((210, N), torch.nan, dtype=torch.bfloat16, device=gemm_device)  # the allocator's next block
    assert_rows(grouped_gemm(a, b, indices(offsets, gemm_device)), a, b, owners_of(offsets, 210), 0)


def test_a_nan_stays_in_its_row_or_its_group(gemm_device):
    x, weight = uneven(80, K, device=gemm_device), uneven(3, N, K, seed=1, device=gemm_device)
    x[9, 0] = weight[1, 0, 0] = torch.nan
    out = grouped_gemm(quantized(x), quantized(weight, SQUARES), indices([0, 10, 13, 80], gemm_device))
    spoilt = torch.zeros_like(out, dtype=torch.bool)
    spoilt[9] = spoilt[10:13, 0] = True
    assert torch.equal(out.isnan(), spoilt)


@settings(max_examples=10)
@given(st.lists(st.sampled_from([0, 1, 3, 31, 64, 65, 130]), min_size=2, max_size=4), st.integers(0, 5))
def test_random_groups(gemm_device, sizes, before):
    offsets = list(accumulate(sizes, initial=before))
    check_offsets(offsets, offsets[-1] + 2, gemm_device, n=16, k=144)


@pytest.mark.parametrize(
    ("counts", "rows"), [([20, 0, 1, 19], 20), ([0, 0], 20), ([130, 64, 65], 130), ([1, 1], 1)]
)
def test_masked(gemm_device, counts, rows):
    check_masked(counts, rows, gemm_device)


def test_masked_groups_that_lie_end_to_end(gemm_device):
    counts = [20, 0, 7]
    a, b = operands((3, 20), 3, gemm_device)
    out = masked_grouped_gemm(a, b, indices(counts, gemm_device))
    assert_rows(out, a, b, masked_owners(counts, 20), 0)


def test_masked_ignores_what_the_other_rows_hold(gemm_device):
    a, b = operands((2, 20), 2, gemm_device)
    a.scale[:, 5:] = torch.nan
    out = masked_grouped_gemm(a, b, indices([5, 5], gemm_device))
    assert_rows(out, a, b, masked_owners([5, 5], 20), 0)


@pytest.mark.parametrize(
    "owners",
    [
        [2] * 100 + [-1] * 28 + [0] * 128 + [2] + [-1] * 127,
        [-1] * 3 + [1] * 70 + [0],
        [-1] * 130,
        [0, 1, 2, -1] * 4,
    ],
    ids=["padded to 128", "ragged", "only padding", "interleaved"],
)
def test_contiguous(gemm_device, owners):
    a, b = operands(len(owners), 3, gemm_device)
    with fenced(len(owners), N, device=gemm_device) as out:
        contiguous_grouped_gemm(a, b, indices(owners, gemm_device), out=out)
    assert_rows(out, a, b, owners, UNTOUCHED)
    assert_rows(contiguous_grouped_gemm(a, b, indices(owners, gemm_device)), a, b, owners, 0)


@pytest.mark.parametrize("name", OFFSETS)
def test_weight_gradient(gemm_device, name):
    check_weight_gradient(OFFSETS[name], 210, gemm_device, k=48)


def test_weight_gradient_accumulates_with_ragged_widths(gemm_device):
    check_weight_gradient(OFFSETS["ragged"], 210, gemm_device, n=107, k=83, accumulate=True)


def three_layouts(x, weight, offsets, owners):
    a, b = quantize(x), quantize(weight, SQUARES)
    masked = masked_grouped_gemm(quantize(x.view(3, -1, K)), b, offsets.diff())
    return grouped_gemm(a, b, offsets), contiguous_grouped_gemm(a, b, owners), masked


def layout_inputs(offsets, device):
    x, weight = uneven(96, K, device=device), uneven(3, N, K, seed=1, device=device)
    return x, weight, indices(offsets, device), indices(owners_of(offsets, 96), device)


def test_compiled(real_device):
    inputs = layout_inputs([0, 30, 30, 61], real_device)
    assert all(map(torch.equal, compiled(three_layouts, real_device)(*inputs), three_layouts(*inputs)))


@pytest.mark.gpu
def test_a_graph_replays_with_new_group_sizes():
    inputs = layout_inputs([0, 30, 30, 61], "cuda")
    graph, outputs = captured(lambda: three_layouts(*inputs))
    for offsets in ([0, 1, 33, 40], [0, 0, 0, 0], [0, 32, 64, 96]):
        for old, new in zip(inputs, layout_inputs(offsets, "cuda"), strict=True):
            old.copy_(new)
        graph.replay()
        assert all(map(torch.equal, outputs, three_layouts(*inputs)))


@pytest.mark.gpu
@pytest.mark.parametrize("index", range(len(each_tiling(ROWS))))
@pytest.mark.parametrize("layout", ["offsets", "masked", "weight gradient"])
def test_many_tiles_a_processor(layout, index):
    sizes = [1001, 0, 1, 63, 1280, 130, 777]
    offsets, widths = list(accumulate(sizes, initial=0)), {"n": 2760, "k": 1376}
    with each_tiling(ROWS if layout == "weight gradient" else SQUARES)[index]:
        if layout == "masked":
            check_masked(sizes, 1280, "cuda", **widths)
        else:
            (check_offsets if layout == "offsets" else check_weight_gradient)(offsets, 3300, "cuda", **widths)


@pytest.mark.gpu
def test_bounds_out_of_range_are_clamped():
    a, b = operands(210, 2, "cuda")
    with fenced(210, N, device="cuda") as out:
        grouped_gemm(a, b, indices([-5, 100, 10_000], "cuda"), out=out)
    assert_rows(out, a, b, owners_of([0, 100, 210], 210), UNTOUCHED)


@pytest.mark.gpu
@pytest.mark.parametrize("gemm_device", ["cuda", "portable"], indirect=True)
def test_weights_of_more_than_2_31_elements(gemm_device):
    a, last = operands(32, 1, gemm_device, n=4096, k=4096)
    b = Quantized.empty((130, 4096, 4096), SQUARES, gemm_device)
    b.data[-1:], b.scale[-1:] = last.data, last.scale
    assert_rows(grouped_gemm(a, b, indices([0] * 130 + [32], gemm_device)), a, last, [0] * 32, 0)


A, B = operands(8, 2, "cpu")
STACK = operand(2, 8, K)


@pytest.mark.parametrize(
    ("gemm", "a", "bounds", "message"),
    [
        (grouped_gemm, A, [0, 4, 8], "offsets must be an int32 or int64 tensor"),
        (grouped_gemm, A, torch.tensor([0.0, 4, 8]), "offsets must be an int32 or int64 tensor"),
        (grouped_gemm, A, torch.tensor([4, 8]), r"offsets must be \[3\]"),
        (grouped_gemm, A, torch.tensor([0, 6, 4]), "must not decrease"),
        (grouped_gemm, A, torch.tensor([0, 4, 9]), "between 0 and 8"),
        (masked_grouped_gemm, STACK, torch.tensor([4, 9]), "between 0 and 8"),
        (masked_grouped_gemm, operand(3, 8, K), torch.tensor([4, 4, 4]), "3 groups and b has 2"),
        (contiguous_grouped_gemm, A, torch.full((8,), 2), "between -1 and 1"),
    ],
)
def test_bad_input(gemm, a, bounds, message):
    with pytest.raises(ValueError, match=message):
        gemm(a, B, bounds)
