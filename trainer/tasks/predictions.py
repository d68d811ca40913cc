"""The pieces of a predictions table: users' IDs, and vectors."""

import numpy as np
import pyarrow as pa

from graphshard.partition.store.id_index import IdIndex
from graphshard.server.client import GraphClient
from graphshard.server.kernels.gather import route
from graphshard.trainer.runtime.ranks import Ranks


def vectors(rows: np.ndarray) -> pa.Array:
    return pa.FixedSizeListArray.from_arrays(rows.astype(np.float32).ravel(), rows.shape[1])


class UserIds:
    """The user's IDs for this host's nodes of one type."""

    def __init__(self, client: GraphClient, node_type: int) -> None:
        self._manifest, self._type = client.manifest, node_type
        self._of_part = {index: part.user_ids(node_type) for index, part in client.owned.items()}

    def of(self, nodes: np.ndarray) -> pa.Array:
        manifest = self._manifest
        groups = route(nodes, manifest.part_starts)
        pieces = [
            self._of_part[p].take(nodes[at] - manifest.node_range(p, self._type).start) for p, at in groups.items()
        ]
        return pa.concat_arrays(pieces).take(np.argsort(np.concatenate(list(groups.values()))))

    def nodes(self) -> np.ndarray:
        ranges = [self._manifest.node_range(part, self._type) for part in self._of_part]
        return np.concatenate([np.empty(0, np.int64), *(np.arange(span.start, span.stop) for span in ranges)])

    def find(self, ids: pa.Array, ranks: Ranks) -> np.ndarray:
        """A collective: the stored ID of each of the user's `ids`, on whichever host it is, or -1."""
        found = np.full(len(ids), -1)
        for part, own in self._of_part.items():
            rows = IdIndex(own).rows_of(ids)
            found[rows >= 0] = rows[rows >= 0] + np.int64(self._manifest.node_range(part, self._type).start)
        return ranks.max(found)
