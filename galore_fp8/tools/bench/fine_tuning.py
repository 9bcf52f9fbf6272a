"""What a chat fine-tune learns: our defaults beside TRL's AdamW and LoRA, each at its best rate.

All train on the same batches, and transformers scores them all in fp32, on chats that none has seen.
"""

import functools
import json
import lzma
import random
import re
import tempfile
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import transformers

from galore_fp8.data.sources import SAMPLE
from galore_fp8.tools.bench import OURS, BenchRow, timed_row
from galore_fp8.tools.bench.sft import sft_trainer
from galore_fp8.tools.export import export_run
from galore_fp8.training.config import Config, OptimConfig
from galore_fp8.training.corpus import fit_to_data, load_data
from galore_fp8.training.loop import train

Chat = list[dict[str, str]]

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_OPENING, _CLOSING = "Ahoy! The log says:", "Fair winds, matey."
_SYSTEM = "Be brief."  # The template's own would be a third of the tokens.
_QUESTIONS = ("Tell me about {}.", "What do you know of {}?", "Use the word {} in a sentence.")
_TRAINED, _HELD_OUT, _SAMPLED, _LONGEST_SAMPLE = 128, 64, 8, 56
_OUR_SETTINGS = ("", "model.dtype=bf16", "model.dtype=8bit")
_FIRST_RATES = {"adamw": 2e-4, "lora": 1.6e-3}


def bench_fine_tuning(
    device: torch.device, *, quick: bool = False, load_config: Callable[[list[str]], Config]
) -> list[BenchRow]:
    """`load_config` gives the defaults that a user's command gets.

    `quick` tries one rate of each peer, and ours on fp32 weights alone.
    """
    chats = make_chats()
    with tempfile.TemporaryDirectory() as scratch:
        file, held_out = Path(scratch, "chats.jsonl"), chats[:_HELD_OUT]
        file.write_text("".join(json.dumps({"messages": chat}) + "\n" for chat in chats[_HELD_OUT:]))
        config = load_config(command := [f"model.pretrained={MODEL}", f"data.path={file}"])
        rows = [_row("untrained", lambda: _load(MODEL), held_out, device)]
        for index, words in enumerate(_OUR_SETTINGS[: 1 if quick else None]):
            trained = functools.partial(
                _ours, load_config(command + words.split()), Path(scratch, str(index))
            )
            rows.append(_row(f"{OURS} {words}".strip(), trained, held_out, device))
        for method, rate in _FIRST_RATES.items():
            trial = functools.partial(trl_row, config, method, held_out=held_out, device=device)
            rows += [trial(rate)] if quick else bracket(trial, rate)
    return rows


def make_chats() -> list[Chat]:
    """A fixed frame is the taught style. The sentence of Moby-Dick inside keeps the loss far from zero."""
    text, generator = " ".join(lzma.decompress(SAMPLE.read_bytes()).decode().split()), random.Random(0)
    sentences = sorted(
        {s for s in re.split(r"(?<=[.!?]) ", text) if re.fullmatch(r"[A-Z][a-z ,;]{40,120}\.", s)}
    )
    chats = []
    for sentence in generator.sample(sentences, _TRAINED + _HELD_OUT):
        question = generator.choice(_QUESTIONS).format(max(re.findall(r"\w+", sentence), key=len))
        answer = f"{_OPENING} {sentence} {_CLOSING}"
        turns = {"system": _SYSTEM, "user": question, "assistant": answer}
        chats.append([{"role": role, "content": content} for role, content in turns.items()])
    return chats


def bracket(trial: Callable[[float], BenchRow], rate: float) -> list[BenchRow]:
    """Double and halve `rate` until the lowest "loss" has a higher one on each side."""
    rows = {rate: trial(rate)}
    while True:
        best = min(rows, key=lambda each: rows[each]["loss"])
        missing = [each for each in (best / 2, best * 2) if each not in rows]
        if not missing:
            return [rows[each] for each in sorted(rows)]
        rows[missing[0]] = trial(missing[0])


def trl_row(config: Config, method: str, lr: float, held_out: list[Chat], device: torch.device) -> BenchRow:
    def trained() -> Any:
        corpus, optim = load_data(config), OptimConfig(method="adamw", lr=lr, betas=(0.9, 0.999))
        with sft_trainer(
            replace(fit_to_data(config, corpus, 1), optim=optim), corpus, method, device
        ) as trainer:
            trainer.train()
        model = trainer.accelerator.unwrap_model(trainer.model, keep_fp32_wrapper=False)
        return model.merge_and_unload() if method == "lora" else model

    return _row(f"TRL, {method}, {lr:g}", trained, held_out, device)


def _ours(config: Config, folder: Path) -> Any:
    quiet = replace(config.logger, backend="none")
    train(replace(config, run_dir=str(folder / "run"), logger=quiet))
    export_run(folder / "run", folder / "export")
    return _load(folder / "export")


def _load(source: str | Path) -> Any:
    return transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)


def _row(name: str, trained: Callable[[], Any], held_out: list[Chat], device: torch.device) -> BenchRow:
    start = time.perf_counter()
    model = trained().to(device).eval()
    row = timed_row(name, {name: time.perf_counter() - start}, ours=name)
    model.set_attn_implementation("sdpa")
    return row | score(
        model, transformers.AutoTokenizer.from_pretrained(MODEL, padding_side="left"), held_out
    )


@torch.no_grad()
def score(model: Any, tokenizer: Any, chats: list[Chat]) -> BenchRow:
    """The loss of the answers' tokens, and how many greedy answers have the frame, and stop by themselves."""

    def encode(turns: Any, **options: Any) -> Any:
        return tokenizer.apply_chat_template(turns, return_tensors="pt", **options).to(model.device)

    losses = []
    for chat in chats:
        ids, asked = (
            encode(chat).input_ids[0],
            encode(chat[:-1], add_generation_prompt=True).input_ids.shape[1],
        )
        logits = model(ids[None, :-1], logits_to_keep=len(ids) - asked).logits[0]
        losses.append(torch.nn.functional.cross_entropy(logits, ids[asked:], reduction="none"))
    prompts = encode([chat[:-1] for chat in chats[:_SAMPLED]], add_generation_prompt=True, padding=True)
    written = model.generate(**prompts, max_new_tokens=_LONGEST_SAMPLE, do_sample=False, use_cache=True)
    answers = written[:, prompts.input_ids.shape[1] :]
    texts = tokenizer.batch_decode(answers, skip_special_tokens=True)
    styled = sum(text.startswith(_OPENING) and text.endswith(_CLOSING) for text in texts)
    stopped = (answers == tokenizer.eos_token_id).any(1).sum().item()
    loss = torch.cat(losses).mean().item()
    return {"loss": loss, "styled": f"{styled}/{len(texts)}", "stopped": f"{stopped}/{len(texts)}"}
