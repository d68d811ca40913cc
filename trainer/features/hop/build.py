"""Opens a stored hop's files for a job, and builds those that are missing. Each host does so for its own parts."""

import errno
import os
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from graphshard.common.arrays import windows
from graphshard.common.machine import free_memory
from graphshard.common.settings import format_size
from graphshard.server.sources import HeldRows
from graphshard.server.tables import Table, features_table
from graphshard.trainer.features.hop.compute import PIECE_BYTES, HopRows
from graphshard.trainer.features.hop.files import HopFile
from graphshard.trainer.features.scratch import Scratch
from graphshard.trainer.runtime.prefetch import run_ahead

MOST_COPIED_BYTES = 512 << 20  # of other hosts' features, in each trainer
_COPIED_SHARE = 0.25  # of the free memory, in all of a host's trainers
_HEADROOM_SHARE = 0.25  # of a host's files: so much must stay free on their disk
_MOST_THREADS = 8
_EDGES_AT_ONCE = 1 << 20
_BYTES_PER_EDGE = 64  # of its index arrays
_OPEN, _KEPT, _MISSING, _DAMAGED = range(4)  # the states of a file. The first is of one that this job already reads

Files = dict[tuple[int, int], HopFile]  # by part and node type


@dataclass(frozen=True)
class Outcome:
    """Whether every host can now serve the tables, and how that came about, in words for the log if it is news."""

    is_stored: bool
    account: str


def store(rows: HopRows, tables: Mapping[int, Table], scratch: Scratch, may_build: bool) -> Outcome:
    """A collective: make the table of each node type fetchable, from kept files or by computing `rows`."""
    ranks = scratch.ranks
    manifest = scratch.client.manifest
    files = _own_files(tables, scratch)
    states = np.full((len(manifest.parts), len(manifest.node_types)), _OPEN)
    if ranks.placement.local_rank == 0:
        for place, file in files.items():
            states[place] = _open(file)
    states = ranks.max(states)
    size = format_size(sum(manifest.node_types[index].count * table.row_bytes for index, table in tables.items()))
    if states.max() == _OPEN:
        return Outcome(True, "")
    if states.max() == _KEPT:
        return Outcome(True, f"reading the {size} that were built before")
    if not may_build:
        return Outcome(False, "")

    started = time.perf_counter()
    problem = _build(rows, {place: file for place, file in files.items() if states[place] > _KEPT}, scratch)
    if problem:
        return Outcome(
            False,
            f"its {size} fit neither in the parts' folders nor in --scratch ({os.strerror(problem).lower()}), so each "
            "batch computes it. That gives the same results, slowly. Give --scratch a folder with room",
        )
    cause = "a file was damaged, so it was built again" if states.max() == _DAMAGED else "built"
    return Outcome(True, f"{cause} in {time.perf_counter() - started:.1f} s, and its {size} are kept for later runs")


def _open(file: HopFile) -> int:
    """Link the job to the file if there is an intact one, and return its state."""
    if file.link.exists():
        return _OPEN
    if file.open_kept():
        return _KEPT
    return _DAMAGED if file.was_damaged else _MISSING


def _own_files(tables: Mapping[int, Table], scratch: Scratch) -> Files:
    files = {}
    for part in scratch.client.owned.values():
        for node_type, table in tables.items():
            file = HopFile(part, table, scratch.ranks.placement.scratch)
            if file.nodes:
                files[part.index, node_type] = file
    return files


def _build(rows: HopRows, files: Files, scratch: Scratch) -> int:
    """A collective: write this host's `files`. Returns 0, or the errno with which some host could not."""
    first_rank_files = list(files.values()) if scratch.ranks.placement.local_rank == 0 else []
    with ExitStack() as cleanup:
        steps = [
            partial(_begin, first_rank_files, cleanup),
            partial(_write_share, rows, files, scratch),
            partial(_finish, first_rank_files),
        ]
        for step in steps:
            problem = scratch.ranks.largest(_errno_of(step))
            if problem:
                return problem
    return 0


def _errno_of(step: Callable[[], None]) -> int:
    try:
        step()
    except OSError as error:
        return error.errno or errno.EIO
    return 0


def _begin(files: list[HopFile], cleanup: ExitStack) -> None:
    headroom = int(_HEADROOM_SHARE * sum(file.size for file in files))
    for file in files:
        file.begin(headroom, cleanup)


def _finish(files: list[HopFile]) -> None:
    for file in files:
        file.finish()


def _write_share(rows: HopRows, files: Files, scratch: Scratch) -> None:
    """Compute and write this rank's share of the files' rows."""
    if not files:
        return
    marks = np.zeros(scratch.client.manifest.num_nodes, np.bool_)
    for file in files.values():
        marks[file.nodes.start : file.nodes.stop] = True
    share = np.sort(scratch.own_share(marks))
    rows = replace(rows, copies=_copy_remote_rows(rows, share, scratch))
    threads = min(max(2, scratch.ranks.placement.cores), _MOST_THREADS)  # a second one hides the network's delay
    for (_, node_type), file in files.items():
        first, stop = np.searchsorted(share, [file.nodes.start, file.nodes.stop])
        pieces = list(_pieces(rows, node_type, share[first:stop]))
        computed = run_ahead(partial(rows.of, node_type), pieces, threads)
        for nodes, values in zip(pieces, computed, strict=True):
            file.write(int(nodes[0]), values)


def _pieces(rows: HopRows, node_type: int, nodes: np.ndarray) -> Iterator[np.ndarray]:
    """Split this host's `nodes`, so that each piece's edges and results take little memory."""
    sizes = rows.client.local.stored_degrees(nodes) * _BYTES_PER_EDGE + rows.recipe.records[node_type].itemsize
    bytes_before = np.append(0, np.cumsum(sizes))
    return (nodes[start:stop] for start, stop in windows(bytes_before, PIECE_BYTES))


def _copy_remote_rows(rows: HopRows, nodes: np.ndarray, scratch: Scratch) -> dict[int, HeldRows]:
    """Fetch the remote features that the edges of `nodes` read most often, as many as fit the memory budget."""
    client = scratch.client
    manifest = client.manifest
    if len(client.owned) == len(manifest.parts):
        return {}
    reads = np.zeros(manifest.num_nodes, np.int32)
    for some in scratch.in_windows(nodes, _EDGES_AT_ONCE):
        np.add.at(reads, client.sample(some, rows.recipe.query).src, np.int32(1))
    for part in client.owned.values():
        reads[part.start : part.stop] = 0
    repeated = np.flatnonzero(reads > 1)
    repeated = repeated[np.argsort(-reads[repeated])]

    tables = {node_type: features_table(manifest, node_type) for node_type in rows.recipe.forms}
    row_bytes = np.zeros(len(manifest.node_types), np.int64)
    row_bytes[list(tables)] = [table.row_bytes for table in tables.values()]
    types = manifest.types_of(repeated)
    budget = min(MOST_COPIED_BYTES, _COPIED_SHARE * free_memory() / scratch.ranks.placement.trainers_per_host)
    fits = np.cumsum(row_bytes[types]) <= budget
    copies = {}
    for node_type, table in tables.items():
        ids = np.sort(repeated[fits & (types == node_type)])
        if len(ids):
            copies[node_type] = HeldRows(ids, client.fetch(table, ids), fresh=0)
    return copies
