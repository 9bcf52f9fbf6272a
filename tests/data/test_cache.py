import os
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from galore_fp8.data import load_corpus, tokens
from galore_fp8.data.tokens import Tokenizer
from tests.data.documents import prose, read
from tests.support.ranks import Ranks


@pytest.fixture
def builds(monkeypatch):
    """The folders into which text has been tokenized."""
    folders, real = [], Tokenizer.write

    def write(self, folder, marked):
        folders.append(folder)
        return real(self, folder, marked)

    monkeypatch.setattr(Tokenizer, "write", write)
    return folders


def test_text_is_tokenized_once_for_any_length_and_place(corpus_file, tmp_path, builds):
    first = load_corpus(corpus_file, seq_len=16)
    moved = load_corpus(shutil.copy(corpus_file, tmp_path / "moved.jsonl"), seq_len=64)
    assert len(builds) == 1 and moved.identity == first.identity


def test_callers_at_the_same_moment_share_one_build(corpus_file, builds):
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(read, 4 * [corpus_file]))
    assert len(builds) == 1 and results == 4 * [prose(400)]


@pytest.mark.parametrize("remembered", [False, True])
def test_an_edit_is_seen_even_at_the_same_size_and_time(write_jsonl, monkeypatch, remembered):
    monkeypatch.setattr("galore_fp8.data.cache._REMEMBER_BYTES", 0 if remembered else 1 << 30)
    path = write_jsonl(["before"])
    stat = path.stat()
    assert read(path) == ["before"]
    while path.stat().st_ctime_ns == stat.st_ctime_ns:  # the file system's clock moves in ticks
        os.utime(write_jsonl(["after!"]), ns=(stat.st_atime_ns, stat.st_mtime_ns))
    assert read(path) == ["after!"]


def test_a_tokenizer_changed_in_place_is_seen(corpus_file, tmp_path):
    found = []
    for spec in ("bpe:300", "bpe:400"):
        load_corpus(corpus_file, seq_len=16, tokenizer=spec).save_tokenizer(tmp_path / "tokenizer")
        found.append(load_corpus(corpus_file, seq_len=16, tokenizer=tmp_path / "tokenizer"))
    assert found[0].train_sequences > found[1].train_sequences
    assert found[0].identity["tokenizer"] != found[1].identity["tokenizer"]
    assert found[0].identity["data"] == found[1].identity["data"]


@pytest.mark.parametrize("name", ["train.bin", "manifest.json"])
def test_a_truncated_entry_is_built_again(corpus_file, cache, name):
    read(corpus_file)
    os.truncate(next(cache.glob(f"tokens/*/{name}")), 10)
    assert read(corpus_file) == prose(400)


def killed_while_writing(path, cache):
    tokens._BATCH_CHARS, calls, real = 1000, iter(range(100)), Tokenizer.encode

    def encode(self, pieces):
        if next(calls) == 60:
            os.kill(os.getpid(), signal.SIGKILL)
        return real(self, pieces)

    Tokenizer.encode = encode
    read(path, cache_dir=cache)


def test_a_killed_build_leaves_nothing_that_is_trusted(corpus_file, cache):
    with Ranks(0, killed_while_writing, corpus_file, cache) as killed:
        assert killed.exit_codes() == [-signal.SIGKILL]
    assert next(cache.glob("tokens/*.partial/train.bin")).stat().st_size > 0
    assert read(corpus_file) == prose(400)
    assert not list(cache.glob("tokens/*.partial"))


def test_a_file_that_changes_while_it_is_read_is_not_cached(corpus_file, write_jsonl, cache, monkeypatch):
    real = Tokenizer.write

    def write(*arguments):
        write_jsonl(["something else"])
        return real(*arguments)

    monkeypatch.setattr(Tokenizer, "write", write)
    with pytest.raises(ValueError, match="changed while it was being read"):
        read(corpus_file)
    assert not list(cache.glob("tokens/*/"))


def test_a_cache_that_cannot_be_written_says_how_to_move_it(corpus_file):
    with pytest.raises(OSError, match=r"cannot build the data cache .* GALORE_FP8_CACHE"):
        read(corpus_file, cache_dir=corpus_file)
