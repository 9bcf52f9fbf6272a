"""The real launchers: make, accelerate, and the Slurm script over stand-ins for Slurm's commands."""

import contextlib
import functools
import os
import pty
import shlex
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from galore_fp8.training.checkpoint import find_checkpoint
from galore_fp8.training.metrics import read_metrics
from tests.support.ranks import PATIENCE, free_port, wait_until
from tests.support.small_runs import overrides

ROOT = Path(__file__).parents[3]
ENDLESS = {"train.steps": 10**6, "checkpoint.every": 0}
ACCELERATE = [sys.executable, "-m", "accelerate.commands.launch"]
# Runs its command once for each of two nodes, which are both this machine.
SRUN = '#!/bin/bash\nshift\nSLURM_NODEID=1 "$@" &\nSLURM_NODEID=0 "$@" && wait $!\n'


def environment(**more):
    return (
        os.environ | {"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"} | more
    )


@contextlib.contextmanager
def training(arguments, folder, **options):
    """The launcher, once it has trained for two steps. On leaving, waits for all that it started."""
    with subprocess.Popen(arguments, cwd=ROOT, env=environment(), **options) as launcher:
        family = []
        try:
            wait_until(lambda: len(read_metrics(folder)) >= 2 or launcher.poll() is not None)
            assert launcher.poll() is None
            family = psutil.Process(launcher.pid).children(recursive=True)
            yield launcher
            wait_until(lambda: not any(map(is_running, family)))
        finally:
            for process in [*filter(is_running, family), launcher]:
                process.kill()


def is_running(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE
    return False


def assert_saved_its_last_step(folder, ranks):
    saved = find_checkpoint(folder)
    assert len(saved.manifest["files"]) == ranks
    assert [row["step"] for row in read_metrics(folder)] == list(range(1, saved.step + 1))


def test_make_starts_two_ranks_with_one_wandb_run_and_sigterm_saves_them(tmp_path):
    pytest.importorskip("wandb")
    arguments = shlex.join(overrides(tmp_path, ENDLESS | {"logger.backend": "wandb"}))
    make = ["make", "train", "NPROC=2", f"PYTHON={sys.executable}", f"ARGS={arguments}"]
    with training(make, tmp_path) as launcher:
        launcher.terminate()
    assert_saved_its_last_step(tmp_path, ranks=2)
    assert len(list(tmp_path.glob("wandb/offline-run-*"))) == 1


@pytest.mark.parametrize(
    "flags, ranks, number",
    [
        (["--config_file", "scripts/accelerate/one_node.yaml", "--num_processes", "2"], 2, signal.SIGKILL),
        (["--cpu"], 1, signal.SIGTERM),
    ],
)
def test_ranks_save_and_exit_when_the_launcher_dies_without_telling_them(tmp_path, flags, ranks, number):
    with training([*ACCELERATE, *flags, "train.py", *overrides(tmp_path, ENDLESS)], tmp_path) as launcher:
        launcher.send_signal(number)
    assert_saved_its_last_step(tmp_path, ranks)


@pytest.mark.parametrize(("connect", "number"), [(os.pipe, signal.SIGINT), (pty.openpty, signal.SIGHUP)])
def test_a_run_saves_though_its_output_has_no_reader_any_more(tmp_path, connect, number):
    reader, writer = connect()
    command = [sys.executable, "train.py", *overrides(tmp_path, ENDLESS | {"train.eval_every": 1})]
    heed = functools.partial(signal.signal, signal.SIGHUP, signal.SIG_DFL)  # The tests may be under nohup.
    with training(command, tmp_path, stdout=writer, stderr=writer, preexec_fn=heed) as process:
        os.close(writer)
        os.close(reader)
        process.send_signal(number)
        assert process.wait(PATIENCE) == 0
    assert_saved_its_last_step(tmp_path, ranks=1)


def test_under_nohup_a_hang_up_stops_neither_the_launcher_nor_a_rank(tmp_path):
    arguments = shlex.join(overrides(tmp_path, ENDLESS))
    make = ["nohup", "make", "train", "NPROC=2", f"PYTHON={sys.executable}", f"ARGS={arguments}"]
    with training(make, tmp_path, stdout=subprocess.DEVNULL) as launcher:
        for process in psutil.Process(launcher.pid).children(recursive=True):
            process.send_signal(signal.SIGHUP)
        later = len(read_metrics(tmp_path)) + 10
        wait_until(lambda: len(read_metrics(tmp_path)) >= later or launcher.poll() is not None)
        assert launcher.poll() is None
        launcher.terminate()
    assert_saved_its_last_step(tmp_path, ranks=2)


def test_the_slurm_script_joins_two_nodes(tmp_path):
    for name, text in {"srun": SRUN, "scontrol": "#!/bin/sh\necho 127.0.0.1; echo 127.0.0.1\n"}.items():
        (tmp_path / name).write_text(text)
        (tmp_path / name).chmod(0o755)
    folder = tmp_path / "a run"
    slurm = environment(
        PATH=f"{tmp_path}:{os.environ['PATH']}", PYTHON=sys.executable, MASTER_PORT=str(free_port()),
        SLURM_NNODES="2", SLURM_GPUS_ON_NODE="1", SLURM_JOB_NODELIST="node[1-2]",
    )  # fmt: skip
    arguments = overrides(folder, {"train.steps": 2, "parallel.strategy": "fsdp"})
    subprocess.run(["scripts/slurm.sbatch", *arguments], cwd=ROOT, env=slurm, check=True, timeout=PATIENCE)
    assert_saved_its_last_step(folder, ranks=2)


@pytest.mark.parametrize("count", ["0", "two"])
def test_a_bad_number_of_ranks_is_one_line(count):
    launch = [sys.executable, "-m", "galore_fp8.training.launch", count, "train.py"]
    result = subprocess.run(launch, cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 1 and "NPROC" in result.stderr and result.stderr.count("\n") == 1


def test_a_mistake_under_the_launcher_has_no_traceback():
    launch = [sys.executable, "-m", "galore_fp8.training.launch", "2", "train.py", "train.stpes=1"]
    result = subprocess.run(launch, cwd=ROOT, env=environment(), capture_output=True, text=True)
    assert result.returncode == 2 and "train.stpes" in result.stderr and "Traceback" not in result.stderr


def test_the_kill_script_passes():
    script = [sys.executable, "scripts/kill_test.py", "--kills", "2", "--ranks", "2", "train.steps=8"]
    result = subprocess.run(script, cwd=ROOT, env=environment(), capture_output=True, text=True)
    assert result.returncode == 0 and "2 of 2 runs ended" in result.stdout, result.stdout + result.stderr
