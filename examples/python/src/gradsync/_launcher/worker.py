"""One rank's process, which leads a process group so that its children end with it."""

import contextlib
import ctypes
import os
import signal
import subprocess
from collections.abc import Mapping, Sequence

_PR_SET_PDEATHSIG = 1


class Worker:
    def __init__(self, rank: int, command: Sequence[str], environment: Mapping[str, str]) -> None:
        self.rank = rank
        self.restarts = 0
        self._command = command
        self._environment = environment
        self._process = self._start()

    def restart(self) -> None:
        self.restarts += 1
        self._process = self._start()

    def poll(self) -> int | None:
        """None while it runs. Then its exit status, or the negated signal that ended it."""
        if self._process.returncode is not None:
            return self._process.returncode
        if os.waitid(os.P_PID, self._process.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT) is None:
            return None
        return self.kill()

    def send(self, number: int) -> None:
        """Signals the group. Until the process is reaped, no other group can have its id."""
        if self._process.returncode is None:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self._process.pid, number)

    def kill(self) -> int:
        """Its children too: they would keep its sockets open, and so hide its death."""
        self.send(signal.SIGKILL)
        return self._process.wait()

    def _start(self) -> "subprocess.Popen[bytes]":
        launcher, prctl = os.getpid(), ctypes.CDLL(None).prctl

        def die_with_the_launcher() -> None:
            prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
            if os.getppid() != launcher:
                os._exit(1)

        return subprocess.Popen(
            self._command,
            env={**self._environment, "TORCHELASTIC_RESTART_COUNT": str(self.restarts)},
            start_new_session=True,
            preexec_fn=die_with_the_launcher,
        )
