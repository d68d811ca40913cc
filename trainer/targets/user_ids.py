"""Translates between the user's IDs and stored ones."""

import numpy as np
import pyarrow as pa

from graphshard.server.client import GraphClient
from graphshard.trainer.overlay.graph import Overlay
from graphshard.trainer.overlay.lookup import lookup_of
from graphshard.trainer.runtime.ranks import Ranks


class UserIds:
    """The user's IDs for the nodes of one type."""

    def __init__(self, client: GraphClient, node_type: int) -> None:
        self._client = client
        self._type = node_type

    def of(self, nodes: np.ndarray) -> pa.Array:
        """The user's ID of each stored ID."""
        return self._client.user_ids(self._type, nodes)

    def nodes(self) -> np.ndarray:
        """The stored IDs of this host's nodes of the type."""
        if isinstance(self._client, Overlay):
            return self._client.own_nodes(self._type)
        ranges = [self._client.manifest.node_range(part, self._type) for part in self._client.owned]
        return np.concatenate([np.empty(0, np.int64), *(np.arange(span.start, span.stop) for span in ranges)])

    def find(self, ids: pa.Array, ranks: Ranks) -> np.ndarray:
        """A collective: the stored ID of each of the user's `ids`, on whichever host it is, or -1."""
        return lookup_of(self._client, ranks).find(self._type, ids)
