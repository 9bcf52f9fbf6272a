import json

import pytest

from tests.data.documents import prose


@pytest.fixture(autouse=True)
def cache(tmp_path_factory, monkeypatch):
    folder = tmp_path_factory.mktemp("cache")
    monkeypatch.setenv("GALORE_FP8_CACHE", str(folder))
    return folder


@pytest.fixture
def write_jsonl(tmp_path):
    def write(documents, name="corpus.jsonl"):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("".join(json.dumps({"text": text}) + "\n" for text in documents))
        return path

    return write


@pytest.fixture
def corpus_file(write_jsonl):
    return write_jsonl(prose(400))
