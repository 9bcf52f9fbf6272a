"""Text from a run or a model, through transformers: what a user of its export will see."""

import os
import tempfile
from pathlib import Path

import torch

from galore_fp8.models import hf
from galore_fp8.tools.export import export_run
from galore_fp8.training.device import choose_device
from galore_fp8.training.folder import CHECKPOINTS, RECORD, TOKENIZER
from galore_fp8.training.samples import prompt_ids


def generate_text(name: str, prompt: str, max_new_tokens: int, temperature: float) -> str:
    """What follows `prompt`. `name` is a run, one of its checkpoints, a model's folder or a Hub name."""
    source = Path(os.path.expanduser(name)).resolve()  # noqa: PTH111 (Path's raises on an unknown user)
    run_dir = source.parents[1] if source.match(f"{CHECKPOINTS}/step_*") else source
    if not (run_dir / RECORD).exists():
        return _generate(name, prompt, max_new_tokens, temperature)
    if not any((run_dir / TOKENIZER).glob("*")):
        raise ValueError(f"{name} holds no tokenizer to read the prompt with")
    with tempfile.TemporaryDirectory() as scratch:
        export_run(source, Path(scratch, "model"))
        return _generate(f"{scratch}/model", prompt, max_new_tokens, temperature)


def _generate(name: str, prompt: str, max_new_tokens: int, temperature: float) -> str:
    model, tokenizer = hf.open_in_transformers(name, choose_device())
    tokens = torch.tensor([prompt_ids(tokenizer, prompt)], device=model.device)
    is_greedy = temperature < 1e-5  # Far lower ones overflow the logits.
    sampling = {"do_sample": False} if is_greedy else {"do_sample": True, "temperature": temperature}
    stops = hf.stop_tokens(tokenizer)
    result = model.generate(
        tokens,
        attention_mask=torch.ones_like(tokens),
        max_new_tokens=max_new_tokens,
        eos_token_id=stops or None,
        pad_token_id=min(stops, default=None),
        **sampling,
    )
    return tokenizer.decode(result[0, tokens.shape[1] :], skip_special_tokens=True)
