"""Builds the components of one trainer process. Each is then given only the others that it needs."""

import torch

from graphshard.partition.store.manifest import read_manifest
from graphshard.server.client import GraphClient
from graphshard.server.host import HostParts
from graphshard.server.rpc.peer import Peer
from graphshard.trainer.features.scratch import Scratch
from graphshard.trainer.features.stack import FeatureStack
from graphshard.trainer.run.checkpoint import Checkpoints
from graphshard.trainer.run.supervisor import Supervisor
from graphshard.trainer.runtime.ranks import Ranks


class Components:
    def __init__(self, ranks: Ranks, supervisor: Supervisor, device: torch.device) -> None:
        """Maps this host's parts, and connects to every other host's server."""
        self.ranks, self.supervisor, placement = ranks, supervisor, ranks.placement
        self.manifest = read_manifest(placement.parts_folder, placement.fingerprint)
        own = placement.endpoints[placement.host]
        others = [endpoint for endpoint in placement.endpoints if endpoint is not own]
        peers = [Peer(other, placement.credentials, placement.fingerprint, placement.timeout) for other in others]
        self.client = GraphClient(HostParts(placement.parts_folder, self.manifest, own.parts, placement.scratch), peers)
        self.client.shake_hands()
        self.scratch = Scratch(self.client, ranks)
        self.features = FeatureStack(self.client, placement, device)
        self.checkpoints = Checkpoints(ranks, supervisor, self.client.local)
        if supervisor.shared:
            self.checkpoints.require_shared()
