"""A chaos job's log: one file of JSON lines, to which all its processes append."""

import json
import os
import time


class Log:
    def __init__(self, path):
        self._appending = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND)
        self._reading = os.open(path, os.O_RDONLY)
        self._unfinished = b""
        self.records = []

    def write(self, what, **fields):
        line = json.dumps({"what": what, "time": time.monotonic(), **fields})
        os.write(self._appending, f"{line}\n".encode())

    def read(self):
        """The records that are new since the last call."""
        while data := os.read(self._reading, 1 << 20):
            self._unfinished += data
        *lines, self._unfinished = self._unfinished.split(b"\n")
        # A process that is killed as it writes can leave the start of a line before another's.
        new = [json.loads(line[line.rindex(b'{"what"') :]) for line in lines]
        self.records += new
        return new
