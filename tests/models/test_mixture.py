"""Qwen3-MoE beyond what every family is tested for: its precision, its subspaces and its balancing loss."""

from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file
from torch import nn

from galore_fp8 import GaLoreAdamW
from galore_fp8.models import Architecture, Decoder
from galore_fp8.models.hf import open_pretrained
from galore_fp8.models.mixture import balancing_loss
from galore_fp8.ops import mixture
from galore_fp8.ops.mixture import mix_experts, router_logits
from tests.models.test_families import INPUTS, save
from tests.models.test_hf import SIZES, edit_config, load
from tests.support.accuracy import randn, relative_error

KIND = "qwen3_moe"


def exact_mixture(x, chosen, weights, gate_up, down):
    gate, up = torch.einsum("td,ewd->tew", x, gate_up).chunk(2, 2)
    every = torch.einsum("tew,edw->ted", F.silu(gate) * up, down)
    return (every.take_along_dim(chosen[..., None], 1) * weights[..., None]).sum(1)


def case(device, dtype, width, inner):
    """Of four experts, the second is idle."""
    chosen = (randn(200, 4) - torch.tensor([0, 99, 0, 0])).topk(2).indices.to(device)
    shapes = {1.0: (200, width), 0.5: (200, 2), 0.1: (4, 2 * inner, width), 0.2: (4, width, inner)}
    leaves = [
        nn.Parameter(size * randn(*shape, seed=seed, device=device).to(dtype))
        for seed, (size, shape) in enumerate(shapes.items())
    ]
    grad, wide = randn(200, width, seed=9, device=device, dtype=dtype), [x.detach().double() for x in leaves]
    exact = exact_mixture(wide[0].requires_grad_(), chosen, *(x.requires_grad_() for x in wide[1:]))
    return chosen, leaves, grad, exact, torch.autograd.grad(exact, wide, grad.double())


PRECISIONS = [(False, torch.float32, 1e-5), (False, torch.bfloat16, 0.015), (True, torch.bfloat16, 0.09)]


@pytest.mark.parametrize(("fp8", "dtype", "bound"), PRECISIONS)
@pytest.mark.parametrize(("width", "inner"), [(256, 128), (72, 40)])
def test_the_mixture_and_its_gradients_match_fp64(real_device, fp8, dtype, bound, width, inner):
    chosen, leaves, grad, exact, exact_grads = case(real_device, dtype, width, inner)
    y = mix_experts(leaves[0], chosen, *leaves[1:], fp8=fp8)
    y.backward(grad)
    assert relative_error(y, exact) < bound
    assert max(relative_error(x.grad, each) for x, each in zip(leaves, exact_grads, strict=True)) < bound
    assert not leaves[2].grad[1].any() and not leaves[3].grad[1].any()


@pytest.mark.parametrize(("fp8", "dtype", "bound"), PRECISIONS[::2])
@pytest.mark.parametrize(
    "options",
    [
        {"proj_type": "right"},
        {"proj_type": "left"},
        {"proj_type": "full"},
        {"rank": 128, "residual": True, "residual_share": 0.5},
    ],
    ids=str,
)
def test_backward_projects_each_experts_gradient(real_device, fp8, dtype, bound, options):
    chosen, leaves, grad, _, exact_grads = case(real_device, dtype, 256, 256 if "rank" in options else 128)
    optimizer = GaLoreAdamW(leaves[2:], **{"rank": 24} | options)
    optimizer.project_in_backward()

    def backward():
        mix_experts(leaves[0], chosen, *leaves[1:], fp8=fp8).backward(grad)

    optimizer.initialize_bases(backward)
    backward()
    backward()
    for bucket, exact in zip(optimizer.matrix_buckets, exact_grads[2:], strict=True):
        assert bucket.slots[0].param.grad is None
        expected = bucket.projectors.map(torch.Tensor.double).project(2 * exact)
        assert relative_error(bucket.grads, expected) < bound


def test_the_router_has_fp32s_accuracy_under_autocast(real_device):
    x, weight = randn(2100, 64, device=real_device).bfloat16(), nn.Parameter(randn(8, 64, device=real_device))
    grad = randn(2100, 8, seed=1, device=real_device)
    with torch.autocast(real_device.type, torch.bfloat16):
        logits = router_logits(x, weight)
        logits.backward(grad)
    assert relative_error(logits, x.double() @ weight.double().T) < 1e-5
    assert relative_error(weight.grad, grad.double().T @ x.double()) < 1e-5


@pytest.mark.parametrize("recomputes", [False, True])
def test_the_balancing_loss_is_that_of_transformers_for_each_sequence_and_layer(tmp_path, recomputes):
    from transformers.models.qwen3_moe.modeling_qwen3_moe import load_balancing_loss_func

    theirs, model, choices = save(tmp_path, KIND), load(tmp_path), {}
    layers = theirs(INPUTS, output_router_logits=True).router_logits
    expected = sum(load_balancing_loss_func((x,), 4, 2) for layer in layers for x in layer.chunk(2)) / 2
    expected.backward()
    model.activation_checkpointing = recomputes
    model(INPUTS, choices=choices)
    loss, tokens = balancing_loss(choices, INPUTS)
    loss.backward()
    assert relative_error(loss, expected) < 1e-6
    assert tokens.tolist() == [x.topk(2).indices.flatten().bincount(minlength=4).tolist() for x in layers]
    for name in ("model.layers.1.mlp.gate.weight", "model.layers.0.mlp.experts.down_proj"):
        assert relative_error(model.get_parameter(name).grad, theirs.get_parameter(name).grad) < 1e-4


def test_a_recomputation_gives_the_same_gradients_without_the_experts_results(tmp_path):
    save(tmp_path, KIND)
    found = []
    for recomputes in (False, True):
        model = load(tmp_path)
        model.activation_checkpointing = recomputes
        with mock.patch.object(mixture, "combine_rows", side_effect=mixture.combine_rows) as combine:
            model(INPUTS, INPUTS).backward()
        assert combine.call_count == 2 * len(model.model.layers)  # forward, and the input's gradient
        found.append({name: param.grad for name, param in model.named_parameters()})
    torch.testing.assert_close(*found, rtol=0, atol=0)


def test_padding_changes_neither_the_balancing_loss_nor_the_loads(tmp_path):
    save(tmp_path, KIND)
    model, found = load(tmp_path), []
    for padding in (0, 30):
        targets, choices = torch.nn.functional.pad(INPUTS, (0, padding), value=-100), {}
        targets[:, :5] = -100  # a prompt, which is no padding
        model(targets.clamp(min=0), choices=choices)
        loss, tokens = balancing_loss(choices, targets)
        found.append((loss, tokens, *torch.autograd.grad(loss, model.model.layers[1].mlp.gate.weight)))
    assert found[0][1].sum() == 2 * INPUTS.numel() * 2  # layers, and experts for a token
    assert all(relative_error(padded, plain) < 1e-4 for plain, padded in zip(*found, strict=True))


def test_a_folder_may_hold_whole_stacks_and_a_faulty_one_is_refused_by_name(tmp_path):
    theirs, file = save(tmp_path, KIND), tmp_path / "model.safetensors"
    stored, name = load_file(file), "model.layers.1.mlp.experts.3.up_proj.weight"
    stored = {key: value.clone() for key, value in stored.items()}
    save_file(stored | {name: stored[name][1:]}, file)
    with pytest.raises(ValueError, match=rf"{name} is \[39, 64\], but its config gives \[40, 64\]"):
        load(tmp_path)
    save_file({key: value for key, value in stored.items() if key != name}, file)
    with pytest.raises(ValueError, match=f"lacks the weight {name}"):
        load(tmp_path)
    save_file(theirs.state_dict(), file)
    assert all(torch.equal(x, theirs.get_parameter(key)) for key, x in load(tmp_path).named_parameters())
    edit_config(tmp_path, mlp_only_layers=[0])
    with pytest.raises(ValueError, match=r"mlp_only_layers=\[0\] is not supported"):
        open_pretrained(tmp_path)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"num_experts": 4}, "llama has no num_experts"),
        ({"model_type": KIND, "num_experts": 4}, "needs num_experts_per_tok and moe_intermediate_size"),
        ({"num_experts": 4, "num_experts_per_tok": 5}, r"num_experts_per_tok \(5\) exceeds num_experts"),
    ],
)
def test_sizes_that_make_no_mixture_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        Decoder(Architecture(**SIZES, **options))
