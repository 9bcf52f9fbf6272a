import numpy as np
import pytest
import torch

from galore_fp8.cli.config import load_config
from galore_fp8.data import load_corpus, stream
from galore_fp8.data.corpus import Part
from galore_fp8.data.loader import Batch
from galore_fp8.data.mix import mix
from galore_fp8.training.corpus import load_data, load_on_all
from galore_fp8.training.parallel import join_world
from tests.data.chats import make_tokenizer, plain, small_talk, write_records
from tests.data.documents import prose
from tests.support.ranks import run_ranks


@pytest.fixture
def mixed(tmp_path):
    """Three sources, each of which counts up from its own thousand."""

    def mixed(*weights):
        parts = []
        for index, weight in enumerate(weights):
            np.save(tmp_path / f"{index}.npy", 1000 * index + np.arange(200 * (index + 1) + 1))
            corpus = load_corpus(tmp_path / f"{index}.npy", seq_len=4, vocab_size=3000, validation_fraction=0)
            parts.append(Part(str(index), weight, corpus))
        return mix(parts)

    return mixed


def test_every_stretch_has_the_shares_and_each_source_its_own_order(mixed):
    corpus = mixed(0.5, 0.3, 0.2)
    rows = corpus.train_loader(1000, seed=3).batch(0)
    for index, (_, weight, source) in enumerate(corpus.parts):
        own = rows[:, 0] // 1000 == index
        assert (own.cumsum(0) - weight * torch.arange(1, 1001)).abs().max() < 2
        assert torch.equal(rows[own], source.train_loader(int(own.sum()), seed=3).batch(0))


def test_any_number_of_ranks_goes_straight_to_any_step(mixed):
    whole = mixed(3, 1, 2).train_loader(12).batch(10**9)
    for size in (2, 3, 12):
        loader = mixed(3, 1, 2).train_loader(12)
        assert torch.equal(torch.cat([loader.batch(10**9, rank, size) for rank in range(size)]), whole)
    assert mixed(3, 1).identity == mixed(0.75, 0.25).identity != mixed(1, 1).identity


def test_streams_resume_from_their_bookmarks_with_one_new_tokenizer(write_jsonl, monkeypatch):
    monkeypatch.setattr(stream, "WINDOW_CHARS", 4096)
    a, b = write_jsonl(prose(200), "a/x.jsonl"), write_jsonl(prose(200, seed=1), "b/x.jsonl")
    sources = f"data.mix=[{{path: {a}, weight: 3, streaming: true}}, {{path: {b}}}]"
    corpus = load_data(load_config([sources, "data.tokenizer=bpe:300", "train.seq_len=32"]))
    assert [part[:2] for part in corpus.parts] == [("a-x.jsonl", 0.75), ("b-x.jsonl", 0.25)]
    first, second = corpus.train_loader(8), corpus.train_loader(8)
    batches = [first.batch(step) for step in range(40)]
    second.load_state_dict(first.state_dict())
    assert torch.equal(second.batch(39, 1, 2), batches[39][4:]) and corpus.vocab_size == 300
    assert len(first.state_dict()["sources"][0]["bookmarks"]) > 2


def test_text_beside_chats_takes_their_length_and_counts_whole(tmp_path, write_jsonl):
    make_tokenizer(tmp_path / "tokenizer", plain("chatml"))
    text, chats = write_jsonl(prose(100)), write_records(tmp_path / "chats.jsonl", small_talk(40))
    corpus = load_data(
        load_config(
            [f"data.mix=[{{path: {text}}}, {{path: {chats}}}]", f"data.tokenizer={tmp_path}/tokenizer"]
        )
    )
    rows = corpus.train_loader(2).batch(0)
    assert rows.shape == (2, 2, 257)
    expected = Batch.of(corpus.parts[0].corpus.train_loader(1).batch(0), corpus.eos_token_id)
    assert all(map(torch.equal, Batch.of(rows[:1]), expected)) and 0 < Batch.of(rows[1:]).counted < 128


def read_a_share(config):
    world = join_world()
    loader = load_on_all(config, world).train_loader(6)
    return torch.stack([loader.batch(step, world.rank, world.size) for step in range(4)])


def test_ranks_share_a_mix_of_a_stream_and_chats(tmp_path, write_jsonl):
    (tmp_path / "chat.jinja").write_text(plain("chatml"))
    text, chats = write_jsonl(prose(200)), write_records(tmp_path / "chats.jsonl", small_talk(40))
    sources = f"data.mix=[{{path: {text}, streaming: true}}, {{path: {chats}}}]"
    config = load_config(
        [sources, f"data.chat_template={tmp_path}/chat.jinja", f"data.cache_dir={tmp_path}/cache"]
    )
    loader = load_data(config).train_loader(6)
    alone = torch.stack([loader.batch(step) for step in range(4)])
    assert torch.equal(torch.cat(run_ranks(2, read_a_share, config), dim=1), alone)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (["data.mix=[{path: a, weight: 0}]"], "data.mix.0.weight must be greater than 0"),
        (["data.mix=[{path: a}, {weight: 1}]"], "data.mix.1.path is missing"),
        (["data.mix=[{path: a, wieght: 1}]"], "unknown key data.mix.0.wieght"),
        (["data.mix=[]"], "a longer list"),
        (["data.mix=[{path: a}]", "data.path=b"], "data.path=null"),
    ],
)
def test_mistakes(settings, message):
    with pytest.raises(ValueError, match=message):
        load_config(settings)


def test_a_vanishing_weight_takes_next_to_nothing(mixed):
    sources = mixed(1, 1e-12, 1e-12).train_loader(64).batch(0)[:, 0] // 1000
    assert (sources == 0).sum() >= 63
