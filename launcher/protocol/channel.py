"""Messages between launcher, agents and trainers, over any byte stream: a pipe, ssh, srun or a socket.

A message is a marked line of JSON, then its raw data. Any other line, such as a login script's, becomes `Output`.
"""

import json
import os
import queue
import threading
import time
from collections.abc import Callable
from contextlib import suppress

import pydantic

from graphshard.common.mailbox import Mailbox
from graphshard.common.messages import Message
from graphshard.launcher.protocol.messages import Closed, Output

_MARK = b"\x1egraphshard "
_HEARTBEAT_SECONDS = 0.5
_READ_BYTES = 1 << 20
# A side that has heard nothing for this share of --timeout gives up, and has the rest to clean up in.
PATIENCE = 0.8


class Channel:
    """Sending never blocks. `receive` is called in the channel's own thread, last with `Closed`."""

    def __init__(self, reader: int, writer: int, receive: Callable[[Message], None], heartbeats: bool = False) -> None:
        """The channel takes over both file descriptors, which must differ."""
        self._reader, self._writer, self._receive = reader, writer, receive
        self._idle_seconds = _HEARTBEAT_SECONDS if heartbeats else None
        self._outbox: Mailbox[tuple[bytes, threading.Event] | None] = Mailbox()
        self._buffer = bytearray()
        self._waiting_since: float | None = None
        self._writing = threading.Thread(target=self._write_all, daemon=True)
        self._writing.start()
        threading.Thread(target=self._read_all, daemon=True).start()

    @property
    def silent_seconds(self) -> float:
        since = self._waiting_since
        return 0 if since is None else time.monotonic() - since

    def send(self, message: Message) -> threading.Event:
        """Returns an event that is set once the message is written, or can never be."""
        written = threading.Event()
        self._outbox.put((b"".join([_MARK, message.header(), b"\n", message.data, b"\n"]), written))
        return written

    def close(self, wait: float = 0) -> None:
        """End the outgoing stream after what is queued."""
        self._outbox.put(None)
        self._writing.join(wait)

    def _write_all(self) -> None:
        while True:
            try:
                item = self._outbox.get(timeout=self._idle_seconds)
            except queue.Empty:
                item = (b"\n", threading.Event())
            if item is None:
                break
            rest = memoryview(item[0])
            with suppress(OSError):  # the reading side reports a broken stream
                while rest:
                    rest = rest[os.write(self._writer, rest) :]
            item[1].set()
        os.close(self._writer)

    def _read_all(self) -> None:
        closed = Closed()
        try:
            while True:
                while (end := self._buffer.find(b"\n")) < 0:
                    self._fill()
                noise, marked, header = self._take(end + 1).partition(_MARK)
                if noise.strip():
                    self._receive(Output(data=noise))
                if marked:
                    kind, fields, size = json.loads(header)
                    while len(self._buffer) < size:
                        self._fill()
                    self._receive(Message.kinds[kind](**fields, data=self._take(size)))
        except (KeyError, pydantic.ValidationError):
            closed = Closed(is_other_version=True)
        except (EOFError, OSError, ValueError):
            pass
        finally:
            self._waiting_since = None
            os.close(self._reader)
            self._receive(closed)

    def _fill(self) -> None:
        self._waiting_since = time.monotonic()
        chunk = os.read(self._reader, _READ_BYTES)
        self._waiting_since = None
        if not chunk:
            raise EOFError
        self._buffer += chunk

    def _take(self, size: int) -> bytes:
        taken = bytes(self._buffer[:size])
        del self._buffer[:size]
        return taken


def pump(descriptor: int, receive: Callable[[bytes], object]) -> threading.Thread:
    """Hand a process's output to `receive`, whole lines at a time, and close it at its end."""

    def run() -> None:
        pending = b""
        with suppress(OSError):
            while chunk := os.read(descriptor, 1 << 16):
                pending += chunk
                end = max(pending.rfind(b"\n"), pending.rfind(b"\r")) + 1 if len(pending) < 1 << 16 else len(pending)
                if end:
                    receive(pending[:end])
                pending = pending[end:]
        if pending:
            receive(pending + b"\n")
        os.close(descriptor)

    thread = threading.Thread(target=run, daemon=True)
    thread.start()
    return thread
