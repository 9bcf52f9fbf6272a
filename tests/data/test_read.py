"""The same documents give the same tokens in every form, and a file that is unclear says where and why."""

import bz2
import csv
import gzip
import io
import json
import lzma
import re

import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pyarrow import ipc, parquet

from galore_fp8.data import files, load_corpus
from tests.data.documents import DOCUMENTS, prose, read


def jsonl(documents=DOCUMENTS, column="text", ascii=False):
    records = ({"id": index, column: text} for index, text in enumerate(documents))
    return "".join(json.dumps(record, ensure_ascii=ascii) + "\n" for record in records)


def table(documents=DOCUMENTS, column="text", delimiter=",", **options):
    out = io.StringIO()
    writer = csv.writer(out, delimiter=delimiter, lineterminator="\n", **options)
    writer.writerows([("id", column), *enumerate(documents)])
    return out.getvalue()


def arrow(open_writer, column="text", kind=None):
    texts = pa.array([*DOCUMENTS, None, ""], kind)
    data, sink = pa.table({"id": range(len(texts)), column: texts}), io.BytesIO()
    with open_writer(sink, data.schema) as writer:
        writer.write_table(data)
    return sink.getvalue()


def write(folder, name, content):
    (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return folder / name


RECORDS = [{"text": text} for text in DOCUMENTS]
GAPS = [None, DOCUMENTS[0], "", "  ", *DOCUMENTS[1:]]
FORMS = {
    "lines.jsonl": jsonl(),
    "escaped.jsonl": jsonl(ascii=True),
    "UPPER.JSONL": jsonl(),
    "lines.json": jsonl(),
    "no_suffix": jsonl(),
    "array.json": json.dumps(RECORDS, indent=2),
    "array.jsonl": json.dumps(RECORDS),
    "strings.json": json.dumps(DOCUMENTS),
    "wrapped.json": json.dumps({"version": 1, "data": RECORDS}),
    "wrapped_strings.json": json.dumps({"version": "v2.0", "data": DOCUMENTS}),
    "columns.json": json.dumps({"text": DOCUMENTS}),
    "pandas.json": json.dumps({"text": dict(enumerate(DOCUMENTS))}),
    "capital.jsonl": jsonl(column="Text"),
    "only_string.jsonl": jsonl(column="body"),
    "gaps.jsonl": "\n" + jsonl(GAPS).replace("\n", "\n\n"),
    "unended.jsonl": jsonl().rstrip(),
    "crlf_inside.jsonl": jsonl([text.replace("\n", "\r\n") for text in DOCUMENTS]),
    "comma.csv": table(),
    "quoted.csv": table(quoting=csv.QUOTE_ALL),
    "tab.tsv": table(delimiter="\t"),
    "tab.csv": table(delimiter="\t"),
    "semicolon.csv": table(delimiter=";"),
    "excel_hint.csv": "sep=;\n" + table(delimiter=";"),
    "capital.csv": table(column=" Text "),
    "only_string.csv": table(column="body", delimiter=";"),
    "spaced.csv": "id, text\n" + re.sub(r"(?m)^(\d),", r"\1, ", table().partition("\n")[2]),
    "stray_word.csv": table(column="body").replace("\n1,", "\n#REF!,"),
    "title.csv": "Quotes, collected\n\n" + table(),
    "padded_title.csv": "Quotes;\n;\n" + table(column="body", delimiter=";"),
    "comments.csv": "# Exported: today, by Ann\n" + table(),
    "title_above_words.csv": "Quotes, collected\n\n" + re.sub(r"(?m)^(\d),", r"q\1,", table()),
    "pandas_index.csv": table(column="body").removeprefix("id"),
    "bars.csv": table(delimiter="|"),
    "left_out_null.jsonl": jsonl() + '{"id": 9}\n',
    "gaps.csv": table(GAPS) + "\n,\n",
    "table.parquet": arrow(parquet.ParquetWriter),
    "only_string.parquet": arrow(parquet.ParquetWriter, "body", pa.large_string()),
    "file.arrow": arrow(ipc.new_file),
    "stream.arrow": arrow(ipc.new_stream),
    "categories.arrow": arrow(ipc.new_stream, "body", pa.dictionary(pa.int8(), pa.string())),
}
SAVED_AS = {
    "bom": lambda text: text.encode("utf-8-sig"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "utf16": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "utf16_big_endian": lambda text: ("\ufeff" + text).encode("utf-16-be"),
    "utf32": lambda text: text.encode("utf-32"),
    "utf16_unmarked": lambda text: text.encode("utf-16-le"),
}
COMPRESSORS = {
    "gz": gzip.compress,
    "xz": lzma.compress,
    "bz2": bz2.compress,
    "zst": lambda data: pa.compress(data, "zstd", asbytes=True),
}


@pytest.mark.parametrize("name", FORMS)
def test_every_form_gives_the_same_documents(tmp_path, name):
    assert read(write(tmp_path, name, FORMS[name])) == DOCUMENTS


@pytest.mark.parametrize("saved_as", SAVED_AS)
@pytest.mark.parametrize("name", ["lines.jsonl", "comma.csv", "tab.tsv", "plain.txt"])
def test_encodings_and_line_ends(tmp_path, name, saved_as):
    expected = DOCUMENTS if name in FORMS else ["\n".join(DOCUMENTS)]
    content = SAVED_AS[saved_as](FORMS.get(name, expected[0] + "\n"))
    assert read(write(tmp_path, name, content)) == expected


@pytest.mark.parametrize("name", ["a.txt", "a.jsonl", "a.csv"])
@pytest.mark.parametrize(
    ("encoding", "text"),
    [
        ("cp1250", "Zażółć gęślą jaźń"),
        ("cp1254", "Dağ şoförü çabucak"),
        ("cp1252", "Café – €5"),
        ("gbk", "鲸鱼"),
    ],
)
def test_a_code_page_is_refused_until_it_is_named(tmp_path, name, encoding, text):
    content = {"a.txt": f"\n{text}", "a.jsonl": "\n" + jsonl([text]), "a.csv": table([text])}[name]
    path = write(tmp_path, name, content.encode(encoding))
    assert read(path, encoding=encoding) == [text]
    with pytest.raises(ValueError, match=rf"{name}, line 2: .*data\.encoding"):
        read(path)


@pytest.mark.parametrize("suffix", COMPRESSORS)
@pytest.mark.parametrize("name", ["lines.jsonl", "comma.csv", "table.parquet"])
def test_compression(tmp_path, name, suffix):
    content = write(tmp_path, name, FORMS[name]).read_bytes()
    assert read(write(tmp_path, f"{name}.{suffix}", COMPRESSORS[suffix](content))) == DOCUMENTS


@pytest.mark.parametrize("suffix", COMPRESSORS)
def test_concatenated_archives_are_read_to_the_end(tmp_path, suffix):
    content = COMPRESSORS[suffix](jsonl().encode("utf-8-sig"))
    assert read(write(tmp_path, f"a.jsonl.{suffix}", 2 * content)) == 2 * DOCUMENTS


@pytest.mark.parametrize("suffix", COMPRESSORS)
def test_a_truncated_archive_is_refused(tmp_path, suffix):
    content = COMPRESSORS[suffix]("\n".join(prose(50)).encode())
    with pytest.raises(ValueError, match=rf"a\.txt\.{suffix}: unreadable, truncated"):
        read(write(tmp_path, f"a.txt.{suffix}", content[:-40]))


@pytest.mark.parametrize(
    ("sample_by", "expected"),
    [("document", ["a\nb\n\n \nc"]), ("paragraph", ["a\nb", "c"]), ("line", ["a", "b", "c"])],
)
def test_what_counts_as_a_document_in_a_text_file(tmp_path, sample_by, expected):
    assert read(write(tmp_path, "a.txt", "\na\nb\n\n \nc\n\n"), sample_by=sample_by) == expected


def test_a_single_column_may_hold_bare_commas(tmp_path):
    assert read(write(tmp_path, "a.csv", "text\nOne, two\nthree; four\n")) == ["One, two", "three; four"]


@pytest.mark.parametrize(
    ("content", "documents"),
    [
        ("id,body\n1,a cat\n2,Text\n3,a dog\n", ["a cat", "Text", "a dog"]),
        ("Export,2024-01-01,by Ann\nid,text,type\n1,a cat,text\n", ["a cat"]),
        ("source,a book\nid,text\n1,a cat\n", ["a cat"]),
    ],
)
def test_a_cell_that_reads_text_is_the_header_only_below_a_title(tmp_path, content, documents):
    assert read(write(tmp_path, "a.csv", content)) == documents


def test_the_tags_of_a_single_record_are_not_its_text(tmp_path):
    path = write(
        tmp_path, "a.json", json.dumps({"body": "What a nice voyage!", "tags": ["a whale", "a ship"]})
    )
    assert read(path) == ["What a nice voyage!"]


@pytest.mark.parametrize("separator", ",;\t")
def test_a_table_with_no_header_is_read_once_its_columns_are_named(tmp_path, separator):
    path = write(tmp_path, "a.csv", "3,Title,Some text\n1,Other,More text\n".replace(",", separator))
    for wanted in (None, "3"):
        with pytest.raises(ValueError, match=r"a\.csv, line 1: found no header.*data\.columns"):
            read(path, text_column=wanted)
    assert read(path, columns=["label", "title", "text"]) == ["Some text", "More text"]
    with pytest.raises(ValueError, match="line 1: 3 fields under a header of 2"):
        read(path, columns=["text", "label"])
    assert read(path, columns=["1", "2", "3"], text_column="2") == ["Title", "Other"]


def test_one_column_of_another_name_may_be_a_header_or_a_document(tmp_path):
    path = write(tmp_path, "a.csv", "Hello\nOne, two\nthree\n")
    with pytest.raises(ValueError, match=r"line 1: .*data\.text_column.*data\.columns"):
        read(path)
    assert read(path, columns=["text"]) == ["Hello", "One, two", "three"]
    assert read(path, text_column="Hello") == ["One, two", "three"]


@pytest.mark.parametrize("streaming", [False, True])
def test_every_run_logs_the_records_that_it_skips(tmp_path, caplog, streaming):
    path = write(tmp_path, "a.jsonl", jsonl(GAPS))
    for _ in ("built", "cached"):
        caplog.clear()
        load_corpus(path, seq_len=1, validation_fraction=0, streaming=streaming)
        assert "a.jsonl: skipped 3 null or blank records" in caplog.text


@pytest.mark.parametrize(
    ("name", "content"),
    [("a.csv", "messages,bio\n3,a cat\n"), ("a.jsonl", '{"messages": 3, "bio": "a cat"}')],
)
def test_a_count_of_messages_is_no_chat(tmp_path, name, content):
    assert read(write(tmp_path, name, content)) == ["a cat"]


def test_tsv_has_no_quoting_where_its_quotes_are_not_csv_quotes(tmp_path):
    documents = ['"Ahoy," he said.', 'a 5" nail', '"Never closed', "the end"]
    content = "id\ttext\n" + "".join(f"{index}\t{text}\n" for index, text in enumerate(documents))
    assert read(write(tmp_path, "a.tsv", content)) == documents


def test_unclear_quotes_are_read_on_request_and_only_then(tmp_path):
    for rows, documents in [('1\t"a"\n2\t"b" c', ['"a"', '"b" c']), ('1\t"a\n2\tb"', ["a\n2\tb"])]:
        path = write(tmp_path, "a.tsv", f"id\ttext\n{rows}\n")
        assert read(path, strict=False) == documents
        with pytest.raises(ValueError, match=r"data\.strict=false"):
            read(path)


def test_prose_needs_no_spaces(tmp_path):
    assert read(write(tmp_path, "a.jsonl", jsonl(["鲸鱼来了", "你好"], "body"))) == ["鲸鱼来了", "你好"]


def test_nothing_is_said_of_skipping_where_nothing_is_skipped(tmp_path, caplog):
    with caplog.at_level("INFO", "galore_fp8"):
        for path in (write(tmp_path, "a.txt", "a cat"), "random:9"):
            load_corpus(path, seq_len=1, validation_fraction=0)
    assert "skipped" not in caplog.text


def test_text_column_chooses(tmp_path):
    path = write(tmp_path, "a.jsonl", '{"text": "no", "Body": "yes"}\n')
    assert read(path, text_column="body") == ["yes"]
    assert read(path) == ["no"]


def test_half_an_emoji_is_replaced(tmp_path):
    assert read(write(tmp_path, "a.jsonl", '{"text": "a\\ud83d"}\n')) == ["a\ufffd"]


FAULTS = {
    "two.jsonl": (
        '{"title": "a", "body": "b"}\n' * 2,
        r"line 1: .*\['title', 'body'\]; set data.text_column",
    ),
    "two.csv": ("title,body\nAn ode,to joy\n", r"line 1: .*\['title', 'body'\] .*set data.text_column"),
    "twice.csv": ("text,text\nAn ode,to joy\n", r"line 2: .*\['text.0', 'text.1'\]"),
    "kinds.csv": ("kind,body\nimage,a cat\ntext,words\ntext,more\n", r"line 1: .*\['kind', 'body'\]"),
    "kind.csv": ("kind,body\ntext,words\nimage,a cat\n", r"line 1: .*\['kind', 'body'\]"),
    "dialog.jsonl": ('{"id": "a1", "dialog": ["hi", "hello"]}\n' * 2, r"line 1: .*\['id', 'dialog'\]"),
    "titled.jsonl": ('{"title": "A chat", "turns": [{"say": "hi there"}]}\n' * 2, r"\['title', 'turns'\]"),
    "ids.csv": ("id,score\na1,3\na2,4\n", r"\['id', 'score'\]"),
    "renamed.jsonl": (jsonl(["a"] * 100) + jsonl(["b"] * 2700, "content"), "line 101: .*but no 'text'"),
    "renamed_late.jsonl": (jsonl(["a"] * 300) + jsonl(["b"], "content"), "line 301: .*but no 'text'"),
    "stray.tsv": ('id\ttext\n1\t"One\n2\ttwo\n3\tthree"\n', "line 2: a quote opens here"),
    "stray_first.tsv": ('text\tlabel\n"One\t1\ntwo\t0\nthree"\t1\n', "line 2: a quote opens here"),
    "stray_alone.tsv": ('text\n"One\ntwo\nthree"\n', "line 2: a quote opens here"),
    "stray_doubled.tsv": ('id\ttext\n1\t"a b\n2\tc "" d\n3\te f"\n', "line 2: a quote opens here"),
    "one_bad.tsv": ('id\ttext\n1\t"a ""b"""\n2\t"c" d\n', "line 3: .*data.strict=false"),
    "one_bad_below.tsv": ('text\tid\n"a\nb"\t1\n"c" d\t2\n', "line 4: .*data.strict=false"),
    "tokens.jsonl": ('{"title": "A short title", "tokens": [1, 2, 3]}\n' * 2, r"\['title', 'tokens'\]"),
    "files.jsonl": ('{"file": "résumé1.pdf", "n": 3}\n{"file": "my 报告.pdf"}\n', r"\['file', 'n'\]"),
    "names.jsonl": ('{"name": "Zoë", "n": 3}\n' * 2, r"\['name', 'n'\]"),
    "reviews.csv": ("Good film,positive\nBad,0\n", "line 1: found no header.*data.columns"),
    "titles.csv": ("Emma,good\n1984,bad\nMoby Dick,good\nBleak House,bad\n", "line 1: found no header"),
    "short.csv": ("id,text\n1,one\ntwo\n", "line 3: 1 fields under a header of 2"),
    "unclosed.jsonl": ('{"text": "a"}\n{"text": "b"\n{"text": "c"}\n', "line 2: invalid JSON"),
    "chat.jsonl": (
        '{"id": "c1", "messages": [{"content": "hi"}]}\n' * 2,
        r"\['id', 'messages'\].*plain text",
    ),
    "speech.csv": ('text\n"Ahoy," he said\n', "line 2: .*end of line expected after"),
    "numbers.parquet": (arrow(parquet.ParquetWriter, "blob", pa.binary()), r"\['id', 'blob'\]"),
    "broken.jsonl": ('{"text": "a"}\n\n{"text": b}\n', "line 3: invalid JSON"),
    "cut.jsonl": ('{"text": "a"}\n{"text": "b', "line 2: invalid JSON: Unterminated"),
    "cut.json": ('[{"text": "a"},\n{"text": "b"}', "line 2: .*ends inside an array"),
    "deep.json": ('{"text":' + "[" * 100_000, "line 1: .*too deeply"),
    "list.jsonl": ('{"text": "a"}\n{"text": ["b"]}\n', "line 2: expected a string"),
    "wide.csv": ("id,text\n1,fine\n2,one, two\n", "line 3: 3 fields under a header of 2"),
    "quote.csv": ('id,text\n1,fine\n2,"never closed\n3,x\n', "line 3: a quoted field is malformed"),
    "headless.csv": ("1,a sentence of more than three words\n2,and a second one like it\n", "no header"),
    "mixed.txt": ("é is UTF-8\né too\n".encode() + b"but \xe9 is not\n", "line 3: byte 0xe9"),
    "far.txt": ("é\n".encode() * 50_000 + b"\xe9\n", "line 50001: byte 0xe9"),
    "cyrillic.txt": ("ok\nжизнь".encode("cp1251"), "line 2: .*save it as UTF-8"),
    "unmarked.txt": ("жизнь и судьба".encode("utf-16-le"), "not utf-8 text.*data.encoding"),
    "cut.parquet": (FORMS["table.parquet"][:-20], "not a whole Parquet"),
    "empty.txt": ("", "holds no text"),
    "empty.jsonl": ('{"text": null}\n', "holds no text"),
    "empty.csv": ("id,text\n", "holds no text"),
}


@pytest.mark.parametrize("name", FAULTS)
def test_a_fault_names_the_file_and_the_cause(tmp_path, name):
    content, message = FAULTS[name]
    with pytest.raises(ValueError, match=f"{name}.*{message}"):
        read(write(tmp_path, name, content))


@pytest.mark.parametrize("name", ["a.jsonl", "a.csv"])
def test_a_huge_record_is_refused_at_the_stated_limit(tmp_path, monkeypatch, name):
    monkeypatch.setattr(files, "PART_CHARS", 64)
    monkeypatch.setattr(files, "MAX_RECORD_CHARS", 1000)
    huge = "word " * 1000 + "end"
    with pytest.raises(ValueError, match=r"line 2: one record is over the limit of 1,000"):
        read(write(tmp_path, name, jsonl(["a", huge]) if name == "a.jsonl" else table([huge])))
    assert read(write(tmp_path, "a.txt", huge)) == [huge]


TEXTS = st.text(st.sampled_from('ab ,;|\t"\\\n{}[]é€🐋\u2028\x0c'), max_size=30).map(lambda text: f"x{text}y")


@given(documents=st.lists(TEXTS, min_size=1, max_size=8), chunk=st.integers(4, 40))
def test_any_text_survives_wherever_the_reads_fall(tmp_path_factory, documents, chunk):
    folder = tmp_path_factory.mktemp("texts")
    forms = {
        "a.jsonl": jsonl(documents, ascii=True),
        "a.json": json.dumps(documents, ensure_ascii=False, indent=1),
        "a.csv": table(documents).replace("\n", "\r\n").encode("utf-16"),
        "a.tsv": table(documents, delimiter="\t"),
    }
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(files, "PART_CHARS", chunk)
        for name, content in forms.items():
            assert read(write(folder, name, content)) == documents, name
