"""Whatever reads int8 parts gets what it would from float32 parts that hold the same values."""

import json
import shutil

import numpy as np
import pytest
import torch

import graphshard as gs
from graphshard.common.files import checksum, fingerprint_of
from graphshard.partition.store.manifest import read_manifest
from graphshard.partition.store.scales import Scales
from graphshard.trainer.features.columns.widening import widen
from tests.leaks import databases
from tests.support import cut, losses, result_of, train_here


def widened_copy(parts, out):
    """Float32 parts, made from the int8 ones by the formula in docs/format.md."""
    shutil.copytree(parts, out)
    content = json.loads((out / "manifest.json").read_text())
    for prefix, entries in [("features", content["node_types"]), ("edge_features", content["edge_sets"])]:
        for index, features in enumerate(entry["features"] for entry in entries):
            if not features:
                continue
            steps, shifts, _, _ = np.array(features.pop("scales")).T
            features["dtype"] = "float32"
            for part in content["parts"]:
                path = out / part["folder"] / f"{prefix}-{index}.npy"
                np.save(path, ((np.load(path) + shifts) * steps).astype(np.float32))
                part["files"][path.name] = {"size": path.stat().st_size, "sha256": checksum(path)}
    (out / "manifest.json").write_text(json.dumps({**content, "fingerprint": fingerprint_of(content)}))
    return out


@pytest.fixture(scope="module")
def twins(tmp_path_factory, plain):
    """For a timed database and for a plain graph: its int8 parts, and their float32 copy."""
    folder = tmp_path_factory.mktemp("twins")
    databases.write_shop(folder / "shop", 0, 0)
    periods = {"val_from": databases.day(databases.VAL_DAY), "test_from": databases.day(databases.TEST_DAY)}
    narrow = {
        "shop": cut(folder / "shop/graph.yaml", folder / "shop-int8", 2, feature_dtype="int8", **periods),
        "plain": cut(plain.folder / "graph.yaml", folder / "plain-int8", 2, feature_dtype="int8"),
    }
    return {name: (parts, widened_copy(parts, folder / f"{name}-float32")) for name, parts in narrow.items()}


@pytest.mark.parametrize(
    ("graph", "settings"),
    [
        ("shop", {"task": "node", "target": "customers", "labels": "labels.csv", "history": True}),
        ("shop", {"task": "edge", "target": "views", "history": True, "edge_features": True}),
        ("plain", {"normalize_features": True, "edge_features": True}),
        ("plain", {}),
    ],
)
def test_training_baselines_and_predictions(twins, tmp_path, graph, settings):
    if "labels" in settings:
        settings = {**settings, "labels": str(twins[graph][0].parent / "shop/labels.csv")}
    runs = [tmp_path / "int8", tmp_path / "float32"]
    for parts, run in zip(twins[graph], runs, strict=True):
        train_here(parts, run, model="residual", fanout=[3, 2], hidden=8, epochs=1, batch_size=64, **settings)
    assert losses(runs[0]) == losses(runs[1])
    first, second = (result_of(run) for run in runs)
    assert first["test"] == second["test"] and first["baseline"] == second["baseline"]
    if graph == "plain":
        ids = first_ids(twins[graph][0])
        with gs.load(runs[0]) as narrow, gs.load(runs[1]) as wide:
            assert narrow.predict(ids).equals(wide.predict(ids))


def first_ids(parts):
    with gs.connect(parts) as job:
        return job.ids(next(iter(gs.NodeLoader(job, "all", fanout=[1], batch_size=9)))).to_pylist()


def test_loaders_and_whole_graphs(twins, dgl, plain):
    found = []
    for parts in twins["plain"]:
        with gs.connect(parts) as job:
            batch = next(iter(gs.NodeLoader(job, "all", fanout=[3], batch_size=50))).to_pyg()
            whole = job.whole_graph()
            found.append([batch.x, batch.edge_attr, whole.ndata["x"], whole.edata["x"]])
    torch.testing.assert_close(*found, rtol=0, atol=0)
    assert abs(found[0][2].cpu().numpy() - plain.x).mean() < 0.01 * np.ptp(plain.x)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16])
def test_every_device_widens_to_the_same_bits(twins, dtype):
    scales = Scales.of(read_manifest(twins["plain"][0]).node_types[0].features)
    width = len(scales.steps)
    stored = np.random.default_rng(0).integers(-128, 128, (50, width + 3), np.int8)
    expected = torch.from_numpy(scales.widen(stored[:, 2:-1])).to(dtype)
    for device in ("cpu", "cuda"):
        out = torch.zeros((50, width + 1), dtype=dtype, device=device)
        widen(torch.from_numpy(stored).to(device)[:, 2:-1], scales, out[:, 1:])
        assert torch.equal(out.cpu()[:, 1:], expected) and not out.cpu()[:, 0].any()
