"""The partitioner's stages, in order: describe, read, split, encode and sort, cut, write."""

import os
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from graphshard.partition.config.options import AllOptions
from graphshard.partition.cut.assignment import assign_graphs, read_assignment
from graphshard.partition.cut.choose import cut_graph
from graphshard.partition.database.graph_tables import Snapshot
from graphshard.partition.encode.sentences import require_embedded_text, text_model
from graphshard.partition.formats.description import Description
from graphshard.partition.formats.detect import describe
from graphshard.partition.graph.adjacency import Adjacency, build_adjacency
from graphshard.partition.graph.drift import Drift
from graphshard.partition.graph.edge_types import number_edge_types
from graphshard.partition.graph.edges import EdgeRows, edge_keys, edge_times_by_key, own_row_starts
from graphshard.partition.graph.holdout.draw_keys import DrawKeys, find_draw_keys, with_test_classes_last
from graphshard.partition.graph.holdout.fitting import Fitter, Horizon, fitting_horizon
from graphshard.partition.graph.holdout.mirrors import with_mirrors
from graphshard.partition.graph.holdout.splitting import split_graph
from graphshard.partition.graph.node_times import inherit_times
from graphshard.partition.graph.nodes import NodeSet, inductive_nodes, node_keys, training_nodes
from graphshard.partition.graph.readers.inputs import Inputs
from graphshard.partition.new_rows.roles import describe_inputs, with_decisions
from graphshard.partition.store.manifest import Clock, InputTable, Manifest
from graphshard.partition.tables.storage.copies import opened_by_all
from graphshard.partition.work import Watcher, Work
from graphshard.partition.workers.ranges import first_of_each
from graphshard.partition.workers.site import Site
from graphshard.partition.write.output import open_work
from graphshard.partition.write.timeline import Timeline
from graphshard.partition.write.writer import FinishedGraph, PartWriter


@dataclass(frozen=True)
class Outcome:
    manifest: Manifest
    remarks: list[str]  # what was merged or left out


def partition(
    source: Any, out: Path, options: AllOptions, watcher: Watcher | None = None, site: Site | None = None
) -> Outcome:
    """Cut a graph into the folder `out`. Every worker of `site` calls it; by default there is one.

    `source` is a path, a graph in memory, or None if `options` name the files.
    """
    with open_work(out, options, watcher, site) as work:
        work.require_memory(0)
        work.watcher.stage("Opening the input", 1)
        if options.text_model:
            text_model(options.text_model)  # a mistake in it should stop the job before the graph is read
        with opened_by_all(work.group):
            description = describe(source, options, work)
        # A message may name the converted files of any worker.
        description = replace(description, originals=first_of_each(work.group, description.originals))
        options = options.with_split_times_of(description.spec)
        is_in_memory = bool(description.originals) and not isinstance(source, str | os.PathLike | None)
        with description.naming_originals():
            inputs = _open_inputs(description, options, work, may_resume=not is_in_memory)
            manifest = _Partitioner(description, inputs, options, work).run()
        remarks = list(map(description.with_original_names, work.all_remarks()))
        work.publish(manifest)
        return Outcome(manifest, remarks)


def _open_inputs(description: Description, options: AllOptions, work: Work, may_resume: bool) -> Inputs:
    """Open the tables, and find the stages that an earlier run has finished for them.

    A database's tables are copied only once the options have been checked against their columns.
    """
    spec = description.spec
    with Snapshot(spec, description.base, work) as snapshot:
        inputs = Inputs(spec, snapshot.outline(), options, work)
        work.stages.depend_on(snapshot.version(inputs.version(description.originals)) if may_resume else None)
        return Inputs(spec, snapshot.sorted_tables(), options, work) if snapshot.entries else inputs


class _Partitioner:
    """Takes one graph through the stages. Each of them updates its nodes, its edge tables or its clock."""

    def __init__(self, description: Description, inputs: Inputs, options: AllOptions, work: Work) -> None:
        self._description = description
        self._folder = work.folder
        self._options = options
        self._work = work
        self._inputs = inputs
        self._nodes: list[NodeSet] = []
        self._tables: list[EdgeRows] = []
        self._clock: Clock | None = None
        self._given_owner: np.ndarray | None = None
        self._roles: list[InputTable] = []

    def run(self) -> Manifest:
        graph_of = self._read()
        draw_keys = self._split()
        drift = Drift(self._rows_of_tables, self._inputs.like.manifest, self._clock, self._work.group)
        graph = self._encode_and_sort(graph_of, draw_keys)
        files = [reader.tables for reader in self._inputs.table_readers]
        self._work.remarks += drift.remarks(self._rows_of_tables, files)
        owner = self._cut(graph)
        manifest = PartWriter(graph, owner, self._folder, self._options, self._work).write()
        self._inputs.agree_on_remarks()
        inputs = with_decisions(self._roles, self._inputs)
        return manifest.model_copy(update={"profiles": drift.profiles, "inputs": inputs}).with_fingerprint()

    @property
    def _rows_of_tables(self) -> list[NodeSet | EdgeRows]:
        """The rows of each of the inputs' `table_readers`."""
        return [*self._nodes, *self._tables[: len(self._inputs.edge_readers)]]

    def _read(self) -> np.ndarray | None:
        """Read the times, the nodes and the edges. Cheap checks come before the edges, which take longest.

        With many small graphs, returns every node's graph.
        """
        inputs = self._inputs
        time_reader = inputs.read_clock()
        self._clock = time_reader.clock if time_reader else None
        self._nodes = inputs.read_nodes(time_reader)
        for nodes in self._nodes:
            if nodes.features:
                nodes.features.columns = self._description.columns.get(nodes.features.origin, nodes.features.columns)
        inputs.require_disk(self._nodes, self._folder)
        if self._options.assignment:
            self._given_owner = read_assignment(self._options.assignment, self._nodes, self._options.parts)
        self._tables = inputs.read_edges(self._nodes, time_reader)
        graph_of = inputs.read_graphs(self._nodes, self._tables)
        inputs.drop_finders()
        self._roles = describe_inputs(inputs, self._nodes, self._tables)
        inherit_times(self._nodes, self._tables, self._work)
        return None if graph_of is None else node_keys(self._nodes[:-1]).whole(graph_of)

    def _split(self) -> DrawKeys | None:
        """Divide the rows into train, val and test. With --test-from, also number the test period's rows last."""
        self._tables, self._clock = split_graph(self._nodes, self._tables, self._clock, self._options, self._work)
        test_from = self._given_test_from
        if test_from is None:
            return None
        if not self._options.like:
            for nodes in self._nodes:
                nodes.labels = with_test_classes_last(nodes.labels, nodes.split)
            self._tables = [replace(t, labels=with_test_classes_last(t.labels, t.split)) for t in self._tables]
        return find_draw_keys(self._nodes, self._tables, test_from, self._work.scratch / "draw-keys")

    @property
    def _given_test_from(self) -> int | None:
        return self._clock.test_from if self._clock and self._options.test_from else None

    def _encode_and_sort(self, graph_of: np.ndarray | None, draw_keys: DrawKeys | None) -> FinishedGraph:
        """Encode the tables' columns, and sort the edges by destination."""
        work = self._work
        horizon = self._fitting_horizon()
        fitter = Fitter(self._clock, horizon, self._options.text_model, work)
        self._encode_nodes(fitter)
        # Undirected rows are merged only if their features are equal, so those are encoded before the sort. The other
        # tables wait for it, to learn which of their rows repeat a held-out edge.
        self._encode_edges(fitter, None)
        numbering = with_mirrors(number_edge_types(self._tables), self._tables, self._given_test_from, work)
        edge_times = edge_times_by_key(self._tables, work.scratch)
        pa.default_memory_pool().release_unused()
        sort = partial(build_adjacency, self._tables, numbering, inductive_nodes(self._nodes), edge_times, work)
        adjacency = work.stages.run("sort", sort)
        work.remarks += _remarks_on_repeats(adjacency, self._tables)
        self._encode_edges(fitter, adjacency)
        row_sets: list[NodeSet | EdgeRows] = [*self._nodes, *self._tables]
        require_embedded_text(self._options.text_model, [rows.features for rows in row_sets])
        self._require_disk_for_encoded()

        timeline = None
        if self._clock:
            timeline = Timeline(self._clock, self._nodes, self._tables, edge_times, draw_keys)
            work.remarks += timeline.remarks
        fitted_before = self._fitted_before(horizon.ticks if horizon else None)
        return FinishedGraph(
            self._nodes, self._tables, numbering.types, adjacency, graph_of, timeline, draw_keys, fitted_before
        )

    def _fitting_horizon(self) -> Horizon | None:
        """The time before which encoders are fitted, if there are times and new encoders."""
        is_encoded = any(reader.encoding() for reader in self._inputs.table_readers)
        if self._clock is None or not is_encoded or self._options.like:
            return None
        return fitting_horizon([*self._nodes, *self._tables], self._clock, self._work)

    def _encode_nodes(self, fitter: Fitter) -> None:
        for reader, nodes in zip(self._inputs.node_readers, self._nodes, strict=True):
            encoding = reader.encoding()
            if encoding:
                fitter.encode_nodes(nodes, encoding)

    def _encode_edges(self, fitter: Fitter, adjacency: Adjacency | None) -> None:
        """Encode the undirected tables if there is no `adjacency` yet, and else the directed ones."""
        starts = own_row_starts(self._tables)
        in_view = None
        for index, reader in enumerate(self._inputs.edge_readers):
            encoding = reader.encoding()
            if encoding is None or reader.spec.undirected != (adjacency is None):
                continue
            if adjacency and in_view is None:
                in_view = adjacency.rows_in_training_view(edge_keys(self._tables))
            is_seen = None if in_view is None else in_view[starts[index] : starts[index + 1]]
            self._tables[index] = fitter.encode_edges(self._tables[index], encoding, is_seen)

    def _require_disk_for_encoded(self) -> None:
        dtype = self._options.stored_dtype(self._inputs.like.manifest)
        value = np.dtype(dtype).itemsize
        node_bytes = value * sum(map(_encoded_values, self._nodes))
        edge_bytes = value * sum(map(_encoded_values, self._tables))
        group = self._work.group
        parts = self._options.parts
        own_bytes = (node_bytes + edge_bytes) * len(group.parts_of(parts, group.rank)) // parts
        scratch_bytes = edge_bytes
        if dtype == "int8":  # one table at a time waits as float32 for its scales
            row_sets: list[NodeSet | EdgeRows] = [*self._nodes, *self._tables]
            scratch_bytes += 4 * max(map(_encoded_values, row_sets))
        self._work.require_disk(self._folder, own_bytes, scratch_bytes // group.size)

    def _fitted_before(self, horizon: int | None) -> int | None:
        """The time from which the encoders of timed tables saw no row, here or in the --like graph."""
        row_sets: list[NodeSet | EdgeRows] = [*self._nodes, *self._tables]
        if self._clock is None or not any(rows.times and _encoded_values(rows) for rows in row_sets):
            return None
        earlier = self._inputs.like.manifest
        if earlier is None:
            return horizon
        if earlier.clock is None or earlier.fitted_before is None:
            return None
        return self._clock.convert(earlier.fitted_before, earlier.clock)

    def _cut(self, graph: FinishedGraph) -> np.ndarray:
        """Each node key's part."""
        if self._given_owner is not None:
            return self._given_owner
        if graph.graph_of is not None:
            return assign_graphs(graph.graph_of, self._nodes[-1], self._options.parts)
        is_training = node_keys(self._nodes).moved(training_nodes(self._nodes), graph.adjacency.nodes)
        work = self._work
        return work.stages.run("cut", lambda _: cut_graph(graph.adjacency, is_training, self._options, work))


def _encoded_values(rows: NodeSet | EdgeRows) -> int:
    """How many features the rows of all workers have together, if any of them are encoded."""
    return rows.rows.total * rows.features.width if rows.features and rows.features.encoders else 0


def _remarks_on_repeats(adjacency: Adjacency, tables: list[EdgeRows]) -> list[str]:
    remarks = []
    undirected = [table for table in tables if table.spec.undirected]
    if undirected:
        when = " at the same time" if any(table.times for table in undirected) else ""
        remarks.append(f"Merged {adjacency.merged:,} rows that repeated an undirected pair{when}.")
    if adjacency.unmerged:
        remarks.append(
            f"{adjacency.unmerged:,} rows repeat a pair with another label, weight or features, and stay edges of "
            "their own. If the direction matters, use --reverse in place of --undirected."
        )
    if adjacency.withheld:
        remarks.append(f"Kept {adjacency.withheld:,} rows out of training, as reverses or repeats of held-out edges.")
    return remarks
