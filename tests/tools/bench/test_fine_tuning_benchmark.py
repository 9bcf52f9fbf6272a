import json
import math

import pytest
import torch
import transformers

from galore_fp8.cli.main import main
from galore_fp8.tools.bench import fine_tuning
from tests.data.chats import make_tokenizer, plain


@pytest.mark.parametrize("best", [1 / 8, 1, 4])
def test_the_best_rate_ends_between_two_worse_ones(best):
    rows = fine_tuning.bracket(lambda rate: {"rate": rate, "loss": abs(math.log(rate / best))}, 1.0)
    rates = [row["rate"] for row in rows]
    assert rates == sorted(set(rates)) and {best / 2, best, best * 2} <= set(rates)


def test_no_chat_comes_twice():
    answers = [chat[-1]["content"] for chat in fine_tuning.make_chats()]
    assert len(set(answers)) == len(answers)


def test_every_side_trains_and_is_scored(tmp_path, monkeypatch):
    pytest.importorskip("trl")
    tokenizer = make_tokenizer(tmp_path / "model", plain("chatml"))
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=len(tokenizer), **sizes))
    model.save_pretrained(tmp_path / "model")
    small = {
        "MODEL": str(tmp_path / "model"),
        "_TRAINED": 12,
        "_HELD_OUT": 2,
        "_LONGEST_SAMPLE": 2,
    }
    for name, value in (small | {"_FIRST_RATES": {"adamw": 1e-2}}).items():
        monkeypatch.setattr(fine_tuning, name, value)
    assert main(["bench", "fine_tuning", "--quick", "--out", str(tmp_path)]) == 0
    untrained, ours, theirs = json.loads((tmp_path / "fine_tuning.json").read_text())["rows"]
    assert untrained["loss"] == pytest.approx(math.log(len(tokenizer)), abs=0.05)
    assert max(ours["loss"], theirs["loss"]) < untrained["loss"]
