"""`python -m gradsync.launch train.py`: starts this host's ranks, and restarts each that fails.

Unlike torchrun it leaves the other ranks running, so it suits a script that passes `min_ranks`.
It exits with 0 if a rank of the job has, and otherwise with the status of the first failure.
"""

import argparse
import os
import sys
from collections.abc import Iterator

from gradsync._launcher.finish import Finish, SharedFinish
from gradsync._launcher.options import has_several_hosts, parse
from gradsync._launcher.supervisor import Supervisor, say
from gradsync._launcher.worker import Worker
from gradsync._store_server import LOOPBACK, Address, StoreServer

__all__: list[str] = []


def _start_workers(options: argparse.Namespace, store: Address) -> Iterator[Worker]:
    python = [sys.executable, "-u", *(["-m"] if options.module else [])]
    command = [*([] if options.no_python else python), options.script, *options.arguments]
    local_size = options.nproc_per_node
    shared = {
        **({"OMP_NUM_THREADS": "1"} if local_size > 1 else {}),
        **({"GLOO_SOCKET_IFNAME": "lo"} if options.store is None else {}),
        **os.environ,
        "WORLD_SIZE": str(options.nnodes * local_size),
        "LOCAL_WORLD_SIZE": str(local_size),
        "GROUP_RANK": str(options.node_rank),
        "GRADSYNC_STORE": str(store),
        "TORCHELASTIC_MAX_RESTARTS": str(options.max_restarts),
    }
    for local_rank in range(local_size):
        rank = options.node_rank * local_size + local_rank
        yield Worker(rank, command, {**shared, "RANK": str(rank), "LOCAL_RANK": str(local_rank)})


def _main() -> int:
    options = parse(__doc__)
    store = options.store
    try:
        if store is None:
            server = StoreServer(LOOPBACK)
            store = server.address
        finish = SharedFinish(store) if has_several_hosts(options) else Finish()
    except (OSError, RuntimeError) as error:
        say(f"cannot use the store at {store or LOOPBACK}: {error}")
        return 1
    try:
        supervisor = Supervisor(finish, options.max_restarts, options.exit_timeout)
        return supervisor.run(_start_workers(options, store))
    except OSError as error:
        say(f"cannot start {options.script}: {error}")
        return 1


if __name__ == "__main__":
    sys.exit(_main())
