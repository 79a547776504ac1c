"""Ctrl-C, SIGTERM and SIGHUP: a run writes a checkpoint and stops, unless its environments keep it from that."""

import signal
import sys
import threading
import time
from contextlib import ExitStack, suppress
from typing import Any, NoReturn

from cenra_envs.processes import STOP_SIGNALS, Workers

PATIENCE = 5  # seconds that a run which has been told to stop waits for one answer from its environments


class Signals:
    def __init__(self, workers: Workers, cleanup: ExitStack) -> None:
        self.workers, self.cleanup = workers, cleanup
        self.received: int | None = None
        self.at_once: str | None = None  # once there is nothing left to save: what to say on stopping
        if threading.current_thread() is threading.main_thread():  # no other may have handlers
            for number in STOP_SIGNALS:
                if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
                    cleanup.callback(signal.signal, number, signal.signal(number, self.note))

    def note(self, number: int, _frame: Any) -> None:
        first, twice, self.received = not self.received, self.received == number == signal.SIGINT, number
        if self.at_once or twice:
            self.stop(self.at_once or "Interrupted twice, so no new checkpoint was written.")
        if first:
            self.cleanup.callback(signal.signal, signal.SIGALRM, signal.signal(signal.SIGALRM, self.look_for_a_hang))
            self.cleanup.callback(signal.setitimer, signal.ITIMER_REAL, 0)
            signal.setitimer(signal.ITIMER_REAL, 0.5, 0.5)

    def look_for_a_hang(self, *_: Any) -> None:
        if (since := self.workers.waiting_since) and time.monotonic() - since > PATIENCE:
            self.stop("An environment does not answer, so no new checkpoint was written. The last one, if any, stands.")

    def stop(self, message: str) -> NoReturn:
        """As Python ends on that signal: with KeyboardInterrupt, or else with the signal's exit status."""
        signal.setitimer(signal.ITIMER_REAL, 0)
        if self.received == signal.SIGINT:
            raise KeyboardInterrupt(message)
        with suppress(OSError):  # the terminal may be gone
            print(message, file=sys.stderr, flush=True)
        raise SystemExit(128 + (self.received or 0))
