"""Gives the job a loopback of its own: its sockets reach each other, and nothing else.

Whatever address of this machine the job binds, it gets one in 127.0.0.0/8 that no one else uses. Whatever address of
this machine it then connects to, it gets to its own socket with that port.
"""

import contextlib
import errno
import functools
import ipaddress
import os
import socket
import stat
import struct
from collections.abc import Callable, Iterator
from ipaddress import IPv4Address, IPv6Address

from unleak.frameworks import services
from unleak.session.isolation.file_calls import Handler
from unleak.session.isolation.overlay import Overlay
from unleak.session.isolation.paths import Resolver
from unleak.session.isolation.threads import Argument, ChangedCall, JobThread, SystemCall, failure, int32
from unleak.session.tracing import WORD

_Address = IPv4Address | IPv6Address
_LARGEST_ADDRESS, _LONGEST_SOCKET_PATH = 128, 107
_MESSAGE_WORDS = 7  # in `struct msghdr`, which starts with the address and its length
_TYPE_BITS, _DNS_PORT, _LISTENING = 0xF, 53, "0A"
_FIRST_PRIVATE = IPv4Address("127.128.0.0")  # a pid, which is below 2**22, is added to it
_LOOPBACK_V6 = IPv6Address("::1")
_FAMILY = struct.Struct("H")


class Network:
    def __init__(
        self, overlay: Overlay, resolver: Resolver, supervisor: int, is_open: bool, refused: Callable[[str], None]
    ) -> None:
        """With `is_open`, only the paths of sockets are followed through the overlay."""
        self._overlay, self._resolver = overlay, resolver
        self._is_open, self._refused = is_open, refused
        self._private = _FIRST_PRIVATE + supervisor  # the same in every trial, for a job that prints it
        self._types: dict[int, int] = {}  # of the job's IP sockets, by inode
        self._only_v6: set[int] = set()
        self._abstract_names: set[bytes] = set()
        self._aliases = 0
        self.handlers: dict[str, Handler] = {
            "socket": self._socket,
            "setsockopt": self._set_option,
            "bind": functools.partial(self._with_address, 1),
            "connect": functools.partial(self._with_address, 1),
            "sendto": functools.partial(self._with_address, 4),
            "sendmsg": self._send_message,
        }

    def _socket(self, call: SystemCall) -> ChangedCall | None:
        family, kind = int32(call.arguments[0]), call.arguments[1] & _TYPE_BITS
        if self._is_open or family in (socket.AF_UNIX, socket.AF_NETLINK):
            return None
        if family not in (socket.AF_INET, socket.AF_INET6) or kind not in (socket.SOCK_STREAM, socket.SOCK_DGRAM):
            raise failure(errno.EAFNOSUPPORT)

        def finish(descriptor: int) -> int:
            with contextlib.suppress(OSError):
                self._types[_inode(call.thread, descriptor)] = kind
            return descriptor

        return call.changed({}, finish)

    def _set_option(self, call: SystemCall) -> None:
        if int32(call.arguments[2]) == socket.IPV6_V6ONLY:
            is_on = any(call.thread.read(call.arguments[3], 4))
            (self._only_v6.add if is_on else self._only_v6.discard)(_inode(call.thread, call.arguments[0]))

    def _with_address(self, position: int, call: SystemCall) -> ChangedCall | None:
        address = self._translated(call, *call.arguments[position : position + 2])
        return call.changed({position: address, position + 1: len(address)}) if address else None

    def _send_message(self, call: SystemCall) -> ChangedCall | None:
        header = struct.unpack(f"{_MESSAGE_WORDS}q", call.thread.read(call.arguments[1], _MESSAGE_WORDS * WORD))
        if not (address := self._translated(call, *header[:2])):
            return None
        changed: list[Argument] = [address, len(address), *header[2:]]
        return call.changed({1: changed})

    def _translated(self, call: SystemCall, pointer: int, length: int) -> bytes:
        """The socket address to use in place of the given one, or b"" if that can stay."""
        if not pointer or int32(length) <= _FAMILY.size:
            return b""
        given = call.thread.read(pointer, min(int32(length), _LARGEST_ADDRESS))
        (family,) = _FAMILY.unpack_from(given)
        if family == socket.AF_UNIX:
            return self._unix_address(call, given[_FAMILY.size :])
        if self._is_open or family == socket.AF_NETLINK or (family == socket.AF_UNSPEC and call.name == "connect"):
            return b""
        start, end = {socket.AF_INET: (4, 8), socket.AF_INET6: (8, 24)}.get(family, (0, _LARGEST_ADDRESS + 1))
        if len(given) < end:
            raise failure(errno.EINVAL)
        asked, inode = ipaddress.ip_address(given[start:end]), _inode(call.thread, call.arguments[0])
        if call.name == "bind":
            found = self._bound_address(asked, inode)
        else:
            found = self._destination(asked, int.from_bytes(given[2:4]), inode)
        if found.version != asked.version:
            found = IPv6Address(f"::ffff:{found}")
        return given[:start] + found.packed + given[end:]

    def _bound_address(self, asked: _Address, inode: int) -> _Address:
        """IPv6 has only one loopback address. A socket that takes both versions gets the private one."""
        plain = _plain(asked)
        if not _is_local(plain):
            raise failure(errno.EADDRNOTAVAIL)
        is_v6 = plain.version == 6 and (inode in self._only_v6 or not plain.is_unspecified)
        return _LOOPBACK_V6 if is_v6 else self._private

    def _destination(self, asked: _Address, port: int, inode: int) -> _Address:
        plain = _plain(asked)
        is_local, is_taken = _is_local(plain), False
        is_datagram = self._types.get(inode) == socket.SOCK_DGRAM
        for address, owner in _receivers("udp" if is_datagram else "tcp", port) if is_local else ():
            if owner in self._types and address.version <= asked.version:
                return plain if address.is_unspecified else address
            is_taken |= owner not in self._types
        if port == _DNS_PORT:
            self._refused("a DNS server")
        elif is_taken or not is_local:  # otherwise nothing listens there yet, as when a rank is early
            self._refused(f"{plain}, port {port}")
        raise failure(errno.ECONNREFUSED if is_local else errno.ENETUNREACH)

    def _unix_address(self, call: SystemCall, name: bytes) -> bytes:
        if name.startswith(b"\0"):
            if call.name == "bind":
                self._abstract_names.add(name)
            elif not (self._is_open or name in self._abstract_names or services.is_harmless_socket(name[1:])):
                raise failure(errno.ECONNREFUSED)
            return b""
        place = self._resolver.find(call.thread, name.partition(b"\0")[0], follows=call.name != "bind")
        if call.name == "bind":
            try:
                return self._socket_address(self._overlay.reserve(place))
            except FileExistsError:
                raise failure(errno.EADDRINUSE) from None
        is_allowed = self._is_open or self._overlay.is_own(place) or services.is_harmless_socket(place.real)
        if not is_allowed and stat.S_ISSOCK(os.stat(place.real).st_mode):
            self._refused(os.fsdecode(place.seen))
            raise failure(errno.ECONNREFUSED)
        return self._socket_address(place.real) if place.is_diverted else b""

    def _socket_address(self, real: bytes) -> bytes:
        """The address for a Unix socket's real path. One that is too long is reached through a link to its folder."""
        if len(real) > _LONGEST_SOCKET_PATH:
            folder, _, name = real.rpartition(b"/")
            self._aliases += 1
            os.symlink(folder, alias := b"%s/%d" % (self._overlay.scratch.roots[-1], self._aliases))
            real = alias + b"/" + name
        return _FAMILY.pack(socket.AF_UNIX) + real + b"\0"


def _inode(thread: JobThread, descriptor: int) -> int:
    return os.stat(thread.descriptor(descriptor)).st_ino


def _plain(address: _Address) -> _Address:
    return (isinstance(address, IPv6Address) and address.ipv4_mapped) or address


@functools.lru_cache(maxsize=1024)
def _is_local(address: _Address) -> bool:
    """Whether the address belongs to this machine, which is so if a socket can be bound to it."""
    if address.is_loopback or address.is_unspecified:
        return True
    family = socket.AF_INET if address.version == 4 else socket.AF_INET6
    with contextlib.suppress(OSError), socket.socket(family) as probe:
        probe.bind((str(address), 0))
        return not address.is_multicast
    return False


def _receivers(protocol: str, port: int) -> Iterator[tuple[_Address, int]]:
    """The address and inode of each of this machine's sockets that can be reached at that port."""
    for table in (f"/proc/net/{protocol}", f"/proc/net/{protocol}6"):
        with contextlib.suppress(FileNotFoundError), open(table, encoding="ascii") as rows:
            for row in (line.split() for line in rows if f":{port:04X} " in line):
                words, _, own_port = row[1].partition(":")
                if int(own_port, 16) == port and (protocol == "udp" or row[3] == _LISTENING):
                    packed = b"".join(bytes.fromhex(words[i : i + 8])[::-1] for i in range(0, len(words), 8))
                    yield _plain(ipaddress.ip_address(packed)), int(row[9])
