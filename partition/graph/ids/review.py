"""Looks over the IDs of all workers for signs of a mistake. Each function is an exchange."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from graphshard.common.columns import exact_integers, is_text
from graphshard.partition.graph.ids.finder import IdFinder
from graphshard.partition.graph.ids.node_ids import NodeIds
from graphshard.partition.tables.ids import written_as_floats
from graphshard.partition.workers.group import Group

_TOTALS = ("total", "totals", "grand total", "sum")
_MOST_STRAYS = 0.2


def as_integers(own: pa.Array, group: Group) -> pa.Array | None:
    """This worker's IDs as int64, if those of all are integers of which some are written like `2.0`."""
    if not is_text(own):
        return None
    whole = written_as_floats(own)
    if not group.any(whole is not None):
        return None
    if whole is None:
        whole = exact_integers(own)
    return None if group.any(whole is None) else whole


def ends_in_total(ids: NodeIds) -> bool:
    """Whether the IDs are integers but for the last, which is a word such as `Total`."""
    rows = ids.rows
    if rows.total < 2 or not _last_is_total(ids):
        return False
    others = ids.own[: max(rows.total - 1 - rows.first, 0)]
    return not rows.group.any(exact_integers(others) is None)


def stray_row(ids: NodeIds) -> int | None:
    """The row of an ID that is probably not a node: a final "total", or rare text among integers."""
    rows = ids.rows
    if not rows.total or not ids.is_text:
        return None
    if _last_is_total(ids):
        return rows.total - 1
    is_other = ~np.asarray(pc.match_substring_regex(ids.own, r"^-?\d+$"))
    return rows.first_where(is_other) if rows.count(is_other) / rows.total <= _MOST_STRAYS else None


def twin(ids: NodeIds, finder: IdFinder) -> str | None:
    """The first text ID like `2.0`, if `2` is an ID too."""
    if not ids.is_text:
        return None
    dotted = ids.own.filter(pc.ends_with(ids.own, ".0"))
    has_twin = finder.rows_of_all(pc.utf8_slice_codeunits(dotted, 0, -2)) >= 0
    own_first = dotted.filter(has_twin)[:1].to_pylist()
    return next((first for found in finder.group.all_gather(own_first) for first in found), None)


def _last_is_total(ids: NodeIds) -> bool:
    return ids.is_text and str(ids.at(ids.rows.total - 1)).casefold().rstrip(":") in _TOTALS
