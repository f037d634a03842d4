"""Where processes find each other: a store of torch's that can be reached at one address only."""

import os
import socket
import tempfile
from datetime import timedelta
from typing import Any

from torch.distributed import FileStore, Store, TCPStore  # type: ignore[attr-defined]

from rl_config.support.endpoints import is_loopback

Place = dict[str, Any]
"""What `join_meeting` needs. It holds only what JSON can."""


def reserve_port(address: str) -> socket.socket:
    """While it is open, its port is taken for everyone who asks for a free one. A server may still bind it."""
    reserved = socket.socket(socket.AF_INET6 if ":" in address else socket.AF_INET)
    reserved.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    reserved.bind((address, 0))
    return reserved


def serve_store(reserved: socket.socket, timeout: timedelta) -> TCPStore:
    """A store that takes over this socket. With one of its own, it would listen on every interface."""
    host, port = reserved.getsockname()[:2]
    reserved.listen(socket.SOMAXCONN)
    return TCPStore(
        host, port, is_master=True, timeout=timeout, wait_for_workers=False, master_listen_fd=reserved.detach()
    )


def open_meeting(host: str, size: int, timeout: timedelta, folder: str | None = None) -> tuple[Store, Place]:
    """A new store for `size` processes, or with -1 for any number. `host` is this machine's address.

    Keep the store for as long as the others need it. For a loopback address it is a file, by default a temporary one.
    """
    if not is_loopback(host):
        store = serve_store(reserve_port(host), timeout)
        return store, {"host": host, "port": store.port, "size": size}
    # A TCPStore asks DNS for its peers' names even then. A FileStore removes its file when all have left.
    descriptor, file = tempfile.mkstemp(prefix="rl-meeting-", dir=folder)
    os.close(descriptor)
    place = {"file": file, "size": size}
    return join_meeting(place, timeout), place


def join_meeting(place: Place, timeout: timedelta) -> Store:
    if "file" not in place:
        return TCPStore(place["host"], place["port"], timeout=timeout)
    store = FileStore(place["file"], place["size"])
    store.set_timeout(timeout)
    return store
