import numpy as np
import pytest

from galore_fp8.data import load_corpus
from galore_fp8.data.loader import Batch


def test_random_chats_have_their_mean_length_and_uncounted_prompts():
    corpus = load_corpus("random:1000:600", seq_len=4096)
    totals, batch = corpus.totals(), Batch.of(corpus.train_loader(8).batch(0))
    assert totals["tokens"] / totals["documents"] == pytest.approx(600, rel=0.03)
    assert totals["counted"] / totals["tokens"] == pytest.approx(0.75, abs=0.01)
    assert corpus.fill > 0.95 and batch.inputs.max() == 999
    assert np.array_equal(corpus.validation(2), load_corpus("random:1000:600", seq_len=4096).validation(2))


@pytest.mark.parametrize("spec", ["random:", "random:9:", "random:9:1", "random:9:9:9"])
def test_a_malformed_spec_is_refused(spec):
    with pytest.raises(ValueError, match="expected random:VOCAB or random:VOCAB:LENGTH"):
        load_corpus(spec, seq_len=8)
