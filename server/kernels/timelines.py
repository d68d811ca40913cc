"""Makes a part's timelines, in scratch files or in memory. Parts of any format have all that this needs."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np

from graphshard.common.arrays import ArrayWriter, map_array, windows
from graphshard.common.files import fingerprint_of
from graphshard.partition.store.manifest import ALWAYS, NEVER, View
from graphshard.partition.store.part import Part
from graphshard.partition.store.scales import from_stored
from graphshard.server.kernels.history import Timeline, day_numbers, run_heads, running_sums

_EDGES_AT_ONCE = 1 << 20
_FEATURE_BYTES_AT_ONCE = 32 << 20

FetchFeatures = Callable[[int, np.ndarray], np.ndarray]  # from a node type and IDs on any part, to their stored rows


@dataclass(frozen=True)
class Column:
    """A value of each event: the feature at `position` or, with a `bound`, whether it lies beyond that, seen from 0."""

    position: int
    bound: float = 0

    def of(self, rows: np.ndarray) -> np.ndarray:
        features = rows[:, self.position]
        return features / self.bound > 1 if self.bound else features


@dataclass(frozen=True)
class TimelineSpec:
    """Which in-edges are a timeline's events. Its edge types share their table and the types of their ends."""

    edge_types: tuple[int, ...]
    view: View
    weighted: bool  # leave out edges of weight 0
    day: int  # in ticks
    edge_columns: tuple[Column, ...] = ()
    source_columns: tuple[Column, ...] = ()  # of the row at the edge's other end
    by_partner: bool = False

    @cached_property
    def name(self) -> str:
        return f"history-{fingerprint_of({'of': repr(self)})[:16]}"

    @property
    def columns(self) -> int:
        return len(self.edge_columns) + len(self.source_columns)


def map_timeline(folder: Path) -> Timeline:
    """The timeline that `write_timeline` put in `folder`."""
    return Timeline(*(map_array(folder / f"{name}.npy") for name in Timeline._fields))


def write_timeline(part: Part, spec: TimelineSpec, fetch: FetchFeatures, folder: Path) -> None:
    """Write the timeline of the part's nodes that the edges end at, in bounded memory."""
    writers = {name: ArrayWriter(folder / f"{name}.npy", np.int64) for name in Timeline._fields if name != "sums"}
    writers["sums"] = ArrayWriter(folder / "sums.npy", np.float64, (spec.columns,))
    for name, rows in _pieces(part, spec, fetch):
        writers[name].append(rows)
    for writer in writers.values():
        writer.finish()


def build_timeline(part: Part, spec: TimelineSpec, fetch: FetchFeatures) -> Timeline:
    """The timeline that `write_timeline` would write, in memory."""
    pieces: dict[str, list[np.ndarray]] = {name: [np.empty(0, np.int64)] for name in Timeline._fields}
    pieces["sums"] = [np.empty((0, spec.columns))]
    for name, rows in _pieces(part, spec, fetch):
        pieces[name].append(rows)
    timeline = Timeline(*(np.concatenate(pieces.pop(name)) for name in Timeline._fields))
    for array in timeline:
        array.flags.writeable = False  # like mapped files, so that numba compiles one kernel
    return timeline


def _pieces(part: Part, spec: TimelineSpec, fetch: FetchFeatures) -> Iterator[tuple[str, np.ndarray]]:
    """Yield the name of one of a timeline's arrays, with its next rows. Only a hub's edges are sorted all at once."""
    nodes = part.manifest.node_range(part.index, part.manifest.edge_types[spec.edge_types[0]].dst)
    indptr = part["indptr"][nodes.start - part.start : nodes.stop - part.start + 1]
    events = 0
    yield "starts", np.zeros(1, np.int64)
    for first, stop in windows(indptr, _EDGES_AT_ONCE):
        bounds = indptr[first : stop + 1].astype(np.int64)
        edges = _events(part, spec, slice(bounds[0], bounds[-1]))
        yield "starts", events + np.searchsorted(edges, bounds[1:])
        events += len(edges)
        keys = [np.searchsorted(bounds, edges, side="right")]
        if spec.by_partner:
            keys.append(part["src"][edges])
        if spec.by_partner or len(spec.edge_types) > 1:  # else they are stored in this order
            order = np.lexsort((part["edge_time"][edges], *keys[::-1]))
            edges = edges[order]
            keys = [key[order] for key in keys]
        if spec.by_partner:
            yield "partners", keys[1]
        edge_times = part["edge_time"][edges]
        yield "times", edge_times
        yield "days", day_numbers(edge_times, spec.day)
        for sums in _sums(part, spec, fetch, edges, run_heads(*keys)):
            yield "sums", sums


def _events(part: Part, spec: TimelineSpec, span: slice) -> np.ndarray:
    """The positions of the edges in `span` that are of the spec's types and view, and have a known time."""
    times = part["edge_time"][span]
    chosen = np.isin(part["edge_type"][span], spec.edge_types) & (times != ALWAYS) & (times < NEVER)
    chosen &= part["edge_flags"][span] & int(spec.view) == int(spec.view)
    if spec.weighted:
        chosen &= part["edge_weight"][span] > 0
    return np.flatnonzero(chosen) + span.start


def _sums(
    part: Part, spec: TimelineSpec, fetch: FetchFeatures, edges: np.ndarray, is_head: np.ndarray
) -> Iterator[np.ndarray]:
    manifest = part.manifest
    kind = manifest.edge_types[spec.edge_types[0]]
    of_edges = manifest.edge_sets[kind.edge_set].features
    of_sources = manifest.node_types[kind.src].features
    row_bytes = 8 * (spec.columns + 1) + sum(4 * table.width for table in (of_edges, of_sources) if table)
    step = _FEATURE_BYTES_AT_ONCE // row_bytes + 1
    total = np.zeros(spec.columns)
    for start in range(0, len(edges), step):
        some = edges[start : start + step]
        values = [np.empty((len(some), 0))]
        if spec.edge_columns:
            assert of_edges
            rows = from_stored(of_edges, part[f"edge_features-{kind.edge_set}"][part["edge_row"][some]])
            values += [column.of(rows) for column in spec.edge_columns]
        if spec.source_columns:
            assert of_sources
            rows = from_stored(of_sources, fetch(kind.src, part["src"][some].astype(np.int64)))
            values += [column.of(rows) for column in spec.source_columns]
        yield running_sums(np.column_stack(values), is_head[start : start + step], total)
