from itertools import pairwise

import pytest
import torch

from galore_fp8 import GroupedFP8Linear, fp8_linear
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
