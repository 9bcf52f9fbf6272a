"""A stock Hugging Face model under transformers' `Trainer`, with FP8 layers and projected GaLore gradients.

python examples/hf_trainer.py OUT_DIR     # interrupt it and run it again, and it resumes
"""

import sys

import torch
from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainingArguments
from transformers.trainer_utils import get_last_checkpoint

from galore_fp8 import GaLoreAdamW, convert_to_fp8, galore_param_groups, project_gradients
from galore_fp8.data import load_corpus


def main(out_dir, steps=100):
    corpus = load_corpus(seq_len=63)  # Moby-Dick, as bytes
    dataset = [{"input_ids": row, "labels": row} for row in corpus.train_loader(2048).batch(0)]
    torch.manual_seed(0)
    sizes = {"hidden_size": 128, "intermediate_size": 384, "num_hidden_layers": 2, "num_attention_heads": 4}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=corpus.vocab_size, **sizes))  # or from_pretrained

    convert_to_fp8(model)
    groups = galore_param_groups(model, rank=32, update_proj_gap=8, scale=0.25)
    optimizer = GaLoreAdamW(groups, lr=1e-2)
    project_gradients(model, optimizer)

    arguments = TrainingArguments(
        out_dir,
        max_steps=steps,
        per_device_train_batch_size=4,
        gradient_accumulation_steps=2,
        gradient_checkpointing=True,
        bf16=torch.cuda.is_available(),
        logging_steps=10,
        save_steps=10,
        save_total_limit=2,
        report_to="none",
    )
    trainer = Trainer(model, arguments, train_dataset=dataset, optimizers=(optimizer, None))
    trainer.train(resume_from_checkpoint=get_last_checkpoint(out_dir))
    return trainer


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    main(sys.argv[1])
