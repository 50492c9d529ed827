"""Whether a worker of the job has finished, on this host or on another."""

import contextlib
import threading
from datetime import timedelta

from gradsync._store_server import Address

_KEY = "gradsync/launch/finished"
_STORE_TIMEOUT = timedelta(seconds=60)
_POLL_SECONDS = 0.5


class Finish:
    """For a job on one host."""

    def __init__(self) -> None:
        self._finished = threading.Event()

    def announce(self) -> None:
        self._finished.set()

    def seen(self) -> bool:
        return self._finished.is_set()

    def settle(self) -> None:
        """Called when the last local worker has ended."""


class SharedFinish(Finish):
    """For several hosts, through a count in the store, which may have served earlier jobs.

    A thread talks to the store, so that restarts and signals do not wait for a broken network.
    """

    def __init__(self, address: Address) -> None:
        super().__init__()
        self._address = address
        self._settling = threading.Event()
        self._connect()
        self._count_at_start = self._store.add(_KEY, 0)
        self._thread = threading.Thread(target=self._exchange, daemon=True)
        self._thread.start()

    def settle(self) -> None:
        self._settling.set()
        self._thread.join(10 * _POLL_SECONDS)

    def _connect(self) -> None:
        from torch._C._distributed_c10d import TCPStore

        self._store = TCPStore(self._address.host, self._address.port, timeout=_STORE_TIMEOUT)

    def _exchange(self) -> None:
        last = False
        while not last:
            last = self._settling.wait(_POLL_SECONDS)
            try:
                if self._store.add(_KEY, int(self.seen())) > self._count_at_start:
                    self._finished.set()
                    return
            except RuntimeError:
                if not last:
                    with contextlib.suppress(RuntimeError):
                        self._connect()
