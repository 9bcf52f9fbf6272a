import pytest
import torch

from galore_fp8.kernels.dispatch import Tier, force_tier
from galore_fp8.kernels.rounding import Seeds
from galore_fp8.kernels.update.adam import adam_direction, adamw_update
from galore_fp8.kernels.update.moments import Moments
from tests.support.accuracy import randn, relative_error

ADAM = {"betas": (0.9, 0.999), "eps": 1e-8}
STORAGE_ERRORS = {torch.float32: 1e-6, torch.bfloat16: 2**-7, torch.float16: 2**-10, "8bit": 0.06}


def seeds(step, count, device):
    return Seeds(step, torch.arange(5, 5 + count, dtype=torch.int32, device=device))


def warm_moments(shape, storage, device):
    moments = Moments.zeros(shape, storage, device)
    moments.store(randn(*shape, seed=7, device=device) / 4, randn(*shape, seed=8, device=device) ** 2 + 0.1)
    return moments


def exact_adam(grad, first, second):
    first = 0.9 * first.double() + 0.1 * grad.double()
    second = 0.999 * second.double() + 0.001 * grad.double() ** 2
    return first, second, first / (second.sqrt() + 1e-8)


@pytest.mark.parametrize("storage", STORAGE_ERRORS)
def test_direction_in_place_with_clipping(device, storage):
    grad, moments = randn(3, 37, 31, device=device), warm_moments((3, 37, 31), storage, device)
    first, second, direction = exact_adam(grad / 2, *moments.to_float())
    gain = torch.tensor(0.5, device=device)
    adam_direction(grad, moments, grad, gain=gain, seeds=seeds(1, 3, device), **ADAM)
    assert relative_error(grad, direction) < 1e-6
    for stored, exact in zip(moments.to_float(), (first, second), strict=True):
        assert relative_error(stored, exact) < STORAGE_ERRORS[storage]


@pytest.mark.parametrize("storage", [torch.float32, "8bit"])
def test_adamw_over_mixed_shapes_and_layouts(device, storage):
    shapes = [(33,), (20, 64), (33,), (2, 5, 9), (), (0, 4), (20, 64)]
    params = [randn(*shape, seed=seed, device=device) for seed, shape in enumerate(shapes)]
    params[2] = randn(35, device=device)[1:34]
    params[6] = params[6].mT.contiguous().mT
    grads = [randn(*shape, seed=10 + seed, device=device) for seed, shape in enumerate(shapes)]
    moments = [warm_moments(shape, storage, device) for shape in shapes]
    expected = [
        (param.double() - 0.1 * exact_adam(grad, *state.to_float())[2]) * 0.99
        for param, grad, state in zip(params, grads, moments, strict=True)
    ]
    adamw_update(params, grads, moments, step_size=0.1, decay=0.01, **ADAM)
    for param, exact in zip(params, expected, strict=True):
        torch.testing.assert_close(param.double(), exact, rtol=1e-6, atol=1e-6)


@pytest.mark.parametrize(
    ("dtype", "storage"),
    [(torch.bfloat16, torch.bfloat16), (torch.bfloat16, "8bit"), (torch.float16, torch.float32)],
)
def test_rounding_is_the_references_whatever_shares_the_launch(device, dtype, storage):
    # Every operation before the rounding is exact with these numbers, so only the noise could differ.
    options = {"step_size": 2**-12, "decay": 0.0, "betas": (0.5, 0.75), "eps": 0.0}
    grad = (randn(3, 9, 70, device=device) * 100).round() + 0.5

    def run(slots):
        params = [torch.full((3, 9, 70), 1.5, dtype=dtype, device=device) for _ in slots]
        moments = [Moments.zeros(grad.shape, storage, device) for _ in slots]
        streams = torch.tensor(slots, dtype=torch.int32, device=device)
        adamw_update(params, [grad] * len(slots), moments, seeds=Seeds(2**40, streams), **options)
        return params, moments

    params, moments = run([4, -9])
    with force_tier(Tier.REFERENCE):
        (param,), (state,) = run([-9])
    assert torch.equal(params[1], param)
    assert torch.equal(moments[1].second, state.second)
    assert not torch.equal(params[0], param)


@pytest.mark.parametrize("storage", [torch.float32, "8bit"])
@pytest.mark.parametrize("gain", [float("nan"), float("inf")])
def test_a_gain_that_is_not_finite_changes_nothing(device, storage, gain):
    grad, moments = randn(3, 37, 31, device=device), warm_moments((3, 37, 31), storage, device)
    target = randn(3, 37, 31, seed=1, device=device)
    live = [target, *moments.tensors().values()]
    before = [tensor.clone() for tensor in live]
    options = {"gain": torch.tensor(gain, device=device), **ADAM}
    adam_direction(grad, moments, target, seeds=seeds(1, 3, device), **options)
    adamw_update([target], [grad], [moments], step_size=0.1, decay=0.1, **options)
    assert all(map(torch.equal, live, before))


@pytest.mark.parametrize("storage", [torch.bfloat16, "8bit"])
def test_small_moments_follow_fp32_on_an_embeddings_gradients(real_device, storage):
    """Rows differ by six orders of magnitude and most are seldom used; v has to decay as well as grow."""
    shape = (1, 16, 96)
    size = (torch.logspace(-6, 0, 16)[:, None] * randn(96).exp()).to(real_device)
    frequency = torch.tensor([1.0, 0.3, 0.1, 0.03]).repeat(4)[:, None]
    small, exact = (Moments.zeros(shape, kind, real_device) for kind in (storage, torch.float32))
    outs = torch.empty(2, *shape, device=real_device)
    generator = torch.Generator().manual_seed(0)
    for step in range(600):
        used = torch.rand(16, 1, generator=generator) < frequency
        grad = (randn(*shape, seed=step) * used).to(real_device) * size * (1.0 if step < 100 else 0.3)
        adam_direction(grad, small, outs[0], seeds=seeds(step, 1, real_device), **ADAM)
        adam_direction(grad, exact, outs[1], **ADAM)
    assert relative_error(outs[0], outs[1]) < 0.15
    assert (small.to_float()[1] / exact.to_float()[1]).mean().item() == pytest.approx(1, abs=0.03)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_updates_far_below_a_16_bit_step_survive_on_average(real_device, dtype):
    param = torch.ones(1 << 14, dtype=dtype, device=real_device)
    moments = Moments.zeros(param.shape, torch.float32, real_device)
    for step in range(50):
        adamw_update(
            [param], [torch.ones_like(param)], [moments], step_size=1e-5, decay=0.0, betas=(0.0, 0.0),
            eps=0.0, seeds=seeds(step, 1, real_device),
        )  # fmt: skip
    assert 1 - param.double().mean().item() == pytest.approx(50e-5, rel=0.1)


def test_mistakes_are_named():
    grad, moments = torch.ones(2, 3, 4), Moments.zeros((2, 3, 4), torch.float32, "cpu")
    with pytest.raises(ValueError, match=r"out must be .* \[2, 3, 4\]"):
        adam_direction(grad, moments, grad[:1], **ADAM)
    with pytest.raises(ValueError, match="float64"):
        adam_direction(grad.double(), moments, grad, **ADAM)
    with pytest.raises(ValueError, match="streams"):
        adam_direction(grad, moments, grad, seeds=seeds(0, 3, "cpu"), **ADAM)
    with pytest.raises(ValueError, match="gain"):
        adam_direction(grad, moments, grad, gain=torch.ones(2), **ADAM)


@pytest.mark.gpu
def test_no_host_sync_even_when_addresses_are_new():
    params = [randn(64, seed=seed, device="cuda") for seed in range(3)]
    moments = [Moments.zeros((64,), torch.float32, "cuda") for _ in params]
    grads = [[torch.ones_like(param) for param in params][::order] for order in (1, -1)]
    expected = [param - 0.2 for param in params]
    options = {"step_size": 0.1, "decay": 0.0, "betas": (0.0, 0.0), "eps": 0.0}
    adamw_update(params, grads[0], moments, **options)
    torch.cuda.set_sync_debug_mode("error")
    try:
        adamw_update(params, grads[1], moments, **options)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    torch.testing.assert_close(params, expected)


@pytest.mark.gpu
def test_more_than_2_to_the_31_elements():
    grad = torch.ones(1, 524_416, 4096, dtype=torch.bfloat16, device="cuda")
    grad[0, -1] = -1
    adam_direction(grad, Moments.zeros(grad.shape, "8bit", "cuda"), grad, betas=(0.5, 0.0), eps=0.0)
    assert grad[0, :-1].amin() == grad[0, :-1].amax() == 0.5
    assert (grad[0, -1] == -0.5).all()
