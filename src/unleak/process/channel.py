"""The sockets that carry the messages of `protocol`.

The agent sends datagrams, and never waits. Each copy of the program gets a stream of its own.
"""

import contextlib
import fcntl
import os
import pickle
import resource
import socket
import struct
import threading
from collections.abc import Callable
from typing import TypeVar

from unleak.process.with_gil import is_quiet
from unleak.protocol import Failure

T = TypeVar("T")

_LARGEST_DATAGRAM = 1 << 16
_LARGEST_TO_AGENT = 1 << 10  # its messages have no text, and its buffer shows on the program's meter
_HIGH_DESCRIPTOR = 500
_JOINING_SECONDS = 2.0


class FailedCopy(Exception):
    """A copy of the process raised an error. The message describes it."""


class Stream:
    def __init__(self, connection: socket.socket) -> None:
        self.connection = connection

    def send(self, message: object) -> None:
        data = pickle.dumps(message)
        self.connection.sendall(len(data).to_bytes(8) + data, getattr(socket, "MSG_NOSIGNAL", 0))

    def receive(self, expected: type[T]) -> T:
        message = pickle.loads(self._read(int.from_bytes(self._read(8))))
        if isinstance(message, Failure):
            raise FailedCopy(message.reason)
        if not isinstance(message, expected):
            raise TypeError(f"expected {expected.__name__}, but got {type(message).__name__}")
        return message

    def _read(self, size: int) -> bytearray:
        data = bytearray()
        while len(data) < size:
            if not (part := self.connection.recv(size - len(data))):
                raise EOFError
            data += part
        return data


class AgentSocket:
    """The agent's end of its connection. Each use checks the descriptor, which the program may close and reuse."""

    def __init__(self, descriptor: int) -> None:
        os.set_inheritable(descriptor, False)
        self._descriptor = descriptor
        self._identity = os.fstat(descriptor)

    def send(self, message: object, *descriptors: int) -> None:
        connection = self._borrow()
        try:
            send_datagram(connection, message, *descriptors)
        finally:
            connection.detach()

    def receive(self) -> list[object]:
        """Everything that has arrived."""
        received: list[object] = []
        while not is_quiet(self._descriptor):
            connection = self._borrow()
            try:
                received.append(receive_datagram(connection, _LARGEST_TO_AGENT)[0])
            except BlockingIOError:  # another thread was first
                break
            finally:
                connection.detach()
        return received

    def _borrow(self) -> socket.socket:
        if not os.path.samestat(os.fstat(self._descriptor), self._identity):
            raise OSError("the program closed unleak's connection")
        connection = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM, 0, self._descriptor)
        connection.setblocking(False)
        return connection


def send_datagram(connection: socket.socket, message: object, *descriptors: int, flags: int = 0) -> None:
    if descriptors:
        socket.send_fds(connection, [pickle.dumps(message)], descriptors)
    else:
        connection.send(pickle.dumps(message), flags)


def receive_datagram(connection: socket.socket, largest: int = _LARGEST_DATAGRAM) -> tuple[object, list[int]]:
    data, descriptors, _, _ = socket.recv_fds(connection, largest, 1)
    return pickle.loads(data), descriptors


def datagram_pair() -> tuple[socket.socket, socket.socket]:
    """The supervisor's end and the agent's."""
    return socket.socketpair(socket.AF_UNIX, socket.SOCK_DGRAM)


def out_of_the_way(descriptor: int) -> int:
    """Duplicate a descriptor to a high, inheritable number, so that the program gets the numbers it would have had."""
    most = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    return fcntl.fcntl(descriptor, fcntl.F_DUPFD, min(_HIGH_DESCRIPTOR, most // 2))


def join(address: str) -> int:
    """Hand a new pair of sockets to the supervisor that listens there. The result is the agent's descriptor."""
    supervisors, agents = datagram_pair()
    with supervisors, agents, socket.socket(socket.AF_UNIX) as connection:
        connection.settimeout(_JOINING_SECONDS)
        connection.connect(f"\0{address}")
        peer(connection)
        descriptor = out_of_the_way(agents.fileno())
        socket.send_fds(connection, [struct.pack("ii", os.getpid(), descriptor)], [supervisors.fileno(), descriptor])
        return descriptor


def joined(connection: socket.socket) -> tuple[int, int, tuple[socket.socket, socket.socket]]:
    """The other side of `join`: the process, its descriptor, and the sockets."""
    pid = peer(connection)
    connection.settimeout(_JOINING_SECONDS)
    data, descriptors, _, _ = socket.recv_fds(connection, struct.calcsize("ii"), 2)
    sockets = [socket.socket(fileno=descriptor) for descriptor in descriptors]
    if len(sockets) != 2 or struct.unpack("ii", data)[0] != pid:  # in another namespace, its pids are not ours
        raise ConnectionRefusedError
    return pid, struct.unpack("ii", data)[1], (sockets[0], sockets[1])


def listen(address: str) -> socket.socket:
    """Listen at an abstract address, which leaves no file behind. Only Linux has those."""
    entrance = socket.socket(socket.AF_UNIX)
    entrance.bind(f"\0{address}")
    entrance.listen(socket.SOMAXCONN)
    return entrance


def accept_each(entrance: socket.socket, take: Callable[[socket.socket], None]) -> None:
    """Call `take` in a new thread for each connection, until `entrance` is closed."""
    with contextlib.suppress(OSError):
        while True:
            threading.Thread(target=take, args=[entrance.accept()[0]], daemon=True).start()


def credentials(connection: socket.socket) -> tuple[int, int]:
    """The pid and the user at its other end."""
    pid, user, _ = struct.unpack("iII", connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
    return pid, user


def peer(connection: socket.socket) -> int:
    """The pid at the other end. Raises if that is another user, because messages are pickles."""
    pid, user = credentials(connection)
    if user != os.geteuid():
        raise ConnectionRefusedError
    return pid


def stream_pair() -> tuple[socket.socket, socket.socket]:
    """A pair of blocking sockets, whatever default timeout the program has set."""
    ours, theirs = socket.socketpair()
    ours.settimeout(None)
    theirs.settimeout(None)
    return ours, theirs
