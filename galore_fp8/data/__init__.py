"""From text to batches: read -> pieces -> tokens -> loader, or stream. `corpus` joins them up."""

from galore_fp8.data.corpus import Corpus, load_corpus, load_held_out
from galore_fp8.data.loader import Loader

__all__ = ["Corpus", "Loader", "load_corpus", "load_held_out"]
