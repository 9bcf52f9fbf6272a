"""`python -m galore_fp8.training.launch N SCRIPT [ARG ...]`: N ranks on this machine.

This is `accelerate launch`, with the flags that really start N ranks whether or not there are GPUs.
"""

import os
import signal
import socket
import sys


def accelerate_flags(ranks: int) -> list[str]:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    # `--multi_gpu` only means torch's launcher. With `--cpu`, accelerate would start one process in silence.
    return [
        *(["--multi_gpu"] if ranks > 1 else []), "--num_processes", str(ranks), "--num_machines", "1",
        "--main_process_ip", "127.0.0.1", "--main_process_port", str(port),
        "--mixed_precision", "no", "--dynamo_backend", "no",
    ]  # fmt: skip


def main(argv: list[str]) -> int:
    if len(argv) < 2 or not argv[0].isdecimal() or int(argv[0]) < 1:
        sys.exit(f"error: expected a number of ranks (NPROC) of at least 1 and a script, got {argv}")
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    os.environ.setdefault("TORCH_ELASTIC_SHUTDOWN_TIMEOUT", "120")  # Time to save; torch 2.11 gives 30 s.

    from accelerate.commands.launch import launch_command, launch_command_parser
    from torch.distributed.elastic.multiprocessing.api import SignalException
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError

    arguments = launch_command_parser().parse_args([*accelerate_flags(int(argv[0])), *argv[1:]])
    if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN:
        # torch's launcher would undo nohup. accelerate has no flag for this option, but passes it on.
        arguments.signals_to_handle = "SIGTERM,SIGINT,SIGQUIT"
    # The ranks have said what happened, and the launcher's traceback would only bury it.
    try:
        launch_command(arguments)
    except SignalException as stop:
        return 128 + stop.sigval
    except ChildFailedError as error:
        return max(1, *(failure.exitcode for failure in error.failures.values()))
    return 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
