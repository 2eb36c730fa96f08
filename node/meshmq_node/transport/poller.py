"""Reports which of the clients' sockets have input, and leaves the reading to its caller.

asyncio would read each socket as soon as it is ready, and takes a system call each to pause and to
resume one. Here a socket that must wait costs nothing, and its input stays with the kernel. To
asyncio, all the sockets together are one file descriptor.
"""

import asyncio
import select
import selectors
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable

# Its argument says whether a short read may leave something behind, such as the end of the input.
Reader = Callable[[bool], None]


class Poller(ABC):
    """Calls a socket's reader when input arrives.

    Input that the reader leaves unread may not be reported again until `remind` is called.
    """

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        self._readers: dict[int, Reader] = {}

    def add(self, socket: int, reader: Reader) -> None:
        self._register(socket)
        if not self._readers:
            asyncio.get_running_loop().add_reader(self._descriptor, self._report)
        self._readers[socket] = reader

    def remove(self, socket: int) -> None:
        """Call this before the socket is closed, and not from a reader."""
        if self._readers.pop(socket, None) is not None:
            self._unregister(socket)
            if not self._readers:
                asyncio.get_running_loop().remove_reader(self._descriptor)

    @abstractmethod
    def mute(self, socket: int) -> None:
        """Say that the socket's input is of no interest until `remind` is called."""

    @abstractmethod
    def remind(self, socket: int) -> None:
        """Report the socket in the loop's next iteration, if it has input."""

    @abstractmethod
    def _register(self, socket: int) -> None: ...

    @abstractmethod
    def _unregister(self, socket: int) -> None: ...

    @abstractmethod
    def _report(self) -> None: ...


class PortablePoller(Poller):
    """Reports a socket for as long as it has input, so one that is muted must be taken out."""

    def __init__(self) -> None:
        self._selector = selectors.DefaultSelector()
        super().__init__(self._selector.fileno())

    def mute(self, socket: int) -> None:
        self._unregister(socket)

    def remind(self, socket: int) -> None:
        self._register(socket)

    def _register(self, socket: int) -> None:
        if socket not in self._selector.get_map():
            self._selector.register(socket, selectors.EVENT_READ)

    def _unregister(self, socket: int) -> None:
        if socket in self._selector.get_map():
            self._selector.unregister(socket)

    def _report(self) -> None:
        for key, _ in self._selector.select(0):
            self._readers[key.fd](False)


if sys.platform == "linux":
    # A read stops short at urgent data, as it does before the end of the input.
    _EVENTS = select.EPOLLET | select.EPOLLIN | select.EPOLLRDHUP | select.EPOLLPRI

    class EdgePoller(Poller):
        """Reports each arrival only once, so there is nothing to mute."""

        def __init__(self) -> None:
            self._epoll = select.epoll()
            super().__init__(self._epoll.fileno())

        def mute(self, socket: int) -> None:
            pass

        def remind(self, socket: int) -> None:
            self._epoll.modify(socket, _EVENTS)

        def _register(self, socket: int) -> None:
            self._epoll.register(socket, _EVENTS)

        def _unregister(self, socket: int) -> None:
            self._epoll.unregister(socket)

        def _report(self) -> None:
            readers, only_data = self._readers, select.EPOLLIN
            for socket, events in self._epoll.poll(0, len(readers)):
                readers[socket](events != only_data)

    DefaultPoller = EdgePoller
else:
    DefaultPoller = PortablePoller
