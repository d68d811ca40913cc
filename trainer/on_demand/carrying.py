"""Finds which of the rows that were kept beside earlier parts are still new beside later ones."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from graphshard.partition.store.manifest import ALWAYS, NEVER
from graphshard.partition.store.new_rows import NewRows
from graphshard.trainer.overlay.graph import Overlay


def still_new(graph: Overlay, tables: Sequence[NewRows]) -> list[NewRows]:
    """Each table without the rows that the graph's parts are taken to have.

    A node with an ID is new if the graph lacks that. One without is new if it is from after the parts' last time, or
    points at a new node. An edge may be new unless it is from before that time: see `Rules.skips_stored_edges`.
    """
    manifest = graph.manifest
    types = len(manifest.node_types)
    latest = manifest.clock.latest if manifest.clock else NEVER
    found = []
    for rows in tables:
        known = rows.numbers("known")
        if rows.index >= types:
            rows = rows.select((known >= latest) | (known == ALWAYS))
        elif rows.has("id"):
            rows = rows.select(graph.find(rows.index, rows.text("id")) < 0)
        found.append(rows)

    for position, rows in enumerate(found):
        if rows.index < types and not rows.has("id"):
            known = rows.numbers("known")
            found[position] = rows.select(((known > latest) & (known < NEVER)) | _points_at_new(graph, rows, found))
    return found


def _points_at_new(graph: Overlay, rows: NewRows, tables: Sequence[NewRows]) -> np.ndarray:
    """Whether each row has a key to a node that is not in the parts, but in the overlay or among `tables`."""
    names = [kind.name for kind in graph.manifest.node_types]
    points = np.zeros(len(rows), np.bool_)
    for number, target in enumerate(map(names.index, graph.manifest.inputs[rows.index].links.values())):
        keys = rows.text(f"key {number}")
        given = np.flatnonzero(keys.is_valid())
        keys = keys.drop_null()
        coming = pa.concat_arrays([keys[:0], *(other.text("id") for other in tables if other.index == target)])
        points[given] |= np.asarray(pc.is_in(keys, value_set=coming))
        points[given] |= graph.find(target, keys) >= graph.numbering.first_node
    return points
