"""Passes times along the keys of new rows, by the rules of `partition/graph/node_times.py`."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from graphshard.common.compiled.descendants import Children
from graphshard.partition.store.manifest import ALWAYS, NEVER
from graphshard.server.kernels.sampling import ALL, Query
from graphshard.server.tables import node_time_table
from graphshard.trainer.overlay.adding.draft import Draft
from graphshard.trainer.overlay.graph import Overlay

DANGLING = -1


class Keys(NamedTuple):
    """Keys into one node type. A parent is `DANGLING` if the key points at nothing."""

    parent_type: int
    children: np.ndarray
    parents: np.ndarray


def inherit_times(draft: Draft, keys: Sequence[Keys]) -> None:
    """Set the times of the draft's nodes from those that their keys lead to. No other node's time changes."""
    kinds = draft.graph.manifest.node_types
    count = len(draft.types)
    timed = [(each.children, each.parents) for each in keys if kinds[each.parent_type].timed]
    if not timed and not any(kind.timed and not kind.time_column for kind in kinds):
        return
    children, parents = np.concatenate([np.empty((2, 0), np.int64), *timed], axis=1)
    is_own = children >= draft.first
    children = children[is_own] - draft.first
    parents = parents[is_own]
    is_heir = np.array([kind.timed and not kind.time_column for kind in kinds])[draft.types.values]
    own = draft.own_times.values
    own[children[(parents == DANGLING) & is_heir[children]]] = NEVER

    # The graph's nodes that the keys lead to are numbered after the draft's.
    pairs = np.column_stack([children + draft.first, parents])[parents != DANGLING]
    are_of_heirs = np.flatnonzero(is_heir[pairs[:, 0] - draft.first])
    pairs = np.concatenate([pairs, _keys_of_undated(draft.graph, pairs[pairs[:, 1] < draft.first, 1])])
    outer = np.unique(pairs[pairs < draft.first])
    pairs = np.where(pairs < draft.first, count + np.searchsorted(outer, pairs), pairs - draft.first)
    outer_own, outer_known = draft.times_in_graph(outer)
    own = np.concatenate([own, outer_own])
    known = np.concatenate([draft.known_times.values, outer_known])

    of_heirs = Children(pairs[are_of_heirs], len(own))
    of_heirs.raise_descendants(own, own != ALWAYS)
    own[np.flatnonzero(is_heir & (own[:count] == ALWAYS))] = NEVER
    of_heirs.raise_descendants(own, own == NEVER)

    # An unknown time says nothing about the rows that have one of their own.
    known[known == NEVER] = ALWAYS
    Children(pairs, len(known)).raise_descendants(known, known != ALWAYS)
    known[own == NEVER] = NEVER
    draft.own_times.values[:] = own[:count]
    draft.known_times.values[:] = known[:count]


def _keys_of_undated(graph: Overlay, nodes: np.ndarray) -> np.ndarray:
    """Pairs of child and parent for the keys of those `nodes` whose time is unknown, and so on for their parents.

    Such a node's stored time does not tell of its parents', which still pass through it.
    """
    manifest = graph.manifest
    first_link = len(manifest.inputs) - len(manifest.node_types)
    is_timed = [kind.timed for kind in manifest.node_types]
    is_from_parent = [
        kind.edge_set >= first_link and kind.name != manifest.edge_sets[kind.edge_set].name and is_timed[kind.src]
        for kind in manifest.edge_types
    ]
    query = Query(tuple(ALL * flag for flag in is_from_parent))
    pairs = [np.empty((0, 2), np.int64)]
    done = nodes[:0]
    while True:
        nodes = np.setdiff1d(nodes[graph.fetch(node_time_table(), nodes) == NEVER], done)
        if not len(nodes):
            return np.concatenate(pairs)
        found = graph.sample(nodes, query)
        pairs.append(np.column_stack([np.repeat(nodes, found.counts), found.src]))
        done = np.concatenate([done, nodes])
        nodes = found.src
