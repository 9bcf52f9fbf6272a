"""Greedy samples from the model as it trains.

They come from the training model's own forward pass, once a token, so they need no second copy of the
weights and work however those are stored or sharded.
"""

from pathlib import Path
from typing import Any

import torch

from galore_fp8.kernels.language import round_up
from galore_fp8.models import hf
from galore_fp8.training.build import Run, autocast

NEW_TOKENS = 64
_LENGTH_STEP = 32  # Each new shape costs a GPU's libraries a plan, and what follows a token changes nothing.


def prompt_ids(tokenizer: Any, prompt: str) -> list[int]:
    """A user's turn where there is a chat template, and else the start of a text."""
    if tokenizer.chat_template:
        turns = [{"role": "user", "content": prompt}]
        return tokenizer.apply_chat_template(turns, add_generation_prompt=True, return_dict=True)["input_ids"]
    ids = tokenizer(prompt)["input_ids"]
    if prompt and ids[-1:] == [tokenizer.eos_token_id]:  # T5's, for one, would end the text here.
        ids = ids[:-1]
    return ids or [tokenizer.eos_token_id]


class Sampler:
    """Every rank makes one and calls it. Only the first reads the tokenizer, which is in `folder`."""

    def __init__(self, run: Run, folder: Path) -> None:
        self._run, self._prompts = run, run.config.train.sample_prompts or ()

        def encode() -> tuple[list[list[int]], list[int]]:
            if not any(folder.glob("*")):
                raise ValueError(
                    f"train.sample_prompts needs a tokenizer, and {run.config.data.path} has none"
                )
            self._tokenizer = hf.open_tokenizer(folder)
            ids = [prompt_ids(self._tokenizer, prompt) for prompt in self._prompts]
            return ids, hf.stop_tokens(self._tokenizer)

        self._ids, self._stops = run.world.from_main(encode)

    def __call__(self) -> list[tuple[str, str]]:
        """Each prompt with its sample; none on the other ranks."""
        run = self._run
        with run.parallel.evaluating(), autocast(run.world.device, run.precision):
            samples = [self._continue(ids) for ids in self._ids]
        if not run.world.is_main:
            return []
        texts = self._tokenizer.batch_decode(samples, skip_special_tokens=True)
        return list(zip(self._prompts, texts, strict=True))

    def _continue(self, prompt: list[int]) -> list[int]:
        world, ids = self._run.world, list(prompt)
        for _ in range(NEW_TOKENS):
            padded = ids + [0] * (round_up(len(ids), _LENGTH_STEP) - len(ids))
            logits = self._run.model(torch.tensor([padded], device=world.device))[0, len(ids) - 1]
            # The first rank chooses, so that all stop together.
            ids.append(int(world.sum(logits.argmax() * world.is_main)))
            if ids[-1] in self._stops:
                break
        return ids[len(prompt) :]
