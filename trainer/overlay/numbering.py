"""The IDs of an overlay's nodes and edges."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from graphshard.partition.store.manifest import Manifest
from graphshard.trainer.overlay.runs import Growing

MOST_SCOPES = 256
_MOST_NODES = 1 << 31
_MOST_EDGES = 1 << 40


@dataclass(eq=False)
class Numbering:
    """New nodes and edges are numbered after those of the graph below.

    Each scope has its own copy of the node IDs: node n of scope s is `s * stride + n`.

    Attributes:
        types: Those of the new nodes.
    """

    first_node: int
    first_edge: int
    types: Growing = field(default_factory=Growing)

    @classmethod
    def above(cls, below: "Numbering | Manifest") -> "Numbering":
        if isinstance(below, Numbering):
            return cls(below.stride, below.first_edge + _MOST_EDGES)
        return cls(below.num_nodes, below.num_edges)

    @property
    def stride(self) -> int:
        return self.first_node + _MOST_NODES

    def offset(self, scope: int) -> int:
        return scope * self.stride

    def split(self, nodes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each node's ID in scope 0, and whether it is a new one."""
        in_first_scope = nodes % self.stride
        return in_first_scope, in_first_scope >= self.first_node


class GrownManifest(Manifest):
    """The manifest of the stored graph, which also knows the types of an overlay's nodes."""

    below: Any
    numbering: Any

    @classmethod
    def of(cls, below: Manifest, numbering: Numbering) -> "GrownManifest":
        fields = {name: getattr(below, name) for name in Manifest.model_fields}
        return cls.model_construct(below=below, numbering=numbering, **fields)

    @property
    def num_nodes(self) -> int:
        """Only a bound on the IDs."""
        return int(self.numbering.offset(MOST_SCOPES))

    @property
    def id_dtype(self) -> np.dtype:
        return np.dtype(self.below.id_dtype)

    def array_name(self, name: str) -> str:
        """A new row's two times may differ, although no stored row's do."""
        return name if name.endswith("own_time") else super().array_name(name)

    def types_of(self, nodes: np.ndarray) -> np.ndarray:
        if len(self.node_types) == 1 or nodes.max(initial=0) < self.part_starts[-1]:
            return super().types_of(nodes)
        below, is_new = self.numbering.split(nodes)
        types = np.empty(nodes.shape, np.int64)
        types[~is_new] = self.below.types_of(below[~is_new])
        types[is_new] = self.numbering.types.values[below[is_new] - self.numbering.first_node]
        return types
