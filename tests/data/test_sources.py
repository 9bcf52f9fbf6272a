"""Folders, globs, `save_to_disk` and datasets."""

import json

import pytest

from galore_fp8.data import load_corpus, load_held_out
from tests.data.documents import DOCUMENTS, documents_of, prose, read

TRAIN, VALIDATION = prose(30), prose(5, seed=1)


def splits(path, **options):
    corpus = load_corpus(path, seq_len=1, **options)
    return documents_of(corpus._train), documents_of(corpus.validation())


def test_a_folder_or_a_glob_of_text_files_equals_one_table(tmp_path, write_jsonl):
    folder = tmp_path / "my texts, v=2 [é]"
    (folder / "more").mkdir(parents=True)
    for index, text in enumerate(DOCUMENTS):
        (folder / ("more" if index > 2 else "") / f"{index}.txt").write_text(text + "\n")
    for stray in ("README.md", ".hidden.txt", "cover.png"):
        (folder / stray).write_text("not part of the corpus" + "\0" * stray.endswith("png"))
    assert read(folder) == read(tmp_path / "my*" / "**" / "*.txt") == DOCUMENTS
    forms = [load_corpus(path, seq_len=1, validation_fraction=0) for path in (folder, write_jsonl(DOCUMENTS))]
    assert forms[0].identity == forms[1].identity


def test_a_list_of_paths_is_read_in_order(tmp_path, write_jsonl, hub):
    (tmp_path / "b.txt").write_text("a story")
    assert read([tmp_path / "b.txt", write_jsonl(TRAIN)]) == ["a story", *TRAIN]
    held_out = [write_jsonl(VALIDATION[:2], "v1.jsonl"), write_jsonl(VALIDATION[2:], "v2.jsonl")]
    assert splits(write_jsonl(TRAIN), validation_path=held_out) == (TRAIN, VALIDATION)
    assert splits([tmp_path / "repo/en", tmp_path / "b.txt"]) == ([*TRAIN, "a story"], VALIDATION)
    with pytest.raises(ValueError, match="not the dataset someone/stories"):
        read([tmp_path / "b.txt", "someone/stories"], name="en")


def test_files_named_as_splits_are_splits(tmp_path, write_jsonl):
    write_jsonl(TRAIN, "set/train-00000.jsonl")
    write_jsonl(VALIDATION, "set/valid.jsonl")
    write_jsonl(["kept for the end"], "set/test.jsonl")
    assert splits(tmp_path / "set") == (TRAIN, VALIDATION)


def test_a_story_about_a_train_is_not_a_split(tmp_path):
    (tmp_path / "night train.txt").write_text("one")
    (tmp_path / "whale.txt").write_text("two")
    assert read(tmp_path) == ["one", "two"]


@pytest.mark.parametrize(
    ("names", "train", "validation", "refusal"),
    [
        ("train valid test vocab", "train", "valid", "no split, such as .*vocab"),
        ("corpus valid test", "corpus test valid", None, "valid.txt is named as held-out data"),
        ("a b test", "a b test", None, "test.txt is named as held-out data"),
        ("wiki wiki.test", "wiki.test wiki", None, "wiki.test.txt is named as held-out data"),
        ("train/a test/train_robbery dev/training_day", "train/a", "dev/training_day", None),
        ("tweet_eval/train tweet_eval/val tweet_eval/test", "tweet_eval/train", "tweet_eval/val", None),
        ("training_set/my_train training_set/my_dev", "training_set/my_train", "training_set/my_dev", None),
        ("a the_test train_robbery", "a the_test train_robbery", None, None),
        ("api/a dev/a dev/b", "api/a dev/a dev/b", None, "dev/a.txt is named"),
        ("dev_notes test_plan", "dev_notes test_plan", None, None),
        ("test1 test2", "test1 test2", None, None),
    ],
)
def test_no_held_out_file_is_trained_on_and_no_other_is_lost(tmp_path, names, train, validation, refusal):
    for name in names.split():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / f"{name}.txt").write_text(name)
    if refusal:
        with pytest.raises(ValueError, match=rf"{refusal}.*data\.path.*data\.strict=false"):
            read(tmp_path)
    if validation:
        assert splits(tmp_path, strict=not refusal) == (train.split(), [validation])
    else:
        assert read(tmp_path, strict=not refusal) == train.split()


@pytest.mark.parametrize("stray", ["more.tex", "more.txt"])
def test_only_a_little_text_is_passed_over(tmp_path, write_jsonl, caplog, stray):
    write_jsonl(VALIDATION, "set/valid.jsonl")
    folder = write_jsonl(TRAIN, "set/train.jsonl").parent
    (folder / stray).write_text("a note")
    assert splits(folder) == (TRAIN, VALIDATION) and stray in caplog.text
    (folder / stray).write_text(" ".join(TRAIN))
    with pytest.raises(ValueError, match=f"{stray}, hold too much text"):
        splits(folder)


def test_a_validation_file_inside_the_training_folder_is_not_trained_on(tmp_path, write_jsonl):
    write_jsonl(TRAIN, "set/a.jsonl")
    held_out = write_jsonl(VALIDATION, "set/b.jsonl")
    assert splits(tmp_path / "set", validation_path=held_out) == (TRAIN, VALIDATION)
    with pytest.raises(ValueError, match="nothing to train on"):
        splits(held_out, validation_path=held_out)


def test_save_to_disk(tmp_path):
    from datasets import Dataset, DatasetDict

    train, validation = (Dataset.from_dict({"text": texts}) for texts in (TRAIN, VALIDATION))
    train.save_to_disk(tmp_path / "one", num_shards=3)
    DatasetDict(train=train, validation=validation).save_to_disk(tmp_path / "both")
    assert read(tmp_path / "one") == TRAIN
    assert splits(tmp_path / "both") == (TRAIN, VALIDATION)


@pytest.fixture
def hub(tmp_path, write_jsonl, monkeypatch):
    """Serves the name someone/stories from a local repository, through the real `load_dataset`."""
    import datasets

    for shard in range(3):
        write_jsonl(TRAIN[10 * shard : 10 * shard + 10], f"repo/en/train-{shard}.jsonl")
    write_jsonl(VALIDATION, "repo/en/validation-0.jsonl")
    files = [{"split": split, "path": f"en/{split}-*"} for split in ("train", "validation")]
    sft = [files[0] | {"split": "train_sft"}, files[1] | {"split": "test_sft"}]
    gen = [files[0] | {"split": "train_gen"}, files[1] | {"split": "test_gen"}]
    configs = {"en": files, "sft": sft, "both": sft + gen}
    card = {"configs": [{"config_name": name, "data_files": each} for name, each in configs.items()]}
    (tmp_path / "repo" / "README.md").write_text(f"---\n{json.dumps(card)}\n---\n")
    real = datasets.load_dataset

    def load_dataset(path, **options):
        if path != "someone/stories":
            raise datasets.exceptions.DatasetNotFoundError(f"Dataset '{path}' doesn't exist\non the Hub")
        return real(str(tmp_path / "repo"), cache_dir=str(tmp_path / "downloads"), **options)

    monkeypatch.setattr(datasets, "load_dataset", load_dataset)
    monkeypatch.setattr(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False)


def test_a_hub_dataset(hub):
    assert splits("someone/stories", name="en") == (TRAIN, VALIDATION)


def test_splits_of_other_names_are_taken_only_where_they_are_clear(hub):
    options = {"seq_len": 1, "tokenizer": "bytes"}
    assert read("someone/stories", name="sft") == TRAIN
    assert documents_of(load_held_out("someone/stories", name="sft", **options).validation()) == VALIDATION
    for load in (load_corpus, load_held_out):
        with pytest.raises(ValueError, match=r"no single .* split among .*train_gen"):
            load("someone/stories", name="both", **options)


def test_a_streamed_hub_dataset(hub):
    corpus = load_corpus("someone/stories", name="en", seq_len=1, streaming=True)
    assert documents_of(corpus.validation()) == VALIDATION
    size = sum(len(text) + 1 for text in TRAIN) - 1
    epoch = corpus.train_loader(size).batch(0)
    letters = "".join(TRAIN).count("e")
    assert (epoch[:, 1] == ord("e")).sum() == letters and (epoch[:, 1] == 256).sum() == len(TRAIN)


@pytest.mark.parametrize(
    ("path", "message"),
    [
        ("missing/corpus.jsonl", "no such file or folder: missing/corpus.jsonl"),
        ("nothing*.txt", "found no text"),
        ([], "the data path is empty"),
        (" ", "the data path is empty"),
        ("/dev/null", "a pipe or a device"),
        ("someone/else", "neither a local file nor a dataset that loads: .* exist on the Hub"),
        ("random:one", "expected random:VOCAB"),
    ],
)
def test_a_path_that_names_nothing(hub, path, message):
    with pytest.raises(ValueError, match=message):
        read(path)


@pytest.mark.parametrize("streaming", [False, True])
def test_evaluation_takes_the_validation_split_or_else_everything(hub, write_jsonl, streaming):
    options = {"seq_len": 1, "tokenizer": "bytes", "streaming": streaming}
    assert documents_of(load_held_out("someone/stories", name="en", **options).validation()) == VALIDATION
    assert documents_of(load_held_out(write_jsonl(TRAIN), **options).validation()) == TRAIN
