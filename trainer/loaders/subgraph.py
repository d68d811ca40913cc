"""A sampled neighbourhood as tensors: what models compute on."""

from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from graphshard.partition.store.manifest import Manifest


@dataclass(frozen=True)
class TypeRuns:
    """A block's runs of edges with one destination and type. The loader finds them, so that a step need not wait to."""

    indptr: Tensor  # over the edges
    order: Tensor  # the runs, sorted by type
    dst: Tensor  # in that order
    types: Tensor  # those that occur
    counts: tuple[int, ...]  # the runs of each

    @classmethod
    def of(cls, indptr: Tensor, edge_type: Tensor) -> "TypeRuns":
        """The runs of a block with this `indptr`, whose edges are sorted by type within each destination."""
        dst = torch.repeat_interleave(indptr.diff(), output_size=len(edge_type))
        runs, sizes = (dst << 16 | edge_type).unique_consecutive(return_counts=True)
        run_types, order = (runs & 0xFFFF).sort(stable=True)
        types, counts = run_types.unique_consecutive(return_counts=True)
        return cls(F.pad(sizes.cumsum(0), (1, 0)), order, runs[order] >> 16, types, tuple(counts.tolist()))


@dataclass(frozen=True)
class Summed:
    """Destinations whose leading edges are not in their block, because another host has summed their sources."""

    dst: Tensor
    counts: Tensor  # of those edges; none is a self loop
    rows: Tensor
    rest: Tensor  # the positions of these destinations' other edges in the block
    order: Tensor  # of `rows` and then those edges, so that each destination has a segment that starts with its sum
    indptr: Tensor  # of those segments


@dataclass(frozen=True)
class Aggregate:
    """One relation of a stored hop: a row for each of the batch's nodes that have the type of its destinations."""

    source: str  # the neighbours' node type
    edge_name: str  # these two are of the relation's first edge type
    edge_type: Tensor  # one number, as the model counts
    positions: Tensor | None  # of those nodes in the batch. None on a graph with one node type
    values: Tensor  # the neighbours' aggregated inputs. Zeros for a node that has none
    count: Tensor | None  # of the neighbours, if it is stored
    weight: Tensor | None  # with a sum: that of the neighbours' weights
    loops: Tensor | None  # with a sum: the self loops that it leaves out


@dataclass(frozen=True)
class Block:
    """One hop's edges in CSC form. As in a DGL block, the destination nodes are also the first source nodes."""

    indptr: Tensor
    src: Tensor
    num_src: int
    # The rest are empty unless the loader was asked for them.
    edge_type: Tensor
    type_share: Tensor  # 1 over the number of edges that have this one's destination and type
    degree: Tensor  # each source's in- and out-degree in the whole view, without self loops
    edge_features: dict[int, Tensor]  # by edge set: a row for each of its edges here, in order
    # Only in evaluation: each source's out-degree in the whole graph, in one column or one for each edge type.
    out_degree: Tensor | None = None
    runs: TypeRuns | None = None
    undrawn: Tensor | None = None  # for each edge, how many more of its destination and type there were to draw
    summed: Summed | None = None  # only in a built-in model's outermost block
    stored: list[Aggregate] | None = None  # only in the block of a stored hop, which has no edges
    edge_data: dict[str, Tensor] = field(default_factory=dict)  # further values for each edge, by name
    edge_rows: dict[int, Tensor] = field(default_factory=dict)  # by edge set: the positions of its edges here

    @property
    def num_dst(self) -> int:
        return len(self.indptr) - 1

    @property
    def age(self) -> Tensor | None:
        """If seeds have times: how long before its seed's time each edge came. Infinite if the edge has no time."""
        return self.edge_data.get("age")

    @cached_property
    def dst(self) -> Tensor:
        # With `output_size`, a GPU need not stop to tell the host the length.
        return torch.repeat_interleave(self.indptr.diff(), output_size=len(self.src))


@dataclass(frozen=True)
class Subgraph:
    """A sample with its inputs. The first `num_outputs` nodes are those that the model gives outputs for."""

    manifest: Manifest
    nodes: np.ndarray  # stored IDs; stays on the host
    blocks: list[Block]  # from the inputs toward the seeds, as DGL orders them
    rows_of_type: dict[str, Tensor]  # each type's positions among `nodes`, in order
    features: dict[str, Tensor]  # for each type that has some: a row for each of those positions
    boundary: Block | None = None  # only in evaluation: the outermost nodes' in-edges, which give them their degrees
    seed_times: Tensor | None = None  # the time of each output node, if seeds have times
    index: Tensor | None = None  # each output node's row in its input table, if the model reads it
    history: dict[str, Tensor] = field(default_factory=dict)  # like `features`: the figures of each node's past
    pair_history: Tensor | None = None  # those of the pairs to score, as (seeds, pairs of a seed, figures)
    stored_hop: Block | None = None  # the hop before `blocks`, if it is stored. All nodes are its destinations

    @property
    def neighbour_features(self) -> dict[str, Tensor]:
        """The stored hop's values, by the name of their edge type."""
        aggregates = self.stored_hop.stored if self.stored_hop else None
        return {aggregate.edge_name: aggregate.values for aggregate in aggregates or []}

    @property
    def num_outputs(self) -> int:
        return self.blocks[-1].num_dst if self.blocks else len(self.nodes)

    def with_history(self, inputs: dict[str, Tensor]) -> dict[str, Tensor]:
        """The inputs of each node type, followed by its nodes' history if it has any."""
        joined = {name: torch.cat([inputs[name], figures], 1) for name, figures in self.history.items()}
        return {**inputs, **joined}

    def by_type(self, rows: Tensor) -> dict[str, Tensor]:
        """Split `rows`, one for each of the first nodes, into a dict by node type."""
        return {name: rows[at[at < len(rows)]] for name, at in self.rows_of_type.items()}

    def joined(self, by_type: Tensor | dict[str, Tensor], count: int) -> Tensor:
        """The inverse of `by_type`, for the first `count` nodes. Surplus rows are dropped."""
        if isinstance(by_type, Tensor):
            return by_type[:count]
        example = next(iter(by_type.values()))
        if len(self.rows_of_type) == 1:
            return example[:count]
        # DGL leaves out a type that got no messages, which then stays zero.
        out = example.new_zeros((count, *example.shape[1:]))
        for name, rows in by_type.items():
            at = self.rows_of_type[name]
            if count < len(self.nodes):
                at = at[at < count]
            out.index_copy_(0, at, rows[: len(at)])
        return out
