import gc
import weakref

import pytest
import torch

from galore_fp8.kernels import blockwise_gemm, dequantize, quantize, relaunch
from galore_fp8.kernels.dispatch import Tier, force_tier
from galore_fp8.kernels.fp8.quantized import ROW_BLOCK, SQUARE_BLOCK, Quantized
from galore_fp8.kernels.gemm import blockwise
from tests.support.blockwise import each_tiling

CUDA = torch.device("cuda", 0)


class Kernel:
    """Notes whether each launch went through Triton's own look at the arguments."""

    def __init__(self):
        self.launches = []

    def __getitem__(self, grid):
        def first(*arguments, **options):
            self.launches.append("looked")
            return {(*grid, 1, 1): lambda *arguments: self.launches.append("direct")}

        return first


@pytest.fixture
def kernel(monkeypatch):
    monkeypatch.setattr(relaunch, "_compiled", relaunch.Memo())
    return Kernel()


def test_other_tensors_of_the_same_kind_skip_tritons_look(kernel):
    for _ in range(3):
        relaunch.launch(kernel, CUDA, 4, torch.empty(8), (torch.empty(4), 16), None, num_warps=4)
    assert kernel.launches == ["looked", "direct", "direct"]


@pytest.mark.parametrize(
    "change",
    [
        {"x": torch.empty(9)[1:]},
        {"x": torch.empty(8, dtype=torch.bfloat16)},
        {"x": None},
        {"stride": 17},
        {"device": torch.device("cuda", 1)},
        {"warps": 8},
    ],
    ids=["misaligned", "dtype", "absent", "integer", "device", "option"],
)
def test_whatever_triton_specialises_on_is_looked_at_again(kernel, change):
    def launch(x=torch.empty(8), stride=16, device=CUDA, warps=4):  # noqa: B008
        relaunch.launch(kernel, device, 4, (x, stride), num_warps=warps)

    launch()
    launch(**change)
    assert kernel.launches == ["looked", "looked"]


def test_changing_sizes_do_not_pile_up(kernel, monkeypatch):
    monkeypatch.setattr(relaunch, "_MOST_REMEMBERED", 4)
    for size in range(10):
        relaunch.launch(kernel, CUDA, 4, size)
    assert len(relaunch._compiled) <= 4


@pytest.fixture
def gemm_launches(monkeypatch):
    """Whether each launch of the Hopper GEMM was planned, and the arguments as the kernel would get them."""
    launcher = pytest.importorskip("galore_fp8.kernels.gemm.hopper_launch")
    launches = []

    def seen(x):
        if isinstance(x, launcher.Descriptor):
            return seen(x.base), x.shape, x.strides, x.block_shape, x.layout
        return (x.data_ptr(), x.dtype) if isinstance(x, torch.Tensor) else x

    def launch(kernel, device, programs, *arguments, **options):
        launches.append(("planned", programs, [*map(seen, arguments)]))
        return lambda *arguments: launches.append(("repeated", programs, [*map(seen, arguments)]))

    monkeypatch.setattr(launcher, "launch", launch)
    monkeypatch.setattr(blockwise, "_planned", relaunch.Memo())
    with force_tier(Tier.HOPPER):
        yield launches


def problem(N=256, block=SQUARE_BLOCK, dtype=torch.bfloat16):
    cpu = torch.device("cpu")
    a, b = Quantized.empty((200, 384), ROW_BLOCK, cpu), Quantized.empty((N, 384), block, cpu)
    return {"a": a, "b": b, "out": torch.empty(200, N, dtype=dtype)}


@pytest.mark.parametrize("block", [SQUARE_BLOCK, ROW_BLOCK])
def test_a_repeated_gemm_gets_just_the_arguments_of_a_planned_one(gemm_launches, block):
    first, second = problem(block=block), problem(block=block)
    blockwise_gemm(**first)
    blockwise_gemm(**second)
    blockwise._planned.clear()
    blockwise_gemm(**second)
    assert [launch[0] for launch in gemm_launches] == ["planned", "repeated", "planned"]
    assert gemm_launches[0][1:] != gemm_launches[1][1:] == gemm_launches[2][1:]


def test_a_gemm_that_differs_is_planned_anew(gemm_launches):
    blockwise_gemm(**problem())
    blockwise_gemm(**problem(), accumulate=True)
    blockwise_gemm(**problem(dtype=torch.float16))
    blockwise_gemm(**problem(N=128))
    blockwise_gemm(**problem() | {"out": torch.empty(200, 512, dtype=torch.bfloat16)[:, :256]})
    blockwise_gemm(**problem() | {"out": torch.empty(200 * 256 + 1, dtype=torch.bfloat16)[1:].view(200, 256)})
    assert [launch[0] for launch in gemm_launches] == ["planned"] * 6


def test_a_tiling_that_a_test_forces_is_not_displaced_by_an_earlier_plan(gemm_launches):
    for forced in each_tiling(SQUARE_BLOCK):
        with forced:
            blockwise_gemm(**problem())
    plans = {x.traits for _, _, arguments in gemm_launches for x in arguments if hasattr(x, "stages")}
    assert len(plans) == len(gemm_launches) > 1


@pytest.mark.parametrize("repacked", ["scale", "data", "out"])
def test_a_gemm_on_a_repacked_operand_is_never_repeated(gemm_launches, repacked):
    given = problem()
    a = given["a"]
    given |= {
        "scale": {"a": Quantized(a.data, a.scale.contiguous(), ROW_BLOCK)},
        "data": {"a": Quantized(a.data.T.contiguous().T, a.scale, ROW_BLOCK)},
        "out": {"out": given["out"].T.contiguous().T},
    }[repacked]
    blockwise_gemm(**given)
    blockwise_gemm(**given)
    assert [launch[0] for launch in gemm_launches] == ["planned"] * 2


def test_a_remembered_gemm_holds_no_tensor(gemm_launches):
    given = problem()
    blockwise_gemm(**given)
    tensors = [given["out"], *(x for name in "ab" for x in (given[name].data, given[name].scale))]
    storages = [weakref.ref(x.untyped_storage()) for x in tensors]
    del given, tensors
    gc.collect()
    assert blockwise._planned and not any(storage() for storage in storages)


@pytest.mark.gpu
def test_repeated_launches_read_new_operands_at_any_alignment():
    torch.manual_seed(0)
    for offset in (0, 0, 1, 1, 0):
        x, weight, out = (
            torch.randn(256 * 256 + offset, device="cuda")[offset:].view(256, 256) for _ in range(3)
        )
        a, b = quantize(x), quantize(weight, (128, 128))
        assert (dequantize(a) - x).abs().max() < x.abs().max() / 16
        exact = dequantize(a).double() @ dequantize(b).double().T
        assert (blockwise_gemm(a, b, out=out) - exact).abs().max() < exact.abs().max() / 512
