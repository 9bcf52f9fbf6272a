"""Tokenizing at two sizes of corpus, each in a process of its own, and the loader's rate from the cache."""

import json
import lzma
import multiprocessing
import re
import shutil
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch

from galore_fp8.data import load_corpus
from galore_fp8.data.sources import SAMPLE
from galore_fp8.tools.bench import OURS, BenchRow, timed_row

_MEGABYTES = (70, 700)
_DOCUMENT_CHARS = 5000
_BATCHES = [(64, 256), (16, 2048)]  # sequences, and tokens in each
_STEPS = 2000


def bench_data(device: torch.device, *, quick: bool = False) -> list[BenchRow]:
    """CPU seconds, with the byte tokenizer. `device` plays no part. It writes 2 GB of temporary files."""
    rows = []
    with tempfile.TemporaryDirectory() as folder:
        for megabytes in (2,) if quick else _MEGABYTES:
            for suffix in (".txt", ".jsonl"):
                for stale in Path(folder).iterdir():
                    shutil.rmtree(stale)
                path, cache = Path(folder, "text", f"corpus{suffix}"), Path(folder, "cache")
                path.parent.mkdir()
                _write_corpus(path, megabytes * 10**6)
                with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh:
                    seconds, peak = fresh.submit(_tokenize, path, cache).result()
                form = "as one line" if suffix == ".txt" else "of JSON Lines"
                rates = {"mb_per_s": megabytes / seconds, "peak_rss_mib": peak}
                rows.append(timed_row(f"tokenize {megabytes} MB {form}", {OURS: seconds}) | rates)
        return rows + [_load(path, cache, *batch) for batch in _BATCHES]


def _write_corpus(path: Path, size: int) -> None:
    """Moby-Dick over and over, with its passages numbered so that no two are the same."""
    book = " ".join(lzma.decompress(SAMPLE.read_bytes()).decode().split())
    with path.open("w", encoding="utf-8") as file:
        for index in range(size // _DOCUMENT_CHARS):
            start = index * _DOCUMENT_CHARS % (len(book) - _DOCUMENT_CHARS)
            text = f"{index} {book[start : start + _DOCUMENT_CHARS]} "
            file.write(text if path.suffix == ".txt" else json.dumps({"text": text}) + "\n")


def _tokenize(path: Path, cache: Path) -> tuple[float, float | None]:
    start = time.process_time()
    load_corpus(path, seq_len=256, cache_dir=cache)
    return time.process_time() - start, _peak_rss_mib()


def _peak_rss_mib() -> float | None:
    # Not getrusage, whose peak a child process inherits from its parent.
    status = Path("/proc/self/status")
    found = re.search(r"VmHWM:\s*(\d+)", status.read_text()) if status.exists() else None
    return int(found[1]) / 1024 if found else None


def _load(path: Path, cache: Path, batch_size: int, seq_len: int) -> BenchRow:
    loader = load_corpus(path, seq_len=seq_len, cache_dir=cache).train_loader(batch_size)
    start = time.process_time()
    for step in range(_STEPS):
        loader.batch(step)
    seconds = (time.process_time() - start) / _STEPS
    rate = batch_size * seq_len / seconds
    return timed_row(f"load a batch of {batch_size}×{seq_len}", {OURS: seconds}, tokens_per_s=rate)
