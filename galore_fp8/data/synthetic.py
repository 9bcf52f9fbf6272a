"""Seeded uniform tokens, for benchmarks: `random:VOCAB` as text, and `random:VOCAB:LENGTH` as chats."""

import numpy as np

from galore_fp8.data.corpus import Corpus
from galore_fp8.data.examples import Examples, Packed
from galore_fp8.data.loader import pack

_TOKENS = 1 << 24
_HELD_OUT = 16  # one part in so many
_CHATS = 4096
_GAMMA_SHAPE = 4  # The lengths of chats then spread by half their mean.
_PROMPT_SHARE = 0.25


def random_corpus(spec: str, seq_len: int) -> Corpus:
    fields = spec.split(":")[1:]
    if len(fields) > 2 or not all(field.isdecimal() and 2 <= int(field) < 1 << 31 for field in fields):
        raise ValueError(f"{spec!r}: expected random:VOCAB or random:VOCAB:LENGTH, with numbers of 2 or more")
    vocab_size, *length = map(int, fields)
    generator, identity = np.random.default_rng(0), {"data": spec, "tokenizer": spec}
    tokens = generator.integers(vocab_size, size=max(_TOKENS, 32 * seq_len), dtype=np.int32)
    if not length:
        held_out, train = (pack(part, seq_len) for part in np.split(tokens, [len(tokens) // _HELD_OUT]))
        return Corpus(vocab_size, 0, identity, seq_len, train, held_out, None)

    drawn = generator.gamma(_GAMMA_SHAPE, length[0] / _GAMMA_SHAPE, min(_CHATS, len(tokens) // seq_len))
    lengths = drawn.clip(2, seq_len).astype(np.int64)
    counted = np.concatenate([np.arange(size) >= _PROMPT_SHARE * size for size in lengths])
    numbers = np.arange(len(lengths))
    chats = Examples(None, tokens, counted, lengths, numbers, numbers, spec)
    held, kept = (Packed(chats, part, seq_len, 0) for part in np.split(numbers, [len(numbers) // _HELD_OUT]))
    return Corpus(vocab_size, 0, identity, seq_len, kept, held, None)
