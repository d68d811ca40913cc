"""Stand-ins for a task's `EmbeddingTable` that also answer for new nodes. They serve inference alone."""

import numpy as np
import torch
from torch import Tensor

from graphshard.server.tables import Table
from graphshard.trainer.features.embeddings import EmbeddingTable
from graphshard.trainer.overlay.graph import Overlay
from graphshard.trainer.runtime.device import to_device


class FetchedVectors(EmbeddingTable):
    """Holds no rows, and fetches them from a table for each node type."""

    def __init__(self, graph: Overlay, tables: dict[int, Table], width: int, device: torch.device) -> None:
        self.manifest = graph.manifest
        self.types = list(tables)
        self.width = width
        self.nodes = np.empty(0, np.int64)
        self._graph = graph
        self._tables = tables
        self._device = device

    def look_up(self, nodes: np.ndarray, for_inference: bool = False) -> dict[str, Tensor]:
        types = self.manifest.types_of(nodes)
        return {
            self.manifest.node_types[kind].name: to_device(self._graph.fetch(table, nodes[types == kind]), self._device)
            for kind, table in self._tables.items()
        }

    def own_rows(self, positions: np.ndarray) -> np.ndarray:
        return np.empty((0, self.width))


class VectorsBesideNewNodes(EmbeddingTable):
    """A job's table of the stored nodes, and the overlay's `new_vectors` for the others."""

    def __init__(self, graph: Overlay, stored: EmbeddingTable) -> None:
        self.manifest = stored.manifest
        self.types = stored.types
        self.width = stored.width
        self.nodes = stored.nodes
        self._graph = graph
        self._stored = stored

    def look_up(self, nodes: np.ndarray, for_inference: bool = False) -> dict[str, Tensor]:
        is_new = nodes >= self._graph.numbering.first_node
        types = self.manifest.types_of(nodes)
        found = {}
        of_stored = self._stored.look_up(nodes[~is_new], for_inference=True)
        for kind, (name, stored) in zip(self.types, of_stored.items(), strict=True):
            new = self._graph.new_vectors(kind, nodes[is_new & (types == kind)])
            is_new_row = is_new[types == kind]
            rows = stored.new_zeros((len(is_new_row), self.width))
            rows.index_copy_(0, to_device(np.flatnonzero(~is_new_row), rows.device), stored)
            if new is not None:
                positions = to_device(np.flatnonzero(is_new_row), rows.device)
                rows.index_copy_(0, positions, to_device(new, rows.device).to(rows.dtype))
            found[name] = rows
        return found

    def own_rows(self, positions: np.ndarray) -> np.ndarray:
        return self._stored.own_rows(positions)
