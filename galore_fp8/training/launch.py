"""`python -m galore_fp8.training.launch N SCRIPT [ARG ...]`: N ranks on this machine.

It becomes `accelerate launch`, with the flags that really start N ranks whether or not there are GPUs.
"""

import os
import socket
import sys


def accelerate_command(ranks: int, port: int) -> list[str]:
    # `--multi_gpu` only means torch's launcher. With `--cpu`, accelerate would start one process in silence.
    return [
        sys.executable, "-m", "accelerate.commands.launch", *(["--multi_gpu"] if ranks > 1 else []),
        "--num_processes", str(ranks), "--num_machines", "1",
        "--main_process_ip", "127.0.0.1", "--main_process_port", str(port),
        "--mixed_precision", "no", "--dynamo_backend", "no",
    ]  # fmt: skip


def main(argv: list[str]) -> None:
    if len(argv) < 2 or not argv[0].isdecimal() or int(argv[0]) < 1:
        sys.exit(f"error: expected a number of ranks (NPROC) of at least 1 and a script, got {argv}")
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    os.environ.setdefault(
        "TORCH_ELASTIC_SHUTDOWN_TIMEOUT", "120"
    )  # Time to save. torch 2.11 always gives 30 s.
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    os.execv(sys.executable, [*accelerate_command(int(argv[0]), port), *argv[1:]])


if __name__ == "__main__":
    main(sys.argv[1:])
