"""`galore-fp8 data`."""

import argparse
import itertools
import json
import sys
from typing import TYPE_CHECKING, Any

from galore_fp8.cli.config import load_config

if TYPE_CHECKING:
    from galore_fp8.data import Corpus

DESCRIPTION = (
    "Print a run's first training sequences, with the tokens that the loss counts in ⟦ ⟧, and totals."
)


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(prog="galore-fp8 data", description=DESCRIPTION)
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE", help="as for train")
    parser.add_argument("--config-dir", metavar="DIR", help="further choices for the groups, as for train")
    parser.add_argument("--sequences", type=int, default=2, metavar="N", help="how many, up to an epoch (2)")
    parser.add_argument(
        "--json", action="store_true", help="one object a sequence: input_ids, labels, offsets"
    )
    arguments = parser.parse_intermixed_args(argv)
    if arguments.sequences < 0:
        raise ValueError(f"--sequences must not be negative, got {arguments.sequences}")
    config = load_config(arguments.overrides, arguments.config_dir)

    from galore_fp8.data.loader import spell_out  # Only now, since torch takes seconds to load.
    from galore_fp8.training.corpus import fit_to_data, load_data

    corpus = load_data(config)
    config = fit_to_data(config, corpus, world_size=1)
    loader = corpus.train_loader(1, config.seed)
    end = corpus.eos_token_id if config.data.mask_documents else None
    # A mix goes on past its epoch, since that does not show each sequence once.
    epoch = None if config.data.mix else corpus.train_sequences
    for position in range(min(arguments.sequences, epoch or arguments.sequences)):
        sequence = spell_out(loader.at(position), end)
        print(json.dumps(sequence) if arguments.json else _shown(position, corpus.tokenizer, **sequence))

    train = config.train
    length = (
        f"{train.steps:,} steps of {train.sequences(1):,} sequences of {train.seq_len:,} tokens, on one rank"
    )
    print(*_totals(corpus), length, sep="\n", file=sys.stderr if arguments.json else sys.stdout)
    return 0


def _shown(position: int, tokenizer: Any, input_ids: list[int], labels: list[int], offsets: list[int]) -> str:
    lines = []
    for number, (start, stop) in enumerate(itertools.pairwise(offsets), 1):
        text = ""
        for counts, places in itertools.groupby(range(start, stop), lambda place: labels[place] >= 0):
            ids = [input_ids[place] for place in places]
            words = tokenizer.decode(ids) if tokenizer is not None else "".join(f" {token}" for token in ids)
            text += f"⟦{words}⟧" if counts else words
        # The data's control characters must not reach the terminal as commands.
        text = "".join(c if c.isprintable() or c in "\n\t" else repr(c)[1:-1] for c in text)
        lines += [f"--- sequence {position + 1}, document {number}: {stop - start} tokens", text]
    if padding := len(input_ids) - offsets[-1]:
        lines.append(f"--- sequence {position + 1}: {padding} tokens of padding")
    return "\n".join(lines) + "\n"


def _totals(corpus: "Corpus") -> list[str]:
    lines = []
    for name, weight, source in corpus.parts:
        for split in ("train", "held out"):
            totals = source.totals(held_out=split != "train")
            facts = [f"{count:,} {what}" for what, count in totals.items()]
            if split == "train":
                facts = (
                    ["a stream"] if source.stream else [*facts, f"{source.fill:.1%} of the positions used"]
                )
            lines.append((f"{name} ({weight:.1%}), " if name else "") + f"{split}: {', '.join(facts)}")
    return lines
