"""Whatever happens in the test period, no training or validation batch changes, and so no loss does.

Each case takes one past with two different futures from raw files through `partition` to batches and to `train`.
The futures differ in their number of rows, their keys, times and values. Every setting that bears on leaks is the
default.
"""

import json
import shutil
from functools import cache, partial

import numpy as np
import pytest
import torch

import graphshard as gs
from tests.leaks import databases
from tests.support import cut, losses, read_lines, result_of, train_here

PASTS = range(3)
PERIODS = {"val_from": databases.day(databases.VAL_DAY), "test_from": databases.day(databases.TEST_DAY)}
SMALL = {"fanout": [3, 2], "batch_size": 16}  # so that neighbours are drawn, and an epoch has several steps
NEGATIVES = ["uniform", "degree", "batch"]
WRITERS = {
    "shop": databases.write_shop,
    "catalogue": databases.write_catalogue,
    "users": partial(databases.write_catalogue, test_edges=False),  # without times, node labels may use every edge
}


@pytest.fixture(scope="module")
def two_futures(tmp_path_factory):
    """A function from a kind of database and a past to the folders of two such databases, each with its parts."""

    @cache
    def make(kind, past):
        folders = []
        for future in (2 * past, 2 * past + 1):
            folder = tmp_path_factory.mktemp(kind) / "files"
            WRITERS[kind](folder, past, future)
            cut(folder / "graph.yaml", folder / "parts", **(PERIODS if kind == "shop" else {}))
            folders.append(folder)
        return folders

    return make


def contents(job, batch):
    """All that a model can read in a batch, with nodes under the user's IDs."""
    graph = batch.to_pyg()
    found = {"y": batch.y, "time": batch.time}
    found |= {("history", node_type): figures for node_type, figures in batch.history.items()}
    for store in graph.stores:
        found |= {(store._key, name): value for name, value in store.items() if torch.is_tensor(value)}
    for node_type in set(job.schema.num_nodes) - {"notes"}:  # a note has no ID
        found[node_type] = job.ids(batch, "inputs", node_type).to_pylist()
    if isinstance(batch, gs.LinkBatch):
        found["pairs"] = torch.stack([batch._src.expand_as(batch._dst), batch._dst])
        found["pair history"] = batch.pair_history
    return {name: np.asarray(value) for name, value in found.items() if value is not None}


def batches(folder, split, loader, arguments):
    with gs.connect(folder / "parts") as job:
        return [contents(job, batch) for batch in loader(job, split, **SMALL, **arguments)]


def differences(first, second):
    """The names of what differs between two epochs of batches."""
    if len(first) != len(second):
        return {"the number of batches"}
    pairs = zip(first, second, strict=True)
    return {name for a, b in pairs for name in {*a, *b} if not np.array_equal(a.get(name), b.get(name))}


def cases(**named):
    return pytest.mark.parametrize("case", named.values(), ids=named.keys())


@pytest.mark.parametrize("past", PASTS)
@cases(
    shop_nodes=("shop", gs.NodeLoader, {"node_type": "orders"}),
    shop_follows=("shop", gs.LinkLoader, {"edge_types": ["follows"]}),
    shop_node_history=("shop", gs.NodeLoader, {"node_type": "orders", "history": True}),
    shop_pair_history=("shop", gs.LinkLoader, {"edge_types": ["views"], "history": True}),
    catalogue_likes=("catalogue", gs.LinkLoader, {"edge_types": ["likes"]}),
    **{
        f"shop_{kind}": ("shop", gs.LinkLoader, {"edge_types": ["views"], "negatives_from": kind}) for kind in NEGATIVES
    },
)
def test_the_test_period_changes_no_earlier_batch(two_futures, past, case):
    kind, loader, arguments = case
    for split in ("train", "val", "test"):
        first, second = (batches(folder, split, loader, arguments) for folder in two_futures(kind, past))
        assert first
        if split == "test":
            assert differences(first, second)  # the futures do differ, in a way that this test can see
        else:
            assert not differences(first, second), split


@pytest.mark.parametrize("past", PASTS)
def test_a_seed_sees_only_rows_that_the_generator_made_earlier(two_futures, past):
    """This also covers leaks within the training period, such as the rest of a seed's own day."""
    folder, _ = two_futures("shop", past)
    known = json.loads((folder / "known.json").read_text())
    seen = 0
    with gs.connect(folder / "parts") as job:
        for batch in gs.NodeLoader(job, "train", node_type="orders", fanout=["all"] * 4, batch_size=1):
            inputs = [job.ids(batch, "inputs", kind).to_pylist() for kind in ("customers", "orders", "lines")]
            others = set().union(*inputs) - set(job.ids(batch).to_pylist())
            assert all(known[other] < batch.time.item() for other in others)
            seen += len(others)
    assert seen > 100


@pytest.mark.parametrize("past", PASTS[:2])
@cases(
    node=("shop", {"task": "node", "target": "orders"}),
    listed=("shop", {"labels": "labels.csv", "target": "customers"}),
    edge=("shop", {"task": "edge", "target": "views"}),
    degrees=("shop", {"task": "edge", "target": "views", "model": "gcn", "featureless": "degree"}),
    no_hops=("shop", {"task": "edge", "target": "views", "model": "residual", "fanout": "none", "history": False}),
    earlier_labels=("shop", {"labels": "labels.csv", "target": "customers", "history": True, "label_window": "10d"}),
    link_within_a_type=("shop", {"task": "link", "target": "follows"}),
    **{f"link_{kind}": ("shop", {"task": "link", "target": "views", "negatives_from": kind}) for kind in NEGATIVES},
    **{
        f"untimed_{kind}": ("catalogue", {"task": "link", "target": "likes", "negatives_from": kind})
        for kind in NEGATIVES
    },
)
def test_the_test_period_changes_no_training_loss_or_validation_score(two_futures, tmp_path, past, case):
    kind, settings = case
    runs = [tmp_path / "first", tmp_path / "second"]
    for folder, run in zip(two_futures(kind, past), runs, strict=True):
        files = {"labels": str(folder / settings["labels"])} if "labels" in settings else {}
        train_here(folder / "parts", run, **(SMALL | settings | files), hidden=8, epochs=1)
    assert len(losses(runs[0])) > 1
    assert losses(runs[0]) == losses(runs[1])

    if kind == "shop":  # without times, a filtered metric leaves out the test edges by its definition
        first, second = (read_lines(run / "epochs.jsonl")[0]["val"] for run in runs)
        assert first and first == pytest.approx(second, rel=1e-6)


@cases(
    node=("shop", {"task": "node", "target": "orders"}),
    listed=("shop", {"labels": "labels.csv", "target": "customers"}),
    edge=("shop", {"task": "edge", "target": "views"}),
    link=("shop", {"task": "link", "target": "views"}),
    untimed=("users", {"task": "node", "target": "user", "epochs": 100, "eval_every": 25}),
)
def test_the_test_period_changes_no_default_and_no_calibration(two_futures, tmp_path, case):
    kind, settings = case
    runs = [tmp_path / "first", tmp_path / "second"]
    for folder, run in zip(two_futures(kind, 0), runs, strict=True):
        files = {"labels": str(shutil.copy(folder / "labels.csv", tmp_path))} if "labels" in settings else {}
        train_here(folder / "parts", run, defaults=True, **({"epochs": 2} | settings | files))

    first, second = (json.loads((run / "choices.json").read_text()) for run in runs)
    assert first == second
    assert losses(runs[0]) == losses(runs[1])
    assert result_of(runs[0])["test"] != result_of(runs[1])["test"]
    if kind == "users":
        assert all(candidate["val"] for candidate in first["candidates"])  # there was a trial
    else:
        assert first["candidates"][first["kept"]]["config"]["history"]

    first, second = (torch.load(run / "model.pt", weights_only=True).get("labels") for run in runs)
    if first and first["kind"] == "class":
        assert np.any(np.asarray(first["scale"]) != 1)  # it was calibrated
        for name in ("scale", "offset"):
            assert np.asarray(first[name]) == pytest.approx(np.asarray(second[name]), abs=1e-5)
