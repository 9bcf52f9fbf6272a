import json
import tracemalloc

import pytest

from galore_fp8.data import load_corpus, tokens
from tests.data.documents import prose


@pytest.mark.parametrize("name", ["one line.txt", "lines.jsonl", "one line.json", "rows.tsv"])
def test_ten_times_the_text_takes_no_more_memory(tmp_path, monkeypatch, name):
    monkeypatch.setattr(tokens, "_BATCH_CHARS", 1 << 16)
    (filler,), peaks = prose(1, words=800), []
    for count in (300, 3000):
        texts = [f"{index} {filler}" for index in range(count)]
        forms = {
            ".txt": " ".join(texts),
            ".jsonl": "\n".join(map(json.dumps, texts)),
            ".tsv": "\n".join(["text", *texts]),
            ".json": json.dumps(texts),
        }
        path = tmp_path / name
        path.write_text(forms[path.suffix])
        tracemalloc.start()
        try:
            load_corpus(path, seq_len=64)
            peaks.append(tracemalloc.get_traced_memory()[1])
        finally:
            tracemalloc.stop()
    assert peaks[1] < peaks[0] + path.stat().st_size / 20
