import json

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from galore_fp8.data import load_corpus, sources, stream
from galore_fp8.data.loader import Batch, permute
from tests.data.documents import documents_of, prose


@pytest.fixture(params=[False, True], ids=["cached", "streamed"])
def corpus(request, tmp_path, write_jsonl, monkeypatch):
    monkeypatch.setattr(stream, "WINDOW_CHARS", 3000)
    for shard in range(4):
        write_jsonl(prose(50, seed=shard), f"shards/{shard}.jsonl")
    return load_corpus(tmp_path / "shards", seq_len=32, streaming=request.param)


def rows(batch):
    return list(map(tuple, batch.tolist()))


@given(size=st.integers(1, 5000), seed=st.integers(-(2**63), 2**64))
def test_the_order_is_a_permutation(size, seed):
    assert np.array_equal(np.sort(permute(np.arange(size), size, seed)), np.arange(size))


def test_neighbours_in_the_order_are_far_apart_in_the_corpus():
    order = permute(np.arange(20_000), 20_000, 0)
    assert abs(np.corrcoef(order[:-1], order[1:])[0, 1]) < 0.03  # four standard deviations
    assert abs(np.corrcoef(order, np.arange(20_000))[0, 1]) < 0.03


def test_an_epoch_holds_every_sequence_once_in_a_new_order(corpus_file):
    corpus = load_corpus(corpus_file, seq_len=16)  # more sequences than one block of the order
    first, second = (rows(corpus.train_loader(corpus.train_sequences).batch(step)) for step in (0, 1))
    assert sorted(first) == sorted(second) == sorted(rows(corpus._train)) and first != second


def test_any_number_of_ranks_see_the_same_tokens(corpus):
    for step in (0, 7, 150):  # the last is in the second epoch
        whole = corpus.train_loader(12, seed=3).batch(step)
        assert whole.shape == (12, 33) and whole.dtype == torch.int64
        for ranks in (2, 3):
            shares = [corpus.train_loader(12, seed=3).batch(step, rank, ranks) for rank in range(ranks)]
            assert torch.equal(torch.cat(shares), whole)
        assert not torch.equal(corpus.train_loader(12, seed=4).batch(step), whole)


def test_resuming_gives_the_same_batches_without_reading_from_the_start(corpus, monkeypatch):
    loader = corpus.train_loader(12)
    batches = [loader.batch(step) for step in range(260)]
    state = json.loads(json.dumps(loader.state_dict()))
    opened, real = [], sources.read_documents
    monkeypatch.setattr(sources, "read_documents", lambda *arguments: opened.append(1) or real(*arguments))
    resumed = corpus.train_loader(12)
    resumed.load_state_dict(state)
    assert all(torch.equal(resumed.batch(step), batches[step]) for step in (257, 258, 259))
    assert len(opened) <= 3  # of the nine that lead up to these steps


def test_held_out_text_never_comes_up_in_training(corpus):
    held_out = documents_of(corpus.validation())
    seen = b"\0".join(bytes(row) for row in (corpus.train_loader(3000).batch(0) % 256).tolist()).decode()
    everything = [text for shard in range(4) for text in prose(50, seed=shard)]
    found = [text for text in everything if text[:16] in seen]
    assert len(held_out) > 10 and len(found) > 80
    assert not any(text[start : start + 28] in seen for text in held_out for start in range(len(text) - 28))


def test_a_corpus_shorter_than_a_batch_is_repeated_with_a_warning(write_jsonl, caplog):
    corpus = load_corpus(write_jsonl(["abcdefgh"]), seq_len=4, validation_fraction=0)
    assert sorted(rows(corpus.train_loader(6).batch(0))) == sorted(3 * rows(corpus._train))
    assert "repeats the corpus's 2 sequences" in caplog.text


def test_a_stream_too_short_for_one_sequence_is_refused(write_jsonl):
    corpus = load_corpus(write_jsonl(["short"]), seq_len=64, validation_fraction=0, streaming=True)
    with pytest.raises(ValueError, match="too little text"):
        corpus.train_loader(1).batch(0)


def test_a_stream_that_fails_once_goes_on_with_the_same_tokens(corpus_file, monkeypatch):
    corpus = load_corpus(corpus_file, seq_len=32, streaming=True)
    expected = corpus.train_loader(4).batch(0)
    loader = corpus.train_loader(4)
    corpus_file.rename(away := corpus_file.with_name("away"))
    with pytest.raises(ValueError, match="unreadable"):
        loader.batch(0)
    away.rename(corpus_file)
    assert torch.equal(loader.batch(0), expected)


def test_bad_requests(corpus):
    loader = corpus.train_loader(12)
    with pytest.raises(ValueError, match="5 ranks cannot share a batch of 12"):
        loader.batch(0, 0, 5)
    with pytest.raises(ValueError, match="no step -1"):
        loader.batch(-1)
    with pytest.raises(ValueError, match="version 99"):
        loader.load_state_dict({"version": 99})


def test_random_tokens_cover_their_vocabulary():
    batch = load_corpus("random:50", seq_len=64).train_loader(32).batch(0)
    assert batch.unique().tolist() == list(range(50))


def test_a_document_ends_with_its_end_token_or_its_sequence():
    batch = Batch.of(torch.tensor([[5, 0, 5, 5, 0, 0, 5, 9], [5, 5, 5, 5, 5, 5, 0, 5]]), end_of_document=0)
    assert batch.offsets.tolist() == [0, 2, 5, 6, 7, 14]
    assert batch.padded(8).offsets.tolist() == [0, 2, 5, 6, 7, 14, 14, 14]
    assert batch.targets[0].tolist() == [0, 5, 5, 0, 0, 5, 9] and batch.counted == 14
