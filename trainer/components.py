"""Builds the components of one trainer process. Each is then given only the others that it needs."""

from copy import copy

import torch

from graphshard.partition.store.manifest import Manifest, read_manifest
from graphshard.server.client import GraphClient
from graphshard.server.host import HostParts
from graphshard.server.rpc.peer import Peer
from graphshard.trainer.features.scratch import Scratch
from graphshard.trainer.features.stack import FeatureStack
from graphshard.trainer.overlay.lookup import JobLookup
from graphshard.trainer.run.checkpoint import Checkpoints
from graphshard.trainer.run.events import Notice
from graphshard.trainer.run.supervisor import Supervisor
from graphshard.trainer.runtime.placement import Placement
from graphshard.trainer.runtime.ranks import Ranks


class Components:
    def __init__(self, ranks: Ranks, supervisor: Supervisor, device: torch.device) -> None:
        """Map this host's parts, and connect to every other host's server."""
        placement = ranks.placement
        self.ranks = ranks
        self.supervisor = supervisor
        self.manifest = read_manifest(placement.parts_folder, placement.fingerprint)
        self.client = _connect(placement, self.manifest)
        self.scratch = Scratch(self.client, ranks)
        self.features = FeatureStack(self.client, placement, device)
        self.checkpoints = Checkpoints(ranks, supervisor, self.client.local)
        if supervisor.shared:
            self.checkpoints.require_shared()

    def with_overlay(self) -> "Components":
        """The same components, but for a client that takes new rows: an `Overlay`."""
        from graphshard.trainer.overlay.graph import Overlay  # loads pyarrow
        from graphshard.trainer.overlay.scratch import JobScratch

        placement = self.ranks.placement
        grown = copy(self)
        grown.client = Overlay(self.client, JobLookup(self.client, self.ranks), placement)
        grown.scratch = JobScratch(grown.client, self.ranks)
        grown.features = FeatureStack(grown.client, placement, self.features.device)
        return grown

    def tell(self, text: str | None) -> None:
        """Show the user `text`, if there is any. Every rank may call this, and only rank 0 is heard."""
        if text and self.ranks.rank == 0:
            self.supervisor.report(Notice(text=text))


def _connect(placement: Placement, manifest: Manifest) -> GraphClient:
    own = placement.endpoints[placement.host]
    peers = [
        Peer(endpoint, placement.credentials, placement.fingerprint, placement.timeout)
        for endpoint in placement.endpoints
        if endpoint is not own
    ]
    client = GraphClient(HostParts(placement.parts_folder, manifest, own.parts, placement.scratch), peers)
    client.shake_hands()
    return client
