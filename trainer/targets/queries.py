"""The pairs or nodes that `predict` is asked about."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from graphshard.errors import InputError
from graphshard.partition.store.manifest import Manifest
from graphshard.server.client import GraphClient
from graphshard.trainer.config.alignment import Alignment
from graphshard.trainer.config.plan import RunPlan
from graphshard.trainer.overlay.lookup import lookup_of
from graphshard.trainer.runtime.ranks import Ranks

NODE_COLUMNS = {"id": "id node", "src": "src node", "dst": "dst node"}  # for a column of IDs that has been looked up
INTERNAL_COLUMNS = ("type", "row", "ticks", *NODE_COLUMNS.values())  # those that are not the user's

Find = Callable[[int, pa.Array], np.ndarray]  # as `Lookup.find`


class End(NamedTuple):
    """A column of IDs, looked up. A node is -1 if the graph has none of that ID."""

    column: str
    ids: pa.Array
    types: np.ndarray
    nodes: np.ndarray

    @classmethod
    def of(cls, column: str, cells: pa.ChunkedArray, types: np.ndarray, find: Find) -> "End":
        """`types` has the stored node type of each of the IDs in `cells`."""
        ids = cells.combine_chunks()
        kinds = np.flatnonzero(np.bincount(types)).tolist()
        if len(kinds) == 1:
            return cls(column, ids, types, find(kinds[0], ids))
        nodes = np.empty(len(ids), np.int64)
        for kind in kinds:
            nodes[types == kind] = find(kind, ids.filter(types == kind))
        return cls(column, ids, types, nodes)


def find_ends(table: pa.Table, plan: RunPlan, alignment: Alignment, find: Find) -> list[End]:
    """Look up each column of IDs in the launcher's table of queries."""
    names = table.schema.names
    types = table["type"].to_numpy() if "type" in names else np.full(len(table), plan.node_type)
    if "id" in names:
        return [End.of("id", table["id"], np.array(alignment.stored_node_type)[types], find)]
    if "dst" not in names:
        return [End.of("src", table["src"], _end_types(alignment, types, "src"), find)]
    src_types, dst_types = np.array(alignment.stored_node_type)[alignment.model.end_types[types]].T
    if table["src"].type != table["dst"].type:
        return [End.of("src", table["src"], src_types, find), End.of("dst", table["dst"], dst_types, find)]
    # One look-up for both ends saves a call to each server.
    ids = pa.chunked_array(table["src"].chunks + table["dst"].chunks)
    both = End.of("", ids, np.concatenate([src_types, dst_types]), find)
    halves = {"src": slice(len(table)), "dst": slice(len(table), None)}
    return [End(end, both.ids[half], both.types[half], both.nodes[half]) for end, half in halves.items()]


def unknown_ids(ends: Sequence[End]) -> list[int | str]:
    """The distinct IDs that have no node."""
    return list(dict.fromkeys(value for end in ends for value in end.ids.filter(end.nodes < 0).to_pylist()))


def refuse_unknown(table: pa.Table, ends: Sequence[End], origin: str, manifest: Manifest) -> None:
    """Raise an InputError if an ID has no node. `origin` names the user's file."""
    rows = np.flatnonzero(np.any([end.nodes < 0 for end in ends], axis=0))
    if not len(rows):
        return
    first = next(end for end in ends if end.nodes[rows[0]] < 0)
    type_name = manifest.node_types[first.types[rows[0]]].name
    raise InputError(
        f"{origin}, row {table['row'][rows[0]]}: the graph has no {type_name} {first.ids[rows[0]].as_py()!r}. In all, "
        f"{len(unknown_ids(ends)):,} ID(s) in {len(rows):,} of {len(table):,} row(s) are unknown. Leave those rows out "
        "with --unknown skip, score the IDs as new nodes with --unknown new, or give their rows with --new (in Python, "
        "`unknown` and `new`)."
    )


class Queries:
    """The launcher's table of queries, which every rank has whole."""

    def __init__(self, table: pa.Table, origin: str, client: GraphClient, alignment: Alignment, ranks: Ranks) -> None:
        """`origin` names the user's file in messages."""
        self.table = table.combine_chunks()
        self._origin = origin
        self._client = client
        self._alignment = alignment
        self._ranks = ranks

    @property
    def types(self) -> np.ndarray:
        """Each query's edge type or, for a link model's embeddings, node type. In the model's numbering."""
        return self.table["type"].to_numpy()

    def own_rows(self) -> np.ndarray:
        """The positions of the queries that this rank answers."""
        return np.array_split(np.arange(len(self.table)), self._ranks.size)[self._ranks.rank]

    def end_types(self, end: str) -> np.ndarray:
        """The stored node type of each query's `src` or `dst`."""
        return _end_types(self._alignment, self.types, end)

    def find(self, column: str, node_type: int | None = None) -> np.ndarray:
        """A collective: the stored node of each ID in a column. It has `node_type`, or else that of the edge's end."""
        if NODE_COLUMNS[column] in self.table.schema.names:
            return self.table[NODE_COLUMNS[column]].to_numpy().copy()
        types = self.end_types(column) if node_type is None else np.full(len(self.table), node_type)
        end = End.of(column, self.table[column], types, lookup_of(self._client, self._ranks).find)
        refuse_unknown(self.table, [end], self._origin, self._client.manifest)
        return end.nodes

    def answered(self, rows: np.ndarray, columns: dict[str, pa.Array]) -> pa.Table:
        """The queries at these positions as the user gave them, followed by `columns`."""
        given = {name: self.table[name].take(rows) for name in self.table.schema.names if name not in INTERNAL_COLUMNS}
        return pa.table(given | columns)


def _end_types(alignment: Alignment, edge_types: np.ndarray, end: str) -> np.ndarray:
    model_types = alignment.model.end_types[edge_types, int(end == "dst")]
    return np.array(alignment.stored_node_type)[model_types]
