"""The launcher's command line, which is spelled like torchrun's where that makes sense."""

import argparse
import math
import os
from collections.abc import Callable
from typing import NoReturn

from gradsync._store_server import Address

_RENDEZVOUS_OPTIONS = (
    *("master-addr", "master-port", "local-addr"),
    *("rdzv-backend", "rdzv-endpoint", "rdzv-id", "rdzv-conf"),
)


def parse(description: str | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="python -m gradsync.launch", description=description, allow_abbrev=False
    )
    for name, read, default, meaning in [
        ("nproc-per-node", _processes, 1, "ranks on each host, or gpu, cpu or auto"),
        ("nnodes", _hosts, 1, "hosts, each with a launcher of its own"),
        ("node-rank", _at_least(0), 0, "this host's number; --nnodes or more adds a host to a job"),
        ("max-restarts", _at_least(0), 3, "restarts of each rank"),
    ]:
        text = f"{meaning} (default: {default})"
        parser.add_argument(*_spellings(name), type=read, default=default, metavar="N", help=text)
    store = parser.add_mutually_exclusive_group()
    store.add_argument(
        "--store",
        type=Address.parse,
        metavar="HOST:PORT",
        help="a running `python -m gradsync.store`",
    )
    store.add_argument(
        "--standalone", action="store_true", help="run a store on loopback (the default)"
    )
    parser.add_argument(
        *_spellings("exit-timeout"),
        type=float,
        default=math.inf,
        metavar="SECONDS",
        help="kill the ranks that still run this long after one has finished (default: never)",
    )
    for name in _RENDEZVOUS_OPTIONS:
        parser.add_argument(*_spellings(name), type=_refuse_rendezvous, help=argparse.SUPPRESS)
    kind = parser.add_mutually_exclusive_group()
    kind.add_argument("-m", "--module", action="store_true", help="SCRIPT is a module's name")
    kind.add_argument(*_spellings("no-python"), action="store_true", help="SCRIPT is a program")
    parser.add_argument("script", metavar="SCRIPT")
    parser.add_argument("arguments", nargs=argparse.REMAINDER, metavar="ARGUMENT")

    options = parser.parse_args()
    if not options.exit_timeout >= 0:
        parser.error("--exit-timeout must be at least 0")
    if has_several_hosts(options) and options.store is None:
        parser.error("several hosts need --store: start `python -m gradsync.store HOST:PORT` first")
    if not (options.module or options.no_python or os.path.exists(options.script)):
        parser.error(f"there is no script {options.script}")
    return options


def has_several_hosts(options: argparse.Namespace) -> bool:
    return bool(options.nnodes > 1 or options.node_rank > 0)


def _spellings(name: str) -> list[str]:
    return list(dict.fromkeys([f"--{name}", f"--{name.replace('-', '_')}"]))


def _at_least(least: int) -> Callable[[str], int]:
    def read(text: str) -> int:
        if not text.isdecimal() or int(text) < least:
            raise argparse.ArgumentTypeError(f"{text!r} is no whole number of at least {least}")
        return int(text)

    return read


def _processes(text: str) -> int:
    if text in ("gpu", "auto"):
        import torch  # takes seconds, so only when it is needed

        if gpus := torch.cuda.device_count():
            return gpus
        if text == "gpu":
            raise argparse.ArgumentTypeError("PyTorch sees no GPU")
    return len(os.sched_getaffinity(0)) if text in ("cpu", "auto") else _at_least(1)(text)


def _hosts(text: str) -> int:
    if ":" in text:
        raise argparse.ArgumentTypeError(
            "give the number of hosts that the job starts with. The script's min_ranks is the "
            "lower limit, and further hosts can join through --store"
        )
    return _at_least(1)(text)


def _refuse_rendezvous(_text: str) -> NoReturn:
    raise argparse.ArgumentTypeError(
        "the ranks meet in a store that outlives them. On one host leave this out, and on several "
        "start `python -m gradsync.store HOST:PORT` and pass --store HOST:PORT"
    )
