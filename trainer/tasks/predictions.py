"""The pieces of a predictions table: users' IDs, and vectors."""

import numpy as np
import pyarrow as pa

from graphshard.server.client import GraphClient
from graphshard.trainer.runtime.ranks import Ranks


def vectors(rows: np.ndarray) -> pa.Array:
    return pa.FixedSizeListArray.from_arrays(rows.astype(np.float32).ravel(), rows.shape[1])


class UserIds:
    """The user's IDs for this host's nodes of one type."""

    def __init__(self, client: GraphClient, node_type: int) -> None:
        self._client, self._manifest, self._type = client, client.manifest, node_type

    def of(self, nodes: np.ndarray) -> pa.Array:
        return self._client.user_ids(self._type, nodes)

    def nodes(self) -> np.ndarray:
        ranges = [self._manifest.node_range(part, self._type) for part in self._client.owned]
        return np.concatenate([np.empty(0, np.int64), *(np.arange(span.start, span.stop) for span in ranges)])

    def find(self, ids: pa.Array, ranks: Ranks) -> np.ndarray:
        """A collective: the stored ID of each of the user's `ids`, on whichever host it is, or -1."""
        found = np.full(len(ids), -1)
        for index, part in self._client.owned.items():
            rows = part.id_index(self._type).rows_of(ids)
            found[rows >= 0] = rows[rows >= 0] + np.int64(self._manifest.node_range(index, self._type).start)
        return ranks.max(found)
