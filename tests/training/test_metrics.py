import resource

from galore_fp8.training.metrics import MetricsFile, read_metrics
from tests.support.ranks import run_ranks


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
