"""The partitioner's stages, in order: describe, read, sort, cut, write."""

from contextlib import ExitStack
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from graphshard.common.files import locked_folder, needing_room
from graphshard.common.machine import free_memory
from graphshard.errors import InputError
from graphshard.partition.config.options import AllOptions, PartitionOptions
from graphshard.partition.config.spec import GRAPH_TYPE, GraphSpec
from graphshard.partition.cut.assignment import assign_graphs, read_assignment
from graphshard.partition.cut.choose import MOST_METIS_RUNS, cut_graph
from graphshard.partition.cut.metis import metis_standing_by
from graphshard.partition.formats.description import Description
from graphshard.partition.formats.detect import describe
from graphshard.partition.graph import small_graphs
from graphshard.partition.graph.adjacency import build_adjacency
from graphshard.partition.graph.clock import find_clock
from graphshard.partition.graph.edge_types import number_edge_types
from graphshard.partition.graph.edges import EdgeReader, EdgeRows, times_by_key
from graphshard.partition.graph.like import Like
from graphshard.partition.graph.links import LinkReader
from graphshard.partition.graph.mirrors import mirror_remarks
from graphshard.partition.graph.nodes import NodeReader, NodeSet
from graphshard.partition.graph.split_tables import (
    Readers,
    split_edges_by_source,
    split_edges_by_time,
    split_nodes_by_time,
)
from graphshard.partition.store.manifest import Clock, Manifest, Split
from graphshard.partition.work import Watcher, Work
from graphshard.partition.write.edge_times import Timeline
from graphshard.partition.write.output import new_output
from graphshard.partition.write.writer import PartWriter


@dataclass(frozen=True)
class Outcome:
    manifest: Manifest
    remarks: list[str]  # what was merged or left out


def partition(source: Any, out: Path, options: AllOptions, watcher: Watcher | None = None) -> Outcome:
    """`source` is a path, a DGL graph, or None if `options` name the files."""
    with needing_room(f"{out} or its --scratch files"), ExitStack() as stack:
        folder, scratch = stack.enter_context(new_output(out, options.force))
        if options.scratch:
            scratch = stack.enter_context(locked_folder(options.scratch, f".{out.name}.scratch-")) / "work"
            scratch.mkdir()
        work = Work(scratch, options.memory or free_memory(), watcher or Watcher())
        work.require_memory(0)
        if options.parts > 1 and options.method != "random" and not options.assignment:
            stack.enter_context(metis_standing_by(MOST_METIS_RUNS))
        work.watcher.stage("Opening the input", 1)
        description = describe(source, options, work)
        with description.naming_originals():
            manifest = _run(description, folder, options, work)
        return Outcome(manifest, list(map(description.with_original_names, work.all_remarks())))


def _run(description: Description, folder: Path, options: AllOptions, work: Work) -> Manifest:
    spec = description.spec
    like = Like(options.like)
    node_readers, readers = _open_tables(spec, description.base, like, options)
    _check_columns(options, node_readers, readers, spec.has_graphs)
    timed: list[NodeReader | EdgeReader] = [*node_readers, *(r for r in readers if isinstance(r, EdgeReader))]
    earlier_clock = like.manifest.clock if like.manifest else None
    clock = find_clock([column for reader in timed for column in reader.time_columns], earlier_clock, work)
    nodes = _read_nodes(spec, node_readers, readers, clock, options, work)
    for features in filter(None, (node_set.features for node_set in nodes)):
        features.columns = description.columns.get(features.origin, features.columns)
    _check_options(options, nodes, readers, spec.has_graphs)
    if clock and options.split_by == "time" and options.split:
        split_nodes_by_time(nodes, options.split, clock, work)
    _require_disk(nodes, readers, clock, folder, options, work)
    owner = read_assignment(options.assignment, nodes, options.parts) if options.assignment else None

    work.watcher.stage("Reading edges", sum(reader.about_rows for reader in readers))
    tables = [
        reader.spill(nodes, clock, options, work, work.scratch / f"edges-{i}") for i, reader in enumerate(readers)
    ]
    if clock and options.split_by == "time" and options.edge_split:
        tables = split_edges_by_time(readers, tables, options.edge_split, clock, work)
    if options.split_by == "source-time" and options.edge_split:
        tables = split_edges_by_source(readers, tables, options.edge_split, work)
        has_times = any(each is not None for each in [*(t.time for t in tables), *(kind.time for kind in nodes)])
        clock = clock if has_times else None
    tables = _encode_edges(readers, tables, folder, options, work)
    numbering = number_edge_types(tables)
    work.remarks += mirror_remarks(tables, numbering)
    graph_of = small_graphs.graph_of_nodes(nodes) if spec.has_graphs else None
    if graph_of is not None:
        for reader, table in zip(readers, tables, strict=True):
            small_graphs.require_inner_edges(graph_of, reader, table)
        owner = assign_graphs(graph_of, nodes[-1], options.parts)
    pa.default_memory_pool().release_unused()

    is_seed = np.concatenate([node_set.split == Split.TRAIN for node_set in nodes])
    # A type with no split at all, such as the authors of labelled papers, stays in the inductive view.
    has_no_split = np.concatenate([np.full(len(node_set), not node_set.split.any()) for node_set in nodes])
    row_time = times_by_key(tables, work.scratch / "row-times.npy")
    graph = build_adjacency(tables, numbering, is_seed | has_no_split, row_time, work)
    if graph.merged or any(table.spec.undirected for table in tables):
        has_values = graph.merged and any(t.spec.undirected and (t.features or t.spec.weight) for t in tables)
        kept = " Each pair has the features and weight of its first row." if has_values else ""
        if graph.merged and any(table.spec.undirected and table.labels for table in tables):
            kept = " Each pair has the label, features and weight of its first row."
        when = " at the same time" if any(t.spec.undirected and t.time is not None for t in tables) else ""
        work.remarks.append(f"Merged {graph.merged:,} rows that repeated an undirected pair{when}.{kept}")
    if graph.withheld:
        work.remarks.append(f"Kept {graph.withheld:,} rows out of training, as reverses or repeats of held-out edges.")

    owner = cut_graph(graph, is_seed, options, work) if owner is None else owner
    timeline = Timeline.of(clock, nodes, tables, row_time) if clock else None
    work.remarks += timeline.remarks() if timeline else []
    return PartWriter(folder, owner, options, work).write(nodes, tables, numbering.types, graph, graph_of, timeline)


def _open_tables(spec: GraphSpec, base: Path, like: Like, options: AllOptions) -> tuple[list[NodeReader], Readers]:
    """A reader for each node type, and one for each edge set: the edge tables, then the foreign keys."""
    readers: Readers = [
        EdgeReader(name, edges, base, spec.ends(edges), like, options) for name, edges in spec.edges.items()
    ]
    specs = {**spec.node_types(), **({GRAPH_TYPE: spec.graph_table()} if spec.has_graphs else {})}
    node_readers = [NodeReader(name, node_spec, base, like, options.time) for name, node_spec in specs.items()]
    for index, node_spec in enumerate(specs.values()):
        for column, target in node_spec.links.items():
            ends = (index, list(specs).index(target))
            readers.append(LinkReader(node_readers[index], column, ends, is_target=not spec.edges))
    return node_readers, readers


def _check_columns(options: AllOptions, node_readers: list[NodeReader], readers: Readers, has_graphs: bool) -> None:
    times = [*(reader.time for reader in node_readers), *(reader.time for reader in readers)]
    if options.time and options.time not in times:
        raise InputError(f"--time is {options.time!r}, but no table has such a column. Check its name.")
    if options.edge_label and not any(r.label and r.label.name == options.edge_label for r in readers):
        raise InputError(
            f"--edge-label is {options.edge_label!r}, but no edge table has such a column. Check its name."
        )
    if has_graphs and any(times):
        raise InputError("Small graphs are read whole, so they take no times. Drop --time and `time`.")
    if options.split_by != "random" and options.edge_split and not any(r.time and not r.has_own_split for r in readers):
        raise InputError(
            f"--split-by {options.split_by} with --edge-split needs an edge table that has times and no split yet. "
            "Give --time, or `time` in graph.yaml."
        )


def _read_nodes(
    spec: GraphSpec,
    readers: list[NodeReader],
    edge_readers: Readers,
    clock: Clock | None,
    options: PartitionOptions,
    work: Work,
) -> list[NodeSet]:
    work.require_memory(listed := sum(reader.about_rows for reader in readers))
    work.watcher.stage("Reading nodes", listed)
    nodes: list[NodeSet] = []
    for index, reader in enumerate(readers):
        mentions = chain.from_iterable([edges.end_ids(index) for edges in edge_readers])
        untyped = any(edges.is_text for edges in edge_readers if index in edges.ends)
        if spec.has_graphs and index == len(readers) - 1:
            mentions = chain(node_set.graph_ids for node_set in nodes)
            untyped = any(other.is_text for other in readers)
        nodes.append(reader.read(mentions, untyped, clock, options, work, work.scratch / f"nodes-{index}.npy"))
    work.require_memory(sum(map(len, nodes)), sum(node_set.extra_bytes for node_set in nodes))
    return nodes


def _encode_edges(
    readers: Readers, tables: list[EdgeRows], folder: Path, options: PartitionOptions, work: Work
) -> list[EdgeRows]:
    tables = [
        reader.with_encoded(table, work) if isinstance(reader, EdgeReader) else table
        for reader, table in zip(readers, tables, strict=True)
    ]
    if values := sum(len(t.pairs) * t.features.width for t in tables if t.features and t.features.encoders):
        size = values * np.dtype(options.feature_dtype).itemsize
        work.require_disk(folder, size, size)
    return tables


def _check_options(options: PartitionOptions, nodes: list[NodeSet], readers: Readers, has_graphs: bool) -> None:
    count = sum(map(len, nodes))
    if options.parts > count:
        remedy = f"Ask for at most {count:,}." if count else "Check the input files."
        raise InputError(f"--parts is {options.parts}, but the graph has only {count:,} nodes. {remedy}")
    if options.split and not any(node_set.labels for node_set in nodes):
        raise InputError("--split divides the labelled nodes, and there are none. Add a `label` column.")
    for kind in nodes if options.split and options.split_by == "time" else ():
        if kind.labels and kind.time is None:
            raise InputError(f"--split-by time needs times for {kind.name}. Give --time, or `time` in graph.yaml.")
    if options.edge_split and all(reader.has_own_split for reader in readers):
        raise InputError("The edges have a split already. Drop --edge-split, or drop that split.")
    if has_graphs and (options.assignment or options.method != "auto"):
        raise InputError("Small graphs are dealt out whole, with no cut. Drop --assignment and --method.")


def _require_disk(
    nodes: list[NodeSet], readers: Readers, clock: Clock | None, folder: Path, options: PartitionOptions, work: Work
) -> None:
    """Bytes for each node and input row, from the arrays in docs/format.md and the scratch files."""
    value = np.dtype(options.feature_dtype).itemsize
    out = sum(len(kind) * (48 + kind.row_bytes(options.feature_dtype)) for kind in nodes)
    scratch, time = 0, 8 if clock else 0
    out += time * sum(map(len, nodes))
    for reader in readers:
        index = 4 if reader.about_rows < 2**31 else 8
        copies = 2 if reader.spec.undirected or reader.spec.reverse else 1
        out += reader.about_rows * copies * (6 + index + time + (8 if reader.label else 0) + reader.least_width * value)
        scratch += reader.about_rows * (
            31 + 2 * index + (2 * time if reader.time else 0) + reader.least_width * (4 + value)
        )
    work.require_disk(folder, out, scratch)
