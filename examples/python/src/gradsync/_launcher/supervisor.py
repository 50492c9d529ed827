"""Restarts the workers that fail, passes signals on, and works out the exit status."""

import contextlib
import signal
import sys
import time
from collections.abc import Iterable

from gradsync._launcher.finish import Finish
from gradsync._launcher.worker import Worker

_ENDING_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT)
_GRACE_SECONDS = 30  # from such a signal to SIGKILL, as in torchrun
_POLL_SECONDS = 0.05


def say(text: str) -> None:
    with contextlib.suppress(OSError):  # the terminal may be gone
        sys.stderr.write(f"gradsync.launch: {text}\n")


def _describe(status: int) -> str:
    if status < 0:
        return f"was ended by signal {-status} ({signal.strsignal(-status)})"
    return f"exited with status {status}"


class Supervisor:
    def __init__(self, finish: Finish, max_restarts: int, exit_timeout: float) -> None:
        self._finish = finish
        self._max_restarts = max_restarts
        self._exit_timeout = exit_timeout
        self._running: list[Worker] = []
        self._signals: list[int] = []
        self._first_failure = 0

    def run(self, workers: Iterable[Worker]) -> int:
        """Takes workers that start as they are iterated, and leaves none running."""
        for number in _ENDING_SIGNALS:
            if signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
                signal.signal(number, lambda received, _: self._signals.append(received))
        try:
            for worker in workers:
                self._running.append(worker)
            self._watch()
            if self._signals:
                self._pass_signal_on()
        finally:
            for worker in self._running:
                worker.kill()
            self._finish.settle()
        if self._signals:
            return 128 + self._signals[0]
        return 0 if self._finish.seen() else self._first_failure

    def _watch(self) -> None:
        unfinished_at = time.monotonic()
        while self._running and not self._signals:
            ended = [(s, worker) for worker in self._running if (s := worker.poll()) is not None]
            if any(status == 0 for status, _ in ended):
                self._finish.announce()
            for status, worker in ended:
                if status == 0 or not self._restart(worker, status):
                    self._running.remove(worker)
            if not self._finish.seen():
                unfinished_at = time.monotonic()
            elif time.monotonic() - unfinished_at > self._exit_timeout:
                for worker in self._running:
                    say(f"rank {worker.rank} has outlasted --exit-timeout, and is killed.")
                return
            time.sleep(_POLL_SECONDS)

    def _restart(self, worker: Worker, status: int) -> bool:
        self._first_failure = self._first_failure or (status if status > 0 else 128 - status)
        failure = f"rank {worker.rank} {_describe(status)}."
        if self._finish.seen():
            say(f"{failure} The job has finished, so it is not restarted.")
            return False
        if worker.restarts == self._max_restarts:
            say(f"{failure} It has no restart left (--max-restarts={self._max_restarts}).")
            return False
        say(f"{failure} Restart {worker.restarts + 1} of {self._max_restarts}.")
        try:
            worker.restart()
        except OSError as error:  # the other workers can go on without it
            say(f"cannot restart rank {worker.rank}: {error}")
            return False
        return True

    def _pass_signal_on(self) -> None:
        """Returns when the workers have ended, the grace is over, or a second signal comes."""
        for worker in self._running:
            worker.send(self._signals[0])
            worker.send(signal.SIGCONT)
        limit = time.monotonic() + _GRACE_SECONDS
        while len(self._signals) == 1 and time.monotonic() < limit:
            if None not in [worker.poll() for worker in self._running]:
                return
            time.sleep(_POLL_SECONDS)
