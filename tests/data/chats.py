"""Chat templates in the styles of today's models, a tokenizer for them, and conversations."""

import json
import random

import numpy as np
import tokenizers
from transformers import PreTrainedTokenizerFast

from galore_fp8.data.loader import spell_out

# « and » stand where generation markers would.
CALLS = "{% for call in m.tool_calls or [] %}<call>{{ call.function | tojson }}</call>{% endfor %}"
TOOLS = "{% if tools %}Tools: {{ tools | tojson }}{% endif %}"
TEMPLATES = {
    "chatml": (
        "{% if messages[0].role != 'system' %}<|im_start|>system\nBe kind.<|im_end|>\n{% endif %}" + TOOLS
        + "{% for m in messages %}<|im_start|>{{ m.role }}{{ '\\n' }}{% if m.role == 'assistant' %}"
        "«{{ m.content }}" + CALLS + "<|im_end|>\n»{% else %}{{ m.content }}<|im_end|>\n{% endif %}"
        "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
    ),
    "llama3": (
        "{{ bos_token }}" + TOOLS + "{% for m in messages %}<|head|>{{ m.role }}<|/head|>{{ '\\n\\n' }}"
        "{% if m.role == 'assistant' %}«{{ m.content | trim }}" + CALLS + "<|eot|>»"
        "{% else %}{{ m.content | trim }}<|eot|>{% endif %}{% endfor %}"
        "{% if add_generation_prompt %}<|head|>assistant<|/head|>\n\n{% endif %}"
    ),
    # The last turn ends otherwise than the earlier ones.
    "olmo": (
        "{% for m in messages %}<|im_start|>{{ m.role }}{{ '\\n' }}{% if m.role == 'assistant' %}"
        "«{{ m.content }}" + CALLS + "{{ eos_token if loop.last else '<|im_end|>\\n' }}»"
        "{% else %}{{ m.content }}<|im_end|>\n{% endif %}{% endfor %}"
        "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
    ),
    # The system's words and the tools move to the last question, and a tool's reply needs its call.
    "mistral": (
        "{% set last = messages | selectattr('role', 'eq', 'user') | list | last %}{{ bos_token }}"
        "{% for m in messages %}{% if m.role == 'user' %}[INST] {% if m is sameas last %}" + TOOLS
        + "{% if messages[0].role == 'system' %}{{ messages[0].content }}\n\n{% endif %}{% endif %}"
        "{{ m.content }}[/INST]{% elif m.role == 'tool' %}"
        "{% if not messages[loop.index0 - 1].tool_calls %}{{ raise_exception('no call') }}{% endif %}"
        "[RESULT]{{ m.content }}[/RESULT]{% elif m.role == 'assistant' %}"
        "«{{ ' ' + m.content }}" + CALLS + "{{ eos_token }}»{% endif %}{% endfor %}"
    ),
    # Thinking is dropped from all but the last turn, which gets an empty block if it has none.
    "qwen3": (
        TOOLS + "{% for m in messages %}<|im_start|>{{ m.role }}{{ '\\n' }}{% if m.role == 'assistant' %}"
        "{% set parts = m.content.split('</think>') %}«{% if loop.last %}<think>\n"
        "{{ parts[0].removeprefix('<think>') if parts[1:] else '' }}\n</think>\n\n{% endif %}{{ parts[-1] }}"
        + CALLS + "<|im_end|>\n»{% else %}{{ m.content }}<|im_end|>\n{% endif %}{% endfor %}"
        "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
    ),
}  # fmt: skip
SPECIAL = [
    "<s>",
    "</s>",
    "<|im_start|>",
    "<|im_end|>",
    "<|head|>",
    "<|/head|>",
    "<|eot|>",
    "[INST]",
    "[/INST]",
]
WORDS = ["whale", "ship", "sea", "the", "white", "harpoon", "assistant", "user"]
CALL = {"name": "weather", "arguments": {"city": "Oslo"}}


def plain(style):
    return TEMPLATES[style].replace("«", "").replace("»", "")


def marked(style):
    return TEMPLATES[style].replace("«", "{% generation %}").replace("»", "{% endgeneration %}")


def turns(*pairs):
    return [{"role": role, "content": content} for role, content in pairs]


def exchange(question, answer):
    return turns(("user", question), ("assistant", answer))


WITH_TOOLS = [
    *turns(("system", "Be brief."), ("user", "the sea"), ("assistant", "<think>ship</think>the sea")),
    *turns(("user", "Oslo?")),
    {"role": "assistant", "content": "", "tool_calls": [{"type": "function", "function": CALL}]},
    *turns(("tool", "rain"), ("assistant", "It rains. 雨"), ("user", "assistant\nthe sea")),
    *turns(("assistant", "<think>white</think>the sea")),
]


def make_tokenizer(folder, template=None):
    """It adds a start token to plain text, and pads with the token that ends a turn."""
    backend = tokenizers.ByteLevelBPETokenizer()
    backend.train_from_iterator(
        [" ".join(WORDS * 2), *WORDS] * 2, 320, special_tokens=SPECIAL, show_progress=False
    )
    backend.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    names = {"bos_token": "<s>", "eos_token": "</s>", "pad_token": "<|im_end|>", "chat_template": template}
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend._tokenizer, **names)
    tokenizer.save_pretrained(folder)
    return tokenizer


def small_talk(count, longest=12, seed=0):
    rng = random.Random(seed)

    def words():
        return " ".join(rng.choices(WORDS, k=rng.randint(1, longest)))

    return [{"messages": exchange(f"{index} {words()}", words())} for index in range(count)]


def write_records(file, records):
    file.write_text("".join(json.dumps(record) + "\n" for record in records))
    return file


def documents(rows):
    """The ids and labels of each document in sequences of any corpus, in sorted order."""
    found = []
    for row in np.asarray(rows[np.arange(len(rows))]):
        ids, labels, offsets = spell_out(row[None], None).values()
        found += [(ids[a:b], labels[a:b]) for a, b in zip(offsets, offsets[1:], strict=False)]  # noqa: RUF007
    return sorted(found)


def by_markers(tokenizer, messages, template, tools=None):
    """The ids and labels that transformers gives under a template with generation markers."""
    options = {"chat_template": template, "tools": tools, "return_assistant_tokens_mask": True}
    encoded = tokenizer.apply_chat_template(messages, return_dict=True, **options)
    pairs = zip(encoded["input_ids"], encoded["assistant_masks"], strict=True)
    return encoded["input_ids"], [token if counts else -100 for token, counts in pairs]
