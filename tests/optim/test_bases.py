import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from galore_fp8.optim.bases import BasisRequest, find_bases, leading_rows
from tests.support.accuracy import randn


def find(grads, rank, side="right", method="subspace", seeds=None):
    return find_bases(BasisRequest(grads, grads, seeds or list(range(len(grads))), rank, side, method))


def decaying(rows, columns, power):
    left, right = (torch.linalg.qr(randn(size, columns, seed=size)).Q for size in (rows, columns))
    return (left * torch.arange(1, columns + 1) ** -power) @ right


def awkward_gradients(rows, columns):
    one_entry = torch.zeros(rows, columns)
    one_entry[0, -1] = 1
    normal = randn(rows, columns)
    low_ranks = [randn(rows, k, seed=1) @ randn(k, columns, seed=2) for k in (1, 3)]
    return [normal * 0, one_entry, normal * 0 + 1, *low_ranks, normal * 1e-20, normal * 1e30, one_entry / 0]


def assert_orthonormal(rows, atol):
    gram = rows.double().cpu() @ rows.double().cpu().mT
    torch.testing.assert_close(gram, torch.eye(gram.shape[-1]).double().expand_as(gram), rtol=0, atol=atol)


@pytest.mark.parametrize("method", ["subspace", "sketch", "svd"])
@given(rows=st.integers(1, 70), columns=st.integers(1, 70), share=st.floats(0, 1))
def test_bases_are_orthonormal_whatever_the_gradient(real_device, method, rows, columns, share):
    rank = max(1, round(share * min(rows, columns)))
    left, right = find(
        [grad.to(real_device) for grad in awkward_gradients(rows, columns)], rank, "both", method
    )
    assert (left.shape, right.shape) == ((8, rows, rank), (8, rank, columns))
    for basis in (left.mT, right):
        assert_orthonormal(basis, 1e-4 if method == "svd" else 1e-5)


@pytest.mark.parametrize("sketch", [False, True])
@pytest.mark.parametrize("rank", [32, 64, 128])
def test_bf16_products_give_orthonormal_bases_too(real_device, rank, sketch):
    grads = torch.stack(awkward_gradients(160, 128)).to(real_device, torch.bfloat16)
    assert_orthonormal(leading_rows(grads, rank, list(range(8)), sketch), 2e-4)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("scale", [1, 1e-20, 1e30])
@pytest.mark.parametrize("power", [0.5, 2.0])
@pytest.mark.parametrize("rank", [16, 32, 64])
def test_keeps_99_percent_of_the_exact_energy_from_any_seed(real_device, dtype, scale, power, rank):
    grad, seeds = decaying(288, 256, power), list(range(4))
    stack = (grad * scale).to(real_device, dtype).repeat(len(seeds), 1, 1)
    kept = (grad @ leading_rows(stack, rank, seeds).cpu().mT).square().sum((1, 2))
    assert kept.min() > 0.99 * torch.linalg.svdvals(grad)[:rank].square().sum()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("power", [0.5, 1.0, 2.0])
@pytest.mark.parametrize("rank", [16, 64, 128])
def test_a_sketch_keeps_97_percent_of_it(real_device, dtype, power, rank):
    grad = decaying(288, 256, power)
    bases = find([grad.to(real_device, dtype)] * 4, rank, method="sketch").right
    assert_orthonormal(bases, 1e-5)
    kept = (grad @ bases.cpu().mT).square().sum((1, 2))
    assert kept.min() > 0.97 * torch.linalg.svdvals(grad)[:rank].square().sum()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("sketch", [False, True])
@pytest.mark.parametrize("used", [64, 200])
def test_a_gradient_may_fill_only_part_of_a_large_basis(real_device, dtype, sketch, used):
    of_low_rank = randn(512, used) @ randn(used, 512, seed=1)
    with_dead_inputs = randn(512, 512) * (torch.arange(512) < used)
    grads = torch.stack([of_low_rank, with_dead_inputs]).to(real_device, dtype)
    assert_orthonormal(leading_rows(grads, 256, [0, 1], sketch), 1e-5)


def test_depends_on_its_own_seed_alone_and_only_slightly_on_rounding(real_device):
    grad = decaying(48, 32, 0.5).to(real_device)
    global_state = torch.get_rng_state()
    basis = find([grad], 8, seeds=[5]).right[0]
    assert torch.equal(torch.get_rng_state(), global_state)
    assert torch.equal(find([grad], 8, seeds=[5]).right[0], basis)
    rounded = grad * (1 + 1e-7 * randn(48, 32, device=real_device))
    other_seed, in_a_batch = find([grad, rounded], 8, seeds=[6, 5]).right
    assert (in_a_batch - basis).abs().max() < 1e-4 < (other_seed - basis).abs().max()
