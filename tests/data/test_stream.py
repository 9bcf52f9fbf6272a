"""A stream that breaks far in, and one that several ranks share."""

import gzip
import json

import pytest
import torch

from galore_fp8.data import load as load_module
from galore_fp8.data import load_corpus, sources, stream
from galore_fp8.data.tokens import Tokenizer
from galore_fp8.training.checkpoint import find_checkpoint
from galore_fp8.training.corpus import load_data, load_on_all
from galore_fp8.training.loop import train
from galore_fp8.training.parallel import join_world
from tests.data.documents import prose
from tests.support.ranks import run_ranks
from tests.support.runs import small_config

LINES = [json.dumps({"text": text}) + "\n" for text in prose(600, words=8)]
BROKEN = [*LINES[:400], '{"text": "cut sho\n', *LINES[400:]]


def shrink(patch):
    """The head and a window each take a small part of `LINES`."""
    patch.setattr(stream, "WINDOW_CHARS", 3000)
    patch.setattr(load_module, "_STREAM_HEAD_CHARS", 6000)


@pytest.fixture
def write(tmp_path, monkeypatch):
    def write(lines, name="a.jsonl.gz"):
        (tmp_path / name).write_bytes(gzip.compress("".join(lines).encode()))
        return tmp_path / name

    shrink(monkeypatch)
    return write


def until_it_breaks(loader, *share):
    batches = []
    with pytest.raises(ValueError, match=r"^\S+a\.jsonl\.gz, line 401: invalid JSON: .*\Z"):
        for step in range(1000):
            batches.append(loader.batch(step, *share))
    return batches


@pytest.mark.parametrize("special_tokens", ["tokens", "text"])
def test_a_broken_line_stops_only_the_step_that_needs_it_and_can_be_deleted(write, special_tokens):
    options = {"seq_len": 32, "streaming": True, "special_tokens": special_tokens}
    corpus = load_corpus(write(BROKEN), **options)
    done = until_it_breaks(loader := corpus.train_loader(6))
    state = json.loads(json.dumps(loader.state_dict()))
    assert state["bookmarks"][-1][3] > 400 - 3000 / 40  # It read up to the window that holds the line.
    assert 0 <= state["bookmarks"][-1][0] - 6 * len(done) < 6

    mended = load_corpus(write(LINES), **options)
    assert mended.identity == corpus.identity
    resumed, clean = mended.train_loader(6), mended.train_loader(6)
    resumed.load_state_dict(state)
    done += map(resumed.batch, range(len(done), 200))
    assert all(torch.equal(batch, clean.batch(step)) for step, batch in enumerate(done))


@pytest.mark.parametrize("fraction", [None, 0])
def test_another_data_set_is_still_told_apart(write, fraction):
    def identity(*paths):
        return load_corpus(paths, seq_len=32, streaming=True, validation_fraction=fraction).identity["data"]

    first, second = write(LINES), write(LINES[::-1], "b.jsonl.gz")
    found = [identity(first, second), identity(first), identity(second)]
    found.append(identity(first, write(LINES[1::2], "b.jsonl.gz")))
    found.append(identity(write(LINES[:40] + LINES[300:])))  # It opens as the first does.
    assert len(set(found)) == len(found)


def test_an_edit_before_the_saved_place_is_refused(write):
    loader = load_corpus(write(LINES), seq_len=32, streaming=True).train_loader(6)
    loader.batch(80)
    resumed = load_corpus(write(LINES[:200] + LINES[201:]), seq_len=32, streaming=True).train_loader(6)
    resumed.load_state_dict(loader.state_dict())
    with pytest.raises(ValueError, match="changed where it was already read"):
        resumed.batch(80)


def read_a_share(config):
    shrink(patch := pytest.MonkeyPatch())
    opened, encoded = [], []
    open_splits, encode = sources._open_splits, Tokenizer.encode
    patch.setattr(sources, "_open_splits", lambda *given: opened.append(1) or open_splits(*given))
    patch.setattr(Tokenizer, "encode", lambda self, pieces: encoded.extend(pieces) or encode(self, pieces))
    world = join_world()
    corpus = load_on_all(config, world)
    batches = until_it_breaks(loader := corpus.train_loader(6), world.rank, world.size)
    seen = torch.stack(batches), corpus.validation(), corpus.identity, loader.state_dict()
    return seen, len(opened), [piece.text for piece in encoded]


def test_ranks_share_one_reading_of_a_stream_and_its_error(write, tmp_path):
    config = small_config(tmp_path, f"data.path={write(BROKEN)}", "data.streaming=true")
    seen, opened, encoded = zip(*run_ranks(3, read_a_share, config), strict=True)
    assert opened == (1, 0, 0) and encoded[1:] == ([], [])
    assert len(set(encoded[0])) == len(encoded[0]) > 300

    corpus = load_data(config)
    alone = torch.stack(until_it_breaks(loader := corpus.train_loader(6)))
    assert torch.equal(torch.cat([batches for batches, *_ in seen], dim=1), alone)
    for _, held_out, identity, state in seen:
        assert torch.equal(held_out, corpus.validation())
        assert (identity, state) == (corpus.identity, loader.state_dict())


def test_a_run_saves_at_a_broken_line_and_goes_on_once_it_is_deleted(write, tmp_path):
    settings = [f"data.path={write(BROKEN)}", "data.streaming=true", "train.seq_len=64"]
    settings += ["train.micro_batch_size=32", "train.steps=12"]
    with pytest.raises(ValueError, match=r"a\.jsonl\.gz, line 401"):
        train(small_config(tmp_path, *settings))
    assert 0 < find_checkpoint(tmp_path / "run").step < 12
    write(LINES)
    resumed, clean = (train(small_config(folder, *settings)) for folder in (tmp_path, tmp_path / "clean"))
    assert (resumed["step"], resumed["loss"], resumed["val_loss"]) == (12, clean["loss"], clean["val_loss"])
