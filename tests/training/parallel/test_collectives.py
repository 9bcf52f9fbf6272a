import os

from galore_fp8.cli.main import main
from galore_fp8.smoke import checks
from galore_fp8.training.parallel.strategy import Wire
from tests.support.ranks import Ranks

NAMES = ("reduce-scatter", "all-reduce", "all-gather", "broadcast")


def smoke(spoilt_rank):
    import galore_fp8.smoke

    def all_gather(self, whole, part):
        real(self, whole, part)
        whole[-1] += os.environ["RANK"] == spoilt_rank

    real, Wire.all_gather = Wire.all_gather, all_gather
    galore_fp8.smoke.checks = lambda fp8: checks(fp8)[:1]
    return main(["smoke", "precision=bf16"])


def outcome(size, spoilt_rank):
    with Ranks(size, smoke, spoilt_rank) as ranks:
        codes, output = ranks.results(), ranks.output()
    rows = [line.split() for line in output.splitlines() if line.startswith(NAMES)]
    assert [row[0] for row in rows] == list(NAMES) and all(float(row[2]) > 0 for row in rows)
    return codes, [row[-1] for row in rows], output


def test_three_ranks_pass_and_the_first_reports():
    assert outcome(3, None)[:2] == ([0, 0, 0], ["ok"] * 4)


def test_one_wrong_byte_on_another_rank_fails_them_all():
    codes, results, output = outcome(2, "1")
    assert codes == [1, 1] and results == ["ok", "ok", "FAULT", "ok"]
    assert output.count("error: all-gather gives a wrong result on rank 1") == 1
