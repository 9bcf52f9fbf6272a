"""TRL's `SFTTrainer` on the model, the batches and the schedule of one of our configs."""

import contextlib
import importlib
import inspect
import itertools
import tempfile
from collections.abc import Iterator
from typing import Any
from unittest import mock

import datasets
import huggingface_hub.constants
import torch
import transformers
from torch import Tensor
from torch.nn.attention.varlen import varlen_attn

from galore_fp8.data import Corpus
from galore_fp8.data.loader import spell_out
from galore_fp8.models.hf import to_transformers
from galore_fp8.tools.bench.lora import with_adapters
from galore_fp8.training.build import learning_rate, model_config
from galore_fp8.training.config import Config
from galore_fp8.training.corpus import open_once

_ATTENTION = "torch_varlen"
_PADDING_MULTIPLE = 128
_GROUPED = {"enable_gqa": True} if "enable_gqa" in inspect.signature(varlen_attn).parameters else {}
# By the names that `method` takes. The Trainer has none for torchao's FP8 state.
_OPTIMIZERS = {"adamw_8bit": "adamw_torch_8bit", "adafactor": "adafactor"}


@contextlib.contextmanager
def sft_trainer(config: Config, corpus: Corpus, method: str, device: torch.device) -> Iterator[Any]:
    """Ready for `train()`: padding-free, and on a GPU with Liger's kernels.

    `method` is "adamw", "adamw_8bit", "adamw_fp8", "adafactor" or "lora". With activation checkpointing,
    every `model.checkpoint_span`-th layer is recomputed, and the others keep their activations.
    """
    trl, train, optim = importlib.import_module("trl"), config.train, config.optim
    loader, on_gpu = corpus.train_loader(train.sequences(1), config.seed), device.type == "cuda"
    sequences = torch.cat([loader.batch(step) for step in range(train.steps)])
    adam: dict[str, Any] = {"lr": optim.lr, "betas": optim.betas, "eps": optim.eps}
    fp8 = (importlib.import_module("torchao.optim").AdamWFp8, adam) if method == "adamw_fp8" else None
    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch.object(huggingface_hub.constants, "HF_HUB_DISABLE_TELEMETRY", True),
    ):
        arguments = trl.SFTConfig(
            output_dir=folder, save_strategy="no", report_to="none", disable_tqdm=True, seed=config.seed,
            logging_strategy="no", logging_nan_inf_filter=False,  # The filter waits for every micro-batch.
            use_cpu=not on_gpu, bf16=on_gpu and config.precision != "fp32", use_liger_kernel=on_gpu,
            max_steps=train.steps, gradient_accumulation_steps=train.micro_batches(1),
            per_device_train_batch_size=train.micro_batch_size,
            per_device_eval_batch_size=train.micro_batch_size,
            # The sequences are packed already, so that both sides see the same tokens in every step.
            dataset_kwargs={"skip_prepare_dataset": True}, train_sampling_strategy="sequential",
            padding_free=True, max_length=None, pad_to_multiple_of=_PADDING_MULTIPLE if on_gpu else None,
            gradient_checkpointing=config.model.activation_checkpointing,
            gradient_checkpointing_kwargs={
                "use_reentrant": False, "every_n_layers": config.model.checkpoint_span
            },
            optim=_OPTIMIZERS.get(method, "adamw_torch_fused"), learning_rate=optim.lr,
            adam_beta1=optim.betas[0], adam_beta2=optim.betas[1], adam_epsilon=optim.eps,
            weight_decay=optim.weight_decay, max_grad_norm=train.clip or 0.0,
        )  # fmt: skip
        arguments._n_gpu = min(arguments.n_gpu, 1)  # else it refuses a machine with several GPUs
        trainer = trl.SFTTrainer(
            _model(config, corpus, method, device),
            arguments,
            train_dataset=packed_rows(sequences, corpus),
            processing_class=corpus.tokenizer or transformers.ByT5Tokenizer(),  # It only names the padding.
            optimizer_cls_and_kwargs=fp8,
        )
        trainer.remove_callback(transformers.PrinterCallback)
        trainer.lr_scheduler = torch.optim.lr_scheduler.LambdaLR(
            trainer.create_optimizer(),
            lambda done: learning_rate(config, min(done + 1, train.steps)) / optim.lr,
        )
        yield trainer


def packed_rows(sequences: Tensor, corpus: Corpus) -> datasets.Dataset:
    """As TRL's own packing leaves them: without padding, and with the length of each document."""
    rows = []
    for sequence in sequences.split(1):
        row = spell_out(sequence.numpy(), corpus.eos_token_id)
        offsets = row.pop("offsets")
        lengths = [end - start for start, end in itertools.pairwise(offsets)]
        rows.append({name: values[: offsets[-1]] for name, values in row.items()} | {"seq_lengths": lengths})
    return datasets.Dataset.from_list(rows)


def attend_within_documents(
    module: Any, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, **batch: Any
) -> tuple[Tensor, None]:
    """For transformers' attention interface: FlashAttention's variable-length kernel, as torch ships it.

    So the peer needs no flash-attn package. The heads come as [1, heads, tokens, head size].
    """
    q, k, v = (heads.squeeze(0).transpose(0, 1).to(value.dtype) for heads in (query, key, value))
    offsets, longest, window = batch["cu_seq_lens_q"], batch["max_length_q"], batch.get("sliding_window")
    options: dict[str, Any] = {"scale": batch["scaling"], "window_size": ((window or 0) - 1, 0), **_GROUPED}
    mixed = varlen_attn(q, k, v, offsets, offsets, longest, longest, **options)
    assert isinstance(mixed, Tensor)
    return mixed.unsqueeze(0), None


def _model(config: Config, corpus: Corpus, method: str, device: torch.device) -> Any:
    transformers.AttentionInterface.register(_ATTENTION, attend_within_documents)
    options: dict[str, Any] = {
        "attn_implementation": _attention(config, device),
        "dtype": torch.float32 if config.model.dtype == "fp32" else torch.bfloat16,
    }
    torch.manual_seed(config.seed)
    models = transformers.AutoModelForCausalLM
    if config.model.pretrained is not None:
        model = models.from_pretrained(open_once(config.model.pretrained).folder, **options)
    else:
        sizes = to_transformers(model_config(config, corpus.vocab_size))
        with device:
            model = models.from_config(transformers.AutoConfig.for_model(**sizes), **options)
    return with_adapters(model) if method == "lora" else model


def _attention(config: Config, device: torch.device) -> str:
    return _ATTENTION if device.type == "cuda" and config.precision != "fp32" else "sdpa"
