"""A mixture of experts in the recipe: metrics, resuming, ranks, export and graphs."""

import json

import pytest
import torch
import transformers

from galore_fp8.cli.config import load_config
from galore_fp8.models.hf import open_pretrained
from galore_fp8.ops.weight import Role
from galore_fp8.optim.lean import LeanBucket
from galore_fp8.tools.export import export_run
from galore_fp8.training.build import describe
from galore_fp8.training.checkpoint import find_checkpoint
from galore_fp8.training.checkpoint.state import restore
from galore_fp8.training.loop import train
from galore_fp8.training.routing import ROUTING_METRICS
from galore_fp8.training.step import Stepper
from tests.models.test_hf import TOKENS, load
from tests.support.accuracy import relative_error
from tests.support.ranks import run_ranks
from tests.support.small_runs import (
    DDP,
    FSDP,
    assert_identical,
    local_state,
    losses,
    saved_state,
    small_config,
    small_run,
    train_and_resume,
)

MIXTURE = {
    "model.model_type": "qwen3_moe",
    "model.num_hidden_layers": 2,
    "model.num_experts": 5,
    "model.num_experts_per_tok": 2,
    "model.moe_intermediate_size": 12,
    "model.router_aux_loss_coef": 0.1,
    "train.batch_size": 4,
    "train.eval_sequences": 2,
    "train.steps": 4,
    "checkpoint.every": 2,
}
EIGHT_BITS = {"precision": "fp8", "model.dtype": "8bit", "optim.moments": "8bit"}
VARIANTS = {
    "default": {},
    "stripes, recomputed": {"optim.residual": True, "model.activation_checkpointing": True},
    "muon": {"optim.rule": "muon", "optim.rank": "full"},
    "adamw": {"optim.method": "adamw"},
}
ON_RANKS = [("default", DDP), ("muon", DDP), *((name, FSDP) for name in VARIANTS)]
SHARDED = MIXTURE | EIGHT_BITS | {"optim.proj_type": "right"}  # Attention is too narrow to cut by blocks.


def observe(settings):
    stepper = Stepper(small_run(MIXTURE | settings))
    rows = [stepper(step).read() for step in range(1, 5)]
    return [row[name] for row in rows for name in ("loss", "grad_norm", *ROUTING_METRICS)]


def on_two_ranks(home):
    train_and_resume(home, SHARDED | FSDP)
    return [observe(VARIANTS[name] | strategy) for name, strategy in ON_RANKS]


def test_ranks_and_micro_batches_change_nothing_and_shards_resume_exactly(tmp_path):
    alone = {name: observe(settings | {"train.micro_batch_size": 4}) for name, settings in VARIANTS.items()}
    for (name, strategy), observed in zip(ON_RANKS, run_ranks(2, on_two_ranks, tmp_path)[0], strict=True):
        assert observed == pytest.approx(alone[name], rel=1e-3), (name, strategy)
    assert_identical(saved_state(tmp_path / "whole"), saved_state(tmp_path / "resumed"))
    saved = find_checkpoint(tmp_path / "whole")
    assert saved.shape("model.layers.0.mlp.experts.down_proj/right") == (5, 6, 12)
    joined = small_run(SHARDED)
    restore(saved, joined.parallel)
    assert all(
        torch.equal(x, saved.read(key)) for key, x in local_state(joined).items() if "proj/right" in key
    )
    assert Stepper(joined)(5).read()["applied"]


@pytest.mark.parametrize("settings", [{}, EIGHT_BITS | {"optim.track_drift": True}], ids=["fp32", "8 bits"])
def test_a_run_logs_its_routing_resumes_exactly_and_exports(tmp_path, settings):
    train_and_resume(tmp_path, MIXTURE | settings)
    assert_identical(saved_state(tmp_path / "whole"), saved_state(tmp_path / "resumed"))
    row = json.loads((tmp_path / "whole" / "metrics.jsonl").read_text().splitlines()[0])
    assert 2 <= row["balance_loss"] < 2.5 and 1 < row["max_expert_load"] <= 2.5 and row["idle_experts"] == 0

    export_run(tmp_path / "whole", tmp_path / "model")
    theirs = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "model", dtype=torch.float32)
    assert relative_error(load(tmp_path / "model")(TOKENS), theirs(TOKENS).logits) < 1e-5
    for name, value in find_checkpoint(tmp_path / "whole").weights.items():
        assert relative_error(theirs.get_parameter(name), value) < 2**-8


def test_an_fp8_export_holds_each_expert_in_blocks(tmp_path):
    sizes = {"model.hidden_size": 128, "model.moe_intermediate_size": 128, "model.num_key_value_heads": 4}
    train(small_config(MIXTURE | sizes | {"train.steps": 1, "run_dir": str(tmp_path / "run")}))
    export_run(tmp_path / "run", tmp_path / "model", fp8=True)
    assert open_pretrained(tmp_path / "model").config.num_experts == 5
    ours, theirs = (
        load(tmp_path / "model"),
        transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "model"),
    )
    for name, value in find_checkpoint(tmp_path / "run").weights.items():
        bound = 2**-4 if "proj" in name else 2**-8
        assert max(relative_error(model.get_parameter(name), value) for model in (ours, theirs)) < bound, name


@pytest.mark.parametrize(
    "settings", [*VARIANTS.values(), {"optim.track_drift": True}], ids=[*VARIANTS, "drift"]
)
def test_experts_in_8_bits_move_as_those_in_bf16(settings):
    moves = []
    for dtype in ("bf16", "8bit"):
        run = small_run(MIXTURE | settings | {"precision": "bf16", "model.dtype": dtype, "optim.scale": 0.25})
        stack = next(weight for weight in run.model.weights() if weight.role is Role.EXPERTS)
        before = stack.coded.to_float() if stack.coded else stack.param.detach().float()
        Stepper(run)(1)
        moves.append((stack.coded.to_float() if stack.coded else stack.param.detach().float()) - before)
    assert torch.cosine_similarity(*(move.flatten() for move in moves), dim=0) > 0.7


def test_the_router_is_fp32_on_plain_adamw_and_idle_experts_are_counted():
    few_tokens = {"train.batch_size": 2, "train.seq_len": 2, "model.num_experts": 16}
    run = small_run(MIXTURE | EIGHT_BITS | few_tokens)
    stepper = Stepper(run)
    rows = [stepper(step).read() for step in range(1, 6)]
    assert all(row["applied"] and row["idle_experts"] >= 16 for row in rows)
    assert all(x.float().isfinite().all() for x in local_state(run).values())
    router = run.model.get_parameter("model.layers.0.mlp.gate.weight")
    assert router.dtype == torch.float32 and run.optimizer.homes[router].bucket in run.optimizer.plain_buckets


@pytest.mark.parametrize("method", ["galore", "adamw"])
def test_only_the_embedding_and_the_head_are_lean(method):
    run = small_run(MIXTURE | {"optim.method": method, "optim.lean": True})
    homes = run.optimizer.homes
    lean = {w.role for w in run.model.weights() if isinstance(homes[w.param].bucket, LeanBucket)}
    assert lean == {Role.EMBEDDING, Role.HEAD}


@pytest.mark.parametrize(
    ("keys", "rank"),
    [("", 512), ("optim.rank=64", 64), ("optim.rank=64 optim.expert_rank=96", 96), ("optim=muon", None)],
)
def test_the_experts_rank_follows_their_inner_width_unless_it_is_given(keys, rank):
    assert load_config(keys.split()).optim.expert_rank_for(2048, 1024) == rank


def test_gradients_straight_into_the_momentum_are_refused():
    with pytest.raises(ValueError, match=r"optim\.gradient=momentum does not take a model with experts"):
        small_run(MIXTURE | VARIANTS["muon"] | {"optim.gradient": "momentum"})


@pytest.mark.gpu
@pytest.mark.parametrize("settings", [EIGHT_BITS, {"precision": "fp8"}, {"precision": "bf16"}], ids=str)
def test_graphs_give_the_losses_of_eager_steps_which_never_wait_for_the_gpu(settings):
    sizes = (
        MIXTURE
        | settings
        | {"train.steps": 8}
        | {"model.hidden_size": 256, "model.moe_intermediate_size": 128}
    )
    graphed, eager = (Stepper(small_run(sizes | {"train.cuda_graph": each})) for each in (True, False))
    assert losses(graphed, range(1, 7)) == pytest.approx(losses(eager, range(1, 7)), rel=1e-3)
    torch.cuda.set_sync_debug_mode("error")
    try:
        results = [eager(step) for step in (7, 8)]
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert all(result.read()["applied"] for result in results)


@pytest.mark.parametrize(
    ("settings", "said"),
    [
        ({"optim.expert_rank": 1000}, "(12 for each expert)"),
        ({"optim.expert_rank": 4, "optim.rank": "full"}, "optim.expert_rank has no effect"),
        ({"model.num_experts_per_tok": 1, "model.norm_topk_prob": True}, "use model.norm_topk_prob=false"),
    ],
)
def test_the_log_tells_of_settings_that_do_less_than_they_seem_to(settings, said, caplog):
    with caplog.at_level("INFO", "galore_fp8"):
        describe(
            small_run(
                MIXTURE
                | {"model.hidden_size": 12, "model.num_attention_heads": 2, "model.num_key_value_heads": 2}
                | settings
            )
        )
    assert said in caplog.text
