"""Runs and caches that version 0.1.0 began. Every fingerprint, checksum and state here is what it gave."""

import json
import zlib

import numpy as np
import pytest

from galore_fp8.data import load_corpus, stream
from tests.data.documents import prose, read, tokens_of

BYTES = "23a4bf66a43c50e7aa9d069f151259ff"
BOOKMARKS = [[0, 0, 0, 0], [96, 0, 0, 18], [196, 0, 0, 40], [1250, 0, 0, 51]]


def checksum(batches):
    return zlib.crc32(b"".join(batch.numpy().tobytes() for batch in batches))


@pytest.mark.parametrize(
    ("streaming", "data", "early", "state", "late"),
    [
        (False, "c663395878bf58121c58d15d88b61a6d", 424648775, {}, 1700574195),
        (True, "9beee47c25b0510ead6e24187c25318a", 3167451176, {"bookmarks": BOOKMARKS}, 3779827016),
    ],
    ids=["cached", "streamed"],
)
def test_a_run_goes_on_with_the_same_tokens(write_jsonl, monkeypatch, streaming, data, early, state, late):
    monkeypatch.setattr(stream, "WINDOW_CHARS", 3000)
    for shard in range(2):
        texts = [f"{text}<|endoftext|>" for text in prose(50, seed=shard)]
        path = write_jsonl([*texts, "<|endoftext|>" * 3000, None], f"set/{shard}.jsonl")
    corpus = load_corpus(path.parent, seq_len=32, streaming=streaming, special_tokens="text")
    assert corpus.identity == {"data": data, "tokenizer": BYTES}
    assert checksum([corpus.validation()]) == 4225923919
    assert checksum(map(corpus.train_loader(12, seed=3).batch, range(40))) == early
    resumed = corpus.train_loader(12, seed=3)
    resumed.load_state_dict({"version": 1, "seed": 3, "seq_len": 32, **state})
    assert checksum(map(resumed.batch, range(40, 300))) == late


def test_an_entry_of_format_2_serves_its_own_run_and_no_new_one(tmp_path, cache):
    path = tmp_path / "ids.jsonl"
    path.write_text('{"id": "a1", "dialog": ["hi", "hello"]}\n' * 2)
    entry = cache / "tokens" / "ad76161b00204ec3ae4ec022d4bf98f5"
    entry.mkdir(parents=True)
    np.array(tokens_of(["a1", "a1"]), "<u2").tofile(entry / "train.bin")
    (entry / "validation.bin").touch()
    value = {"content": "98b9bfdaffbdd0c141b8e161321f6ba6", "dtype": "<u2"}
    manifest = {"version": 2, "sizes": {"validation.bin": 0, "train.bin": 12}, "value": value}
    (entry / "manifest.json").write_text(json.dumps(manifest))

    assert read(path, special_tokens="text") == ["a1", "a1"]
    corpus = load_corpus(path, seq_len=1, validation_fraction=0, special_tokens="text")
    assert corpus.identity == {"data": value["content"], "tokenizer": BYTES}
    with pytest.raises(ValueError, match=r"\['id', 'dialog'\]"):
        read(path)
