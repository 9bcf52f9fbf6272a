from itertools import pairwise

import pytest
import torch

from galore_fp8 import GroupedFP8Linear, fp8_linear
from galore_fp8.ops import operands as precision
from tests.support.accuracy import randn, relative_error


def passes(function, layer, x):
    y = function(x)
    return y, *torch.autograd.grad(y, [x, layer.weight], randn(*y.shape, seed=1, device=x.device))


def one_by_one(layer, offsets, linear):
    def function(x):
        parts = [
            linear(x[a:b], weight) for (a, b), weight in zip(pairwise(offsets), layer.weight, strict=True)
        ]
        return torch.nn.functional.pad(torch.cat(parts), (0, 0, offsets[0], len(x) - offsets[-1]))

    return function


@pytest.mark.parametrize("offsets", [[0, 130, 130, 131, 300], [7, 40, 41, 41, 290]])
def test_each_expert_is_a_dense_layer_on_its_own_rows(real_device, offsets):
    torch.manual_seed(0)
    layer, x = (
        GroupedFP8Linear(4, 200, 136).to(real_device),
        randn(300, 200, device=real_device).requires_grad_(),
    )
    results = passes(lambda x: layer(x, torch.tensor(offsets, device=real_device)), layer, x)
    dense = passes(one_by_one(layer, offsets, fp8_linear), layer, x)
    exact = passes(one_by_one(layer, offsets, lambda x, w: x.double() @ w.double().T), layer, x)
    for value, same, expected in zip(results, dense, exact, strict=True):
        assert relative_error(value, same) < 1e-5
        assert relative_error(value, expected) < 0.05
    assert [bool(grad.any()) for grad in results[2]] == [a < b for a, b in pairwise(offsets)]


@pytest.mark.parametrize("rows", [0, 50])
def test_all_groups_empty_give_zeros(real_device, rows):
    layer, x = (
        GroupedFP8Linear(3, 200, 136).to(real_device),
        randn(rows, 200, device=real_device).requires_grad_(),
    )
    results = passes(lambda x: layer(x, torch.zeros(4, dtype=torch.int32, device=real_device)), layer, x)
    assert not any(value.any() for value in results)


@pytest.mark.parametrize(
    ("offsets", "cause"), [([0, 5], "must be"), ([0, 6, 4], "decrease"), ([0, 5, 11], "between")]
)
def test_bad_offsets_are_named(offsets, cause):
    with pytest.raises(ValueError, match=cause):
        GroupedFP8Linear(2, 8, 8)(randn(10, 8), torch.tensor(offsets))


def test_compiled_passes_give_the_same_bits(real_device):
    layer = GroupedFP8Linear(3, 200, 136).to(real_device)
    x = randn(300, 200, device=real_device).requires_grad_()
    offsets = torch.tensor([0, 7, 7, 300], device=real_device)
    compiled = torch.compile(layer, fullgraph=True, backend="inductor" if x.is_cuda else "aot_eager")
    results = [passes(lambda x, f=f: f(x, offsets), layer, x) for f in (compiled, layer)]
    torch.testing.assert_close(*results, rtol=0, atol=0)


@pytest.mark.parametrize("compiled", [False, True])
def test_a_card_without_fp8_runs_unquantized_after_a_warning(monkeypatch, compiled):
    monkeypatch.setattr(precision, "supports_fp8", lambda device: False)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: "A100")
    layer, x, offsets = GroupedFP8Linear(3, 200, 136), randn(50, 200).requires_grad_(), [2, 9, 9, 45]
    run = torch.compile(layer, fullgraph=True, backend="aot_eager") if compiled else layer
    precision.fp8_or_warn.cache_clear()
    try:
        with pytest.warns(UserWarning, match="A100 has no FP8"):
            results = passes(lambda x: run(x, torch.tensor(offsets)), layer, x)
    finally:
        precision.fp8_or_warn.cache_clear()
    exact = passes(one_by_one(layer, offsets, lambda x, w: x.double() @ w.double().T), layer, x)
    assert all(relative_error(*pair) < 1e-6 for pair in zip(results, exact, strict=True))
