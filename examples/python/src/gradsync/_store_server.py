"""Serves a c10d `TCPStore` on one address."""

import argparse
import socket
from dataclasses import dataclass


@dataclass(frozen=True)
class Address:
    host: str
    port: int

    @staticmethod
    def parse(text: str) -> "Address":
        """Reads a command line's HOST:PORT, where an IPv6 address stands in brackets."""
        host, _, port = text.rpartition(":")
        host = host.removeprefix("[").removesuffix("]")
        if not host or "/" in host or not port.isdecimal() or int(port) > 65535:
            raise argparse.ArgumentTypeError(f"{text!r} is not HOST:PORT")
        return Address(host, int(port))

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


LOOPBACK = Address("127.0.0.1", 0)


class StoreServer:
    """Serves from a thread of its own while it lives. Port 0 stands for any free port."""

    def __init__(self, address: Address) -> None:
        # TCPStore's own socket would listen on every interface, whatever host it is given.
        family, _, _, _, where = socket.getaddrinfo(
            address.host, address.port, type=socket.SOCK_STREAM
        )[0]
        listener = socket.create_server(where, family=family, backlog=socket.SOMAXCONN)
        self.address = Address(*listener.getsockname()[:2])

        # Importing PyTorch takes seconds, so a bad address fails first.
        from torch._C._distributed_c10d import TCPStore

        self._store = TCPStore(
            self.address.host,
            self.address.port,
            is_master=True,
            wait_for_workers=False,
            master_listen_fd=listener.detach(),
        )
