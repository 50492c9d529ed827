"""The processes of one chaos job: it starts them, signals them, and waits for what they log."""

import ctypes
import faulthandler
import mmap
import os
import signal
import time
from dataclasses import asdict, dataclass

import chaos_rank
from chaos_log import Log
from chaos_network import STORE_ADDRESS, Network, fork
from gradsync._store_server import LOOPBACK, Address, StoreServer

PAUSE = 0.05  # between steps, so that several jobs fit on few cores
PATIENCE = 30  # seconds beyond the deadline until a wait counts as a hang


@dataclass(frozen=True)
class Settings:
    layout: str  # "shm", "gloo", "mixed" (by GRADSYNC_HOST) or "namespaces"
    world: int
    ranks_per_host: int
    min_ranks: int
    deadline: float
    uses_range: bool
    uses_group: bool
    spare_ranks: int = 1  # that may come, beyond `world`

    def host(self, rank):
        return rank // self.ranks_per_host


class Controls(ctypes.Structure):
    """In memory that the ranks share with the job."""

    _fields_ = (("go", ctypes.c_bool), ("pause", ctypes.c_double), ("last_step", ctypes.c_int64))


@dataclass(eq=False)
class Process:
    number: int
    rank: int
    pid: int
    began: float
    killed: bool = False
    status: int | None = None
    step: dict | None = None  # the last that it logged
    ending: dict | None = None  # its "stopped" or "finished"


class BrokenRuleError(Exception):
    pass


class Job:
    """`members` are the processes that should be training."""

    def __init__(self, settings, folder):
        self.settings, self._folder = settings, folder
        self.log = Log(folder / "log")
        self.log.write("settings", **asdict(settings))
        self.controls = Controls.from_buffer(mmap.mmap(-1, ctypes.sizeof(Controls)))
        self.controls.pause, self.controls.last_step = PAUSE, 1 << 30
        self.processes, self.members = [], []
        self.join_seconds = 0.2  # from the latest newcomer's start to its first step
        hosts = settings.host(settings.world + settings.spare_ranks - 1) + 1
        self.network = Network(hosts) if settings.layout == "namespaces" else None
        self._start_store()
        for rank in range(settings.world):
            self.start(rank)
        self.controls.go = True  # on a busy machine the forks can take longer than the deadline

    def start(self, rank):
        number, host = len(self.processes), self.settings.host(rank)
        restarts = sum(process.rank == rank for process in self.processes)

        def main():
            errors = os.open(self._folder / f"process{number}.txt", os.O_WRONLY | os.O_CREAT)
            os.dup2(errors, 2)
            faulthandler.enable(2)
            faulthandler.register(signal.SIGUSR1, 2)
            os.environ.update(
                RANK=str(rank),
                WORLD_SIZE=str(self.settings.world),
                GRADSYNC_STORE=self._store_address,
                TORCHELASTIC_RESTART_COUNT=str(restarts),
                GLOO_SOCKET_IFNAME="data" if self.network else "lo",
            )
            if self.settings.layout in ("mixed", "namespaces"):
                os.environ["GRADSYNC_HOST"] = f"host{host}"
            chaos_rank.train(self.settings, self.controls, self.log, number)

        self.log.write("start", process=number, rank=rank)
        pid = self.network.fork_on(host, main) if self.network else fork(main)
        self.processes.append(Process(number, rank, pid, time.monotonic()))
        self.members.append(self.processes[-1])
        return self.processes[-1]

    def send(self, process, number):
        self.log.write(number.name, process=process.number, rank=process.rank)
        if process.status is None:
            os.kill(process.pid, number)

    def kill(self, process):
        process.killed = True
        self.send(process, signal.SIGKILL)
        self.expel(process)

    def expel(self, *processes):
        """From now on the others must train without them."""
        self.members = [member for member in self.members if member not in processes]

    def settle(self, doubtful=()):
        """Waits until exactly the members train together. The doubtful may stop instead."""
        since = time.monotonic()
        streak = {}

        def steady():
            self.expel(*(process for process in doubtful if process.ending))
            ranks = sorted(member.rank for member in self.members)
            for member in self.members:
                if member.ending or member.status is not None:
                    raise BrokenRuleError(f"wrong stop: {self._describe(member)}")
                step = member.step
                if not step or step["time"] < since or step["ranks"] != ranks:
                    streak.pop(member, None)
                elif step["outcome"] == "reduced":
                    streak.setdefault(member, step["step"])
            return all(m in streak and m.step["step"] > streak[m] for m in self.members)

        self._wait(steady, "the members to train together")

    def await_ending(self, processes, ending):
        """Waits until each has logged `ending` and exited."""
        self._poll()
        limits = {p: p.step["step"] + 30 if p.step else -1 for p in processes}

        def all_exited():
            for process, limit in limits.items():
                if process.step and process.step["step"] > limit:
                    raise BrokenRuleError(f"goes on: {self._describe(process)}, not {ending}")
            return all(process.status is not None for process in processes)

        self._wait(all_exited, f"ranks to be {ending}")
        for process in processes:
            if process.status != 0 or process.ending["what"] != ending:
                raise BrokenRuleError(f"wrong ending: {self._describe(process)}, not {ending}")
        self.expel(*processes)

    def finish(self):
        self._poll()
        if self.members:
            self.controls.last_step = max(member.step["step"] for member in self.members) + 10
            self.await_ending(self.members, "finished")

    def close(self):
        for pid in [p.pid for p in self.processes if p.status is None] + [self._store]:
            os.kill(pid, signal.SIGKILL)
            os.waitpid(pid, 0)
        if self.network:
            self.network.close()
        self.log.read()

    def _start_store(self):
        reading, writing = os.pipe()

        def serve():
            os.dup2(os.open(self._folder / "store.txt", os.O_WRONLY | os.O_CREAT), 2)
            server = StoreServer(Address(STORE_ADDRESS, 0) if self.network else LOOPBACK)
            os.write(writing, str(server.address).encode())
            signal.pause()

        self._store = fork(serve)
        os.close(writing)
        self._store_address = os.read(reading, 100).decode()
        os.close(reading)

    def _poll(self):
        for process in self.processes:
            if process.status is None:
                pid, status = os.waitpid(process.pid, os.WNOHANG)
                process.status = os.waitstatus_to_exitcode(status) if pid else None
        for record in self.log.read():
            if record["what"] == "step":
                process = self.processes[record["process"]]
                if process.step is None:
                    self.join_seconds = min(1, record["time"] - process.began)
                process.step = record
            elif record["what"] in ("stopped", "finished"):
                self.processes[record["process"]].ending = record
        for process in self.processes:
            if process.status and not process.killed:
                raise BrokenRuleError(f"crash: {self._describe(process)}")

    def _wait(self, condition, what):
        limit = time.monotonic() + self.settings.deadline + PATIENCE
        while time.monotonic() < limit:
            self._poll()
            if condition():
                return
            time.sleep(0.02)
        alive = [process for process in self.processes if process.status is None]
        for process in alive:
            self.send(process, signal.SIGUSR1)  # leaves its stack in its file
        time.sleep(0.5)
        raise BrokenRuleError(f"hang: waited for {what}. {'; '.join(map(self._describe, alive))}")

    def _describe(self, process):
        text = f"process {process.number} (rank {process.rank})"
        if step := process.step:
            text += f" after step {step['step']} with {step['ranks']}"
        if process.ending:
            return f"{text} {process.ending['what']} {process.ending.get('message', '')}"
        if process.status is not None:
            last = (self._folder / f"process{process.number}.txt").read_text().splitlines()[-1:]
            return f"{text} exited with {process.status} {last}"
        return text
