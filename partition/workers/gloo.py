"""Workers on several hosts, joined by torch.distributed's gloo. Nothing else of the partitioner imports this."""

from datetime import timedelta
from typing import Any

import numpy as np
import torch
from torch.distributed import PrefixStore, ProcessGroupGloo, Store

from graphshard.partition.workers.group import CHUNK_BYTES, Group

# All wait while one worker reads a compressed file or runs METIS. The job's heartbeats find a lost host much sooner.
_WAIT_LIMIT = timedelta(hours=24)


def join_group(store: Store, rank: int, size: int) -> Group:
    """Meet the other workers in `store`. torch's default process group is left as it is."""
    return Group(rank, size, _Gloo(ProcessGroupGloo(PrefixStore("cut", store), rank, size, _WAIT_LIMIT)))


class _Gloo:
    def __init__(self, backend: ProcessGroupGloo) -> None:
        self._backend: Any = backend  # torch's stubs lack its `send` and `recv`

    def transfer(self, outgoing: dict[int, np.ndarray], incoming: dict[int, np.ndarray]) -> None:
        longest = max(map(len, [*outgoing.values(), *incoming.values()]), default=0)
        for start in range(0, longest, CHUNK_BYTES):
            requests = []
            for operation, buffers in ((self._backend.recv, incoming), (self._backend.send, outgoing)):
                for other, buffer in buffers.items():
                    if start < len(buffer):
                        chunk = torch.from_numpy(buffer[start : start + CHUNK_BYTES])
                        requests.append(operation([chunk], other, 0))
            for request in requests:
                request.wait(_WAIT_LIMIT)
