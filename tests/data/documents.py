"""Sample documents, and the tokens that they must give under the byte tokenizer."""

import random

import numpy as np

from galore_fp8.data import load_corpus

EOS = 256
DOCUMENTS = [
    "Call me Ishmael.",
    'He said, "thar she blows"; nobody moved.',
    "Two lines,\nand a\ttab.",
    "Café, naïve – “quoted” for €5.",
    "null",
    "007",
]


def prose(count, words=40, seed=0):
    """Distinct documents of made-up words."""
    rng = random.Random(seed)
    lexicon = ["".join(rng.choices("abcdefghilmnoprstu", k=rng.randint(2, 8))) for _ in range(300)]
    return [f"{index} " + " ".join(rng.choices(lexicon, k=words)) for index in range(count)]


def tokens_of(documents):
    return [token for text in documents for token in (*text.encode(), EOS)]


def unpack(sequences):
    """The token stream that rows [n, seq_len + 1] were packed from."""
    sequences = np.asarray(sequences)
    return [*sequences[:, :-1].flatten().tolist(), int(sequences[-1, -1])]


def documents_of(sequences):
    """The whole documents in packed byte tokens."""
    text = "".join("\0" if token == EOS else chr(token) for token in unpack(sequences))
    return [document.encode("latin-1").decode() for document in text.split("\0")[:-1]]


def read(path, **options):
    """Every document of `path`, by way of the cache."""
    return documents_of(load_corpus(path, seq_len=1, validation_fraction=0, **options)._train)
