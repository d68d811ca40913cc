"""A group of the partitioner's workers as threads of one process."""

import queue
import threading
from concurrent.futures import ThreadPoolExecutor

from graphshard.errors import InputError
from graphshard.partition.workers.group import Group

_TIMEOUT = 120


class PeerDied(BaseException):
    """Ends a worker after another has crashed, as the job controller would."""


class _Queues:
    """One worker's transport. `queues[sender][receiver]` holds bytes, or None once the sender has ended."""

    def __init__(self, rank, queues):
        self._rank = rank
        self._queues = queues

    def transfer(self, outgoing, incoming):
        for other, content in outgoing.items():
            if len(content):
                self._queues[self._rank][other].put(content.copy())
        for other, buffer in incoming.items():
            if len(buffer):
                content = self._queues[other][self._rank].get(timeout=_TIMEOUT)
                if content is None:
                    raise PeerDied(f"Worker {self._rank} waits for worker {other}, which has ended.")
                assert len(content) == len(buffer)
                buffer[:] = content


def on_workers(size, function):
    """Call `function(group)` on `size` workers, inside `group.together()`, and return their results by rank.

    A crash is raised here. So is an InputError, once it is known that all workers raised the same.
    """
    queues = [[queue.Queue() for _ in range(size)] for _ in range(size)]

    def work(rank):
        threading.current_thread().name = f"worker-{rank}"
        group = Group(rank, size, _Queues(rank, queues))
        try:
            with group.together():
                return function(group)
        finally:
            for outbox in queues[rank]:
                outbox.put(None)

    with ThreadPoolExecutor(size) as pool:
        futures = [pool.submit(work, rank) for rank in range(size)]
    errors = [future.exception() for future in futures if future.exception()]
    for error in errors:
        if not isinstance(error, InputError | PeerDied):
            raise error
    if errors and all(isinstance(error, InputError) for error in errors):
        assert [str(error) for error in errors] == [str(errors[0])] * size
    return [future.result() for future in futures]
