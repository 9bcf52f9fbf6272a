import functools

import pytest
import torch

from galore_fp8.kernels.product.operands import tf32_matmuls
from galore_fp8.kernels.update.galore_step import galore_adam_step
from tests.support.accuracy import randn, relative_error

STEP_SIZE = 1e-4
KERNELS = ["hybrid", "fused"]


@functools.lru_cache(maxsize=3)
def normal(M, N, seed):
    return randn(M, N, seed=seed)


def problem(M, N, rank, device, dtype=torch.float32, right=None):
    """grad, proj, m, v = m² and a zero weight, which leaves nothing to hide a missing update."""
    right = M >= N if right is None else right
    basis = torch.linalg.qr(randn(N if right else M, rank, seed=1, device=device))[0].contiguous()
    first = randn(*((M, rank) if right else (rank, N)), seed=2)
    tensors = normal(M, N, 0), basis.mT.contiguous() if right else basis, first, first**2
    tensors = [tensor.to(device, dtype, copy=True) for tensor in tensors]
    return [*tensors, torch.zeros_like(tensors[0])]


def eager(tensors, dtype, right):
    grad, proj, first, second, param = (tensor.to(dtype) for tensor in tensors)
    projected = grad @ proj.T if right else proj.T @ grad
    first, second = 0.9 * first + 0.1 * projected, 0.999 * second + 0.001 * projected**2
    direction = first / (second.sqrt() + 1e-8)
    return first, second, param - STEP_SIZE * (direction @ proj if right else proj @ direction)


def errors_of_step(tensors, right, **options):
    expected = eager(tensors, torch.float64, right)
    galore_adam_step(*tensors, step_size=STEP_SIZE, **options)
    return torch.tensor([relative_error(*both) for both in zip(tensors[2:], expected, strict=True)])


@pytest.mark.parametrize("kernel", KERNELS)
@pytest.mark.parametrize(("dtype", "limit"), [(torch.float32, 1e-5), (torch.bfloat16, 6e-3)])
@pytest.mark.parametrize("shape", [(233, 107, 83), (48, 160, 16)])
def test_both_sides_match_fp64(device, kernel, dtype, limit, shape):
    tensors = problem(*shape, device, dtype)
    assert errors_of_step(tensors, shape[0] >= shape[1], kernel=kernel).max() < limit


@pytest.mark.parametrize("kernel", KERNELS)
def test_fp16_factors_with_fp32_state(device, kernel):
    tensors = problem(64, 48, 16, device)
    tensors[:2] = tensors[0].half(), tensors[1].half()
    assert errors_of_step(tensors, True, kernel=kernel).max() < 1e-3


@pytest.mark.parametrize(("kernel", "side"), [("hybrid", "left"), ("fused", "right")])
def test_an_fp16_weight_keeps_small_updates_and_draws_new_noise_each_step(device, kernel, side):
    grad = torch.ones(64, 64, dtype=torch.float16, device=device)
    param, proj, moments = grad * 1.5, torch.eye(64).to(grad), torch.ones(2, 64, 64, device=device)
    for _ in range(4):
        twin = param.clone()
        for weight in (param, twin):
            galore_adam_step(grad, proj, *moments, weight, step_size=2**-13, kernel=kernel, side=side)
        assert torch.equal(param, twin)
    moves = (1.5 - param.double()) * 2**10  # binomial: four draws of one in eight
    assert moves.mean().item() == pytest.approx(4 / 8, rel=0.1)
    assert moves.var().item() == pytest.approx(4 / 8 * 7 / 8, rel=0.25)


@pytest.mark.parametrize("kernel", KERNELS)
def test_a_bf16_gradient_with_an_fp32_basis_loses_nothing(device, kernel):
    tensors = problem(64, 48, 16, device)
    tensors[0] = tensors[0].bfloat16()
    assert errors_of_step(tensors, True, kernel=kernel).max() < 1e-5


@pytest.mark.parametrize("allow_tf32", [False, True])
def test_a_forced_side_with_a_long_sum_that_is_split(device, allow_tf32):
    tensors = problem(20, 1100, 5, device, right=True)
    errors = errors_of_step(tensors, True, side="right", kernel="fused", allow_tf32=allow_tf32)
    assert errors.max() < (2e-3 if allow_tf32 else 1e-5)


@pytest.mark.parametrize("kernel", KERNELS)
def test_strided_tensors_and_nothing_written_around_them(device, kernel):
    frames, views = [], []
    for index, tensor in enumerate(problem(37, 21, 6, device)):
        frames.append(torch.full((50, 50), torch.nan, device=device))
        frame = frames[-1].mT if index % 2 == 0 else frames[-1]
        views.append(frame[3 : 3 + tensor.shape[0], 1 : 1 + tensor.shape[1]].copy_(tensor))
    assert errors_of_step(views, True, kernel=kernel).max() < 1e-5
    assert [(~frame.isnan()).sum() for frame in frames] == [view.numel() for view in views]


@pytest.mark.parametrize("kernel", KERNELS)
def test_a_zero_row_stays_put_and_a_nan_stays_in_its_row(device, kernel):
    grad, proj, first, second, param = problem(64, 48, 16, device)
    grad[2] = first[2] = second[2] = 0
    grad[5, 7] = torch.nan
    galore_adam_step(grad, proj, first, second, param, step_size=1.0, kernel=kernel)
    assert not param[2].any()
    assert param[5].isnan().all()
    assert param.isnan().sum() == 48


def test_compiled_on_a_parameter_and_under_global_switches(real_device):
    plain, compiled, switched = (problem(64, 48, 16, real_device) for _ in range(3))
    step = functools.partial(galore_adam_step, step_size=0.1, kernel="hybrid")
    step(*plain[:4], plain[4].requires_grad_())
    torch.compile(lambda *tensors: step(*tensors), fullgraph=True, backend="aot_eager")(*compiled)
    with torch.autocast(real_device.type), tf32_matmuls(True):
        step(*switched)
        assert torch.backends.cuda.matmul.fp32_precision == "tf32"
    assert plain[4].any()
    assert all(map(torch.equal, plain * 2, compiled + switched))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"kernel": "fast"}, "kernel"),
        ({"side": "up"}, "side"),
        ({"side": "left"}, "proj, on the left side"),
        ({"betas": (0.9, 1.0)}, "betas"),
        ({"grad": torch.ones(8)}, "matrices"),
        ({"proj": torch.ones(0, 6)}, "rank 0"),
        ({"exp_avg_sq": torch.ones(2, 8)}, r"exp_avg_sq must be .* \[8, 2\]"),
        ({"param": torch.ones(8, 6).double()}, "float64"),
    ],
)
def test_mistakes_are_named(change, message):
    tensors = dict(
        zip(["grad", "proj", "exp_avg", "exp_avg_sq", "param"], problem(8, 6, 2, "cpu"), strict=True)
    )
    with pytest.raises(ValueError, match=message):
        galore_adam_step(**tensors | change, step_size=0.1)


@pytest.mark.gpu
@pytest.mark.parametrize("rank", [32, 128, 512])  # varies fastest, so that `normal` draws each shape once
@pytest.mark.parametrize("shape", [(4096, 4096), (4096, 11008), (11008, 4096)])
def test_accuracy_at_model_sizes(shape, rank):
    right, start = shape[0] >= shape[1], problem(*shape, rank, "cuda")
    weight = normal(*shape, 3).cuda()
    update = eager(start, torch.float64, right)[2]
    with tf32_matmuls(False):
        expected = eager([*start[:4], weight], torch.float32, right)
    for kernel in KERNELS:
        for allow_tf32, absolute, relative in [(False, 1e-5, 1e-5), (True, 1e-3, 2e-3)]:
            from_normal, from_zero = ([x.clone() for x in (*start[:4], w)] for w in (weight, start[4]))
            for tensors in (from_normal, from_zero):
                galore_adam_step(*tensors, step_size=STEP_SIZE, kernel=kernel, allow_tf32=allow_tf32)
            torch.testing.assert_close(tuple(from_normal[2:]), expected, rtol=0, atol=absolute)
            assert (from_zero[4] - update).norm() / update.norm() < relative, (kernel, allow_tf32)


@pytest.mark.gpu
@pytest.mark.parametrize("kernel", KERNELS)
@pytest.mark.parametrize("shape", [(4096, 4096, 128), (2048, 5461, 512), (5461, 2048, 1024)])
def test_bf16_at_model_sizes_eagerly_and_in_a_graph(kernel, shape):
    tensors = problem(*shape, "cuda", torch.bfloat16)
    replayed = [tensor.clone() for tensor in tensors]
    assert errors_of_step(tensors, shape[0] >= shape[1], kernel=kernel).max() < 6e-3
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        galore_adam_step(*replayed, step_size=STEP_SIZE, kernel=kernel)
    graph.replay()
    assert all(map(torch.equal, tensors, replayed))
