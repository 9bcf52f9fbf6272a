"""The held-out split, the tokenizers and the limits of `load_corpus`."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from galore_fp8.data import load_corpus, pieces
from tests.data.documents import DOCUMENTS, documents_of, prose, tokens_of, unpack

SMOLLM = "HuggingFaceTB/SmolLM2-135M"


def test_the_default_corpus_is_moby_dick():
    corpus = load_corpus(seq_len=128)
    assert b"Call me Ishmael" in bytes(token for token in unpack(corpus._train) if token < 256)
    assert (corpus.vocab_size, corpus.eos_token_id) == (257, 256)
    assert corpus.train_sequences > 8000 and len(corpus.validation()) >= 500


def test_sequences_are_full_and_every_token_is_a_target_once(write_jsonl):
    corpus = load_corpus(write_jsonl(DOCUMENTS), seq_len=8, validation_fraction=0)
    expected = tokens_of(DOCUMENTS)
    assert corpus.train_sequences == (len(expected) - 1) // 8
    assert unpack(corpus._train) == expected[: 8 * corpus.train_sequences + 1]
    assert corpus.validation().shape == (0, 9)


@pytest.mark.parametrize("fraction", [None, 0.05, 0.5])
def test_no_held_out_document_is_trained_on_even_if_it_is_repeated(write_jsonl, fraction):
    documents = 3 * prose(200)
    corpus = load_corpus(write_jsonl(documents), seq_len=1, validation_fraction=fraction)
    train, held_out = documents_of(corpus._train), documents_of(corpus.validation())
    assert not set(train) & set(held_out)
    assert sorted(train + held_out) == sorted(documents)
    assert len(held_out) / len(documents) == pytest.approx(fraction or 0.1, abs=0.02)


def test_a_given_validation_set_is_taken_out_of_the_training_text(write_jsonl):
    documents = prose(20)
    corpus = load_corpus(
        write_jsonl(documents), seq_len=1, validation_path=write_jsonl(documents[:4], "held.jsonl")
    )
    assert documents_of(corpus._train) == documents[4:]
    assert documents_of(corpus.validation()) == documents[:4]


def test_a_single_short_document_gives_up_its_end(write_jsonl):
    (text,) = prose(1, words=400)
    corpus = load_corpus(write_jsonl([text]), seq_len=1, validation_fraction=0.25)
    (train,), (held_out,) = documents_of(corpus._train), documents_of(corpus.validation())
    assert train + held_out == text and len(held_out) == -(-len(text) // 4)


def test_copies_of_a_single_document_give_up_the_same_end(write_jsonl):
    (text,) = prose(1, words=400)
    corpus = load_corpus(write_jsonl(3 * [text]), seq_len=1, validation_fraction=0.25)
    (train,), (held_out,) = set(documents_of(corpus._train)), set(documents_of(corpus.validation()))
    assert train + held_out == text


def test_a_tokenizer_without_its_vocabulary_is_refused(tmp_path, corpus_file):
    (tmp_path / "tokenizer_config.json").write_text('{"tokenizer_class": "GPT2Tokenizer"}')
    with pytest.raises(ValueError, match=r"only special tokens; is its tokenizer\.json missing"):
        load_corpus(corpus_file, seq_len=16, tokenizer=tmp_path)


@pytest.mark.parametrize(
    ("name", "content"),
    [("tokenizer.json", '{"a":'), ("tokenizer.json", "{}"), ("tokenizer_config.json", "{")],
)
def test_a_damaged_file_of_a_tokenizer_is_named(tmp_path, corpus_file, name, content):
    load_corpus(corpus_file, seq_len=16).save_tokenizer(tmp_path / "own")
    (tmp_path / "own" / name).write_text(content)
    with pytest.raises(ValueError, match=f"cannot read .*own/{name}"):
        load_corpus(corpus_file, seq_len=16, tokenizer=tmp_path / "own")


def test_validation_rows_are_spread_and_fixed(corpus_file):
    corpus = load_corpus(corpus_file, seq_len=16)
    everything = corpus.validation()
    assert everything.dtype == torch.int64
    assert torch.equal(corpus.validation(2), everything[[0, len(everything) // 2]])
    assert torch.equal(corpus.validation(10**9), everything)


@given(
    text=st.text("ab< \n", max_size=200),
    cuts=st.lists(st.integers(0, 200), max_size=5),
    markers=st.booleans(),
)
def test_pieces_do_not_depend_on_how_the_text_was_read(text, cuts, markers):
    edges = [0, *sorted(cuts), 200]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(pieces, "PIECE_CHARS", 16)
        patch.setattr(pieces, "_CUT_RANGE", 8)
        whole = list(pieces.cut([text], markers))
        assert list(pieces.cut(map(text.__getitem__, map(slice, edges, edges[1:])), markers)) == whole
    assert "".join(piece.text for piece in whole) == (text.strip("\n") if text.strip() else "")
    assert all(len(piece.text) <= 16 for piece in whole)


@pytest.mark.parametrize("special_tokens", ["tokens", "text"])
@pytest.mark.parametrize("tokenizer", ["bytes", "bpe:400"])
def test_a_saved_tokenizer_encodes_as_training_did(tmp_path, write_jsonl, tokenizer, special_tokens):
    from transformers import AutoTokenizer

    documents = [*DOCUMENTS, "says <|endoftext|> aloud 🐋", *prose(1, words=12_000)]  # the last is cut up
    path = write_jsonl(documents)
    options = {"seq_len": 1, "validation_fraction": 0, "special_tokens": special_tokens}
    corpus = load_corpus(path, tokenizer=tokenizer, **options)
    corpus.save_tokenizer(tmp_path / "saved")
    loaded = AutoTokenizer.from_pretrained(tmp_path / "saved")
    encoded = loaded(documents).input_ids
    assert unpack(corpus._train) == [token for ids in encoded for token in (*ids, loaded.eos_token_id)]
    assert (loaded.eos_token_id in encoded[-2]) == (special_tokens == "tokens")
    assert loaded.batch_decode(encoded) == documents
    assert len(loaded) == corpus.vocab_size == (257 if tokenizer == "bytes" else 400)
    again = load_corpus(path, tokenizer=tmp_path / "saved", **options)
    assert unpack(again._train) == unpack(corpus._train)


def test_a_tokenizer_is_not_trained_on_held_out_text(write_jsonl):
    held_out = write_jsonl(["zzzz " * 500], "held.jsonl")
    corpus = load_corpus(write_jsonl(prose(20)), seq_len=1, tokenizer="bpe:300", validation_path=held_out)
    assert not any("zz" in token for token in corpus.tokenizer.get_vocab())


def from_hub(name):
    from transformers import AutoTokenizer

    try:
        return AutoTokenizer.from_pretrained(name)
    except OSError:
        pytest.skip(f"{name} is not available")


def ids_of(path, **options):
    return unpack(load_corpus(path, seq_len=1, validation_fraction=0, **options)._train)


@pytest.mark.parametrize("end", ["", "\n<|endoftext|>\n"])
@pytest.mark.parametrize("tokenizer", ["bytes", "bpe:300", pytest.param(SMOLLM, marks=pytest.mark.hub)])
def test_stories_parted_by_the_marker_each_end_once(tmp_path, tokenizer, end):
    if tokenizer == SMOLLM:
        from_hub(tokenizer)
    path = tmp_path / "stories.txt"
    path.write_text("\n<|endoftext|>\n".join(prose(5)) + end)
    for special_tokens, ends in (("tokens", 5), ("text", 1)):
        options = {"tokenizer": tokenizer, "special_tokens": special_tokens, "validation_fraction": 0}
        corpus = load_corpus(path, seq_len=1, **options)
        assert unpack(corpus._train).count(corpus.eos_token_id) == ends


@pytest.mark.parametrize("stories", [["鯨" * 3] * 5000, ["ab"] * 7], ids=["pieces", "held-out end"])
def test_no_cut_parts_a_marker(tmp_path, stories):
    (tmp_path / "a.txt").write_text("a" + "<|endoftext|>".join(stories), encoding="utf-8")
    corpus = load_corpus(tmp_path / "a.txt", seq_len=1)
    assert ord("|") not in unpack(corpus._train) + unpack(corpus.validation())


def test_a_start_token_that_the_text_spells_is_not_doubled(tmp_path, write_jsonl):
    from tokenizers import Tokenizer, models, pre_tokenizers, processors
    from transformers import PreTrainedTokenizerFast

    backend = Tokenizer(models.WordLevel({"<s>": 0, "</s>": 1, "a": 2, "b": 3, "?": 4}, unk_token="?"))
    backend.pre_tokenizer = pre_tokenizers.Whitespace()
    backend.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    saved = PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>", eos_token="</s>")
    saved.save_pretrained(tmp_path / "saved")
    path = write_jsonl(["a", "<s>b</s>", "a"])
    assert ids_of(path, tokenizer=tmp_path / "saved") == [2, 1, 0, 3, 1, 0, 2, 1, 0]


@pytest.mark.hub
def test_a_rendered_chat_gives_the_tokenizers_own_ids(write_jsonl):
    loaded = from_hub(f"{SMOLLM}-Instruct")
    chat = [{"role": "user", "content": "Who are you?"}, {"role": "assistant", "content": "Ishmael."}]
    text = loaded.apply_chat_template(chat, tokenize=False)
    ids = ids_of(write_jsonl([text]), tokenizer=f"{SMOLLM}-Instruct")
    assert ids == loaded.encode(text.rstrip("\n")) and ids.count(loaded.bos_token_id) == 3


@pytest.mark.hub
def test_special_tokens_as_text_are_what_transformers_makes_of_them(write_jsonl):
    loaded, text = from_hub("google-t5/t5-small"), "a <s>old</s> b <extra_id_0> c"
    ids = ids_of(write_jsonl([text]), tokenizer="google-t5/t5-small", special_tokens="text")
    assert ids == loaded.encode(text, split_special_tokens=True)


@pytest.mark.hub
@pytest.mark.parametrize("name", [SMOLLM, "google-t5/t5-small"])
def test_a_hub_tokenizer(write_jsonl, name):
    loaded = from_hub(name)
    documents = [*DOCUMENTS, *prose(1, words=12_000)]
    corpus = load_corpus(write_jsonl(documents), seq_len=1, tokenizer=name, validation_fraction=0)
    encoded = loaded(documents, add_special_tokens=False).input_ids
    assert unpack(corpus._train) == [token for ids in encoded for token in (*ids, loaded.eos_token_id)]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"seq_len": 0}, "seq_len must be positive"),
        ({"seq_len": 10**6}, "too short: its train split has"),
        ({"seq_len": 20_000}, "its validation split has .* validation_fraction"),
        ({"validation_fraction": 1}, "validation_fraction must be"),
        ({"tokenizer": "bpe:100"}, "SIZE from 257"),
        ({"tokenizer": "bpe"}, "expected bpe:SIZE"),
        ({"tokenizer": "/no/such/folder"}, "is not bytes, bpe:SIZE, or a folder"),
        ({"special_tokens": "yes"}, "special_tokens must be"),
        ({"encoding": "klingon"}, "encoding must name a codec"),
        ({"columns": "a,b"}, "columns must be a list"),
        ({"sample_by": "word"}, "sample_by must be"),
    ],
)
def test_bad_settings(corpus_file, options, message):
    with pytest.raises(ValueError, match=message):
        load_corpus(corpus_file, **{"seq_len": 16, **options})
