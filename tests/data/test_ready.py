import numpy as np
import pyarrow as pa
import pytest
from pyarrow import parquet

from galore_fp8.data import load_corpus
from tests.data.chats import documents, write_records
from tests.data.documents import EOS, unpack

IDS = np.random.default_rng(0).integers(257, size=1001)


def read(path, **options):
    rows = load_corpus(path, **{"seq_len": 1, "validation_fraction": 0} | options)._train
    return unpack(rows[np.arange(len(rows))])


def with_header(ids, magic, dtype):
    return np.array([magic, 1, len(ids), *[0] * 253], "<i4").tobytes() + ids.astype(dtype).tobytes()


@pytest.mark.parametrize(
    "content",
    [
        *(IDS.astype(dtype).tobytes() for dtype in ("<u2", "<u4", "<i8")),
        with_header(IDS, 20240520, "<u2"),
        with_header(IDS, 20240801, "<u4"),
    ],
    ids=range(5),
)
def test_bin_files(tmp_path, content):
    (tmp_path / "a.bin").write_bytes(content)
    assert read(tmp_path / "a.bin", seq_len=10) == IDS.tolist()


def test_a_folder_of_shards_is_one_run_of_tokens_with_its_own_split(tmp_path):
    np.save(tmp_path / "web_train_000.npy", IDS[:333].astype(">u2"))
    np.save(tmp_path / "web_train_001.npy", IDS[333:].reshape(2, -1))
    np.save(tmp_path / "web_val_000.npy", IDS[:11])
    assert read(tmp_path, seq_len=10) == IDS.tolist()
    assert load_corpus(tmp_path, seq_len=10).validation().tolist() == [IDS[:11].tolist()]


def test_the_end_is_held_out_and_a_vocabulary_needs_no_tokenizer(tmp_path):
    np.save(tmp_path / "a.npy", np.arange(1000) + 70000)
    corpus = load_corpus(tmp_path / "a.npy", seq_len=9, vocab_size=71000)
    assert unpack(corpus.validation()) == list(range(70900, 71000)) and corpus.tokenizer is None
    assert corpus.train_loader(99).batch(0).max() < 70900


def test_a_column_of_ids_gets_end_tokens_unless_it_has_them(tmp_path):
    padded = {"input_ids": [4, 5, 0], "attention_mask": [1, 1, 0]}
    assert read(write_records(tmp_path / "a.jsonl", [{"input_ids": [1, 2]}, padded])) == [
        1,
        2,
        EOS,
        4,
        5,
        EOS,
    ]
    parquet.write_table(
        pa.table({"source": ["a wiki", "a book"], "input_ids": [[1, EOS, 2], [3, 4]]}), tmp_path / "a.parquet"
    )
    assert read(tmp_path / "a.parquet") == [1, EOS, 2, 3, 4]


def test_labels_beside_ids_say_what_counts(tmp_path):
    records = [{"input_ids": [1, 2, 3], "labels": [-100, -100, 3]}, {"input_ids": [4, 5], "labels": [4, 5]}]
    corpus = load_corpus(write_records(tmp_path / "a.jsonl", records), seq_len=8, validation_fraction=0)
    assert documents(corpus._train) == [([1, 2, 3], [-100, -100, 3]), ([4, 5], [-100, 5])]


def test_a_text_column_gives_way_to_ids_with_a_mask(tmp_path):
    record = {"text": "abc", "input_ids": [1, 2, 3], "labels": [-100, -100, 3]}
    path = write_records(tmp_path / "a.jsonl", [record] * 2)
    corpus = load_corpus(path, seq_len=8, validation_fraction=0)
    assert documents(corpus._train) == [([1, 2, 3], [-100, -100, 3])] * 2
    assert read(path, text_column="text") == [*b"abc", EOS] * 2
    assert read(write_records(path, [record | {"labels": [1, 2, 3]}] * 2)) == [*b"abc", EOS] * 2


BAD = {
    "high.npy": (lambda file: np.save(file, np.array([1, 257])), "high.npy: the id 257 is outside"),
    "low.npy": (lambda file: np.save(file, np.array([1, -1])), "the id -1 is outside"),
    "pickle.npy": (lambda file: np.save(file, np.array([{}])), "not a whole .npy file of integers"),
    "float.npy": (lambda file: np.save(file, np.ones(9)), "not an array of integers"),
    "odd.bin": (lambda file: file.write_bytes(b"\1\0\2\0\3"), "cut short"),
    "short.bin": (lambda file: file.write_bytes(with_header(IDS, 20240520, "<u2")[:-2]), "cut short"),
    "high.jsonl": (
        lambda file: write_records(file, [{"input_ids": [1]}, {"input_ids": [2**70]}]),
        "line 2: the id",
    ),
    "float.jsonl": (
        lambda file: write_records(file, [{"input_ids": [1, 2.5]}] * 2),
        "line 1: expected a list of int",
    ),
    "other.jsonl": (
        lambda file: write_records(file, [{"input_ids": [1]}, {"ids": [2]}]),
        "line 2: expected ids",
    ),
    "shifted.jsonl": (
        lambda file: write_records(file, [{"input_ids": [1, 2], "labels": [2, 3]}]),
        "unshifted",
    ),
}


@pytest.mark.parametrize("name", BAD)
def test_refusals(tmp_path, name):
    write, message = BAD[name]
    write(tmp_path / name)
    with pytest.raises(ValueError, match=message):
        read(tmp_path / name)
