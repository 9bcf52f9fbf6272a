"""The embedding and the head add to their gradients in place."""

import copy
from unittest import mock

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from galore_fp8.data.loader import IGNORED, Batch
from galore_fp8.models import Architecture, Decoder
from galore_fp8.ops import head
from tests.support.accuracy import relative_error

VOCABULARY, WIDTH = 2000, 64
TOKENS = torch.randint(40, (2, 3, 20), generator=torch.Generator().manual_seed(0)) * 50


@pytest.fixture(params=["untied", "tied"])
def model(request, real_device, monkeypatch):
    """Its logits come in four chunks, and the head's gradient in four parts."""
    monkeypatch.setattr(head, "chunk_rows", lambda *_: 16)
    monkeypatch.setattr(head, "GRADIENT_ROWS", 512)
    torch.manual_seed(0)
    model = Decoder(Architecture(VOCABULARY, WIDTH, 32, 1, 2, tie_word_embeddings=request.param == "tied"))
    for param in model.to(real_device).parameters():
        param.grad = torch.zeros_like(param)
    return model


def micro_batch(model):
    device = model.lm_head.weight.device
    count = torch.tensor(77.0, device=device)
    (model(*TOKENS.to(device), divisor=count) / count).backward()


def test_the_gradients_are_those_of_autograd(model):
    twin = copy.deepcopy(model).double()
    twin.fused = False
    for each in (model, twin) * 2:
        micro_batch(each)
    for param, exact in zip(model.parameters(), twin.parameters(), strict=True):
        assert relative_error(param.grad, exact.grad) < 1e-5


@pytest.mark.parametrize("has_grad", [True, False])
def test_an_fp8_head_gives_the_gradients_of_autograd_up_to_its_rounding(model, monkeypatch, has_grad):
    monkeypatch.setattr(head, "chunk_rows", lambda *_: 128)
    device, twin = model.lm_head.weight.device, copy.deepcopy(model).double()
    model.fp8_head, twin.fused = True, False
    model.zero_grad(set_to_none=not has_grad)
    inputs, targets = torch.randint(VOCABULARY, (2, 8, 40), generator=torch.Generator().manual_seed(0)).to(
        device
    )
    targets[:, :7], count = IGNORED, torch.tensor(77.0, device=device)
    with torch.autocast(device.type, torch.bfloat16):
        loss = model(inputs, targets, divisor=count)
    exact = twin(inputs, targets)
    ((loss + exact) / count).backward()
    assert loss.item() == pytest.approx(exact.item(), rel=2e-4)
    # Rounding both operands to E4M3 moves a product by up to 0.04 of its norm.
    assert 0.01 < relative_error(model.lm_head.weight.grad, twin.lm_head.weight.grad) < 0.04
    for param, reference in zip(model.parameters(), twin.parameters(), strict=True):
        assert relative_error(param.grad, reference.grad) < 0.05


@torch.no_grad()
def test_evaluation_does_not_round_the_head_to_fp8(model):
    tokens = TOKENS.to(model.lm_head.weight.device)
    plain = model(*tokens)
    model.fp8_head = True
    assert model(*tokens) == plain


@pytest.mark.parametrize(("share", "rows"), [(0, 128), (0.3, 128), (0.6, 256), (0.95, 320)])
def test_tokens_that_do_not_count_skip_the_head_and_change_nothing(model, share, rows):
    generator, twin = torch.Generator().manual_seed(0), copy.deepcopy(model).double()
    twin.fused = False
    inputs, targets = torch.randint(VOCABULARY, (2, 8, 40), generator=generator)
    batch = Batch(inputs, targets.masked_fill(torch.rand(8, 40, generator=generator) >= share, IGNORED))
    sent = batch.to(model.lm_head.weight.device)
    with mock.patch.object(head, "cross_entropy_in_place", wraps=head.cross_entropy_in_place) as chunks:
        loss, exact = model(*sent, counted=batch.counted), twin(*sent)
    assert sum(len(call.args[0]) for call in chunks.call_args_list) == rows
    (loss + exact).backward()
    assert loss.item() == pytest.approx(exact.item(), rel=1e-5)
    for param, reference in zip(model.parameters(), twin.parameters(), strict=True):
        assert (param.grad - reference.grad).norm() <= 1e-5 * reference.grad.norm()


def test_nothing_as_large_as_the_logits_or_the_weight_is_made(model):
    held = {x.untyped_storage().data_ptr() for param in model.parameters() for x in (param, param.grad)}
    sizes = []

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            result = op(*args, **kwargs or {})
            tensors = (x for x in tree_leaves(result) if isinstance(x, torch.Tensor))
            sizes.extend(x.numel() for x in tensors if x.untyped_storage().data_ptr() not in held)
            return result

    with Watch():
        micro_batch(model)
    assert max(sizes) == 16 * VOCABULARY


def test_a_hook_still_sees_the_whole_gradient(model):
    seen, weights = {}, [model.lm_head.weight, model.model.embed_tokens.weight]
    for weight in weights:
        weight.register_hook(lambda grad, weight=weight: seen.update({id(weight): grad.clone()}))
    micro_batch(model)
    assert all(weight.grad.any() and torch.equal(seen[id(weight)], weight.grad) for weight in weights)


def test_a_pass_with_no_backward_leaves_the_gradients_alone(model):
    model(*TOKENS.to(model.lm_head.weight.device))
    assert not any(param.grad.any() for param in model.parameters())


def test_the_embeddings_gradient_has_the_same_bits_each_time(real_device):
    generator = torch.Generator().manual_seed(0)
    tokens = torch.randint(5, (4096,), generator=generator).to(real_device)
    weight, start, grad = (
        torch.randn(n, 64, generator=generator).to(real_device) for n in (5000, 5000, 4096)
    )
    weight.requires_grad_()
    results = []
    for _ in range(3):
        weight.grad = start.clone()
        head.embed(tokens, weight).backward(grad)
        results.append(weight.grad)
    assert relative_error(results[0], start.double().index_add(0, tokens, grad.double())) < 1e-5
    assert all(torch.equal(result, results[0]) for result in results)
