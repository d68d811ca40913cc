"""Categories and tags beyond the commonest become codes, which models read as vectors and never as magnitudes."""

from collections import Counter

import numpy as np
import pytest
import torch

import graphshard as gs
from graphshard.partition.store.layout import layout_of
from graphshard.trainer.features.columns.codes import ColumnEmbeddings, normalize_magnitudes, with_fixed_vectors
from tests.partition.encode.test_encode import by_column, kinds
from tests.partition.encode.test_fitting import with_encode
from tests.partition.values.test_labels import node_table
from tests.support import cut_files, predict_here, read_back, read_with_remarks, result_of, table, train_here

SHOPS = 300
SHOP = np.arange(SHOPS * 8) % SHOPS
CLASS_OF_SHOP = np.random.default_rng(0).integers(4, size=SHOPS)
SPLIT = np.repeat(["train"] * 6 + ["val", "test"], SHOPS)
OWN_MODEL = """
from torch import nn

class Mlp(nn.Sequential):
    def __init__(self, in_features, out_features):
        super().__init__(nn.Linear(in_features, 128), nn.ReLU(), nn.Linear(128, out_features))

    def forward(self, batch, x):
        return super().forward(x)
"""


def shops(names=None, **more):
    cells = [f"s{shop}" for shop in SHOP] if names is None else names
    files = node_table(label=CLASS_OF_SHOP[SHOP], split=SPLIT, shop=cells, **more)
    return with_encode(files, dict.fromkeys(["shop", *more], "auto"))


def decoded(graph, column):
    """The set of values that each stored row stands for, by the stored format's rules."""
    (encoder,) = [each for each in graph.manifest.node_types[0].features.encoders if each.column == column]
    rows = by_column(graph)[encoder.name]
    digits = rows[:, len(encoder.values) + 1 :].reshape(len(rows), encoder.code_slots, -1)
    assert np.array_equal(digits, digits.astype(np.int8))
    codes = (digits @ 128 ** np.arange(digits.shape[2])).astype(int)
    return [
        {value for value, flag in zip(encoder.values, row, strict=False) if flag}
        | {encoder.coded_values[code - 1] for code in of_row if code}
        for row, of_row in zip(rows, codes, strict=True)
    ]


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_every_value_that_repeats_can_be_read_back(tmp_path, dtype):
    random = np.random.default_rng(1)
    towns = [f"t{town}" for town in random.integers(3000, size=9000)]
    tags = [[f"g{tag}" for tag in random.integers(400, size=count)] for count in random.integers(6, size=9000)]
    files = with_encode(node_table(town=towns, tags=as_cells(tags)), "{town: category, tags: tags}")
    graph = read_back(cut_files(tmp_path, files, feature_dtype=dtype))
    counts = Counter(towns)
    assert decoded(graph, "town") == [{town} if counts[town] > 1 else set() for town in towns]
    assert decoded(graph, "tags") == list(map(set, tags))


def as_cells(tags):
    return ["|".join(row) for row in tags]


def test_a_row_with_too_many_tags_keeps_the_commonest_and_says_so(tmp_path):
    tags = [[f"g{tag:03}" for tag in range(count)] for count in (120, 120, 100, 96, 70)]
    graph, remarks = read_with_remarks(tmp_path, with_encode(node_table(tags=as_cells(tags)), "{tags: tags}"))
    assert decoded(graph, "tags") == [set(row[: 64 + 32]) for row in tags]
    assert "up to 120 tags in a row" in remarks


def test_auto_takes_many_names_that_repeat_for_a_category(tmp_path):
    files = node_table(town=[f"san town {row % 500}" for row in range(3000)], note=[f"a {row}" for row in range(3000)])
    assert kinds(read_back(cut_files(tmp_path, files, encode="auto"))) == {"town": "category", "note": "text"}


def test_held_out_and_new_values_get_no_code(tmp_path):
    names = np.where((SPLIT != "train") & (SHOP < 9), "new", [f"s{shop}" for shop in SHOP])
    old = cut_files(tmp_path, shops(names))
    expected = [set() if name == "new" else {name} for name in names]
    assert decoded(read_back(old), "shop") == expected
    assert decoded(read_back(cut_files(tmp_path, shops(names[::-1]), like=old)), "shop") == expected[::-1]


def test_vectors_stand_for_the_codes_and_magnitudes_stay(tmp_path):
    tags = [f"a{shop}|b{shop % 150}" if shop else "" for shop in SHOP]
    graph = read_back(cut_files(tmp_path, shops(size=SHOP % 7, tags=tags)))
    features = graph.manifest.node_types[0].features
    layout = layout_of(features)
    rows = torch.tensor([node.x for node in graph.nodes])
    embeddings = ColumnEmbeddings(features)
    torch.nn.init.normal_(embeddings.vectors[1])
    coded = {value: code for code, value in enumerate(features.encoders[2].coded_values, 1)}
    is_tagged = torch.zeros(len(rows), len(coded) + 1)
    for row, cell in enumerate(tags):
        is_tagged[row, [coded[tag] for tag in cell.split("|") if tag in coded]] = 1

    learned = embeddings(rows)
    fixed = with_fixed_vectors(rows, layout)
    assert learned.shape == fixed.shape == (len(rows), 33 + 1 + 65 + 2 * 32)
    assert layout.numbers == [35] and torch.equal(learned[:, :99], rows[:, layout.plain])
    torch.testing.assert_close(learned[:, -32:], is_tagged @ embeddings.vectors[1])
    assert len(fixed[:, 99:-32].unique(dim=0)) == SHOPS - 32 + 1
    torch.testing.assert_close(with_fixed_vectors(rows.bfloat16(), layout).float(), fixed, atol=0.01, rtol=0)

    normalize_magnitudes(rows, layout)
    assert torch.equal(embeddings(rows)[:, 99:], learned[:, 99:])
    torch.testing.assert_close(rows[:, layout.plain].abs().sum(1), torch.ones(len(rows)))


@pytest.mark.parametrize("model", ["sage", "residual", "own"])
def test_models_learn_a_label_that_300_categories_give(tmp_path, model):
    if model == "own":
        (tmp_path / "mlp.py").write_text(OWN_MODEL)
        model = f"{tmp_path}/mlp.py:Mlp"
    parts = cut_files(tmp_path, shops(), feature_dtype="float16")
    train_here(parts, tmp_path / "run", model=model, fanout=[2], hidden=32, batch_size=200, epochs=12, lr=0.02)
    assert result_of(tmp_path / "run")["test"]["accuracy"] > 0.9


def test_fixed_categories_tell_values_apart_with_no_learned_vector(tmp_path):
    parts = cut_files(tmp_path, shops())
    settings = {"model": "residual", "fanout": "none", "batch_size": 200, "epochs": 25, "lr": 0.02, "dropout": 0}
    network = train_here(parts, tmp_path / "run", **settings, fixed_categories=True)._task.network
    (embeddings,) = [module for module in network.modules() if isinstance(module, ColumnEmbeddings)]
    assert not list(embeddings.parameters())
    assert result_of(tmp_path / "run")["test"]["accuracy"] > 0.8


def test_embeddings_of_edge_columns_are_learned(tmp_path):
    files = with_encode(node_table(label=CLASS_OF_SHOP[SHOP], split=SPLIT, one=[1] * len(SHOP)), "{one: number}")
    files["edges.csv"] = table("src,dst,shop", np.roll(np.arange(len(SHOP)), 1), np.arange(len(SHOP)), SHOP)
    files["graph.yaml"] = files["graph.yaml"].replace("edges.csv", "edges.csv, encode: {shop: category}")
    settings = {"fanout": [2], "hidden": 32, "batch_size": 200, "epochs": 12, "lr": 0.02, "edge_features": True}
    train_here(cut_files(tmp_path, files), tmp_path / "run", **settings)
    assert result_of(tmp_path / "run")["test"]["accuracy"] > 0.9


def test_embeddings_go_with_the_model_to_a_new_graph(tmp_path):
    old = cut_files(tmp_path, shops())
    train_here(old, tmp_path / "run", fanout=[2], hidden=8, epochs=2, batch_size=600, calibrate=False)
    before = {SHOP[row["id"]]: row["score"] for row in predict_here(old, tmp_path / "run")}
    files = shops([f"s{shop}" if shop else "new" for shop in SHOP[::-1]])
    with pytest.raises(gs.InputError, match="encoded it differently"):
        predict_here(cut_files(tmp_path, files), tmp_path / "run")

    new = cut_files(tmp_path, files, like=old)
    after = {SHOP[::-1][row["id"]]: row["score"] for row in predict_here(new, tmp_path / "run")}
    assert after == pytest.approx(before | {0: after[0]}, abs=1e-6) and after[0] != before[0]
    train_here(new, tmp_path / "warm", init_from=tmp_path / "run", epochs=1, lr=1e-9)
    again = {SHOP[::-1][row["id"]]: row["score"] for row in predict_here(new, tmp_path / "warm")}
    assert again == pytest.approx(after, abs=1e-4)


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["float32", "bf16"])
def test_codes_are_learned_on_a_gpu(tmp_path, precision):
    settings = {"fanout": [2], "hidden": 32, "batch_size": 200, "epochs": 12, "lr": 0.02, "precision": precision}
    training = train_here(cut_files(tmp_path, shops()), tmp_path / "run", **settings)
    assert training._device.type == "cuda"
    assert result_of(tmp_path / "run")["test"]["accuracy"] > 0.9
