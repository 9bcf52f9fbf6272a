import resource

import pytest

from galore_fp8.training.folder import MetricsFile, read_metrics
from galore_fp8.training.loop import train
from tests.support.ranks import run_ranks
from tests.support.runs import small_config


def log_through_a_full_disk(folder):
    file, limits = MetricsFile(folder, 0), resource.getrlimit(resource.RLIMIT_FSIZE)
    file.log({"step": 1})
    size = (folder / "metrics.jsonl").stat().st_size
    resource.setrlimit(resource.RLIMIT_FSIZE, (2 * size + 5, limits[1]))
    for step in (2, 3, 4):
        file.log({"step": step})
    written = [row["step"] for row in read_metrics(folder)]
    resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    file.log({"step": 5})
    return written


def test_rows_outlast_a_full_disk_and_are_written_once(tmp_path):
    assert run_ranks(1, log_through_a_full_disk, tmp_path) == [[1, 2]]
    assert [row["step"] for row in read_metrics(tmp_path)] == [1, 2, 3, 4, 5]
    assert (tmp_path / "metrics.jsonl").read_text().count("\n") == 5


def train_with_little_room(folder):
    config = small_config(folder, "train.steps=90", "checkpoint.enabled=false", "data.path=random:64")
    resource.setrlimit(resource.RLIMIT_FSIZE, (2**13, 2**13))
    with pytest.raises(OSError, match=r"cannot write .*metrics\.jsonl"):
        train(config)


def test_a_run_whose_last_rows_are_lost_has_no_result(tmp_path):
    run_ranks(1, train_with_little_room, tmp_path)
    assert 0 < len(read_metrics(tmp_path / "run")) < 90
    assert not (tmp_path / "run" / "result.json").exists()
