"""Users' DGL and PyG models run as they are, and are evaluated as on the whole graph."""

import warnings

import numpy as np
import pytest
import torch

import graphshard as gs
from graphshard.trainer.inference import by_layer as inference
from tests.support import DATA, SCRIPTS, cut, needs_data, predict_here, read_lines, result_of, train_here
from tests.trainer import test_training
from tests.trainer.test_training import in_order

pytestmark = pytest.mark.filterwarnings("ignore:.*nodes of the graph have no in-edges")
SMALL = {**test_training.SMALL, "calibrate": False}  # so that a score is the softmax of the outputs
READ_DEGREES = [
    "StockGcn",
    "AddsLoops",
    "StockGcnOnBlocks",
    "StockGcnLayerWise",
    "PygGcn",
    "PygGcnOnBatches",
    "PygGcnOnData",
]


def model(name):
    return f"{SCRIPTS / 'models.py'}:{name}"


@pytest.fixture
def small_batches(monkeypatch):
    monkeypatch.setattr(inference, "CHUNK_VALUES", 16 * 100)


def assert_is_whole_graph_result(parts, run, outputs, label, is_test):
    best = outputs.detach().softmax(1).max(1)
    rows = in_order(predict_here(parts, run))
    assert [row["score"] for row in rows] == pytest.approx(best.values.tolist(), abs=1e-5)
    loss = torch.nn.functional.cross_entropy(outputs[is_test], torch.from_numpy(label[is_test]))
    assert result_of(run)["test"]["loss"] == pytest.approx(loss.item(), abs=1e-5)


@pytest.mark.parametrize("name", ["Blocks", "LayerWise", "Cheb", "Pyg", "Dense", "StockGat", *READ_DEGREES])
def test_an_own_model_trains_and_predicts_exactly(dgl, plain, tmp_path, name, small_batches):
    trained = train_here(plain.parts(3), tmp_path, **SMALL, model=model(name), epochs=4)._task.encoder.model
    epochs = read_lines(tmp_path / "epochs.jsonl")
    assert epochs[-1]["loss"] < epochs[0]["loss"]
    outputs = trained.whole(dgl.graph((plain.src, plain.dst), num_nodes=240), torch.from_numpy(plain.x))
    assert_is_whole_graph_result(plain.parts(3), tmp_path, outputs, plain.label, plain.split == "test")


@pytest.mark.parametrize(
    ("name", "boundary", "out"), [("Blocks", 0, 0), ("StockGat", 0, 0), ("PygGcn", 1, 0), ("StockGcn", 1, 1)]
)
def test_only_a_model_that_reads_degrees_pays_for_them(dgl, plain, tmp_path, name, boundary, out):
    evaluation = train_here(plain.parts(3), tmp_path, **SMALL, model=model(name), epochs=1)._task.inference
    with torch.no_grad():
        found = evaluation._surroundings(evaluation._assembler.stored_features)
    assert (found.boundary, bool(found.out_degrees), found.fixed_batches) == (boundary, out, False)


@needs_data
@pytest.mark.parametrize("name", ["PygGcnOnBatches", "StockGcn", "StockGat"])
def test_stock_layers_on_cora(dgl, tmp_path, name):
    files = {"edges": "edges.csv", "nodes": "nodes.csv", "features": "features.npz"}
    parts = cut(None, tmp_path / "parts", 2, undirected=True, **{k: str(DATA / "cora" / v) for k, v in files.items()})
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*no in-edges")
        trained = train_here(parts, tmp_path / "run", **SMALL, model=model(name), epochs=2)._task.encoder.model
    with gs.connect(parts) as job:
        graph = job.whole_graph()
    data = {name: values.numpy() for name, values in graph.ndata.items()}
    assert_is_whole_graph_result(
        parts, tmp_path / "run", trained.whole(graph, graph.ndata["x"]), data["y"], data["test_mask"]
    )


def test_stock_layers_run_in_a_script_and_real_lonely_nodes_are_counted(dgl, plain):
    with gs.connect(plain.parts(2)) as job:
        lonely = 240 - len(set(plain.dst))
        with pytest.warns(UserWarning, match=f"{lonely} nodes of the graph have no in-edges"):
            layer = job.wrap(dgl.nn.GATConv(8, 3, 1))
        batch = next(iter(gs.NodeLoader(job, fanout=[2], batch_size=5)))
        assert layer(batch.dgl_graph(), batch.x).shape == (len(batch.x), 1, 3)


def test_each_relations_out_degrees_are_the_whole_graphs(dgl, typed, tmp_path, monkeypatch):
    monkeypatch.setattr(inference, "CHUNK_VALUES", 16 * 10)
    task = train_here(typed.parts(3), tmp_path, **SMALL, model=model("HeteroGcn"), epochs=2)._task
    with gs.connect(typed.parts(3)) as job:
        graph = job.whole_graph()
    x = {**graph.ndata["x"], "author": torch.from_numpy(task.embeddings.own_rows(np.argsort(task.embeddings._keys)))}
    outputs = task.encoder.model([graph, graph], {**x, "ghost": torch.empty(0, 16)})["paper"]
    assert_is_whole_graph_result(typed.parts(3), tmp_path, outputs, typed.label, typed.split == "test")


@pytest.mark.parametrize(("name", "task"), [("Hetero", "node"), ("Hetero", "link"), ("PygHetero", "node")])
def test_an_own_heterograph_model(dgl, typed, tmp_path, name, task):
    train_here(typed.parts(4, edge_split="0.8,0.1,0.1"), tmp_path, **SMALL, task=task, model=model(name), epochs=4)
    epochs = read_lines(tmp_path / "epochs.jsonl")
    assert epochs[-1]["loss"] < 0.9 * epochs[0]["loss"] and result_of(tmp_path)["test"]


@pytest.mark.parametrize(("name", "arguments"), [("Readout", {"scale": "2.0"}), ("PygReadout", {})])
def test_an_own_model_of_small_graphs(dgl, molecules, tmp_path, name, arguments):
    train_here(molecules.parts(2), tmp_path, model=model(name), model_args=arguments, batch_size=8, epochs=30, lr=0.1)
    assert result_of(tmp_path)["test"]["accuracy"] == 1
