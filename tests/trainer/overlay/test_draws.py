"""A random draw from stored and new edges gives each its fair chance."""

import numpy as np
import pyarrow as pa
import pytest

from graphshard.launcher.api.scoring.given_rows import read_given
from graphshard.partition.store.id_index import IdIndex
from graphshard.partition.store.manifest import read_manifest
from graphshard.server.kernels.sampling import Query
from graphshard.trainer.overlay.adding.resolving import Rules, resolve
from graphshard.trainer.overlay.graph import Overlay
from graphshard.trainer.overlay.lookup import LocalGraph
from tests.support import cut_files, table

HUBS = 1500


@pytest.fixture(scope="module")
def graph(tmp_path_factory):
    """Each hub has edges from the nodes 0 to 5, of which the last two are new, with the weights 0 to 5."""
    src = np.tile(np.arange(6), HUBS)
    dst = np.repeat(np.arange(HUBS) + 10, 6)
    is_new = src >= 4
    folder = tmp_path_factory.mktemp("hubs")
    edges = table("src,dst,w", src[~is_new], dst[~is_new], src[~is_new])
    parts = cut_files(folder, {"e.csv": edges, "graph.yaml": "edges: {e: {file: e.csv, weight: w}}"})
    stored = LocalGraph(parts, read_manifest(parts))
    overlay = Overlay(stored, stored, None)
    (given,), _ = read_given(stored.manifest, {"edges": {"src": src[is_new], "dst": dst[is_new], "w": src[is_new]}})
    overlay.add(resolve(overlay, [given.rows], Rules()))
    return overlay


@pytest.mark.parametrize(
    ("query", "chances", "undrawn"),
    [
        (Query((1,), undrawn=True), [1 / 6] * 6, 5),
        (Query((3,), undrawn=True), [1 / 2] * 6, 3),
        (Query((1,), weighted=True, undrawn=True), np.arange(6) / 15, 4),
    ],
)
def test_each_edge_has_its_chance(graph, query, chances, undrawn):
    hubs = graph.find(0, pa.array(np.arange(HUBS) + 10))
    drawn = graph.sample(hubs, query)
    sources = graph.user_ids(0, drawn.src).to_numpy().reshape(HUBS, query.fanout[0])
    assert (np.diff(np.sort(sources)) > 0).all() and (drawn.columns[-1] == undrawn).all()
    assert np.bincount(sources.ravel(), minlength=6) / HUBS == pytest.approx(chances, abs=0.06)
    assert np.array_equal(graph.sample(hubs[7:8], query).src, drawn.src.reshape(HUBS, -1)[7])


@pytest.mark.parametrize(
    "ids", [pa.array(np.arange(3000) * 1000), pa.array([f"é{i}" for i in range(3000)], "large_string")]
)
def test_a_few_ids_are_found_alike_by_a_scan_and_by_the_index(ids):
    index = IdIndex(ids)
    for _ in range(3):
        assert index.rows_of(ids.take([2999, 0, 17])).tolist() == [2999, 0, 17]
        assert index.rows_of(pa.array(["", "7", str(ids[5])], "large_string")).tolist() == [-1, -1, 5]
    assert "_sorted_hashes" in vars(index)
