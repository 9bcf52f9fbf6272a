"""From text to batches: files -> pieces -> tokens -> loader, or stream. `load` joins them up.

Files of records come through `read`. Chats go read -> chat -> examples -> loader. `ready` reads token ids,
and `mix` weights several corpora.
"""

from galore_fp8.data.corpus import Corpus
from galore_fp8.data.load import load_corpus, load_held_out
from galore_fp8.data.loader import Batch, Loader

__all__ = ["Batch", "Corpus", "Loader", "load_corpus", "load_held_out"]
