"""`python -m gradsync.store HOST:PORT`: the store of a job whose ranks may die and come back.

It prints the value for GRADSYNC_STORE once it listens, and serves until a signal ends it.
Whoever can reach it can join the job, so give it an address on a private network.
"""

import argparse
import signal
import sys

from gradsync._store_server import LOOPBACK, Address, StoreServer

__all__: list[str] = []


def _main() -> None:
    parser = argparse.ArgumentParser(prog="python -m gradsync.store", description=__doc__)
    parser.add_argument(
        "address",
        nargs="?",
        type=Address.parse,
        default=LOOPBACK,
        metavar="HOST:PORT",
        help="where to listen; port 0 takes a free one (default: %(default)s)",
    )
    address = parser.parse_args().address
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # Ctrl-C needs no traceback
    try:
        server = StoreServer(address)
    except OSError as error:
        sys.exit(f"gradsync.store: cannot listen on {address}: {error}")
    print(server.address, flush=True)
    while True:
        signal.pause()


if __name__ == "__main__":
    _main()
