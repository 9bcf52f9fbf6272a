import copy
import gc

import pytest
import torch
import torch.nn.functional as F

from galore_fp8 import FP8Linear
from galore_fp8.training import device as device_module
from galore_fp8.training import graphs
from galore_fp8.training.build import build, describe, learning_rate
from galore_fp8.training.estimate import model_without_data
from galore_fp8.training.evaluation import validation_loss
from galore_fp8.training.plan import explain_out_of_memory
from galore_fp8.training.step import Stepper, first_bases_passes
from tests.support.optimizers import ADAM, RESIDUAL, STRIPES
from tests.support.runs import small_config

WIDE = ["model.hidden_size=256", "model.intermediate_size=384", "optim.rank=64", "train.seq_len=64"]


def take_steps(config, count=None):
    run = build(config)
    stepper = Stepper(run)
    outcomes = [stepper(step) for step in range(1, (count or config.train.steps) + 1)]
    return stepper, [outcome.read() for outcome in outcomes]


def plain_loss(model, batch):
    return F.cross_entropy(model(batch[:, :-1]).flatten(0, 1), batch[:, 1:].flatten())


@pytest.mark.parametrize(
    "rule, moments, passes",
    [
        ("adam", "param", 2),
        ("adam", "8bit", 4),
        ("orthogonal_adam", "param", 2),
        ("muon", "param", 4),
        ("orthogonal", "8bit", 8),
    ],
)
def test_the_first_full_gradients_fit_where_the_moments_will_be(tmp_path, rule, moments, passes):
    settings = [f"optim.rule={rule}", f"optim.moments={moments}", "optim.rank=8", "optim.cohorts=8"]
    config = small_config(tmp_path, *settings)
    assert first_bases_passes(config, model_without_data(config)) == passes


@pytest.mark.parametrize("head", [1, 0.25])
def test_adamw_steps_follow_torchs_in_fp64(tmp_path, head):
    settings = [
        "optim=adamw",
        "optim.eps=0",
        "optim.weight_decay=0",
        f"optim.head_scale={head}",
        "train.grad_accum=2",
        "train.clip=0.5",
    ]
    config = small_config(tmp_path, *settings)
    run = build(config)
    model = copy.deepcopy(run.model).cpu().double()
    matrices = [p for name, p in model.named_parameters() if "_proj" in name]
    others = [p for name, p in model.named_parameters() if "_proj" not in name and "lm_head" not in name]
    # The two place eps differently, so both get one that matters only where the gradient is zero.
    reference = torch.optim.Adam(
        [{"params": each} for each in (matrices, others, [model.lm_head.weight])],
        betas=config.optim.betas,
        eps=1e-30,
    )
    for group in run.optimizer.param_groups:
        group["eps"] = 1e-30
    stepper = Stepper(run)
    for step in range(1, 5):
        ours = stepper(step).read()
        loss = plain_loss(model, run.loader.batch(step - 1))
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        for group, scale in zip(reference.param_groups, (config.optim.scale, 1, head), strict=True):
            group["lr"] = ours["lr"] * scale
        reference.step()
        reference.zero_grad()
        assert ours["lr"] == learning_rate(config, step)
        assert (ours["loss"], ours["grad_norm"]) == pytest.approx((loss.item(), norm.item()), rel=1e-4)


@pytest.mark.parametrize(
    "change",
    [
        "train.micro_batch_size=1 train.grad_accum=4",
        "train.micro_batch_size=2 train.batch_size=4",
        "optim.gradient=full",
        "model.fused=false",
        "model.activation_checkpointing=true",
        "train.reuse_weights=false",
    ],
)
def test_the_losses_across_refreshes_do_not_depend_on(change, tmp_path):
    base = (ADAM, "train.clip=null", "optim.carry_moments=false")
    _, expected = take_steps(small_config(tmp_path, *base))
    _, found = take_steps(small_config(tmp_path, *base, *change.split()))
    assert [row["loss"] for row in found] == pytest.approx([row["loss"] for row in expected], abs=1e-4)


@pytest.mark.parametrize(
    "optim",
    [ADAM, STRIPES, RESIDUAL, *(f"optim={name}" for name in ("galore", "galore_paper", "adamw", "muon"))],
)
def test_each_preset_learns_in_fp8_with_lean_storage(optim, tmp_path):
    lean = ("precision=fp8", "model.dtype=bf16", "optim.moments=8bit", "data.mask_documents=true")
    stepper, rows = take_steps(small_config(tmp_path, *optim.split(), *lean))
    assert rows[-1]["loss"] < rows[0]["loss"] - 1
    assert {parameter.dtype for parameter in stepper.run.model.parameters()} == {torch.bfloat16}


def test_projected_steps_leave_no_full_gradient(tmp_path):
    stepper, _ = take_steps(small_config(tmp_path, ADAM), 3)
    assert all(p.grad is None for name, p in stepper.run.model.named_parameters() if "_proj" in name)


def test_validation_loss_weighs_a_short_last_batch_by_its_length(tmp_path):
    stepper, _ = take_steps(small_config(tmp_path), 4)
    sequences = stepper.run.corpus.validation(5)
    expected = plain_loss(copy.deepcopy(stepper.run.model).cpu().double(), sequences)
    assert validation_loss(stepper.run, sequences) == pytest.approx(expected.item(), rel=1e-5)


def test_flops_count_each_matrix_six_times(tmp_path):
    run = build(small_config(tmp_path, "model.num_key_value_heads=1"))
    weights = sum(module.weight.numel() for module in run.model.modules() if hasattr(module, "in_features"))
    assert run.model.flops_per_token(16) == 6 * weights + 12 * 2 * 32 * 16


def test_weight_decay_spares_the_norms(tmp_path):
    run = build(small_config(tmp_path, "optim.weight_decay=0.1", "optim.lr=0.5"))
    before = copy.deepcopy(run.model.state_dict())
    for parameter in run.model.parameters():
        parameter.grad = torch.zeros_like(parameter)
    run.optimizer.step()
    for name, parameter in run.model.named_parameters():
        torch.testing.assert_close(parameter, before[name] * (1 if "norm" in name else 0.95))


@pytest.mark.parametrize("rank", [4, 31])
def test_the_log_gives_the_state_beside_adamws(rank, tmp_path, caplog):
    stepper, _ = take_steps(small_config(tmp_path, ADAM, f"optim.rank={rank}"), 1)
    run = stepper.run
    with caplog.at_level("INFO", "galore_fp8"):
        describe(run)
    state = sum(tensor.nbytes for tensor in run.optimizer.export_state(run.model)[0].values())
    ratio = state / (8 * sum(parameter.numel() for parameter in run.model.parameters()))
    assert f"{ratio:.2f} of AdamW's" in caplog.text and (ratio > 1) == (rank == 31)


def test_a_gpu_without_fp8_trains_in_bf16_after_one_warning(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(device_module, "supports_fp8", lambda device: False)
    run = build(small_config(tmp_path, "precision=fp8"))
    assert run.precision == "bf16"
    assert not any(isinstance(module, FP8Linear) for module in run.model.modules())
    assert caplog.text.count("no FP8 kernels") == 1


@pytest.fixture
def restore_torch():
    yield
    torch.use_deterministic_algorithms(False)
    torch.cuda.set_per_process_memory_fraction(1.0)
    gc.collect()


@pytest.mark.gpu
@pytest.mark.usefixtures("restore_torch")
@pytest.mark.parametrize(
    ("case", "kept"),
    [
        ("train.grad_accum=3", 12),
        ("train.grad_accum=3", 1),
        ("train.grad_accum=1", 1),
        ("train.grad_accum=2 train.reuse_weights=false model.activation_checkpointing=true", 1),
        ("train.grad_accum=2 model.activation_checkpointing=true optim.cohorts=1", 12),
        ("train.grad_accum=2 model.fused=false", 12),
        ("train.grad_accum=2 optim.gradient=full", 12),
        (f"train.grad_accum=2 {RESIDUAL}", 12),
        ("train.grad_accum=2 optim=muon optim.rank=full", 12),
        (f"train.grad_accum=2 {STRIPES}", 12),
    ],
)
def test_cuda_graphs_change_no_bit(case, kept, tmp_path, monkeypatch):
    monkeypatch.setattr(graphs, "KEPT", kept)
    base = (*WIDE, "precision=fp8", "deterministic=true", "train.steps=10", *case.split())
    eager, expected = take_steps(small_config(tmp_path, *base, "train.cuda_graph=false"))
    graphed, found = take_steps(small_config(tmp_path, *base))
    assert graphed.uses_graph and not eager.uses_graph
    assert [row["loss"] for row in found] == [row["loss"] for row in expected]
    torch.testing.assert_close(graphed.run.model.state_dict(), eager.run.model.state_dict(), rtol=0, atol=0)


@pytest.mark.gpu
@pytest.mark.usefixtures("restore_torch")
def test_graphs_give_their_memory_back_and_go_on_as_before(tmp_path):
    lean = ("optim.moments=8bit", "train.grad_accum=2", "train.memory_limit_gib=8")
    config = small_config(tmp_path, *WIDE, "precision=fp8", "deterministic=true", *lean)
    _, expected = take_steps(config)
    stepper, found = take_steps(config, 4)
    before = torch.cuda.memory_reserved()
    stepper.make_room()
    assert torch.cuda.memory_reserved() < before
    found += [stepper(step).read() for step in range(5, 9)]  # The first of them refreshes.
    assert [row["loss"] for row in found] == [row["loss"] for row in expected]


@pytest.mark.gpu
@pytest.mark.parametrize("graph", ["true", "false"])
def test_a_step_never_waits_for_the_gpu(graph, tmp_path):
    config = small_config(
        tmp_path, *WIDE, "precision=fp8", f"train.cuda_graph={graph}", "guard.spike_factor=2"
    )
    stepper, _ = take_steps(config, 5)
    torch.cuda.set_sync_debug_mode("error")
    try:
        outcomes = [stepper(step) for step in range(6, 10)]  # Two of them refresh.
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert all(outcome.read()["applied"] for outcome in outcomes)


@pytest.mark.gpu
@pytest.mark.usefixtures("restore_torch")
def test_the_memory_limit_holds(tmp_path):
    config = small_config(tmp_path, "train.memory_limit_gib=8")
    run = build(config)
    advice = pytest.raises(RuntimeError, match=r"train\.memory_limit_gib=8")
    with advice, explain_out_of_memory(config, run.model_config, 1):
        torch.empty(9 * 2**30, dtype=torch.uint8, device=run.world.device)
