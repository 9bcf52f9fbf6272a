"""The library in other people's training loops."""

import math
import shutil

import pytest
import torch
import transformers
from accelerate.state import AcceleratorState

from galore_fp8 import FP8Linear, GaLoreAdamW, galore_param_groups, project_gradients
from galore_fp8.data import load_corpus
from galore_fp8.tools.bench import trainer as benchmark


@pytest.fixture(autouse=True)
def fresh_accelerate():
    """It keeps the first Trainer's device and precision for the whole process."""
    AcceleratorState._reset_state(reset_partial_state=True)
    yield
    AcceleratorState._reset_state(reset_partial_state=True)


def unigram_entropy():
    """The least loss of a model that ignores its input."""
    counts = load_corpus(seq_len=128).validation().flatten().bincount()
    return torch.special.entr(counts / counts.sum()).sum().item()


def assert_same_weights(model, other):
    exact = {} if torch.cuda.is_available() else {"rtol": 0, "atol": 0}
    torch.testing.assert_close(model.state_dict(), other.state_dict(), **exact)


def test_the_plain_loop_learns_and_resumes(example, tmp_path, capsys):
    main = example("plain_loop")["main"]
    whole = main(tmp_path / "whole", 50)
    assert float(capsys.readouterr().out.split("loss ")[-1].partition(",")[0]) < unigram_entropy() - 0.2
    main(tmp_path / "parts", 30)
    assert_same_weights(main(tmp_path / "parts", 50), whole)


def test_the_trainer_example_learns_and_resumes_across_a_refresh(example, tmp_path):
    main = example("hf_trainer")["main"]
    whole = main(str(tmp_path), 30)
    assert [entry["loss"] for entry in whole.state.log_history if "loss" in entry][-1] < unigram_entropy()
    assert sum(isinstance(module, FP8Linear) for module in whole.model.modules()) == 14
    shutil.rmtree(tmp_path / "checkpoint-30")
    assert_same_weights(main(str(tmp_path), 30).model, whole.model)


def trained(folder=None, reentrant=False):
    """Three clipped fp32 steps of two micro-batches: under `Trainer` if it has a folder, else by hand."""
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=50, **sizes))
    rows = torch.randint(50, (12, 16))
    # With an eps far above the gradients, an update is proportional to its gradient, and so shows clipping.
    optimizer = GaLoreAdamW(galore_param_groups(model, 4), lr=10, eps=1, max_grad_norm=0.1)
    project_gradients(model, optimizer)
    if folder is None:
        for batch in rows.split(4):
            for half in batch.split(2):
                (model(half, labels=half).loss / 2).backward()
            optimizer.step()
            optimizer.zero_grad()
        return model, optimizer
    arguments = transformers.TrainingArguments(
        folder, max_steps=3, per_device_train_batch_size=2, gradient_accumulation_steps=2, max_grad_norm=0.0,
        gradient_checkpointing=True, gradient_checkpointing_kwargs={"use_reentrant": reentrant},
        lr_scheduler_type="constant", train_sampling_strategy="sequential", save_strategy="no",
        report_to="none", use_cpu=True,
    )  # fmt: skip
    dataset = [{"input_ids": row, "labels": row} for row in rows]
    transformers.Trainer(model, arguments, train_dataset=dataset, optimizers=(optimizer, None)).train()
    return model, optimizer


@pytest.mark.parametrize("reentrant", [False, True])
def test_trainer_accumulates_and_clips_as_a_plain_loop_does(tmp_path, reentrant):
    (model, optimizer), (expected, plain) = trained(str(tmp_path), reentrant), trained()
    assert optimizer.grad_norm > 0.1
    torch.testing.assert_close(optimizer.grad_norm, plain.grad_norm)
    torch.testing.assert_close(model.state_dict(), expected.state_dict())


def test_the_benchmark_trains_both_sides_alike():
    for row in benchmark.bench_trainer(torch.device("cpu")):
        assert row["seconds"][row["case"]] == row["step_s"] + row["refresh_s"] / 200
        assert row["loss"] == pytest.approx(math.log(256), rel=0.02)  # random tokens
