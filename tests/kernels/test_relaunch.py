import pytest
import torch

from galore_fp8.kernels import blockwise_gemm, dequantize, quantize, relaunch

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
    monkeypatch.setattr(relaunch, "_compiled", {})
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
