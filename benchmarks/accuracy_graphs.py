"""The graphs of `make accuracy`. Each function returns the arguments of `partition` for one."""

import shutil

import numpy as np
import pandas as pd
import yaml

from benchmarks.common import DATA, HERE, WORK
from benchmarks.planted import write_planted

FOLDER = WORK / "accuracy"
EXAMPLES = HERE.parent / "examples"
BY_TIME = ("--edge-split", "0.7,0.15,0.15")


def described(name: str, **spec: object) -> list[object]:
    path = FOLDER / f"{name}.yaml"
    path.write_text(yaml.safe_dump(spec, sort_keys=False))
    return [path]


def labelled(name: str, *flags: str) -> list[object]:
    (edges,) = (DATA / name).glob("edges.csv*")
    files = ["--edges", edges, "--nodes", DATA / name / "nodes.csv", "--features", DATA / name / "features.npz"]
    return [*files, "--undirected", *flags]


def small_graphs(name: str) -> list[object]:
    return [DATA / name, "--split", "0.6,0.2,0.2"]


def knowledge_graph(name: str) -> list[object]:
    files = {split: str(next((DATA / name).glob(f"{split}.csv*"))) for split in ("train", "valid", "test")}
    return described(name, edges={"facts": {"file": files, "relation": "rel", "reverse": True}})


def acm() -> list[object]:
    folder = DATA / "acm"
    nodes = {kind: {"file": str(folder / f"nodes_{kind}.csv")} for kind in ("paper", "author", "subject")}
    for kind in ("paper", "author"):
        nodes[kind]["features"] = str(folder / f"features_{kind}.npz")
    edges = {
        name: {"file": str(folder / f"edges_paper__{name}__{end}.csv"), "from": "paper", "to": end, "reverse": True}
        for name, end in (("written_by", "author"), ("about", "subject"))
    }
    return described("acm", nodes=nodes, edges=edges)


def movielens() -> list[object]:
    folder = DATA / "movielens_small"
    ratings = pd.read_csv(folder / "edges_user__rates__movie.csv.gz", usecols=["src", "dst"])
    ratings["split"] = np.random.default_rng(0).choice(["train", "val", "test"], len(ratings), p=[0.85, 0.05, 0.1])
    ratings.to_parquet(FOLDER / "ratings.parquet")
    movies = {"file": str(folder / "nodes_movie.csv"), "features": str(folder / "features_movie.npy")}
    return described(
        "movielens",
        nodes={"user": {"file": str(folder / "nodes_user.csv")}, "movie": movies},
        edges={"rates": {"file": "ratings.parquet", "from": "user", "to": "movie", "reverse": True}},
    )


def example(name: str, *flags: str) -> list[object]:
    """One of examples/, which finds its files through the link `data` beside it."""
    return [shutil.copy(EXAMPLES / f"{name}.yaml", FOLDER / f"example-{name}.yaml"), *flags]


def raw_ratings() -> list[object]:
    ratings = {"file": str(DATA / "movielens_small/edges_user__rates__movie.csv.gz"), "time": "timestamp"}
    return described("ratings", edges={"rates": {**ratings, "from": "user", "to": "movie", "reverse": True}})


def page_names(*flags: str) -> list[object]:
    """The pages with their names as the only input."""
    folder = DATA / "facebook_pages"
    nodes = {"page": {"file": str(folder / "named_nodes.csv.gz"), "encode": {"name": "text"}}}
    edges = {"likes": {"file": str(folder / "edges.csv.gz"), "undirected": True}}
    return [*described("page-names", nodes=nodes, edges=edges), *flags]


def planted(kind: str) -> list[object]:
    return [write_planted(kind, FOLDER / f"{kind}-files")]


def blogcatalog() -> list[object]:
    folder = DATA / "blogcatalog"
    return ["--edges", folder / "edges.csv.gz", "--nodes", folder / "nodes.csv", "--undirected"]
