"""Opens all tables of a graph, checks them against the options, and reads them in the order that they need."""

from collections.abc import Collection
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from graphshard.errors import InputError
from graphshard.partition.config.options import AllOptions
from graphshard.partition.config.spec import GRAPH_TYPE, NO_TIME, GraphSpec
from graphshard.partition.database.graph_tables import GraphTables
from graphshard.partition.graph import small_graphs
from graphshard.partition.graph.clock import TimeReader, find_clock
from graphshard.partition.graph.edges import EdgeRows
from graphshard.partition.graph.ids.finder import IdFinder
from graphshard.partition.graph.like import Like
from graphshard.partition.graph.node_times import timed_types
from graphshard.partition.graph.nodes import NodeSet, node_keys
from graphshard.partition.graph.readers.edge_reader import EdgeReader
from graphshard.partition.graph.readers.link_reader import LinkReader
from graphshard.partition.graph.readers.node_reader import NodeReader
from graphshard.partition.graph.readers.time_columns import flag_columns, refuse_unused_time_column
from graphshard.partition.graph.readers.versions import versions_of
from graphshard.partition.store.manifest import Clock, index_dtype
from graphshard.partition.tables.storage.copies import require_same_files
from graphshard.partition.work import Work


class Inputs:
    """A reader for each node type, edge table and foreign key. Opening and reading them are exchanges."""

    def __init__(self, spec: GraphSpec, tables: GraphTables, options: AllOptions, work: Work) -> None:
        self.like = Like(options.like)
        self.has_graphs = spec.has_graphs
        self._spec = spec
        self._options = options
        self._work = work
        self.edge_readers = [
            EdgeReader(name, edges, tables, spec.ends(edges), self.like, options) for name, edges in spec.edges.items()
        ]

        node_specs = dict(spec.node_types())
        if spec.has_graphs:
            node_specs[GRAPH_TYPE] = spec.graph_table()
        number = {name: index for index, name in enumerate(node_specs)}
        pointed_at = {end for reader in self.edge_readers for end in reader.ends}
        pointed_at |= {number[target] for nodes in node_specs.values() for target in nodes.links.values()}
        self.node_readers = [
            NodeReader(name, nodes, tables, self.like, options, number[name] in pointed_at)
            for name, nodes in node_specs.items()
        ]

        self.link_readers = [
            LinkReader(reader, column, (index, number[target]), is_target=not spec.edges)
            for index, reader in enumerate(self.node_readers)
            for column, target in reader.spec.links.items()
        ]
        self._check_columns()
        for reader in self.table_readers:
            for path in reader.array_files:
                require_same_files(str(path), [path] if path.is_file() else [], work.group)

    @property
    def edge_sets(self) -> list[EdgeReader | LinkReader]:
        """The reader of each edge set: the edge tables, and then the foreign keys."""
        return [*self.edge_readers, *self.link_readers]

    @property
    def table_readers(self) -> list[NodeReader | EdgeReader]:
        """The reader of each node type, and then of each edge table."""
        return [*self.node_readers, *self.edge_readers]

    def version(self, converted: Collection[str]) -> list[Any] | None:
        """JSON that changes whenever the input does, or None. `converted` are the files that each run makes anew."""
        files = [file for reader in self.table_readers for table in reader.tables for file in table.files]
        others = [path for reader in self.table_readers for path in reader.array_files]
        others += filter(None, [self._options.assignment])
        versions = versions_of([*(file.path for file in files), *others], converted)
        if versions is None:
            return None
        shapes = [(file.names, file.rows) for file in files]  # a Delta table's log changes them
        earlier = self.like.manifest.fingerprint if self.like.manifest else None
        return [self._spec.model_dump_json(), versions, shapes, earlier]

    def read_clock(self) -> TimeReader | None:
        """Read the time columns, and choose their clock. None if there are none."""
        columns = [(table, reader.time) for reader in self.table_readers if reader.time for table in reader.tables]
        if not columns:
            return None
        earlier = self.like.manifest.clock if self.like.manifest else None
        time_reader = find_clock(columns, earlier, self._options, self._work)
        # A split by each source's times stores none, so no table's rows are mistaken for the past.
        if self._options.split_by != "source-time":
            self._refuse_unused_time_columns([name for _, name in columns], time_reader.clock)
        return time_reader

    def read_nodes(self, time_reader: TimeReader | None) -> list[NodeSet]:
        """Each type's nodes. Types with a table go first, since their keys may name the nodes of the others."""
        work = self._work
        listed = sum(reader.about_rows for reader in self.node_readers)
        own = sum(table.about_own_rows for reader in self.node_readers for table in reader.tables)
        work.require_memory(own, total=listed)
        work.watcher.stage("Reading nodes", listed)
        by_type = {
            index: reader.read_table(time_reader, work, f"nodes-{index}")
            for index, reader in enumerate(self.node_readers)
            if reader.table
        }
        for index in range(len(self.node_readers)):
            if index not in by_type:
                by_type[index] = self._read_mentioned(index, list(by_type.values()))
        nodes = [by_type[index] for index in sorted(by_type)]
        extra_bytes = sum(node_set.extra_bytes for node_set in nodes)
        work.require_memory(sum(map(len, nodes)), extra_bytes, node_keys(nodes).total)
        self._check_nodes(nodes)
        return nodes

    def read_edges(self, nodes: list[NodeSet], time_reader: TimeReader | None) -> list[EdgeRows]:
        """The rows of each of `edge_sets`."""
        work = self._work
        work.watcher.stage("Reading edges", sum(reader.about_rows for reader in self.edge_sets))

        def finder(node_type: int) -> IdFinder:
            return self.node_readers[node_type].finder(nodes[node_type])

        tables = []
        for index, edge_reader in enumerate(self.edge_readers):
            tables.append(edge_reader.read(nodes, finder, time_reader, work, f"edges-{index}"))
        for index, link_reader in enumerate(self.link_readers):
            tables.append(link_reader.read(nodes, finder, work, f"links-{index}"))
        return tables

    def read_graphs(self, nodes: list[NodeSet], tables: list[EdgeRows]) -> np.ndarray | None:
        """With many small graphs: for each of this worker's nodes but the graphs themselves, the row of its graph."""
        if not self.has_graphs:
            return None
        *members, graphs = nodes
        finder = self.node_readers[-1].finder(graphs)
        graph_of = np.concatenate([small_graphs.graph_rows(node_set, graphs, finder) for node_set in members])
        for reader, table in zip(self.edge_sets, tables, strict=True):
            small_graphs.require_inner_edges(graph_of, node_keys(members), table, reader.place)
        return graph_of

    def drop_finders(self) -> None:
        """Free the memory that finding nodes by their IDs takes."""
        for reader in self.node_readers:
            reader.drop_finder()

    def agree_on_remarks(self) -> None:
        """Give every worker what all have found in reading the tables."""
        for reader in self.table_readers:
            for table in reader.tables:
                table.agree()

    def require_disk(self, nodes: list[NodeSet], folder: Path) -> None:
        """Refuse a share that will not fit. Sizes are those of the arrays in docs/format.md and the scratch files."""
        dtype = self._options.stored_dtype(self.like.manifest)
        value = np.dtype(dtype).itemsize
        time = 8 if any(reader.time for reader in self.table_readers) else 0
        out = sum(node_set.rows.total * (48 + time + node_set.row_bytes(dtype)) for node_set in nodes)
        node_count = node_keys(nodes).total
        key = index_dtype(node_count).itemsize
        scratch = node_count * (64 + 2 * time)
        for reader in self.edge_sets:
            index = index_dtype(reader.about_rows).itemsize
            stored_row = 2 + key + index + time
            scratch_row = 3 + 2 * key + 3 * time  # as it is read
            scratch_row += 8 * max(key, index) + 2 * time  # its two entries, before they are sorted
            if isinstance(reader, EdgeReader):
                stored_row += reader.least_width * value + (8 if reader.label else 0)
                scratch_row += reader.least_width * (4 + value)
            copies = 2 if reader.spec.undirected or reader.spec.reverse else 1
            out += reader.about_rows * copies * stored_row
            scratch += reader.about_rows * scratch_row
        group = self._work.group
        parts = self._options.parts
        self._work.require_disk(folder, out * len(group.parts_of(parts, group.rank)) // parts, scratch // group.size)

    def _read_mentioned(self, node_type: int, others: list[NodeSet]) -> NodeSet:
        """The nodes of a type that has no table. The small graphs are named by the `others`, and the rest by edges."""
        reader = self.node_readers[node_type]
        stage = f"nodes-{node_type}"
        if self.has_graphs and reader is self.node_readers[-1]:
            is_text = any(other.is_text for other in self.node_readers)
            return reader.read_mentions([node_set.graph_ids for node_set in others], is_text, self._work, stage)
        mentions = chain.from_iterable(edges.end_ids(node_type) for edges in self.edge_sets)
        is_text = any(edges.is_text for edges in self.edge_sets if node_type in edges.ends)
        return reader.read_mentions(mentions, is_text, self._work, stage)

    def _refuse_unused_time_columns(self, graph_columns: list[str], clock: Clock) -> None:
        """Any column of times is suspect in a table of events, or under --time. Elsewhere, birthdays are common."""
        with_own_times = {index for index, reader in enumerate(self.node_readers) if reader.time}
        timed = timed_types(with_own_times, [link.ends for link in self.link_readers])
        for index, reader in enumerate(self.table_readers):
            if reader.time or reader.spec.time == NO_TIME:
                continue
            holds_events = isinstance(reader, EdgeReader) or (bool(reader.spec.links) and index not in timed)
            any_name = holds_events or bool(self._options.time)
            used = [*reader.used_columns, *reader.spec.encoded_columns]
            for table in reader.tables:
                refuse_unused_time_column(reader.name, table, used, graph_columns, clock, any_name)

    def _check_columns(self) -> None:
        options = self._options
        times = [reader.time for reader in self.table_readers]
        if options.time:
            tables = [table for reader in self.table_readers for table in reader.tables]
            for name in flag_columns(tables, options.time):
                if name not in times:
                    raise InputError(f"--time is {name!r}, but no table has such a column. Check its name.")
        labels = [reader.label.name for reader in self.edge_readers if reader.label]
        if options.edge_label and options.edge_label not in labels:
            raise InputError(
                f"--edge-label is {options.edge_label!r}, but no edge table has such a column. Check its name."
            )
        if self.has_graphs and any(times):
            raise InputError("Small graphs are read whole, so they take no times. Drop --time and `time`.")
        if not any(times) and (options.val_from or options.test_from or options.time_unit):
            flag = "--time-unit" if options.time_unit else "A split at --val-from or --test-from"
            raise InputError(f"{flag} needs times, and no table has any. Give --time, or `time` in graph.yaml.")
        if options.edge_split and not any(reader.is_splittable for reader in self.edge_sets):
            raise InputError("The edges have a split already. Drop --edge-split, or drop that split.")
        if self.has_graphs and (options.assignment or options.method != "auto"):
            raise InputError("Small graphs are dealt out whole, with no cut. Drop --assignment and --method.")

    def _check_nodes(self, nodes: list[NodeSet]) -> None:
        options = self._options
        count = sum(node_set.rows.total for node_set in nodes)
        if options.parts > count:
            remedy = f"Ask for at most {count:,}." if count else "Check the input files."
            raise InputError(f"--parts is {options.parts}, but the graph has only {count:,} nodes. {remedy}")
        has_labels = any(node_set.labels for node_set in nodes)
        if options.split and not has_labels:
            raise InputError("--split divides the labelled nodes, and there are none. Add a `label` column.")
        has_edge_labels = any(reader.label for reader in self.edge_readers)
        if options.missing_label is not None and not (has_labels or has_edge_labels):
            raise InputError("--missing-label is given, but the graph has no labels. Add a `label` column, or drop it.")
