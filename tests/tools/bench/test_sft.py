import itertools

import pytest
import torch
import torch.nn.functional as F

from galore_fp8.cli.bench import plan_jobs
from galore_fp8.tools.bench import sft
from galore_fp8.tools.bench.training import ours, sft_peers
from galore_fp8.training.build import build
from galore_fp8.training.step import Stepper

pytest.importorskip("trl")

SMALL = (
    "model.hidden_size=32 model.intermediate_size=64 model.num_hidden_layers=2 model.num_attention_heads=4 "
    "model.num_key_value_heads=2 model.head_dim=8 model.initializer_range=0.3 model.dtype=fp32 "
    "precision=fp32 data.path=random:64:10 train.seq_len=32 train.batch_size=4 train.steps=3"
)


def job(contender, *words):
    (only,) = plan_jobs([*SMALL.split(), *words, f"8b_chats:{contender}"], 1, False)
    return only


def varlen_by_hand(q, k, v, offsets, _, longest, __, *, scale, window_size, **options):
    assert window_size == (-1, 0) and longest == offsets.diff().max()
    documents = [
        F.scaled_dot_product_attention(
            *(x[start:end].transpose(0, 1) for x in (q, k, v)), is_causal=True, scale=scale, enable_gqa=True
        ).transpose(0, 1)
        for start, end in itertools.pairwise(offsets.tolist())
        if end > start
    ]
    return torch.cat(documents)


@pytest.mark.parametrize("varlen", [False, True])
def test_trl_takes_the_steps_of_our_adamw(varlen, monkeypatch):
    if varlen:
        monkeypatch.setattr(sft, "_attention", lambda *_: sft._ATTENTION)
        monkeypatch.setattr(sft, "varlen_attn", varlen_by_hand)
    run = build(job("trl_adamw", "optim.lr=0.01", "optim.scale=1", "optim.eps=1e-20").config)
    with sft.sft_trainer(run.config, run.corpus, "adamw", torch.device("cpu")) as trainer:
        trainer.model.load_state_dict(run.model.state_dict())
        loss = trainer.train().training_loss
    stepper = Stepper(run)
    assert loss == pytest.approx(sum(stepper(step).read()["loss"] for step in (1, 2, 3)) / 3, abs=1e-5)


def test_both_sides_count_the_same_tokens_and_no_padding():
    theirs, own = sft_peers.measure(job("trl_adamw")), ours.measure(job("default"))
    assert 0.9 * 4 * 32 < theirs["tokens_per_step"] == own["tokens_per_step"] < 4 * 32
    assert len(theirs["plain_seconds"]) == 1


def test_a_whole_run_ends_with_a_validation_loss():
    row = sft_peers.train(job("trl_adamw", "train.eval_sequences=4")._replace(whole=True))
    assert row["val_loss"] == pytest.approx(row["loss"], rel=0.2)
