"""Parts that earlier releases wrote open whole, and serve as the --like graph."""

import json

import numpy as np
import pytest

from graphshard.partition.store.manifest import Manifest, read_manifest
from graphshard.partition.store.part import Part
from tests.partition.graph.stored import stored
from tests.support import ROOT, cut


def test_released_parts_of_format_3_open_and_encode_a_new_graph_alike(tmp_path):
    """The fixture must never be made again."""
    folder = ROOT / "tests/fixtures/format-3/timed"
    expected = json.loads((folder / "expected.json").read_text())
    assert stored(folder / "parts") == expected
    again = cut(folder / "graph.yaml", tmp_path / "again", like=folder / "parts")

    def edges(nodes):
        fields = ("type", "src", "key", "edge_labels", "edge_features")
        return {name: sorted(str([e.get(field) for field in fields]) for e in nodes[name]["edges"]) for name in nodes}

    assert edges(stored(again)) == edges(expected)
    before, after = (Part(parts, read_manifest(parts), 0) for parts in (folder / "parts", again))
    np.testing.assert_allclose(after["features-0"], before["features-0"], atol=1e-6)


@pytest.mark.parametrize("name", ["format-1/typed", "format-1/small-graphs", "format-2/missing-cells"])
def test_earlier_manifests_are_read_whole(name):
    folder = ROOT / "tests/fixtures" / name / "parts"
    written = json.loads((folder / "manifest.json").read_text())
    assert json.loads(read_manifest(folder).model_dump_json(exclude_unset=True)) == written


def test_numbers_of_earlier_formats_are_seconds():
    written = json.loads((ROOT / "tests/fixtures/format-3/timed/parts/manifest.json").read_text())
    written["clock"]["kind"] = "number"
    assert Manifest.model_validate(written).clock.unit == "s"
    assert Manifest.model_validate(written | {"format_version": 4}).clock.unit is None
