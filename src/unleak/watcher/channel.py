"""What the agent, its snapshots and the analyst say to each other.

The agent sends datagrams, and never waits. Each snapshot gets a stream of its own, on which it waits for its turn,
sends its summary, learns what has grown, explains that, and proves what is asked of it.
"""

import os
import pickle
import socket
from dataclasses import dataclass
from typing import Any

from unleak.findings import Collected, Holder, Loop

# From the analyst to the agent.
JUDGED_FLAT, JUDGED_GROWING, STOP = b".", b"+", b"!"

LARGEST_DATAGRAM = 1 << 16


@dataclass(frozen=True)
class Settings:
    descriptor: int
    loop: tuple[str, int] | None = None
    collects: bool = False


@dataclass(frozen=True)
class Status:
    """What the agent knows apart from snapshots. Each replaces the one before."""

    has_framework: bool = False
    longest_loop: Loop | None = None
    is_idle: bool = False  # that loop neither computes nor allocates, so no snapshot was taken of it
    limits: tuple[str, ...] = ()
    collected: Collected | None = None
    has_failed: bool = False  # the rest of the run was not watched
    largest_holders: tuple[Holder, ...] = ()
    flat_seconds: int = 0


@dataclass(frozen=True)
class SnapshotTaken:
    """Comes with the descriptor of the snapshot's stream."""

    pid: int | None  # None if it is being read in the program's own process
    nest: int
    window: int


class Stream:
    def __init__(self, connection: socket.socket) -> None:
        self.connection = connection

    def send(self, message: object) -> None:
        data = pickle.dumps(message)
        self.connection.sendall(len(data).to_bytes(8) + data, getattr(socket, "MSG_NOSIGNAL", 0))

    def receive(self) -> Any:
        return pickle.loads(self._read(int.from_bytes(self._read(8))))

    def _read(self, size: int) -> bytearray:
        data = bytearray()
        while len(data) < size:
            if not (part := self.connection.recv(size - len(data))):
                raise EOFError
            data += part
        return data


class Line:
    """The agent's end of the datagram socket. The program may close any descriptor and reuse its number."""

    def __init__(self, descriptor: int) -> None:
        os.set_inheritable(descriptor, False)
        self._descriptor = descriptor
        self._identity = os.fstat(descriptor)

    def send(self, message: object, *descriptors: int) -> None:
        connection = self._borrow()
        try:
            socket.send_fds(connection, [pickle.dumps(message)], descriptors)
        finally:
            connection.detach()

    def receive(self) -> bytes:
        """Everything that has arrived."""
        connection = self._borrow()
        received = b""
        try:
            while True:
                received += connection.recv(1)
        except BlockingIOError:
            return received
        finally:
            connection.detach()

    def _borrow(self) -> socket.socket:
        if not os.path.samestat(os.fstat(self._descriptor), self._identity):
            raise OSError("the program closed unleak's connection")
        connection = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM, 0, self._descriptor)
        connection.setblocking(False)
        return connection


def line_pair() -> tuple[socket.socket, socket.socket]:
    """The analyst's end and the agent's."""
    return socket.socketpair(socket.AF_UNIX, socket.SOCK_DGRAM)


def stream_pair() -> tuple[socket.socket, socket.socket]:
    """Blocking, whatever default timeout the program has set."""
    ours, theirs = socket.socketpair()
    ours.settimeout(None)
    theirs.settimeout(None)
    return ours, theirs
