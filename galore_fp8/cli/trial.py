"""The process of one trial of a sweep: it loads torch, waits to be told what to train, and trains that."""

import json
import os
import signal
import sys
import threading
from importlib import import_module
from pathlib import Path

from galore_fp8.cli.main import main as run_command

# torch's optimizers import the last of these when they are first used.
_SLOW_IMPORTS = ("galore_fp8.cli.train", "galore_fp8.training.loop", "torch._dynamo")


def main() -> int:
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # The sweep reports a Ctrl-C; no traceback is needed here.
    for module in _SLOW_IMPORTS:
        import_module(module)
    if not (line := sys.stdin.readline()):
        return 0
    log, arguments = json.loads(line)
    with Path(log).open("ab") as file:
        for stream in (sys.stdout, sys.stderr):
            os.dup2(file.fileno(), stream.fileno())
    threading.Thread(target=_stop_with_the_sweep, daemon=True).start()
    return run_command(["train", *arguments])


def _stop_with_the_sweep() -> None:
    os.read(sys.stdin.fileno(), 1)  # returns once the sweep's end of the pipe is closed
    os.kill(os.getpid(), signal.SIGTERM)  # on which the trainer saves a checkpoint


if __name__ == "__main__":
    sys.exit(main())
