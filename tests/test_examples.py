"""The examples, on two local hosts. test_docs.py runs those that have a guide."""

import json
import re

import numpy as np
import pytest

from tests.support import DATA, ROOT, cli, cut, cut_files, needs_data, read_lines

pytestmark = pytest.mark.manual
EXAMPLES = ROOT / "examples"


def launch(parts, script, *arguments, out=None):
    flags = ["--out", out] if out else []
    return cli("launch", parts, "--local-hosts 2 --device cpu", flags, "--", EXAMPLES / script, *arguments).stdout


def train(parts, out, *flags):
    cli("train", parts, "--out", out, "--local-hosts 2 --device cpu", *flags)
    return json.loads((out / "metrics.json").read_text())


def figures(printed, name):
    return [float(value) for value in re.findall(rf"{name} (\d+\.\d+)", printed)]


@pytest.fixture(scope="module")
def bitcoin(tmp_path_factory):
    spec = {"edges": {"rates": {"file": str(DATA / "bitcoin_otc/edges.csv.gz"), "features": ["rating"]}}}
    return cut_files(tmp_path_factory.mktemp("bitcoin"), {"graph.yaml": json.dumps(spec)}, 2, edge_split="0.9,.05,.05")


@pytest.fixture(scope="module")
def umls(tmp_path_factory):
    files = {split: str(DATA / "umls" / f"{split}.csv") for split in ("train", "valid", "test")}
    spec = {"edges": {"facts": {"file": files, "relation": "rel", "reverse": True}}}
    return cut_files(tmp_path_factory.mktemp("umls"), {"graph.yaml": json.dumps(spec)}, 2)


def test_a_dgl_script_learns_and_resumes(dgl, plain, tmp_path):
    first = launch(plain.parts(4), "dgl_sage.py", "--epochs 3 --batch-size 10", out=tmp_path)
    assert figures(first, "accuracy")[-1] > 0.8
    second = launch(plain.parts(4), "dgl_sage.py", "--epochs 4 --batch-size 10", out=tmp_path)
    assert re.findall(r"epoch (\d)", first + second) == ["1", "2", "3", "4"]


def test_a_pyg_model_in_the_built_in_loop(plain, tmp_path):
    flags = "--hidden 16 --fanout 10,10 --batch-size 10 --epochs 4 --lr 0.02 --model-args heads=2"
    assert (
        train(plain.parts(4), tmp_path, "--model", [f"{EXAMPLES / 'pyg_gat.py'}:Gat"], flags)["test"]["accuracy"] > 0.8
    )


def test_a_deep_chebnet_stops_early(plain, tmp_path):
    result = train(plain.parts(4), tmp_path, "--config", EXAMPLES / "chebnet.yaml", "--batch-size 30")
    assert len(read_lines(tmp_path / "epochs.jsonl")) == result["epoch"] + 5 < 100
    assert result["test"]["accuracy"] > 0.6


@needs_data
def test_an_edge_feature_model_on_blocks(dgl, bitcoin, tmp_path):
    model = f"{EXAMPLES / 'mpnn.py'}:Mpnn"
    result = train(bitcoin, tmp_path, "--task link --model", [model], "--hidden 8 --fanout 4 --epochs 2 --lr 0.02")
    assert result["test"]["roc_auc"] > 0.75


@needs_data
def test_an_edge_feature_model_on_the_whole_graph(dgl, bitcoin):
    losses = figures(launch(bitcoin, "mpnn_whole_graph.py"), "loss")
    assert losses[-1] < losses[0] / 3


@needs_data
def test_an_autoencoder_of_small_graphs(dgl, tmp_path):
    losses = figures(launch(cut(DATA / "tu_mutag", tmp_path / "parts", 2), "vgae_small_graphs.py"), "loss")
    assert losses[-1] < losses[0] / 2


@needs_data
def test_rgcn_links_with_no_code(umls, tmp_path):
    assert train(umls, tmp_path, "--config", EXAMPLES / "rgcn_link.yaml", "--epochs 4")["test"]["mrr"] > 0.4


@needs_data
def test_rgcn_links_in_a_script(dgl, umls, tmp_path):
    assert figures(launch(umls, "rgcn_link.py", out=tmp_path), "loss")[-1] < 0.7 * np.log(17)


def test_an_ogb_folder_with_nan_labels(tmp_path):
    root, nodes, random = tmp_path / "ogbn_papers100M", 6000, np.random.default_rng(0)
    kind = np.arange(nodes) % 3
    labels = np.where(np.arange(nodes) < 60, kind, np.nan).astype(np.float32)[:, None]
    src = np.tile(np.arange(nodes), 4)
    edges = np.stack([src, (src + 3 * random.integers(20, size=len(src))) % nodes])
    x = (np.eye(3)[kind] + random.normal(0, 0.2, (nodes, 3))).astype(np.float32)
    (root / "raw").mkdir(parents=True)
    np.savez(root / "raw/data.npz", edge_index=edges, num_nodes_list=[nodes], num_edges_list=[len(src)], node_feat=x)
    np.savez(root / "raw/node-label.npz", node_label=labels)
    (root / "split/time").mkdir(parents=True)
    for name, rows in zip(("train", "valid", "test"), np.split(np.arange(60), [40, 50]), strict=True):
        np.savetxt(root / "split/time" / f"{name}.csv.gz", rows, "%d")
    parts = cut(root, tmp_path / "parts", 4, undirected=True)
    result = train(parts, tmp_path / "run", "--config", EXAMPLES / "papers100m.yaml", "--inductive")
    assert result["test"]["accuracy"] == 1
