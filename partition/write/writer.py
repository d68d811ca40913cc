"""Writes the parts and their manifest."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from graphshard.common.arrays import ArrayWriter, map_array, save_array
from graphshard.common.compiled.intrinsics import prefetch_row
from graphshard.common.compiled.kernel import kernel
from graphshard.common.files import checksum, sync, write_atomically
from graphshard.partition.config.options import PartitionOptions
from graphshard.partition.graph.adjacency import GHOST, Adjacency
from graphshard.partition.graph.edges import EdgeRows
from graphshard.partition.graph.holdout.draw_keys import DrawKeys
from graphshard.partition.graph.nodes import NodeSet, key_starts
from graphshard.partition.store.manifest import (
    FORMAT_VERSION,
    MANIFEST_NAME,
    SPLIT_SHIFT,
    EdgeSet,
    EdgeType,
    Labels,
    Manifest,
    NodeType,
    PartInfo,
    Split,
    StoredFile,
    View,
    index_dtype,
)
from graphshard.partition.work import Work
from graphshard.partition.write.edge_arrays import write_edge_values, write_edges
from graphshard.partition.write.layout import Layout, describe_features, slices
from graphshard.partition.write.timeline import Timeline

_SORTED_AT_ONCE = 2 << 20
_AHEAD = 32


@dataclass(frozen=True)
class FinishedGraph:
    """All that goes into the parts."""

    nodes: list[NodeSet]
    tables: list[EdgeRows]
    edge_types: list[EdgeType]
    adjacency: Adjacency
    graph_of: np.ndarray | None  # with many small graphs: each node's
    timeline: Timeline | None
    draw_keys: DrawKeys | None
    fitted_before: int | None


class PartWriter:
    def __init__(
        self, graph: FinishedGraph, owner: np.ndarray, root: Path, options: PartitionOptions, work: Work
    ) -> None:
        """`owner` has each node key's part."""
        self._graph = graph
        self._layout = Layout(root, owner, options.parts)
        self._feature_dtype = options.feature_dtype
        self._work = work
        self._key_starts = key_starts(graph.nodes)

    def write(self) -> Manifest:
        """Write all parts, and last their manifest."""
        graph = self._graph
        work = self._work
        adjacency = graph.adjacency
        rows = sum(len(nodes) * (1 + bool(nodes.features) + bool(nodes.labels)) for nodes in graph.nodes)
        work.watcher.stage("Writing parts", rows)
        count_degrees = partial(_degrees, adjacency.indptr, adjacency.neighbour, adjacency.flags)
        # Features take the longest, so all else goes to the other threads.
        tasks: list[Callable[[], Any]] = [self._write_node_values, self._write_edges, self._write_ids, count_degrees]
        labels, edge_sets, id_digests, counts = work.side_by_side(tasks)
        degrees, view_edges = counts
        node_types = list(map(self._describe_node_type, range(len(graph.nodes)), labels, id_digests))

        part_count = len(self._layout.folders)
        work.watcher.stage("Finishing parts", part_count)
        by_key = self._arrays_by_key(degrees)
        parts = work.side_by_side([partial(self._finish_part, part, by_key) for part in range(part_count)])
        manifest = Manifest(
            format_version=FORMAT_VERSION,
            node_types=node_types,
            edge_sets=edge_sets,
            edge_types=graph.edge_types,
            graph_type=None if graph.graph_of is None else len(graph.nodes) - 1,
            view_edges=view_edges.tolist(),
            split_edges=_split_edges(adjacency, len(graph.edge_types)).tolist(),
            clock=graph.timeline.clock if graph.timeline else None,
            fitted_before=graph.fitted_before,
            parts=parts,
        ).with_fingerprint()
        write_atomically(self._layout.root / MANIFEST_NAME, manifest.model_dump_json(indent=1))
        return manifest

    def _write_ids(self) -> list[str]:
        """Write the user's IDs to all parts. Returns the digest of each node type's."""
        layout = self._layout
        for index, nodes in enumerate(self._graph.nodes):
            rows_by_part = layout.by_part(self._key_starts[index], self._key_starts[index + 1])
            for folder, rows in zip(layout.folders, rows_by_part, strict=True):
                pq.write_table(pa.table({"id": nodes.index.ids.take(rows)}), folder / f"ids-{index}.parquet")
        return [nodes.index.digest() for nodes in self._graph.nodes]

    def _write_node_values(self) -> list[Labels | None]:
        return [self._write_values_of(index, nodes) for index, nodes in enumerate(self._graph.nodes)]

    def _write_values_of(self, index: int, nodes: NodeSet) -> Labels | None:
        """Write one type's labels and features to all parts. Returns the manifest's entry for its labels."""
        layout = self._layout
        first_key = self._key_starts[index]
        described_labels = None
        if nodes.labels:
            is_training = nodes.split == Split.TRAIN
            labels = nodes.labels.for_storage(is_training)
            self._deal_rows(layout.writers(f"labels-{index}", *labels.layout), labels.chunks(), first_key)
            described_labels = labels.describe(is_training)
        if nodes.features:
            writers = layout.writers(f"features-{index}", self._feature_dtype, (nodes.features.width,))
            self._deal_rows(writers, nodes.features.chunks(self._feature_dtype), first_key)
        return described_labels

    def _describe_node_type(self, index: int, labels: Labels | None, id_digest: str) -> NodeType:
        nodes = self._graph.nodes[index]
        draw_keys = self._graph.draw_keys
        return NodeType(
            name=nodes.name,
            count=len(nodes),
            ids_sha256=id_digest,
            features=describe_features(nodes.features, self._feature_dtype),
            labels=labels,
            timed=nodes.times is not None,
            id_column=nodes.id_column,
            time_column=nodes.time_column,
            count_before_test=draw_keys.early_counts[index] if draw_keys else None,
        )

    def _deal_rows(self, writers: list[ArrayWriter], chunks: Iterator[tuple[int, np.ndarray]], first_key: int) -> None:
        """Append each node's row to its part's file."""
        for start, values in chunks:
            key = first_key + start
            for writer, rows in zip(writers, self._layout.by_part(key, key + len(values)), strict=True):
                writer.append(values.take(rows, axis=0))
            self._work.advance(len(values))
        for writer in writers:
            writer.finish()

    def _write_edges(self) -> list[EdgeSet]:
        graph = self._graph
        type_count = len(graph.edge_types)
        write_edges(
            self._layout, graph.adjacency, graph.tables, type_count, graph.timeline, graph.draw_keys, self._work
        )
        return write_edge_values(self._layout, graph.tables, self._feature_dtype, self._work)

    def _arrays_by_key(self, degrees: np.ndarray) -> dict[str, np.ndarray]:
        """The stored arrays that have a row for each node, by name, in key order."""
        arrays = {f"degree-{view.value}": degrees[:, view] for view in View}
        arrays["split"] = np.concatenate([nodes.split for nodes in self._graph.nodes])
        draw_keys = self._graph.draw_keys
        if draw_keys:
            draw_key = np.empty(len(degrees), self._layout.id_dtype)
            draw_key[draw_keys.node_order] = np.arange(len(degrees))
            arrays["node_draw_key"] = draw_key
        return arrays

    def _finish_part(self, part: int, by_key: dict[str, np.ndarray]) -> PartInfo:
        """Write the part's remaining arrays, and describe all its files."""
        graph = self._graph
        layout = self._layout
        keys = layout.keys[part]
        own_numbers = slice(layout.starts[part], layout.starts[part + 1])
        indptr = np.concatenate([[0], np.cumsum(graph.adjacency.stored[keys])])

        arrays = {name: array[keys] for name, array in by_key.items()}
        arrays["indptr"] = indptr.astype(index_dtype(indptr[-1]))
        arrays["node_key"] = keys
        arrays["id_of_key"] = layout.id_of_key[own_numbers]
        if graph.timeline:
            arrays |= graph.timeline.of_nodes(keys)
        if graph.draw_keys:
            arrays["id_of_draw_key"] = layout.id_of_key[graph.draw_keys.node_order[own_numbers]]
        if graph.graph_of is not None:
            arrays |= self._members(part, graph.graph_of)
        for name, array in arrays.items():
            save_array(layout.folders[part] / f"{name}.npy", array)

        split_by_type = np.split(arrays["split"], np.searchsorted(keys, self._key_starts[1:-1]))
        info = self._describe_part(layout.folders[part], split_by_type)
        self._work.advance(1)
        return info

    def _members(self, part: int, graph_of: np.ndarray) -> dict[str, np.ndarray]:
        """A second CSC, from each small graph of the part to its nodes."""
        layout = self._layout
        keys = layout.keys[part]
        first_graph_key = len(graph_of)
        graph_keys = first_graph_key + graph_of[keys[keys < first_graph_key]]
        graph_rows = layout.id_of_key[graph_keys] - layout.starts[part]
        indptr = np.concatenate([[0], np.cumsum(np.bincount(graph_rows, minlength=len(keys)))])
        members = np.argsort(graph_rows, kind="stable") + layout.starts[part]
        return {"member_indptr": indptr.astype(layout.id_dtype), "members": members.astype(layout.id_dtype)}

    def _describe_part(self, folder: Path, split_by_type: list[np.ndarray]) -> PartInfo:
        """The manifest's entry for a finished part, whose files are flushed to disk meanwhile."""
        src = map_array(folder / "src.npy")
        edges_from = np.zeros(len(self._layout.folders), np.int64)
        for chunk in slices(src, _SORTED_AT_ONCE):
            edges_from += np.diff(np.searchsorted(np.sort(chunk), self._layout.starts.astype(chunk.dtype)))
        files = {}
        for path in sorted(folder.iterdir()):
            files[path.name] = StoredFile(size=path.stat().st_size, sha256=checksum(path))
            sync(path)
        sync(folder)
        return PartInfo(
            folder=folder.name,
            nodes=[len(split) for split in split_by_type],
            split_nodes=[np.bincount(split, minlength=len(Split)).tolist() for split in split_by_type],
            edges=len(src),
            edges_from=edges_from.tolist(),
            files=files,
        )


def _split_edges(adjacency: Adjacency, type_count: int) -> np.ndarray:
    """For each edge type and split, the edges that are its targets. The column of `Split.NONE` stays 0."""
    counts = np.zeros(type_count * len(Split), np.int64)
    for types, flags in zip(slices(adjacency.edge_type, 1 << 20), slices(adjacency.flags, 1 << 20), strict=True):
        split = flags >> SPLIT_SHIFT & 3
        is_target = split > 0
        counts += np.bincount(types[is_target].astype(np.int64) * len(Split) + split[is_target], minlength=len(counts))
    return counts.reshape(type_count, len(Split))


@kernel
def _degrees(indptr: np.ndarray, neighbour: np.ndarray, flags: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """In- and out-degrees without self loops, as (node, view, 2), and each view's edge count."""
    degrees = np.zeros((len(indptr) - 1, 3, 2), np.int32)
    edges = np.zeros(3, np.int64)
    for node in range(len(degrees)):
        for entry in range(indptr[node], indptr[node + 1]):
            prefetch_row(degrees, neighbour, entry + _AHEAD)
            for view in range(3):
                if flags[entry] & (GHOST | view) == view:
                    edges[view] += 1
                    if neighbour[entry] != node:
                        degrees[node, view, 0] += 1
                        degrees[neighbour[entry], view, 1] += 1
    return degrees, edges
