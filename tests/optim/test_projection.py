import gc
import pickle
import weakref

import pytest
import torch
from torch import nn

from galore_fp8 import GaLoreAdamW, convert_to_fp8, galore_param_groups, project_gradients
from galore_fp8.ops.weight import Weight
from tests.optim.toy import QUALITY, assert_same, backward, build, everything, matrices, toy, train
from tests.support.accuracy import randn, relative_error


@pytest.mark.parametrize("recompute", [None, False, True])
@pytest.mark.parametrize("proj_type", ["std", "full"])
def test_backward_accumulates_the_projection_of_the_full_gradient(real_device, proj_type, recompute):
    model, optimizer = build(real_device, mode="hooked", proj_type=proj_type)
    model.recompute = recompute
    train(model, optimizer, [0])
    reference = toy(real_device)
    reference.load_state_dict(model.state_dict())
    backward(model, 1, micro_batches=4), backward(reference, 1)
    gradients = dict(optimizer.named_gradients(model))
    for (name, param), twin in zip(model.named_parameters(), reference.parameters(), strict=True):
        expected, state = twin.grad.double(), optimizer.state[param]
        expected = state["left"].double().T @ expected if "left" in state else expected
        expected = expected @ state["right"].double().T if "right" in state else expected
        assert relative_error(gradients[name], expected) < 1e-5
    assert all(weight.grad is None for weight in matrices(optimizer))
    norm = torch.cat([grad.flatten() for grad in gradients.values()]).double().norm()
    assert relative_error(optimizer.clip_grad_norm_(1.0), norm) < 1e-6


@pytest.mark.parametrize(
    ("mode", "options"),
    [
        ("managed", {}),
        ("managed", {"cohorts": 3, "carry_moments": True, "proj_type": "full"}),
        ("managed", {"cohorts": 99, "residual": True, "residual_share": 0.25}),
        ("hooked", {"cohorts": 2}),
    ],
    ids=str,
)
def test_both_modes_agree_across_refreshes(real_device, mode, options):
    losses = []
    for each in ("full", mode):
        model, optimizer = build(real_device, mode=each, rank=2, **options)
        optimizer.initialize_bases(lambda model=model: backward(model, 0, micro_batches=2))
        losses.append(train(model, optimizer, range(10), micro_batches=2))
    assert losses[1] == pytest.approx(losses[0], abs=1e-4)


def test_without_accumulation_a_foreign_loop_agrees_from_the_first_step(real_device):
    full, projected = (
        train(*build(real_device, mode=mode, rank=2), range(10)) for mode in ("full", "hooked")
    )
    assert projected == pytest.approx(full, abs=1e-4)


def most_full_gradients_alive(optimizer):
    """A list whose largest entry is that count, taken each time that backward forms one."""
    seen, counts = [], [0]

    def count(grad):
        if grad is not None:
            seen.append(weakref.ref(grad.untyped_storage()))
            counts.append(sum(storage() is not None for storage in seen))

    for weight in matrices(optimizer):
        weight.register_hook(count)
    return counts


@pytest.mark.parametrize(("fp8", "managed"), [(False, False), (True, False), (True, True)])
def test_a_model_that_has_already_run_compiled_stops_forming_full_gradients(fp8, managed):
    model, optimizer = build()
    if fp8:
        convert_to_fp8(model)
    model.compile(backend="aot_eager")
    train(model, optimizer, [0])
    project_gradients(model, optimizer, managed=managed)
    counts = most_full_gradients_alive(optimizer)
    backward(model, 1)
    assert max(counts) == 0
    assert all(optimizer.gradient_of(weight).any() for weight in matrices(optimizer))


def test_a_foreign_loop_never_holds_the_full_gradients_nor_sees_them():
    model, optimizer = build(mode="hooked", gap=2)
    counts = most_full_gradients_alive(optimizer)
    for step in range(3):
        backward(model, step, micro_batches=2)
        assert all(weight.grad is None for weight in matrices(optimizer))
        optimizer.step(), model.zero_grad()
    assert max(counts) == 1


def test_initialize_bases_forms_a_share_of_the_gradients_at_a_time():
    model, optimizer = build(mode="managed")
    formed = []

    def replay():
        backward(model, 0)
        formed.append([i for i, weight in enumerate(matrices(optimizer)) if weight.grad is not None])

    optimizer.initialize_bases(replay, passes=3)
    optimizer.initialize_bases(replay, passes=3)
    assert formed == [[0, 1], [2, 3], [4, 5]]
    assert not optimizer.refresh_due
    assert optimizer.clip_grad_norm_(None) == 0


@pytest.mark.parametrize("mode", ["managed", "hooked"])
@pytest.mark.parametrize("at", [0, 1, 4])
def test_zero_grad_drops_an_abandoned_step(mode, at):
    runs = [build(mode=mode, **QUALITY) for _ in range(2)]
    for (model, optimizer), abandon in zip(runs, (False, True), strict=True):
        train(model, optimizer, range(at))
        if abandon:
            backward(model, 99, factor=float("nan"))
            optimizer.clip_grad_norm_(1.0), optimizer.zero_grad()
        train(model, optimizer, range(at, 6))
    assert_same(everything(*runs[1]), everything(*runs[0]))


def test_every_buffer_that_a_cuda_graph_would_use_keeps_its_address():
    model, optimizer = build(mode="managed", cohorts=2, **QUALITY)
    layouts = set()
    for step in range(6):
        backward(model, step)
        optimizer.clip_grad_norm_(1.0), optimizer.step(), optimizer.zero_grad(set_to_none=False)
        subspaces = [Weight.of(weight).subspace for weight in matrices(optimizer)]
        buffers = [t for s in subspaces for t in (s.grad, s.left, s.right)] + [
            p.grad for p in model.parameters()
        ]
        layouts.add(tuple(None if t is None else t.data_ptr() for t in buffers))
    assert len(layouts) == 1


def test_the_model_may_be_cast_and_moved_afterwards(real_device):
    late, early = build(mode="hooked"), build(real_device, torch.bfloat16, mode="hooked")
    late[0].to(real_device, torch.bfloat16)
    assert train(*late, range(5)) == train(*early, range(5))


def test_the_model_keeps_its_parameters_and_outlives_its_optimizer():
    model = toy()
    params, keys = list(model.parameters()), list(model.state_dict())
    optimizer = GaLoreAdamW(galore_param_groups(model, 4))
    project_gradients(model, optimizer)
    assert list(map(id, model.parameters())) == list(map(id, params)) and list(model.state_dict()) == keys
    first = weakref.ref(optimizer)
    optimizer = GaLoreAdamW(galore_param_groups(model, 4, update_proj_gap=4, scale=0.5), lr=1e-2)
    gc.collect()
    assert first() is None
    assert train(model, optimizer, range(3)) == pytest.approx(train(*build(), range(3)), abs=1e-6)


def test_a_weight_that_is_used_without_its_layer_still_gets_its_gradient():
    results = []
    for projected in (False, True):
        torch.manual_seed(0)
        model = nn.TransformerEncoderLayer(8, 2, 16, dropout=0.0)
        optimizer = GaLoreAdamW(galore_param_groups(model, 2, target_modules=["out_proj", "linear"]))
        if projected:
            with pytest.warns(UserWarning, match="out_proj"):
                project_gradients(model, optimizer)
        for step in range(3):
            (model(randn(12, 8, seed=step)) * randn(12, 8, seed=9)).sum().backward()
            optimizer.step(), optimizer.zero_grad()
        results.append(model.self_attn.out_proj.weight)
    assert_same(*results, atol=1e-6)


def test_weights_that_backward_cannot_project_are_refused_by_name():
    model = nn.ModuleDict({"embed": nn.Embedding(9, 8), "head": nn.Linear(8, 9)})

    def project(weight):
        project_gradients(model, GaLoreAdamW([{"params": [weight], "rank": 2}]))

    with pytest.raises(ValueError, match=r"embed\.weight is not the weight of a linear layer"):
        project(model.embed.weight)
    with pytest.raises(ValueError, match="not a parameter of the model"):
        project(nn.Parameter(torch.ones(4, 4)))
    model.head.weight = model.embed.weight
    with pytest.raises(ValueError, match=r"embed\.weight is also used as head\.weight"):
        project(model.head.weight)


@pytest.mark.parametrize(
    ("options", "named"), [({"refresh": "svd"}, "svd"), ({"residual": True}, "residual_share")]
)
def test_options_that_need_full_gradients_are_refused(options, named):
    with pytest.raises(ValueError, match=named):
        build(mode="hooked", **options)


def test_several_ranks_are_refused_unless_the_loop_reduces(monkeypatch):
    earlier = build(mode="hooked")[1]
    monkeypatch.setattr(torch.distributed, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.distributed, "get_world_size", lambda: 2)
    for attempt in (earlier.step, lambda: build(mode="hooked")):
        with pytest.raises(ValueError, match="several ranks"):
            attempt()
    train(*build(mode="managed"), [0])


def test_a_grad_scaler_is_refused():
    model, optimizer = build(mode="hooked")
    scaler = torch.amp.GradScaler("cpu")
    scaler.scale(model(randn(4, 16)).sum()).backward()
    with pytest.raises(ValueError, match="GradScaler"):
        scaler.step(optimizer)


@pytest.mark.parametrize("managed", [False, True])
def test_a_model_that_is_pickled_or_outlives_its_optimizer_gets_full_gradients(managed):
    model = nn.Sequential(nn.Linear(12, 9, bias=False))
    optimizer = GaLoreAdamW([{"params": [model[0].weight], "rank": 2}])
    project_gradients(model, optimizer, managed=managed)
    x = randn(5, 12)
    model(x).square().sum().backward()
    optimizer.step()
    loaded = pickle.loads(pickle.dumps(model))
    del optimizer
    gc.collect()
    for each in (loaded, model):
        each(x).sum().backward()
        torch.testing.assert_close(each[0].weight.grad, x.sum(0).expand(9, 12))
