"""From text to batches: sources -> pieces -> holdout -> tokenization -> cache -> loader."""

from galore_fp8.data.corpus import Corpus, load_corpus, load_held_out
from galore_fp8.data.loader import Loader

__all__ = ["Corpus", "Loader", "load_corpus", "load_held_out"]
