"""`python -m galore_fp8.training.launch N SCRIPT [ARG ...]`: N ranks on this machine.

This is `accelerate launch`, with the settings that really start N ranks whether or not there are GPUs.
"""

import hashlib
import json
import os
import signal
import socket
import sys
import tempfile
from pathlib import Path


def is_first_to_report(message: str) -> bool:
    """Whether no other rank of this node has had the same error.

    It cannot be left to rank 0, since the launcher ends all ranks as soon as one exits.
    """
    own = Path(os.environ.get("TORCHELASTIC_ERROR_FILE", ""))  # ATTEMPT/LOCAL_RANK/error.json
    try:
        if own.name == "error.json":
            (own.parents[1] / hashlib.sha256(ascii(message).encode()).hexdigest()).mkdir()
    except OSError as error:
        return not isinstance(error, FileExistsError)
    return True


def _accelerate_config(ranks: int) -> dict[str, object]:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    return {
        "compute_environment": "LOCAL_MACHINE",
        # This only means torch's launcher. With MULTI_CPU, accelerate would start one process in silence.
        "distributed_type": "MULTI_GPU" if ranks > 1 else "NO",
        "mixed_precision": "no",
        "num_processes": ranks,
        "main_process_ip": "127.0.0.1",
        "main_process_port": port,
    }


def main(argv: list[str]) -> int:
    if len(argv) < 2 or not argv[0].isdecimal() or int(argv[0]) < 1:
        sys.exit(f"error: expected a number of ranks (NPROC) of at least 1 and a script, got {argv}")
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    os.environ.setdefault("TORCH_ELASTIC_SHUTDOWN_TIMEOUT", "120")  # Time to save; torch 2.11 gives 30 s.

    from accelerate.commands.launch import launch_command, launch_command_parser
    from torch.distributed.elastic.multiprocessing.api import SignalException
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError

    # Whatever flags leave out, the GPUs included, accelerate would take from the user's saved config.
    with tempfile.NamedTemporaryFile("w", suffix=".json") as config:
        print(json.dumps(_accelerate_config(int(argv[0]))), file=config, flush=True)
        arguments = launch_command_parser().parse_args(["--config_file", config.name, *argv[1:]])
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
