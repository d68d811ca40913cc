"""Parts and runs that a release stored must open, predict the same and resume."""

import json
import shutil

import pytest

import graphshard as gs
from tests.support import ROOT, cli, cut_files, losses, predict_here, read_back, train_here

FIXTURES = ROOT / "tests" / "fixtures"
RUNS = [
    "format-1/typed",
    "format-1/small-graphs",
    "format-2/missing-cells",
    "format-3/embeddings-by-id",
    "format-3/labels-over-time",
    "format-4/labels-over-time",
    "format-4/history-and-codes",
    "format-4/spectral",
    "format-4/complex",
]


def contents(parts):
    graph = read_back(parts)
    return {"nodes": [vars(node) for node in graph.nodes], "edges": [vars(edge) for edge in graph.edges]}


def assert_same_predictions(rows, expected):
    """In the columns that the release wrote. Later ones may be added."""
    assert len(rows) == len(expected)
    for row, released in zip(rows, expected, strict=True):
        for name, value in released.items():
            assert row[name] == pytest.approx(value, abs=1e-5), name


@pytest.mark.parametrize("name", RUNS)
def test_released_parts_and_checkpoints_open(name, tmp_path):
    """`run` holds the first epoch of two. The fixtures must never be made again."""
    folder = shutil.copytree(FIXTURES / name, tmp_path / "copy")
    parts, run, expected = folder / "parts", folder / "run", json.loads((folder / "expected.json").read_text())
    assert "Every checksum matches" in cli("inspect --verify", parts).stdout
    assert contents(parts) == expected["contents"]

    pairs = folder / expected["pairs"] if "pairs" in expected else None
    assert_same_predictions(predict_here(parts, run, pairs), expected["predictions"])
    train_here(parts, run, **expected["settings"], epochs=2)
    assert losses(run) == pytest.approx(expected["losses"], abs=1e-5)


def test_a_released_checkpoint_carries_its_embeddings_by_id_without_its_parts(tmp_path):
    folder = shutil.copytree(FIXTURES / "format-3/embeddings-by-id", tmp_path / "copy")
    expected = json.loads((folder / "expected.json").read_text())["predictions"]
    shutil.rmtree(folder / "parts")
    header, *rows = (folder / "nodes.csv").read_text().splitlines()
    files = {
        "nodes.csv": "\n".join([header, "newcomer,,", *rows[::-1]]),
        "edges.csv": (folder / "edges.csv").read_text(),
    }
    with pytest.warns(UserWarning, match="6 carried over, 1 new"):
        model = gs.load(folder / "run", graph=cut_files(tmp_path, files))
    found = model.predict([row["id"] for row in expected]).to_pylist()
    assert_same_predictions(found, expected)
