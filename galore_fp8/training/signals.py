"""Turn SIGTERM and Ctrl-C, at any rank, into one decision of all ranks to stop after the same step."""

import os
import signal
import threading
import time
from types import FrameType
from typing import Any, Self

from galore_fp8.training.parallel import World

_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP)
_ORPHANED = 1000
# A terminal and a launcher may both deliver one Ctrl-C.
_ECHO_SECONDS = 2.0
_FIRST_PARENT = os.getppid()


class StopSignals:
    """Inside this context the signals only leave a note. A second Ctrl-C still interrupts."""

    def __init__(self, world: World) -> None:
        self._channel = world.steps
        # accelerate's launcher of a single process passes no signal on, and no launcher passes SIGKILL on.
        self._has_launcher = "TORCHELASTIC_RUN_ID" in os.environ or "ACCELERATE_DYNAMO_BACKEND" in os.environ
        self._received = 0
        self._received_at = 0.0
        self._previous: dict[signal.Signals, Any] = {}

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            for number in _SIGNALS:
                # Under nohup a hang-up must go on meaning nothing.
                if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:
                    self._previous[number] = signal.signal(number, self._note)
        return self

    def __exit__(self, *exception: object) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def requested(self) -> str | None:
        """Why all ranks should stop now, or None. Every rank calls it once a step; no GPU is waited for."""
        orphaned = self._has_launcher and os.getppid() != _FIRST_PARENT
        reason = self._channel.max(self._received or orphaned * _ORPHANED)
        if not reason:
            return None
        return "the launcher's exit" if reason == _ORPHANED else signal.Signals(reason).name

    def _note(self, number: int, frame: FrameType | None) -> None:
        if not self._received:
            self._received, self._received_at = number, time.monotonic()
        elif number == signal.SIGINT and time.monotonic() - self._received_at > _ECHO_SECONDS:
            raise KeyboardInterrupt
