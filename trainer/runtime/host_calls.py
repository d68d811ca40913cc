"""Lets a host's trainers share a call: one of them makes it for all, and the others map its answer.

Sharing is only ever an offer. A trainer that finds no partner in time makes its own call, and gets the same result.
So ranks need not keep in step, and one that fails or hangs holds up no other for long.
"""

import os
import socket
import struct
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np

from graphshard.common.arrays import map_array, save_array
from graphshard.common.files import fingerprint_of
from graphshard.trainer.runtime.placement import Placement

Arrays = list[np.ndarray]
Answer = Callable[[list[Arrays]], Arrays]  # from several trainers' requests to one reply for all

_LINGER_SECONDS = 0.5  # how long a trainer waits for the others to turn up
_POLL_SECONDS = 0.002
_MOST_DOUBLINGS = 8  # of the pause after a miss
_MOST_ARRAYS = 16
_POSITION = struct.Struct("<i")


class Call(NamedTuple):
    """Trainers share the calls that are equal in all of this."""

    kind: str  # after a miss, calls of this kind go unshared for some rounds
    round: int
    detail: str  # all else that the answer depends on, but the requests


class HostCalls:
    """One trainer's end. The trainers take turns at making a round's calls. Safe to use from several threads."""

    def __init__(self, placement: Placement, linger: float = _LINGER_SECONDS) -> None:
        self._placement = placement
        self._linger = linger
        self._misses: Counter[str] = Counter()  # in a row, by kind
        self._next_try: Counter[str] = Counter()  # the round, by kind

    def share(self, call: Call, request: Arrays, answer: Answer) -> tuple[Arrays, int]:
        """The reply to some trainers' requests, and the position of this one among them. Do not write to the reply."""
        trainers = self._placement.trainers_per_host
        if trainers == 1 or call.round < self._next_try[call.kind]:
            return answer([request]), 0
        if call.round % trainers == self._placement.local_rank:
            return self._lead(call, request, answer), 0
        try:
            shared = self._follow(call, request)
        except OSError:
            self._note(call, is_met=False)
            return answer([request]), 0
        self._note(call, is_met=True)
        return shared

    def _lead(self, call: Call, request: Arrays, answer: Answer) -> Arrays:
        """Answer for all who come. If that fails, their connections close, and each tries alone."""
        others = self._placement.trainers_per_host - 1
        with ExitStack() as stack:
            requests = [request]
            connections: list[socket.socket] = []
            with suppress(OSError), self._listening(call) as listener:  # also where scratch can hold no socket
                deadline = time.monotonic() + self._linger
                while len(connections) < others:
                    listener.settimeout(max(deadline - time.monotonic(), _POLL_SECONDS))
                    connection = stack.enter_context(listener.accept()[0])
                    connection.settimeout(self._linger)
                    requests.append(_receive(connection)[0])
                    connections.append(connection)
            self._note(call, is_met=len(connections) == others)
            reply = answer(requests)
            if connections:
                with suppress(OSError), _in_memory_files(reply) as files:
                    for position, connection in enumerate(connections, 1):
                        socket.send_fds(connection, [_POSITION.pack(position)], files)
            return reply

    def _follow(self, call: Call, request: Arrays) -> tuple[Arrays, int]:
        """Raises OSError if the leader does not turn up, or gives no reply within the timeout."""
        deadline = time.monotonic() + self._linger
        with socket.socket(socket.AF_UNIX) as connection, self._address(call) as address:
            connection.settimeout(self._placement.timeout)
            while connection.connect_ex(address):
                if time.monotonic() > deadline:
                    raise TimeoutError
                time.sleep(_POLL_SECONDS)
            with _in_memory_files(request) as files:
                socket.send_fds(connection, [_POSITION.pack(0)], files)
            return _receive(connection)

    def _note(self, call: Call, is_met: bool) -> None:
        """After a miss, try again at the next multiple of a power of two. All trainers soon try at the same one."""
        if is_met:
            self._misses[call.kind] = 0
            return
        self._misses[call.kind] = min(self._misses[call.kind] + 1, _MOST_DOUBLINGS)
        pause = 2 ** self._misses[call.kind]
        self._next_try[call.kind] = (call.round // pause + 1) * pause

    @contextmanager
    def _listening(self, call: Call) -> Iterator[socket.socket]:
        with socket.socket(socket.AF_UNIX) as listener, self._address(call) as address:
            listener.bind(address)
            try:
                os.chmod(address, 0o600)
                listener.listen(self._placement.trainers_per_host)
                yield listener
            finally:
                os.unlink(address)

    @contextmanager
    def _address(self, call: Call) -> Iterator[str]:
        """The call's socket in the job's scratch folder, by a path that is short enough for one."""
        folder = os.open(self._placement.scratch / self._placement.job, os.O_RDONLY)
        try:
            yield f"{_path_of(folder)}/call-{fingerprint_of(call._asdict())[:32]}"
        finally:
            os.close(folder)


@contextmanager
def _in_memory_files(arrays: Arrays) -> Iterator[list[int]]:
    """The descriptor of a .npy file for each array. The files have no name, so they end with their last user."""
    with ExitStack() as stack:
        files = []
        for array in arrays:
            files.append(os.memfd_create("graphshard-call"))
            stack.callback(os.close, files[-1])
            save_array(_path_of(files[-1]), array)
        yield files


def _receive(connection: socket.socket) -> tuple[Arrays, int]:
    """The arrays of the next message, mapped, and the position that comes with them."""
    message, files, flags, _ = socket.recv_fds(connection, _POSITION.size, _MOST_ARRAYS)
    try:
        if len(message) < _POSITION.size or flags & socket.MSG_CTRUNC:
            raise ConnectionResetError("the other trainer sent no whole message")
        return [map_array(_path_of(file)) for file in files], _POSITION.unpack(message)[0]
    finally:
        for file in files:
            os.close(file)


def _path_of(descriptor: int) -> Path:
    return Path(f"/proc/self/fd/{descriptor}")
