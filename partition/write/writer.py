"""Writes the parts, each on the worker that will own it, and puts their manifest together."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from graphshard.common.arrays import map_array
from graphshard.common.files import checksum, sync
from graphshard.partition.config.options import AllOptions
from graphshard.partition.graph.adjacency import Adjacency
from graphshard.partition.graph.buckets import RangeFinder
from graphshard.partition.graph.edges import EdgeRows
from graphshard.partition.graph.holdout.draw_keys import DrawKeys
from graphshard.partition.graph.nodes import NodeSet, key_starts
from graphshard.partition.store.manifest import (
    FORMAT_VERSION,
    EdgeType,
    Features,
    Labels,
    Manifest,
    NodeType,
    PartInfo,
    Split,
    StoredFile,
)
from graphshard.partition.work import Work
from graphshard.partition.workers.threads import in_threads
from graphshard.partition.write.edge_arrays import EdgeWriter
from graphshard.partition.write.feature_storage import FeatureStorage
from graphshard.partition.write.layout import Layout, slices
from graphshard.partition.write.node_arrays import NodeWriter
from graphshard.partition.write.part_files import PartFiles
from graphshard.partition.write.timeline import Timeline

_COUNTED_AT_ONCE = 1 << 18
_THREAD_BYTES = 8 << 20


@dataclass(frozen=True)
class FinishedGraph:
    """One worker's share of all that goes into the parts."""

    nodes: list[NodeSet]
    tables: list[EdgeRows]
    edge_types: list[EdgeType]
    adjacency: Adjacency
    graph_of: np.ndarray | None  # with many small graphs: that of every node, on all workers
    timeline: Timeline | None
    draw_keys: DrawKeys | None
    fitted_before: int | None


class PartWriter:
    def __init__(self, graph: FinishedGraph, owner: np.ndarray, root: Path, options: AllOptions, work: Work) -> None:
        """`owner` has every node key's part. This worker's parts go to `root`."""
        self._graph = graph
        self._layout = Layout(root, owner, options.parts, key_starts(graph.nodes), work.group)
        self._files = PartFiles(self._layout, work)
        clock = graph.timeline.clock if graph.timeline else None
        self._storage = FeatureStorage(graph.nodes, graph.tables, graph.adjacency, clock, options, work)
        self._work = work

    def write(self) -> Manifest:
        """Write this worker's parts, and flush them to disk. Returns the manifest of all parts, on every worker."""
        graph = self._graph
        work = self._work
        rows = sum(nodes.rows.total * (1 + bool(nodes.features) + bool(nodes.labels)) for nodes in graph.nodes)
        work.watcher.stage("Writing parts", rows)
        node_types = self._write_nodes()
        edges = EdgeWriter(graph.tables, self._layout, self._files, work)
        edges.write_edges(graph.adjacency, len(graph.edge_types), graph.timeline, graph.draw_keys)
        edge_sets = edges.write_values(self._storage)
        fitted_before = [time for time in (graph.fitted_before, self._storage.fitted_before) if time is not None]

        work.watcher.stage("Finishing parts", self._layout.parts)
        own_parts = list(in_threads(self._finish_part, self._layout.folders, work.threads_for(_THREAD_BYTES)))
        return Manifest(
            format_version=FORMAT_VERSION,
            node_types=node_types,
            edge_sets=edge_sets,
            edge_types=graph.edge_types,
            graph_type=None if graph.graph_of is None else len(graph.nodes) - 1,
            view_edges=graph.adjacency.view_edges,
            split_edges=graph.adjacency.split_edges,
            clock=graph.timeline.clock if graph.timeline else None,
            fitted_before=max(fitted_before, default=None),
            parts=[part for parts in work.group.all_gather(own_parts) for part in parts],
        ).with_fingerprint()

    def _write_nodes(self) -> list[NodeType]:
        """Write all that has a row for each node, but `indptr`. Returns the manifest's node types."""
        graph = self._graph
        writer = NodeWriter(graph.nodes, self._layout, self._files, self._work)
        writer.write_keys_and_degrees(graph.adjacency)
        writer.write_columns({"split": np.concatenate([nodes.split for nodes in graph.nodes])})
        if graph.timeline:
            writer.write_columns(graph.timeline.of_nodes())
        if graph.draw_keys:
            writer.write_columns({"node_draw_key": graph.draw_keys.of_node.astype(self._layout.id_dtype, copy=False)})
            writer.write_draw_order(graph.draw_keys.of_node)
        if graph.graph_of is not None:
            writer.write_members(graph.graph_of)

        node_types = []
        for index in range(len(graph.nodes)):
            labels = writer.write_labels(index)
            features = writer.write_features(index, self._storage)
            writer.write_ids(index)
            node_types.append(self._describe_node_type(index, features, labels))
        return node_types

    def _describe_node_type(self, index: int, features: Features | None, labels: Labels | None) -> NodeType:
        nodes = self._graph.nodes[index]
        draw_keys = self._graph.draw_keys
        return NodeType(
            name=nodes.name,
            count=nodes.rows.total,
            ids_sha256=nodes.ids.digest(),
            features=features,
            labels=labels,
            timed=nodes.times is not None,
            id_column=nodes.id_column,
            time_column=nodes.time_column,
            count_before_test=draw_keys.early_counts[index] if draw_keys else None,
        )

    def _finish_part(self, part: int) -> PartInfo:
        """The manifest's entry for one of this worker's parts, whose files are flushed to disk meanwhile."""
        layout = self._layout
        folder = layout.folders[part]
        src = map_array(folder / "src.npy")
        part_finder = RangeFinder(layout.starts)
        edges_from = np.zeros(layout.parts, np.int64)
        for ids in slices(src, _COUNTED_AT_ONCE):
            edges_from += np.bincount(part_finder.find(ids), minlength=layout.parts)
        split_by_type = np.split(map_array(folder / "split.npy"), np.cumsum(layout.type_counts[part])[:-1])

        files = {}
        for path in sorted(folder.iterdir()):
            files[path.name] = StoredFile(size=path.stat().st_size, sha256=checksum(path))
            sync(path)
        sync(folder)
        self._work.advance(1)
        return PartInfo(
            folder=folder.name,
            nodes=layout.type_counts[part].tolist(),
            split_nodes=[[int(np.count_nonzero(splits == split)) for split in Split] for splits in split_by_type],
            edges=len(src),
            edges_from=edges_from.tolist(),
            files=files,
        )
