"""Projected gradients under a loop that clips and clears through `.grad` alone."""

import pytest
import torch
from torch import nn

from galore_fp8 import GaLoreAdamW, galore_param_groups, project_gradients
from tests.optim.toy import assert_same, backward, build, everything, matrices, toy, train
from tests.support.accuracy import randn


@pytest.mark.parametrize("foreach", [None, True])
@pytest.mark.parametrize("limit", [0.02, 100.0])
def test_torchs_clipping_equals_the_optimizers(real_device, limit, foreach):
    # Under a small eps Adam would hardly notice the gradients' scale.
    ours, theirs = (build(real_device, mode="hooked", eps=1e-2, cohorts=2) for _ in range(2))
    for step in range(6):
        backward(ours[0], step, micro_batches=2), backward(theirs[0], step, micro_batches=2)
        norm = nn.utils.clip_grad_norm_(theirs[0].parameters(), limit, foreach=foreach)
        assert norm.item() == pytest.approx(ours[1].clip_grad_norm_(limit).item(), rel=1e-4)
        for model, optimizer in (ours, theirs):
            optimizer.step(), model.zero_grad()
    assert_same(theirs[0].state_dict(), ours[0].state_dict(), atol=1e-5)


@pytest.mark.parametrize("frozen", [True, False])
def test_it_reaches_them_where_the_optimizer_trains_nothing_else(frozen):
    """The rest is frozen, or has an optimizer of its own that clears its gradients first."""
    results = []
    for by_torch in (True, False):
        model = toy()
        low_rank, plain = galore_param_groups(model, 4)
        rest = nn.ParameterList(plain["params"]).requires_grad_(not frozen)
        optimizer = GaLoreAdamW([low_rank, plain] if frozen else [low_rank], eps=1e-2, weight_decay=0.1)
        project_gradients(model, optimizer)
        for step in range(3):
            if by_torch:
                backward(model, 99), model.zero_grad()
            backward(model, step, micro_batches=2)
            if by_torch:
                nn.utils.clip_grad_norm_(model.parameters(), 0.02)
                rest.zero_grad(set_to_none=step == 0)
            else:
                grads = [optimizer.gradient_of(param) for param in low_rank["params"]]
                others = [] if frozen else [param.grad for param in rest]
                norm = sum(grad.square().sum() for grad in grads + others).sqrt()
                torch._foreach_mul_(grads, 0.02 / (norm + 1e-6))
            optimizer.step(), model.zero_grad()
        assert_same(model.head.state_dict(), toy().head.state_dict())
        results.append(model.state_dict())
    assert_same(*results, atol=1e-6)


def test_scaling_every_grad_scales_the_projected_ones_once_and_clamping_is_refused():
    model, optimizer = build(mode="hooked")
    backward(model, 0)
    norm = optimizer.clip_grad_norm_(None)
    for param in model.parameters():
        if param.grad is not None:
            param.grad /= 2
    for _, grad in optimizer.named_gradients(model):
        grad.mul_(8)
    assert optimizer.clip_grad_norm_(None) == 4 * norm
    with pytest.raises(ValueError, match="by value"):
        nn.utils.clip_grad_value_(model.parameters(), 1.0)


def fail_in_backward(model):
    def run_out(grad):
        raise torch.OutOfMemoryError

    def plant(module, args, output):
        output.register_hook(run_out)

    with model.mlp[0][0].register_forward_hook(plant), pytest.raises(torch.OutOfMemoryError):
        backward(model, 99)


@pytest.mark.parametrize("at", [0, 1, 2])
@pytest.mark.parametrize("abandon", [fail_in_backward, lambda model: backward(model, 99)])
@pytest.mark.parametrize(
    ("mode", "clear"),
    [
        ("hooked", lambda model: model.zero_grad()),
        ("hooked", lambda model: model.zero_grad(set_to_none=False)),
        ("hooked", lambda model: nn.Sequential(model).zero_grad()),
        ("managed", lambda model: model.zero_grad()),
    ],
)
def test_a_batch_that_the_model_drops_leaves_no_trace(mode, clear, abandon, at):
    runs = [build(mode=mode, cohorts=2, carry_moments=True) for _ in range(2)]
    for (model, optimizer), abandons in zip(runs, (False, True), strict=True):
        train(model, optimizer, range(at))
        if abandons:
            abandon(model), clear(model)
        train(model, optimizer, range(at, 4), micro_batches=2)
    assert_same(everything(*runs[1]), everything(*runs[0]))


def test_nor_does_it_where_every_weight_is_projected():
    results = []
    for abandons in (False, True):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(12, 9, bias=False))
        optimizer = GaLoreAdamW([{"params": [model[0].weight], "rank": 2}])
        project_gradients(model, optimizer)
        for step in range(2):
            if abandons:
                model(randn(5, 12, seed=9)).sum().backward(), model.zero_grad()
            model(randn(5, 12, seed=step)).square().sum().backward(), optimizer.step()
        results.append(everything(model, optimizer))
    assert_same(*results)


def test_autograd_grad_adds_nothing():
    model, optimizer = build(mode="hooked")
    train(model, optimizer, [0])
    x = randn(4, 16).requires_grad_()
    torch.autograd.grad(model(x).sum(), x)
    assert optimizer.clip_grad_norm_(None) == 0
    with pytest.raises(ValueError, match=r"autograd\.grad"):
        torch.autograd.grad(model(x).sum(), matrices(optimizer)[0])


def under_trainer(folder, optimizer_limit, fails=False, **arguments):
    import transformers

    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=20, initializer_range=0.5, **sizes)
    model = transformers.LlamaForCausalLM(config)
    optimizer = GaLoreAdamW(galore_param_groups(model, 4), lr=1e-2, eps=1e-2, max_grad_norm=optimizer_limit)
    project_gradients(model, optimizer)
    failures = [torch.OutOfMemoryError("CUDA out of memory.")] * fails

    def run_out(module, grad_output):
        if failures:
            raise failures.pop()

    model.model.layers[0].mlp.register_full_backward_pre_hook(run_out)
    rows = [{"input_ids": row, "labels": row} for row in torch.randint(20, (12, 8))]
    common = {"max_steps": 3, "report_to": [], "save_strategy": "no", "use_cpu": True, "disable_tqdm": True}
    settings = transformers.TrainingArguments(str(folder), **common | arguments)
    transformers.Trainer(model, settings, train_dataset=rows, optimizers=(optimizer, None)).train()
    return model.state_dict()


def test_trainers_default_clipping_reaches_the_projected_gradients(tmp_path):
    default, own = under_trainer(tmp_path, None), under_trainer(tmp_path, 1.0, max_grad_norm=0.0)
    assert_same(default, own, atol=1e-5)
    with pytest.raises(AssertionError):
        assert_same(default, under_trainer(tmp_path, None, max_grad_norm=0.0), atol=1e-3)


def test_trainers_search_for_a_batch_size_ends_as_a_clean_run(tmp_path):
    search = {"auto_find_batch_size": True, "per_device_train_batch_size": 2}
    clean = under_trainer(tmp_path, None, per_device_train_batch_size=1)
    assert_same(under_trainer(tmp_path, None, fails=True, **search), clean)
