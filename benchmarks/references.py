"""The accuracy cases in one process, with DGL's own layers and straight from the public files.

Each returns the test metrics of its best validation epoch. Of graphshard's they use only the splits that it drew.
"""

from collections.abc import Callable
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import scipy.sparse
import torch
import torch.nn.functional as F
from sklearn.metrics import roc_auc_score
from torch import Tensor, nn

import graphshard as gs
from benchmarks.common import DATA

dgl = gs.import_dgl()
Metrics = dict[str, float]


def best_epoch(epochs: int, train: Callable[[], object], measure: Callable[[str], Metrics], metric: str) -> Metrics:
    results = []
    for _ in range(epochs):
        train()
        with torch.no_grad():
            results.append((measure("val"), measure("test")))
    sign = -1 if metric == "loss" else 1
    return max(results, key=lambda pair: (sign * pair[0][metric], -pair[0].get("loss", 0)))[1]


def descend(optimizer: torch.optim.Optimizer, loss: Tensor) -> None:
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()


def classified(logits: Tensor, y: Tensor) -> Metrics:
    return {"accuracy": (logits.argmax(1) == y).float().mean().item(), "loss": F.cross_entropy(logits, y).item()}


def sparse_features(path: Path) -> Tensor:
    return torch.from_numpy(scipy.sparse.load_npz(path).toarray())


def labels_and_masks(path: Path) -> tuple[Tensor, dict[str, Tensor]]:
    nodes = pd.read_csv(path)
    masks = {split: torch.tensor((nodes["split"] == split).to_numpy()) for split in ("train", "val", "test")}
    return torch.tensor(nodes["label"].fillna(0).to_numpy()).long(), masks


def labelled_graph(name: str) -> tuple[Any, Tensor, Tensor, dict[str, Tensor]]:
    x, edges = sparse_features(DATA / name / "features.npz"), pd.read_csv(next((DATA / name).glob("edges.csv*")))
    graph = dgl.to_bidirected(dgl.graph(tuple(torch.tensor(edges.to_numpy()).T), num_nodes=len(x)))
    return graph, x, *labels_and_masks(DATA / name / "nodes.csv")


def full_batch(
    model: nn.Module, forward: Callable[[], Tensor], y: Tensor, masks: dict, epochs: int, lr: float
) -> Metrics:
    optimizer, latest = torch.optim.Adam(model.parameters(), lr, weight_decay=5e-4), {}

    def train() -> None:
        model.train()
        descend(optimizer, F.cross_entropy(forward()[masks["train"]], y[masks["train"]]))
        model.eval()
        with torch.no_grad():
            latest["logits"] = forward()

    return best_epoch(epochs, train, lambda s: classified(latest["logits"][masks[s]], y[masks[s]]), "accuracy")


def photo(parts: Path, seed: int) -> Metrics:
    torch.manual_seed(seed)
    dgl.seed(seed)
    graph, x, y, masks = labelled_graph("amazon_photo")
    first, second = model = nn.ModuleList(dgl.nn.SAGEConv(*size, "mean") for size in [(x.shape[1], 64), (64, 8)])
    for name, parameter in model.named_parameters():  # as in the built-in layer; DGL's own gain scores lower here
        nn.init.xavier_uniform_(parameter) if name.endswith("weight") else nn.init.zeros_(parameter)
    optimizer, sampler = torch.optim.Adam(model.parameters(), 0.003), dgl.dataloading.NeighborSampler([10, 10])
    seeds = masks["train"].nonzero()[:, 0]

    def train() -> None:
        for batch in seeds[torch.randperm(len(seeds))].split(512):
            inputs, outputs, blocks = sampler.sample(graph, batch)
            logits = second(blocks[1], F.dropout(first(blocks[0], x[inputs]).relu()))
            descend(optimizer, F.cross_entropy(logits, y[outputs]))

    def measure(split: str) -> Metrics:
        return classified(second(graph, first(graph, x).relu())[masks[split]], y[masks[split]])

    return best_epoch(15, train, measure, "accuracy")


def tu_graphs(name: str) -> tuple[list[Any], Tensor]:
    def read(what: str) -> Tensor | None:
        paths = list((DATA / name).glob(f"*_{what}.txt*"))
        return torch.tensor(pd.read_csv(paths[0], header=None).to_numpy()) if paths else None

    owner, attributes = read("graph_indicator")[:, 0], read("node_attributes")
    whole = dgl.graph(tuple(read("A").T - 1), num_nodes=len(owner))
    x = F.one_hot(read("node_labels")[:, 0]).float()
    whole.ndata["x"] = x if attributes is None else torch.cat([x, attributes.float()], 1)
    return [whole.subgraph(owner == graph) for graph in owner.unique()], (read("graph_labels")[:, 0] > 0).long()


def gin(name: str, epochs: int, parts: Path, seed: int) -> Metrics:
    """As in DGL's example: batch norm in each layer, and a read-out of every layer."""
    graphs, y = tu_graphs(name)
    with gs.connect(parts) as job:
        rows = {s: torch.cat([b.index for b in gs.GraphLoader(job, s)]).cpu() for s in ("train", "val", "test")}
    torch.manual_seed(seed)
    widths = [graphs[0].ndata["x"].shape[1], 32, 32, 32]
    mlps = [
        nn.Sequential(nn.Linear(w, 32), nn.BatchNorm1d(32), nn.ReLU(), nn.Linear(32, 32), nn.BatchNorm1d(32), nn.ReLU())
        for w in widths[:-1]
    ]
    convs, readouts = nn.ModuleList(map(dgl.nn.GINConv, mlps)), nn.ModuleList(nn.Linear(w, 2) for w in widths)
    model = nn.ModuleList([convs, readouts])
    optimizer = torch.optim.Adam(model.parameters(), 0.003)

    def forward(batch: Any) -> Tensor:
        layers = [batch.ndata["x"]]
        for conv in convs:
            layers.append(conv(batch, layers[-1]))
        return sum(readout(dgl.nn.SumPooling()(batch, h)) for readout, h in zip(readouts, layers, strict=True))

    def train() -> None:
        model.train()
        for some in rows["train"][torch.randperm(len(rows["train"]))].split(32):
            descend(optimizer, F.cross_entropy(forward(dgl.batch([graphs[i] for i in some])), y[some]))
        model.eval()

    held_out = {split: dgl.batch([graphs[i] for i in rows[split]]) for split in ("val", "test")}
    return best_epoch(epochs, train, lambda split: classified(forward(held_out[split]), y[rows[split]]), "loss")


class Rgcn(nn.Module):
    """Each type enters by a linear layer or a learned table. A layer adds a mean for each relation and a self loop."""

    def __init__(self, graph: Any, features: dict[str, Tensor], widths: list[int], dropout: float) -> None:
        super().__init__()
        self.features, self.dropout = features, nn.Dropout(dropout)
        self.entries = nn.ModuleDict({name: nn.Linear(x.shape[1], widths[0]) for name, x in features.items()})
        learned = {name: graph.num_nodes(name) for name in graph.ntypes if name not in features}
        self.tables = nn.ParameterDict(
            {name: torch.randn(n, widths[0]) / widths[0] ** 0.5 for name, n in learned.items()}
        )
        sizes = list(pairwise(widths))
        self.loops = nn.ModuleList(nn.Linear(*size) for size in sizes)
        self.convs = nn.ModuleList(
            dgl.nn.HeteroGraphConv({name: dgl.nn.GraphConv(*size, "right", bias=False) for name in graph.etypes})
            for size in sizes
        )

    def forward(self, graph: Any) -> dict[str, Tensor]:
        h = {**self.tables, **{name: entry(self.features[name]) for name, entry in self.entries.items()}}
        for depth, (conv, loop) in enumerate(zip(self.convs, self.loops, strict=True)):
            h = {name: self.dropout(rows.relu()) for name, rows in h.items()} if depth else h
            messages = conv(graph, h)
            h = {name: loop(rows) + messages.get(name, 0) for name, rows in h.items()}
        return h


def with_reverses(edges: dict[tuple[str, str, str], Tensor], counts: dict[str, int]) -> Any:
    reverses = {(dst, f"rev_{name}", src): pairs.flip(1) for (src, name, dst), pairs in edges.items()}
    return dgl.heterograph({kind: tuple(pairs.T) for kind, pairs in (edges | reverses).items()}, counts)


def acm(parts: Path, seed: int) -> Metrics:
    torch.manual_seed(seed)
    folder, kinds = DATA / "acm", [("paper", "written_by", "author"), ("paper", "about", "subject")]
    edges = {kind: torch.tensor(pd.read_csv(folder / f"edges_{'__'.join(kind)}.csv").to_numpy()) for kind in kinds}
    graph = with_reverses(
        edges, {n: len(pd.read_csv(folder / f"nodes_{n}.csv")) for n in ("paper", "author", "subject")}
    )
    features = {name: sparse_features(folder / f"features_{name}.npz") for name in ("paper", "author")}
    model = Rgcn(graph, features, [64, 64, 3], 0.5)
    return full_batch(model, lambda: model(graph)["paper"], *labels_and_masks(folder / "nodes_paper.csv"), 30, 0.005)


class BasisRgcn(nn.Module):
    """One layer over a learned table, for a knowledge graph."""

    def __init__(self, entities: int, relations: int, width: int, bases: int) -> None:
        super().__init__()
        self.table, self.relations = nn.Parameter(torch.randn(entities, width) / width**0.5), relations
        self.conv = dgl.nn.RelGraphConv(width, width, 2 * relations, "basis", bases)

    def forward(self, facts: Tensor) -> dict[str, Tensor]:
        src, dst, rel = torch.cat([facts, facts[:, [1, 0, 2]] + torch.tensor([0, 0, self.relations])]).T
        _, group, sizes = (dst * 2 * self.relations + rel).unique(return_inverse=True, return_counts=True)
        graph = dgl.graph((src, dst), num_nodes=len(self.table))
        return {"entity": self.conv(graph, self.table, rel, 1 / sizes[group, None])}


class Links:
    """An encoder on all training edges but the batch's, DistMult, and a softmax over uniform negatives."""

    def __init__(self, facts: pd.DataFrame, counts: dict[str, int], ends: tuple[str, str], width: int) -> None:
        self.ends, self.sizes = ends, [counts[end] for end in ends]
        self.facts = {s: torch.tensor(rows[["src", "dst", "rel"]].to_numpy()) for s, rows in facts.groupby("split")}
        self.is_known = torch.zeros(*self.sizes, facts["rel"].max() + 1, dtype=torch.bool)
        self.is_known[tuple(torch.cat(list(self.facts.values())).T)] = True
        count = self.is_known.shape[2]  # with one relation, the dot product
        self.relations = nn.Parameter(torch.randn(count, width) / width**0.5) if count > 1 else torch.ones(1, width)

    def use(self, model: nn.Module, encode: Callable[[Tensor], dict[str, Tensor]], **adam: float) -> None:
        self.encode, self.optimizer = encode, torch.optim.Adam([*model.parameters(), self.relations], **adam)

    def train(self, batch_size: int, negatives: int) -> None:
        facts = self.facts["train"]
        for rows in torch.randperm(len(facts)).split(batch_size):
            h = self.encode(facts[~torch.isin(torch.arange(len(facts)), rows)])
            replaced = torch.randint(2, (len(rows), negatives))
            vectors = self.relations[facts[rows, 2], None]
            for end, name in enumerate(self.ends):
                true = facts[rows, end, None]
                nodes = torch.where(replaced == end, torch.randint_like(replaced, self.sizes[end]), true)
                vectors = vectors * F.embedding(torch.cat([true, nodes], 1), h[name])
            descend(self.optimizer, -vectors.sum(2).log_softmax(1)[:, 0].mean())

    def measure(self, split: str) -> Metrics:
        h, (src, dst, rel) = self.encode(self.facts["train"]), self.facts[split].T
        heads, tails = (h[name] for name in self.ends)
        true, ranks, negatives = (heads[src] * self.relations[rel] * tails[dst]).sum(1), [], []
        for kept, table, known in (
            (heads[src], tails, self.is_known[src, :, rel]),
            (tails[dst], heads, self.is_known[:, dst, rel].T),
        ):
            scores = (kept * self.relations[rel] @ table.T).masked_fill_(known, -torch.inf)
            ranks.append(1 + (scores > true[:, None]).sum(1))
            drawn = scores.gather(1, torch.randint(len(table), (len(true), 16)))
            negatives.append(drawn.gather(1, drawn.isfinite().byte().argmax(1, keepdim=True))[:, 0])
        others = torch.cat(negatives)[torch.cat(negatives).isfinite()]
        auc = roc_auc_score([1] * len(true) + [0] * len(others), torch.cat([true, others]))
        return {"mrr": (1 / torch.cat(ranks)).mean().item(), "roc_auc": auc}


def movielens(ratings: Path, seed: int) -> Metrics:
    torch.manual_seed(seed)
    folder, facts = DATA / "movielens_small", pd.read_parquet(ratings).assign(rel=0)
    ids = {name: pd.Index(pd.read_csv(folder / f"nodes_{name}.csv")["id"]) for name in ("user", "movie")}
    facts["src"], facts["dst"] = ids["user"].get_indexer(facts["src"]), ids["movie"].get_indexer(facts["dst"])
    features = {"movie": torch.from_numpy(np.load(folder / "features_movie.npy"))}
    counts = {name: len(index) for name, index in ids.items()}
    links = Links(facts, counts, ("user", "movie"), 32)

    def graph_of(rows: Tensor) -> Any:
        return with_reverses({("user", "rates", "movie"): rows[:, :2]}, counts)

    model = Rgcn(graph_of(links.facts["train"]), features, [32] * 3, dropout=0)
    links.use(model, lambda rows: model(graph_of(rows)), lr=0.01)
    return best_epoch(10, lambda: links.train(8000, 5), links.measure, "roc_auc")


def umls(parts: Path, seed: int) -> Metrics:
    torch.manual_seed(seed)
    files = {"train": "train", "val": "valid", "test": "test"}
    facts = pd.concat(pd.read_csv(DATA / "umls" / f"{name}.csv").assign(split=split) for split, name in files.items())
    entities = pd.Index(sorted({*facts["src"], *facts["dst"]}))
    facts["src"], facts["dst"] = (entities.get_indexer(facts[end]) for end in ("src", "dst"))
    facts["rel"] = pd.factorize(facts["rel"])[0]
    links = Links(facts, {"entity": len(entities)}, ("entity", "entity"), 64)
    model = BasisRgcn(len(entities), facts["rel"].max() + 1, 64, 8)
    links.use(model, model, lr=0.01, weight_decay=1e-3)
    return best_epoch(16, lambda: links.train(512, 32), links.measure, "mrr")
