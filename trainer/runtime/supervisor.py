"""All that one trainer process shares among its loaders, tasks and checkpoints."""

import shutil
import threading
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch

from graphshard.partition.store.manifest import read_manifest
from graphshard.server.client import GraphClient
from graphshard.server.host import HostParts
from graphshard.server.rpc.peer import Peer
from graphshard.trainer.features.resident import ResidentRows
from graphshard.trainer.run.store import RunFolder
from graphshard.trainer.runtime.placement import Placement
from graphshard.trainer.runtime.ranks import Ranks


@dataclass
class Supervisor:
    """The trainer's line to whatever started it."""

    run: RunFolder
    exchange: RunFolder  # temporary files to and from the launcher: queries and predictions
    report: Callable[[dict[str, Any]], object] = lambda event: None
    stop_requested: threading.Event = field(default_factory=threading.Event)
    warn: Callable[[str], object] = warnings.warn


class Runtime:
    def __init__(self, placement: Placement, supervisor: Supervisor, device: torch.device, ranks: Ranks) -> None:
        self.placement, self.supervisor, self.device, self.ranks = placement, supervisor, device, ranks
        self.run = supervisor.run
        self.manifest = manifest = read_manifest(placement.parts_folder, placement.fingerprint)
        self.scratch = placement.scratch / placement.job
        self.scratch.mkdir(parents=True, exist_ok=True)
        own = placement.endpoints[placement.host]
        local = HostParts(placement.parts_folder, manifest, own.parts, placement.scratch)
        peers = [
            Peer(endpoint, placement.credentials, manifest.fingerprint, placement.timeout)
            for endpoint in placement.endpoints
            if endpoint is not own
        ]
        self.client = GraphClient(local, peers)
        self.client.shake_hands()
        self.resident: dict[int, ResidentRows] = {}  # by node type
        self.is_warm = False
        self.damaged_checkpoints: set[int] = set()
        self._tables_made = 0

    @property
    def loader_threads(self) -> int:
        """On a CPU the model needs the cores, and two threads hide the network's delay."""
        return 2 if self.device.type == "cpu" else min(8, max(3, self.placement.cores))

    def next_table_name(self, purpose: str) -> str:
        """The same on every rank, since they all make their tables in the same order."""
        self._tables_made += 1
        return f"{purpose}_{self._tables_made}"

    def close(self) -> None:
        self.client.close()
        if self.ranks.size == 1:  # with more, another rank may still read it, and the agent clears up
            shutil.rmtree(self.scratch, ignore_errors=True)
