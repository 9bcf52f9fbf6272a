"""The real launchers: make, accelerate, and the Slurm script over stand-ins for Slurm's commands."""

import contextlib
import os
import pty
import shlex
import signal
import subprocess
import sys
import threading
from pathlib import Path

import psutil
import pytest

from galore_fp8.cli.main import main
from galore_fp8.training import launch
from galore_fp8.training.checkpoint import find_checkpoint
from galore_fp8.training.folder import read_metrics
from tests.support.ranks import PATIENCE, Ranks, free_port, wait_until
from tests.support.small_runs import overrides

ROOT = Path(__file__).parents[3]
ENDLESS = {"train.steps": 10**6, "checkpoint.every": 0}
# Runs its command once for each of two nodes, which are both this machine.
SRUN = '#!/bin/bash\nshift\nSLURM_NODEID=1 "$@" &\nSLURM_NODEID=0 "$@" && wait $!\n'


def environment(**more):
    return (
        os.environ | {"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"} | more
    )


@contextlib.contextmanager
def training(pid, folder):
    """Once the launcher `pid` has trained for two steps. On leaving, waits for all that it started."""
    launcher = psutil.Process(pid)
    wait_until(lambda: len(read_metrics(folder)) >= 2 or not is_running(launcher))
    assert is_running(launcher)
    family = launcher.children(recursive=True)
    try:
        yield launcher
        wait_until(lambda: not any(map(is_running, family)))
    finally:
        for process in filter(is_running, [*family, launcher]):
            process.kill()


def accelerate_launch(*arguments):
    from accelerate.commands.launch import launch_command, launch_command_parser

    del os.environ["ACCELERATE_USE_CPU"]
    os.chdir(ROOT)
    launch_command(launch_command_parser().parse_args(arguments))


def our_launch(settings, *arguments):
    os.environ.update(settings)
    sys.exit(launch.main(list(map(str, arguments))))


def is_running(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE
    return False


def assert_saved_its_last_step(folder, ranks):
    saved = find_checkpoint(folder)
    assert len(saved.manifest["files"]) == ranks
    assert [row["step"] for row in read_metrics(folder)] == list(range(1, saved.step + 1))


def test_make_starts_two_ranks_with_one_wandb_run_which_outlive_a_hang_up_and_save_on_sigterm(tmp_path):
    pytest.importorskip("wandb")
    arguments = shlex.join(overrides(tmp_path, ENDLESS | {"logger.backend": "wandb"}))
    make = ["nohup", "make", "train", "NPROC=2", f"PYTHON={sys.executable}", f"ARGS={arguments}"]
    process = subprocess.Popen(make, cwd=ROOT, env=environment(), stdout=subprocess.DEVNULL)
    with process, training(process.pid, tmp_path) as launcher:
        for child in launcher.children(recursive=True):
            with contextlib.suppress(psutil.NoSuchProcess):
                if "train.py" in " ".join(child.cmdline()):
                    child.send_signal(signal.SIGHUP)
        later = len(read_metrics(tmp_path)) + 10
        wait_until(lambda: len(read_metrics(tmp_path)) >= later or not is_running(launcher))
        assert is_running(launcher)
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
    started = Ranks(0, accelerate_launch, *flags, "train.py", *overrides(tmp_path, ENDLESS))
    with started, training(started.processes[0].pid, tmp_path) as launcher:
        launcher.send_signal(number)
    assert_saved_its_last_step(tmp_path, ranks)


def train_until_the_reader_leaves(folder, connect, number):
    reader, writer = connect()
    for stream in (sys.stdout, sys.stderr):
        os.dup2(writer, stream.fileno())
    signal.signal(signal.SIGHUP, signal.SIG_DFL)  # The tests may be under nohup.

    def leave():
        wait_until(lambda: len(read_metrics(folder)) >= 2)
        os.close(reader)
        os.kill(os.getpid(), number)

    threading.Thread(target=leave, daemon=True).start()
    assert main(["train", *overrides(folder, ENDLESS | {"train.eval_every": 1})]) == 0
    for stream in (sys.stdout, sys.stderr):
        stream.flush()  # as Python does at exit, where a failure would change the status


@pytest.mark.parametrize(("connect", "number"), [(os.pipe, signal.SIGINT), (pty.openpty, signal.SIGHUP)])
def test_a_run_saves_though_its_output_has_no_reader_any_more(tmp_path, connect, number):
    with Ranks(0, train_until_the_reader_leaves, tmp_path, connect, number) as ranks:
        assert ranks.exit_codes() == [0]
    assert_saved_its_last_step(tmp_path, ranks=1)


def test_a_saved_accelerate_config_changes_neither_the_ranks_nor_their_gpus(tmp_path):
    saved = tmp_path / "default_config.yaml"
    saved.write_text(
        "compute_environment: LOCAL_MACHINE\ndistributed_type: MULTI_GPU\nnum_processes: 2\ngpu_ids: '0,1'\n"
    )
    script = tmp_path / "show.py"
    script.write_text("import os; print('{WORLD_SIZE} on {CUDA_VISIBLE_DEVICES};'.format(**os.environ))")
    with Ranks(0, launch_with_saved_config, saved, {"CUDA_VISIBLE_DEVICES": "4,5,6,7"}, 4, script) as ranks:
        assert ranks.exit_codes() == [0] and ranks.output().count("4 on 4,5,6,7;") == 4, ranks.output()


def launch_with_saved_config(saved, *arguments):
    from accelerate.commands import launch as theirs
    from accelerate.commands.config import config_args

    theirs.default_config_file = config_args.default_config_file = str(saved)  # Both are fixed at import.
    our_launch(*arguments)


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
    command = [sys.executable, "-m", "galore_fp8.training.launch", count, "train.py"]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 1 and "NPROC" in result.stderr and result.stderr.count("\n") == 1


def test_a_mistake_under_the_launcher_is_one_line_from_one_rank():
    with Ranks(0, our_launch, {}, 3, ROOT / "train.py", "train.stpes=1") as ranks:
        assert ranks.exit_codes() == [2] and "Traceback" not in ranks.output()
        (line,) = (line for line in ranks.output().splitlines() if line.startswith("error:"))
        assert "train.stpes" in line


def test_an_error_of_one_rank_alone_is_reported_too(tmp_path, monkeypatch):
    def reports(rank, message):
        monkeypatch.setenv("TORCHELASTIC_ERROR_FILE", str(tmp_path / str(rank) / "error.json"))
        return launch.is_first_to_report(message)

    assert reports(2, "a refusal") and not reports(0, "a refusal") and reports(1, "out of memory")


def test_the_kill_script_passes():
    script = [sys.executable, "scripts/kill_test.py", "--kills", "2", "--ranks", "2", "train.steps=8"]
    result = subprocess.run(script, cwd=ROOT, env=environment(), capture_output=True, text=True)
    assert result.returncode == 0 and "2 of 2 runs ended" in result.stdout, result.stdout + result.stderr
