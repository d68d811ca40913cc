"""What a graph's client does not do by itself: find nodes by the user's IDs, and have timelines made."""

import os
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Protocol, runtime_checkable

import numpy as np

from graphshard.partition.store.manifest import Clock, Manifest
from graphshard.server.client import GraphClient
from graphshard.server.host import HostParts
from graphshard.server.kernels.timelines import TimelineSpec, build_timeline, write_timeline
from graphshard.server.tables import features_table, timeline_folder
from graphshard.trainer.runtime.host_files import made_once
from graphshard.trainer.runtime.ranks import Ranks

if TYPE_CHECKING:  # training does without pyarrow
    import pyarrow as pa

Timelines = list[tuple[int, TimelineSpec]]  # each with the type of its nodes


@runtime_checkable
class Lookup(Protocol):
    def find(self, node_type: int, ids: "pa.Array") -> np.ndarray:
        """The node that has each of the user's `ids`, or -1."""

    def prepare_timelines(self, job: str, timelines: Timelines) -> None:
        """Afterwards, the client's `history` can be asked for these."""


@runtime_checkable
class Grown(Protocol):
    """What a client that has new rows adds. See `Overlay`, which training does not import."""

    def clock(self, scope: int = 0) -> Clock | None: ...

    def scopes_of(self, nodes: np.ndarray) -> np.ndarray: ...

    def stored_ids(self, nodes: np.ndarray) -> np.ndarray: ...


class JobLookup:
    """A `Lookup` for the trainers of a job, each of which sees to its own host's parts. Its methods are collectives."""

    def __init__(self, client: GraphClient, ranks: Ranks) -> None:
        self._client = client
        self._ranks = ranks

    def find(self, node_type: int, ids: "pa.Array") -> np.ndarray:
        return self._ranks.max(_find_in_own_parts(self._client, node_type, ids))

    def prepare_timelines(self, job: str, timelines: Timelines) -> None:
        """The host's trainers write them, since an event's columns may be on another host, which no server calls."""
        placement = self._ranks.placement
        features = partial(_features, self._client)
        work = [(part, *timeline) for part in self._client.owned.values() for timeline in timelines]
        for part, node_type, spec in work[placement.local_rank :: placement.trainers_per_host]:
            if spec.edge_types:
                folder = timeline_folder(placement.scratch, job, spec.name, node_type, part.index)
                made_once(folder, partial(write_timeline, part, spec, features), placement.patience)
        self._ranks.barrier()


class LocalGraph(GraphClient):
    """A client and `Lookup` with all parts mapped in this process. It keeps its timelines in memory."""

    def __init__(self, folder: Path, manifest: Manifest) -> None:
        super().__init__(HostParts(folder, manifest, range(len(manifest.parts)), Path(os.devnull)), [])
        self._prepared: set[tuple[str, int, TimelineSpec]] = set()

    def find(self, node_type: int, ids: "pa.Array") -> np.ndarray:
        return _find_in_own_parts(self, node_type, ids)

    def prepare_timelines(self, job: str, timelines: Timelines) -> None:
        for node_type, spec in timelines:
            if spec.edge_types and (job, node_type, spec) not in self._prepared:
                for index, part in self.owned.items():
                    timeline = build_timeline(part, spec, partial(_features, self))
                    self.local.hold_timeline(job, spec.name, node_type, index, timeline)
                self._prepared.add((job, node_type, spec))


def lookup_of(client: GraphClient, ranks: Ranks) -> Lookup:
    """The client itself if it is a `Lookup`, and else that of its job."""
    return client if isinstance(client, Lookup) else JobLookup(client, ranks)


def _find_in_own_parts(client: GraphClient, node_type: int, ids: "pa.Array") -> np.ndarray:
    found = np.full(len(ids), -1)
    for index, part in client.owned.items():
        rows = part.id_index(node_type).rows_of(ids)
        first_id = np.int64(client.manifest.node_range(index, node_type).start)
        found[rows >= 0] = rows[rows >= 0] + first_id
    return found


def _features(client: GraphClient, node_type: int, nodes: np.ndarray) -> np.ndarray:
    return client.fetch(features_table(client.manifest, node_type), nodes)
