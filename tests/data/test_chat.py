import csv
import json
import math

import datasets
import pyarrow as pa
import pytest
from pyarrow import parquet
from transformers import AutoTokenizer

from galore_fp8.data import load_corpus
from tests.data.chats import (
    CALL,
    CALLS,
    TEMPLATES,
    WITH_TOOLS,
    by_markers,
    documents,
    exchange,
    make_tokenizer,
    marked,
    plain,
    small_talk,
    turns,
    write_records,
)

TOOLS = [{"type": "function", "function": {"name": "weather"}}]
SIMPLE = exchange("the sea\n\nship", "a whale")


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tokenizer")
    make_tokenizer(folder, plain("chatml"))
    return AutoTokenizer.from_pretrained(folder)


@pytest.fixture
def read(tmp_path, tokenizer):
    def read(records, template=None, **options):
        if template:
            (tmp_path / "t.jinja").write_text(template)
            options["chat_template"] = tmp_path / "t.jinja"
        path = write_records(tmp_path / "chats.jsonl", records) if isinstance(records, list) else records
        defaults = {"seq_len": 1024, "tokenizer": tokenizer.name_or_path, "validation_fraction": 0}
        return documents(load_corpus(path, **defaults | options)._train)

    return read


@pytest.mark.parametrize("form", [plain, marked])
@pytest.mark.parametrize("style", TEMPLATES)
def test_ids_are_the_templates_and_only_assistant_turns_count(read, tokenizer, style, form):
    conversations = [
        WITH_TOOLS,
        SIMPLE,
        [*exchange("same", "same"), *exchange("same", " same ")],
        WITH_TOOLS[:5],
    ]
    expected = [by_markers(tokenizer, messages, marked(style), TOOLS) for messages in conversations]
    for messages, (ids, _) in zip(conversations, expected, strict=True):
        assert ids == tokenizer.apply_chat_template(messages, TOOLS, chat_template=plain(style))["input_ids"]
    assert read([{"messages": each, "tools": TOOLS} for each in conversations], form(style)) == sorted(
        expected
    )


def test_the_end_of_turn_counts_though_it_pads_and_a_default_system_turn_does_not(read, tokenizer):
    closed_early = marked("chatml").replace(
        "<|im_end|>\n{% endgeneration %}", "{% endgeneration %}<|im_end|>\n"
    )
    for template, counted in ((None, "a whale<|im_end|>\n"), (closed_early, "a whale<|im_end|>")):
        ((ids, labels),) = read([{"messages": SIMPLE}], template)
        assert tokenizer.pad_token == "<|im_end|>" and "Be kind." in tokenizer.decode(ids)
        assert counted_text(tokenizer, labels) == counted


def test_a_template_that_adds_the_start_token_gives_one(read, tokenizer):
    ((ids, _),) = read([{"messages": SIMPLE}], plain("llama3"))
    assert ids.count(tokenizer.bos_token_id) == 1 and tokenizer.encode("a")[0] == ids[0]


def test_train_on_all_counts_every_token_but_the_first(read):
    ((ids, labels),) = read([{"messages": SIMPLE}], train_on="all")
    assert labels == [-100, *ids[1:]]


SHAREGPT = [
    ("system", "Be brief."),
    ("human", "Oslo?"),
    ("function_call", json.dumps(CALL)),
    ("observation", "rain"),
    ("gpt", "It rains. 雨"),
]
PARTS = [{"type": "text", "text": "a "}, {"type": "text", "text": "whale"}]
FORMS = {
    "parts": ({"messages": [SIMPLE[0], {"role": "assistant", "content": PARTS, "tool_calls": None}]}, SIMPLE),
    "sharegpt": (
        {"conversations": [{"from": a, "value": b} for a, b in SHAREGPT]},
        [WITH_TOOLS[0], *WITH_TOOLS[3:7]],
    ),
    "null content": ({"messages": [WITH_TOOLS[3], WITH_TOOLS[4] | {"content": None}]}, WITH_TOOLS[3:5]),
    "alpaca": ({"instruction": "the sea", "input": "ship", "output": "a whale"}, SIMPLE),
    "empty input": ({"Instruction": "the sea", "Input": "", "Output": 4}, exchange("the sea", "4")),
    "no input": (
        {"instruction": "a", "output": "b", "system": "c"},
        [*turns(("system", "c")), *exchange("a", "b")],
    ),
    "history": (
        {"instruction": "a", "output": "b", "history": [["c", "d"]]},
        exchange("c", "d") + exchange("a", "b"),
    ),
    "completion": ({"prompt": "the sea\n\nship", "completion": "a whale"}, SIMPLE),
    "null instruction": ({"instruction": None, "prompt": "a", "completion": "b"}, exchange("a", "b")),
    "lists": ({"prompt": SIMPLE[:1], "completion": SIMPLE[1:]}, SIMPLE),
    "as text": ({"id": "a", "messages": json.dumps(SIMPLE)}, SIMPLE),
    "calls as text": (
        {
            "messages": [
                WITH_TOOLS[3],
                WITH_TOOLS[4] | {"tool_calls": json.dumps(WITH_TOOLS[4]["tool_calls"])},
            ]
        },
        WITH_TOOLS[3:5],
    ),
    "nan calls": ({"messages": [SIMPLE[0], SIMPLE[1] | {"tool_calls": math.nan}]}, SIMPLE),
    "nan fields": (
        {"instruction": "a", "output": "b"}
        | dict.fromkeys(["history", "tools", "chat_template_kwargs"], math.nan),
        exchange("a", "b"),
    ),
    "beside text": ({"text": "other words", "messages": SIMPLE}, SIMPLE),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_ids_of_the_equal_messages(read, tokenizer, form):
    record, messages = FORMS[form]
    assert read([record]) == [by_markers(tokenizer, messages, marked("chatml"))]


@pytest.mark.parametrize("form", [plain, marked])
def test_answers_within_a_prompt_do_not_count(read, tokenizer, form):
    ((_, labels),) = read(
        [{"prompt": [*exchange("a", "b"), SIMPLE[0]], "completion": SIMPLE[1:]}], form("chatml")
    )
    assert counted_text(tokenizer, labels) == "a whale<|im_end|>\n"


def test_files_of_every_format_give_the_same(read, tmp_path):
    other = [WITH_TOOLS[3], WITH_TOOLS[4] | {"tool_calls": [{"function": {"arguments": {"day": 1}}}]}]
    records = [{"messages": WITH_TOOLS[3:5]}, {"messages": other}]
    parquet.write_table(pa.Table.from_pylist(records), tmp_path / "a.parquet")
    (tmp_path / "a.json").write_text(json.dumps({"conversations": records}, indent=1))
    assert read(tmp_path / "a.parquet") == read(tmp_path / "a.json") == read(records)
    with (tmp_path / "a.csv").open("w") as file:
        csv.writer(file, delimiter=";").writerows([["prompt", "completion"], ["the sea\n\nship", "a whale"]])
    assert read(tmp_path / "a.csv") == read([{"messages": SIMPLE}])


@pytest.mark.parametrize("form", ["alpaca", "completion", "lists", "beside text"])
@pytest.mark.parametrize("column", [list, lambda cells: dict(enumerate(cells))], ids=["lists", "pandas"])
def test_json_by_columns_is_a_conversation_a_row(read, tmp_path, form, column):
    record = FORMS[form][0]
    (tmp_path / "a.json").write_text(json.dumps({name: column([cell] * 3) for name, cell in record.items()}))
    assert read(tmp_path / "a.json") == read([record] * 3)


@pytest.mark.parametrize("spell", [json.dumps, repr])
@pytest.mark.parametrize(
    ("record", "column"),
    [
        ({"messages": WITH_TOOLS}, None),
        ({"prompt": WITH_TOOLS[:2], "completion": WITH_TOOLS[2:3]}, None),
        ({"chat": WITH_TOOLS}, "chat"),
        ({"prompt": SIMPLE[:1], "chosen": SIMPLE[1:], "rejected": SIMPLE[1:]}, "chosen"),
    ],
)
def test_turns_in_a_tables_cells_are_not_taken_for_text(read, tmp_path, spell, record, column):
    with (tmp_path / "a.csv").open("w", encoding="utf-8") as file:
        csv.writer(file).writerows([record, map(spell, record.values())])
    assert read(tmp_path / "a.csv", text_column=column) == read([record], text_column=column)


def test_bytes_are_no_content(read, tmp_path):
    parquet.write_table(pa.table({"prompt": [b"a"], "completion": [b"b"]}), tmp_path / "a.parquet")
    with pytest.raises(ValueError, match="content that is not text"):
        read(tmp_path / "a.parquet")


def test_a_table_that_datasets_wrote_gives_the_same(read, tmp_path):
    records = [{"messages": SIMPLE}, {"messages": exchange("{'a': 1} {'b': 2}", 'it\'s "}\n {" \\')}]
    datasets.Dataset.from_list(records).to_csv(tmp_path / "a.csv")
    assert read(tmp_path / "a.csv") == read(records)


def counted_text(tokenizer, labels):
    return tokenizer.decode([label for label in labels if label != -100])


def calling(arguments, **more):
    call = {"type": "function", "function": CALL | {"arguments": arguments}, **more}
    return [WITH_TOOLS[3], WITH_TOOLS[4] | {"tool_calls": [call]}]


@pytest.mark.parametrize("name", ["qwen2_5", "llama3_1", "qwen3", "qwen3_coder", "mistral_7b_v0_3"])
def test_arguments_in_json_text_are_not_quoted_again(read, tmp_path, name):
    utils = pytest.importorskip("trl.chat_template_utils")
    tokenizer = make_tokenizer(tmp_path / "trl", getattr(utils, f"{name}_chat_template"))
    as_text, as_object = (calling(each, id="abcdefghi") for each in ('{"city": "Oslo"}', CALL["arguments"]))
    ((ids, labels),) = read([{"messages": as_text}], tokenizer=tmp_path / "trl")
    assert ids == tokenizer.apply_chat_template(as_object)["input_ids"]
    assert "Oslo" in counted_text(tokenizer, labels) and "\\" not in counted_text(tokenizer, labels)


def test_a_template_that_only_mentions_calls_teaches_no_empty_answer(read, tokenizer, caplog):
    template = plain("chatml").replace(CALLS, "{% if m.content is none %}" + CALLS + "{% endif %}")
    ((_, labels),) = read([{"messages": WITH_TOOLS[3:7]}], template)
    assert counted_text(tokenizer, labels) == "It rains. 雨<|im_end|>\n"
    assert "tool calls, which this chat template does not write" in caplog.text


def test_arguments_stay_text_for_a_template_that_takes_text(read, tokenizer):
    template = plain("chatml").replace(
        "call.function | tojson", "call.function.name + call.function.arguments"
    )
    ((_, labels),) = read([{"messages": calling('{"city":"Oslo"}')}], template)
    assert counted_text(tokenizer, labels) == '<call>weather{"city":"Oslo"}</call><|im_end|>\n'


@pytest.mark.parametrize("name", ["mistral_7b_v0_3", "mistral_nemo"])
def test_sharegpts_calls_get_the_ids_that_a_template_demands(read, tmp_path, name):
    utils = pytest.importorskip("trl.chat_template_utils")
    tokenizer = make_tokenizer(tmp_path / "trl", getattr(utils, f"{name}_chat_template"))
    record = FORMS["sharegpt"][0] | {"tools": json.dumps([TOOLS[0]["function"]])}
    ((ids, _),) = read([record], tokenizer=tmp_path / "trl")
    reply, answer = WITH_TOOLS[5] | {"tool_call_id": "call00200"}, WITH_TOOLS[6]
    equal = [WITH_TOOLS[0], *calling(CALL["arguments"], id="call00200"), reply, answer]
    assert ids == tokenizer.apply_chat_template(equal, TOOLS)["input_ids"]


@pytest.mark.parametrize("form", [plain, marked])
@pytest.mark.parametrize("empty", [exchange("a", " "), WITH_TOOLS[3:5]], ids=["blank", "unwritten call"])
def test_an_empty_answer_is_not_learned(read, tokenizer, caplog, form, empty):
    records = [{"messages": [*empty, *SIMPLE]}, {"messages": empty}]
    ((_, labels),) = read(records, form("chatml").replace(CALLS, ""))
    assert counted_text(tokenizer, labels) == "a whale<|im_end|>\n"
    assert "kept 1 of 2 records with an empty answer" in caplog.text
    assert "left out 1 of 2 records with only empty answers" in caplog.text


@pytest.mark.parametrize(
    ("name", "record", "report"),
    [
        ("deepseek_r1_distill", {"messages": WITH_TOOLS[:3]}, "last answer this chat template shortens"),
        ("mistral_7b_v0_3", {"messages": WITH_TOOLS[:3]}, "system turn that this chat template drops"),
        ("qwen3", {"instruction": "a", "context": "the sea", "output": "b"}, "without their 'context'"),
        ("qwen3", {"prompt": "a", "input": "the sea", "completion": "b"}, "without their 'input'"),
        ("qwen3", {"prompt": "a: the sea", "input": "the sea", "completion": "b"}, None),
        ("qwen3", {"messages": WITH_TOOLS}, None),
    ],
)
def test_text_that_is_not_learned_from_is_reported(read, tmp_path, caplog, name, record, report):
    utils = pytest.importorskip("trl.chat_template_utils")
    make_tokenizer(tmp_path / "trl", getattr(utils, f"{name}_chat_template"))
    assert len(read([record], tokenizer=tmp_path / "trl")) == 1
    kept = [line for line in caplog.messages if "kept 1 of 1" in line]
    assert [report in line for line in kept] == [True] if report else not kept


def test_what_is_left_out_is_counted_with_its_first_line_in_every_run(read, caplog):
    bad = [turns(("user", "a")), turns(("user", "a"), ("robot", "b")), exchange("a", "b " * 999), None]
    for _ in range(2):
        caplog.clear()
        assert len(read([{"messages": messages} for messages in [SIMPLE, *bad, *bad]])) == 1
        reports = [line for line in caplog.messages if "left out 2 of" in line]
        causes = {
            "no assistant turn": 2,
            "unknown role 'robot'": 3,
            "longer than seq_len=1024": 4,
            "no prompt": 5,
        }
        for cause, line in causes.items():
            assert any(cause in report and f"chats.jsonl, line {line}" in report for report in reports)


@pytest.mark.parametrize(
    ("records", "options", "message"),
    [
        ([{"messages": turns(("user", "a"))}], {}, "nothing to train on.*no assistant turn.*line 1"),
        ([{"instruction": " ", "output": "a"}], {}, "nothing to train on.*no prompt"),
        ([{"instruction": "a", "output": "b", "history": 3}], {}, "a history that is not pairs"),
        ([{"messages": SIMPLE}], {"seq_len": 8}, "longer than seq_len=8.*line 1.*Nothing is left"),
        (
            [{"messages": repr(SIMPLE).replace("'a whale'", "array([])")}],
            {},
            "a conversation in text that is not JSON",
        ),
        ([{"messages": calling("{city")}], {}, "a call's arguments in text that is not JSON"),
        ([{"prompt": "What is one less one?", "response": "0"}], {}, "questions and their answers"),
        ([{"Instruction": "Add one to one.", "Answer": 2}], {}, "questions and their answers"),
        ([{"prompt": "a", "chosen": "b", "rejected": "c"}], {}, "preference data"),
        ([{"chosen": SIMPLE, "rejected": SIMPLE, "messages": SIMPLE}], {}, "preference data"),
        ([{"prompt": "a", "completion": "b", "label": False}], {}, "preference data"),
        ([{"messages": SIMPLE}, {"dialog": SIMPLE}], {}, "line 2: expected chats"),
        ([{"messages": SIMPLE}], {"tokenizer": "bytes"}, "no chat template; set data.chat_template"),
        ([{"messages": SIMPLE}], {"tokenizer": "bpe:300"}, "a tokenizer that exists"),
        ([{"messages": SIMPLE}], {"streaming": True}, "unset streaming"),
        ([{"messages": SIMPLE}], {"special_tokens": "text"}, "special_tokens=tokens"),
        ([{"messages": SIMPLE}], {"chat_template": "missing.jinja"}, "no Jinja file"),
        ([{"messages": SIMPLE}], {"template": "{% for m in messages %}"}, "cannot write even one"),
    ],
)
def test_refusals(read, records, options, message):
    with pytest.raises(ValueError, match=message):
        read(records, **options)


def test_a_named_column_is_read_after_its_prompt(read):
    record = {"prompt": SIMPLE[:1], "chosen": SIMPLE[1:], "rejected": SIMPLE[1:]}
    assert read([record], text_column="chosen") == read([{"messages": SIMPLE}])


def test_a_text_column_beside_chats_is_read_where_there_is_no_template(tmp_path):
    path = write_records(tmp_path / "a.jsonl", [{"text": "abc", "messages": SIMPLE}])
    assert load_corpus(path, seq_len=3, validation_fraction=0)._train.tolist() == [[*b"abc", 256]]


def test_a_template_is_taken_from_another_tokenizer_and_saved(tmp_path, tokenizer):
    path = write_records(tmp_path / "a.jsonl", small_talk(3))
    load_corpus(path, seq_len=512, chat_template=tokenizer.name_or_path).save_tokenizer(tmp_path / "saved")
    assert AutoTokenizer.from_pretrained(tmp_path / "saved").chat_template == plain("chatml")


@pytest.mark.parametrize("name", ["mistral_7b_v0_3", "mistral_nemo"])
def test_the_question_before_a_tool_call_does_not_count(read, tmp_path, name):
    utils = pytest.importorskip("trl.chat_template_utils")
    tokenizer = make_tokenizer(tmp_path / "trl", getattr(utils, f"{name}_chat_template"))
    system, question, call, reply, answer = WITH_TOOLS[0], *WITH_TOOLS[3:7]
    call = call | {"tool_calls": [{"id": "abcdefghi", "type": "function", "function": CALL}]}
    messages = [system, question, call, reply | {"tool_call_id": "abcdefghi"}, answer]
    expected = by_markers(tokenizer, messages, utils.get_training_chat_template(tokenizer))
    assert read([{"messages": messages}], tokenizer=tmp_path / "trl") == [expected]


@pytest.mark.parametrize("name", ["smollm2", "qwen2_5", "llama3", "llama3_1", "mistral", "qwen3"])
def test_ids_and_masks_are_those_of_trl(read, tmp_path, name):
    utils = pytest.importorskip("trl.chat_template_utils")
    tokenizer = make_tokenizer(tmp_path / "trl", getattr(utils, f"{name}_chat_template"))
    # TRL's copy of Qwen3's template keeps the thinking of earlier turns, and so has other ids.
    earlier = [] if name == "qwen3" else exchange("the ship", "white")
    conversations = [SIMPLE, [WITH_TOOLS[0], *earlier, *SIMPLE]]
    if name in ("qwen2_5", "llama3_1"):
        conversations.append(WITH_TOOLS)
    expected = [
        by_markers(tokenizer, each, utils.get_training_chat_template(tokenizer)) for each in conversations
    ]
    assert read([{"messages": each} for each in conversations], tokenizer=tmp_path / "trl") == sorted(
        expected
    )
