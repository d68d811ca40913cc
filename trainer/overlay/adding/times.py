"""Passes times along the keys of new rows, by the rules of `partition/graph/node_times.py`."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from graphshard.common.compiled.descendants import Children
from graphshard.partition.store.manifest import ALWAYS, NEVER
from graphshard.trainer.overlay.adding.draft import Draft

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

    # Each key into the graph gets a stand-in for its parent, after the draft's nodes.
    pairs = np.column_stack([children, parents])[parents != DANGLING]
    is_outer = pairs[:, 1] < draft.first
    outer_own, outer_known = draft.times_in_graph(pairs[is_outer, 1])
    pairs[:, 1] = np.where(is_outer, count + np.cumsum(is_outer) - 1, pairs[:, 1] - draft.first)
    own = np.concatenate([own, outer_own])
    known = np.concatenate([draft.known_times.values, outer_known])

    of_heirs = Children(pairs[is_heir[pairs[:, 0]]], len(own))
    of_heirs.raise_descendants(own, own != ALWAYS)
    own[np.flatnonzero(is_heir & (own[:count] == ALWAYS))] = NEVER
    of_heirs.raise_descendants(own, own == NEVER)

    # An unknown time says nothing about the rows that have one of their own.
    known[known == NEVER] = ALWAYS
    Children(pairs, len(known)).raise_descendants(known, known != ALWAYS)
    known[own == NEVER] = NEVER
    draft.own_times.values[:] = own[:count]
    draft.known_times.values[:] = known[:count]
