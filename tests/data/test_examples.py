import numpy as np
import pytest
import torch

from galore_fp8.data import load_corpus, load_held_out
from galore_fp8.data.examples import length_for, pack_whole
from galore_fp8.data.loader import Batch
from galore_fp8.models import Architecture, Decoder
from tests.data.chats import documents, make_tokenizer, plain, small_talk, write_records

RNG = np.random.default_rng(0)
LENGTHS = {
    "alike": (RNG.integers(550, 650, 3000), 4096),
    "long tail": (np.minimum(RNG.lognormal(5.5, 0.9, 3000).astype(int) + 1, 2048), 2048),
    "uniform": (RNG.integers(1, 513, 3000), 512),
    "short": (RNG.integers(20, 40, 3000), 128),
}


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    make_tokenizer(folder := tmp_path_factory.mktemp("tokenizer"), plain("chatml"))
    return folder


@pytest.mark.parametrize("case", LENGTHS)
def test_packing_cuts_and_loses_nothing_and_fills_95_percent(case):
    lengths, capacity = LENGTHS[case]
    groups = pack_whole(lengths, capacity)
    assert sorted(index for group in groups for index in group) == list(range(len(lengths)))
    assert max(lengths[group].sum() for group in groups) <= capacity
    assert lengths.sum() >= 0.95 * len(groups) * capacity


@pytest.mark.parametrize(
    ("lengths", "most", "chosen"),
    [
        ([20] * 9, 8192, 128),
        ([52] * 999, 8192, 640),
        ([600] * 9, 8192, 4096),
        ([30] * 999 + [900], 8192, 1024),
        ([30] * 999 + [30000], 65536, 4096),
        ([6000] * 9, 65536, 8192),
        ([600] * 9, 2048, 2048),
        ([716] * 999, 2048, 1536),
    ],
)
def test_the_chosen_length(lengths, most, chosen):
    assert length_for(np.array(lengths), 128, most) == chosen


@pytest.mark.parametrize(("low", "high", "most"), [(690, 710, 2048), (690, 710, 40960), (2200, 3500, 40960)])
def test_the_chosen_length_fills_95_percent_where_lengths_are_alike(low, high, most):
    lengths = np.random.default_rng(0).integers(low, high, 1000)
    chosen = length_for(lengths, 128, most)
    assert lengths.max() <= chosen <= min(most, 8192)
    assert lengths.sum() >= 0.95 * chosen * len(pack_whole(lengths, chosen))


def test_forty_conversations_have_a_held_out_part_that_training_never_sees(tmp_path, tokenizer):
    path = write_records(tmp_path / "a.jsonl", small_talk(40) * 2)
    first, second = (load_corpus(path, seq_len=length, tokenizer=tokenizer) for length in (128, 512))
    train, held_out = documents(first._train), documents(first._validation)
    assert (len(train), len(held_out)) == (72, 8) and not any(each in train for each in held_out)
    assert held_out == documents(second._validation) and first.identity == second.identity
    assert documents(load_held_out(path, seq_len=128, tokenizer=tokenizer)._validation) == sorted(
        train + held_out
    )


def test_a_given_validation_set_is_taken_out_of_training(tmp_path, tokenizer):
    path, given = (write_records(tmp_path / f"{count}.jsonl", small_talk(count)) for count in (10, 3))
    corpus = load_corpus(path, seq_len=128, tokenizer=tokenizer, validation_path=given)
    assert (corpus.totals()["documents"], corpus.totals(held_out=True)["documents"]) == (7, 3)


@pytest.mark.parametrize("fused", [True, False])
def test_a_packed_conversation_has_the_loss_that_it_has_alone(tmp_path, tokenizer, fused):
    path = write_records(tmp_path / "a.jsonl", small_talk(9))
    corpus = load_corpus(path, seq_len=256, tokenizer=tokenizer, validation_fraction=0)
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 2}
    model = Decoder(Architecture(vocab_size=320, initializer_range=0.3, **sizes), fp8=False, fused=fused)
    model.reset_parameters(0)
    batch = Batch.of(corpus.train_loader(corpus.train_sequences).batch(0))
    alone = [
        (torch.tensor([ids[:-1]]), torch.tensor([labels[1:]])) for ids, labels in documents(corpus._train)
    ]
    assert len(batch.inputs) < len(alone) == 9 and batch.counted == corpus.totals()["counted"]
    with torch.no_grad():
        expected = sum(model(*pair).item() for pair in alone)
        assert model(*batch).item() == pytest.approx(expected, rel=1e-5)
        assert model(*batch[:2]).item() != pytest.approx(expected, rel=1e-3)
