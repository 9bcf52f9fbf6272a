import contextlib
import copy

import pytest
import torch
import torch.nn.functional as F
from accelerate.hooks import ModelHook, add_hook_to_module
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.utils.checkpoint import checkpoint

from galore_fp8 import FP8Linear, GaLoreAdamW, convert_to_fp8, fp8_linear, fp8_mode, project_gradients
from galore_fp8.kernels import dequantize, quantize
from galore_fp8.ops import operands as precision
from galore_fp8.ops.weight import Weight, keeping_operands
from tests.support.accuracy import randn, relative_error

# Hopper's tensor cores keep about 14 bits of a block's sum.
ACCUMULATION = 5e-4


def operands(lead, outputs, inputs, device="cpu", dtype=torch.float32):
    shapes = (*lead, inputs), (outputs, inputs), (outputs,), (*lead, outputs)
    *leaves, grad = (randn(*shape, seed=i, device=device, dtype=dtype) for i, shape in enumerate(shapes))
    return [leaf.requires_grad_() for leaf in leaves], grad


def passes(function, leaves, grad):
    y = function(*leaves)
    return y, *torch.autograd.grad(y, leaves, grad.to(y.dtype))


def rounded(x, block=(1, 128)):
    return dequantize(quantize(x, block)).double().cpu()


def small_model():
    torch.manual_seed(0)
    mlp = nn.Sequential(nn.Linear(40, 150), nn.GELU(), nn.Linear(150, 40, bias=False))
    return nn.Sequential(mlp, nn.Linear(40, 7))


@pytest.mark.parametrize("shape", [(107, 233, 83), (1, 576, 1376), (260, 5461, 130)])
def test_each_pass_is_the_product_of_the_rounded_operands(real_device, shape):
    (x, weight, bias), grad = operands(shape[:1], *shape[1:], real_device)
    square = rounded(weight, (128, 128))
    expected = (
        rounded(x) @ square.T + bias.cpu(),
        rounded(grad) @ square,
        rounded(grad.T) @ rounded(x.T).T,
        grad.double().sum(0),
    )
    for value, exact in zip(passes(fp8_linear, [x, weight, bias], grad), expected, strict=True):
        assert value.is_contiguous()
        assert relative_error(value, exact) < ACCUMULATION


@given(st.lists(st.integers(1, 5), max_size=3), st.integers(30, 200), st.integers(30, 200))
def test_any_leading_dimensions_stay_near_fp64(lead, outputs, inputs):
    leaves, grad = operands(lead, outputs, inputs)
    exact = passes(F.linear, [leaf.double() for leaf in leaves], grad)
    for value, expected in zip(passes(fp8_linear, leaves, grad), exact, strict=True):
        assert value.shape == expected.shape
        assert relative_error(value, expected) < 0.07


def test_no_rows_give_zero_gradients(real_device):
    y, grad_x, grad_weight, _ = passes(fp8_linear, *operands((2, 0), 50, 70, real_device))
    assert (y.shape, grad_x.shape) == ((2, 0, 50), (2, 0, 70))
    assert not grad_weight.any()


def test_autocast_sets_the_output_dtype_alone(real_device):
    with torch.autocast(real_device.type, torch.bfloat16):
        y, *grads = passes(fp8_linear, *operands((9,), 50, 70, real_device))
    assert y.dtype == torch.bfloat16
    assert {grad.dtype for grad in grads} == {torch.float32}


def test_a_broadcast_gradient_and_an_output_changed_in_place_work(real_device):
    (x, weight, _), _ = operands((3, 4), 50, 70, real_device)
    fp8_linear(x, weight).mul_(2).sum().backward()
    assert relative_error(x.grad, 2 * weight.double().sum(0).expand_as(x)) < 0.05


def test_a_weight_changed_behind_autograd_is_used_by_the_next_call(real_device):
    leaves, grad = operands((9,), 50, 70, real_device)
    with keeping_operands([Weight.of(leaves[1])]):
        passes(fp8_linear, leaves, grad)
    passes(fp8_linear, leaves, grad)
    leaves[1].data.copy_(randn(50, 70, seed=9))
    fresh = [leaf.detach().clone().requires_grad_() for leaf in leaves]
    torch.testing.assert_close(
        passes(fp8_linear, leaves, grad), passes(fp8_linear, fresh, grad), rtol=0, atol=0
    )


@pytest.mark.parametrize("frozen", [False, True])
def test_compiled_passes_give_the_same_bits(real_device, frozen):
    (x, weight, _), grad = operands((2, 45), 150, 70, real_device, torch.bfloat16)
    compiled = torch.compile(fp8_linear, fullgraph=True, backend="inductor" if x.is_cuda else "aot_eager")
    leaves = [x] if frozen else [x, weight]
    weight.requires_grad_(not frozen)
    results = [passes(lambda *_, f=f: f(x, weight), leaves, grad) for f in (compiled, fp8_linear)]
    torch.testing.assert_close(*results, rtol=0, atol=0)


@pytest.mark.gpu
def test_a_cuda_graph_follows_new_inputs_and_weights():
    leaves, grad = operands((90,), 150, 70, "cuda")
    passes(fp8_linear, [leaf.detach().requires_grad_() for leaf in leaves], grad)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        captured = [value.detach() for value in passes(fp8_linear, leaves, grad)]
    for leaf in leaves:
        leaf.data.normal_()
    graph.replay()
    torch.testing.assert_close(captured, list(passes(fp8_linear, leaves, grad)), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("x", "bias", "cause"),
    [
        (randn(2, 9), None, "does not fit"),
        (randn(2, 8), randn(3), "bias"),
        (randn(2, 8).double(), None, "float64"),
    ],
)
def test_bad_operands_are_named(x, bias, cause):
    with pytest.raises(ValueError, match=cause):
        fp8_linear(x, randn(4, 8), bias)


def test_a_card_without_fp8_runs_unquantized_after_one_warning(monkeypatch):
    monkeypatch.setattr(precision, "supports_fp8", lambda device: False)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: "A100")
    leaves, grad = operands((9,), 50, 70)
    precision.fp8_or_warn.cache_clear()
    try:
        with pytest.warns(UserWarning, match="A100 has no FP8") as caught:
            results = [passes(fp8_linear, leaves, grad) for _ in range(2)]
    finally:
        precision.fp8_or_warn.cache_clear()
    assert len(caught) == 1
    torch.testing.assert_close(results[1], passes(F.linear, leaves, grad))


def test_conversion_keeps_parameters_and_skips_by_whole_names():
    model = small_model()
    parameters, keys = list(model.parameters()), list(model.state_dict())
    assert convert_to_fp8(model, skip=["0.2"]) is model
    assert [type(m) for m in model.modules() if isinstance(m, nn.Linear)] == [FP8Linear, nn.Linear, FP8Linear]
    assert all(a is b for a, b in zip(parameters, model.parameters(), strict=True))
    assert list(model.state_dict()) == keys
    with pytest.raises(ValueError, match="haed"):
        convert_to_fp8(model, skip=["haed"])


def test_a_conversion_that_would_change_nothing_is_refused():
    with pytest.raises(ValueError, match="to convert outside"):
        convert_to_fp8(nn.ModuleDict({"body": nn.Conv1d(4, 4, 1), "lm_head": nn.Linear(4, 9)}))


def test_conversion_reaches_a_layer_that_a_device_map_has_wrapped():
    layer, x = add_hook_to_module(nn.Linear(40, 50), ModelHook()), randn(9, 40)
    assert torch.equal(convert_to_fp8(layer)(x), fp8_linear(x, layer.weight, layer.bias))


def test_the_meta_device_gives_shapes():
    layer = FP8Linear(40, 50, device="meta")
    layer(torch.empty(3, 40, device="meta")).sum().backward()
    assert layer.weight.grad.shape == (50, 40)


@pytest.mark.parametrize("projected", [False, True])
def test_the_mode_gives_the_bits_of_a_converted_model(real_device, projected):
    results = []
    for converted in (False, True):
        model = small_model().to(real_device)
        optimizer = GaLoreAdamW([{"params": [model[0][0].weight, model[0][2].weight], "rank": 4}])
        if projected:
            project_gradients(model, optimizer)
        mode = fp8_mode(skip=[model[1].weight])
        if converted:
            convert_to_fp8(model, skip="1")
        for step in range(3):
            with contextlib.nullcontext() if converted else mode:
                model(randn(2, 33, 40, seed=step, device=real_device)).square().sum().backward()
            optimizer.step()
            optimizer.zero_grad()
        assert (mode.rerouted, mode.skipped) == ((0, 0) if converted else (6, 3))
        results.append(model.state_dict())
    torch.testing.assert_close(*results, rtol=0, atol=0)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_under_the_mode_recomputes_in_fp8_or_raises(reentrant):
    model, x = small_model(), randn(33, 40).requires_grad_()
    with fp8_mode(), pytest.raises(RuntimeError, match="convert_to_fp8"):
        checkpoint(model, x, use_reentrant=reentrant)

    def with_its_own_mode(x):
        with fp8_mode():
            return model(x)

    converted = convert_to_fp8(copy.deepcopy(model))
    converted(x).sum().backward()
    checkpoint(with_its_own_mode, x, use_reentrant=reentrant).sum().backward()
    assert torch.equal(model[0][0].weight.grad, converted[0][0].weight.grad)
