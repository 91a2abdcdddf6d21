"""A Channel sends typed messages over a socket, as length-prefixed MessagePack."""

import socket
import threading
from collections.abc import Iterator
from contextlib import suppress
from queue import SimpleQueue
from typing import Any, Generic, TypeVar

import msgspec

Incoming = TypeVar("Incoming")
Outgoing = TypeVar("Outgoing")


def frame(message: object) -> bytes:
    body = msgspec.msgpack.encode(message)
    return len(body).to_bytes(4, "big") + body


class Channel(Generic[Incoming, Outgoing]):
    """A Channel is one end of a connection.

    A thread does the writing: a slow peer then stalls nobody, and an interrupt cannot cut a frame.
    """

    def __init__(self, connection: socket.socket, incoming: Any) -> None:
        connection.settimeout(None)  # the notebook may have set a default
        self._connection = connection
        self._decoder = msgspec.msgpack.Decoder(incoming)
        self._outbox: SimpleQueue[bytes] = SimpleQueue()
        threading.Thread(target=self._write, name="workbench-channel", daemon=True).start()

    def send(self, message: Outgoing) -> None:
        self._outbox.put(frame(message))

    def __iter__(self) -> Iterator[Incoming]:
        """Yield messages, until either side closes."""
        with suppress(OSError), self._connection.makefile("rb", buffering=1 << 16) as reader:
            while size := int.from_bytes(reader.read(4), "big"):
                if len(body := reader.read(size)) < size:
                    return
                try:
                    message = self._decoder.decode(body)
                except UnicodeDecodeError as error:  # older versions of msgspec let it through
                    raise msgspec.DecodeError(str(error)) from None
                yield message

    def close(self) -> None:
        """Hang up once all that was sent has been written."""
        self._outbox.put(b"")

    def _write(self) -> None:
        with self._connection, suppress(OSError):
            frames = [b"start"]
            while all(frames):
                frames = [self._outbox.get()]
                while not self._outbox.empty():
                    frames.append(self._outbox.get())
                self._connection.sendall(b"".join(frames))
            self._connection.shutdown(socket.SHUT_RDWR)  # a forked child may hold the socket open
