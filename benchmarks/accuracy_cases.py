"""The cases of `make accuracy`, with their goals."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from benchmarks import accuracy_graphs as graphs
from benchmarks import baselines, references
from benchmarks.planted import KINDS

CITATION = "--hidden 16 --lr 0.01 --weight-decay 5e-4 --epochs 200 --normalize-features"
PHOTO = "--model sage --fanout 10,10 --hidden 64 --batch-size 256 --epochs 15"
GIN = "--model gin --fanout all,all,all --hidden 32 --dropout 0 --batch-size 16 --lr 0.003 --metric loss"
LINK = "--task link --model rgcn --lr 0.01"
TEXT_MODEL = "sentence-transformers/all-MiniLM-L6-v2"


@dataclass(frozen=True)
class Case:
    graph: Callable[[], list[object]]  # the arguments of `partition`
    flags: str = ""  # of `train`
    seeds: int = 3
    metric: str = "accuracy"
    baseline: tuple[str, float | Callable[[], float]] | None = None  # its name, and its score or what computes that
    reference: Callable[[Path, int], dict[str, float]] | None = None  # DGL's scores, from the parts and a seed
    at_least: float | None = None
    at_most: float | None = None
    within: float | None = None  # how far below the reference it may be
    above: tuple[str, float] | None = None  # an earlier case, and the least gain over its score
    seconds: float | None = None  # the most that a run may take
    rate_within: float | None = None  # how far the mean probability on test may be from the share of positives
    draws_splits: bool = False  # anew for each seed, where one test set is too small to judge by
    parts: int = 4
    hosts: int = 2


# These get only the task and the labels.
default = partial(Case, seconds=300, parts=2, hosts=1)
DEFAULTS = {
    "cora": default(partial(graphs.labelled, "cora"), baseline=("GCN, published", 0.815), at_least=0.81),
    "amazon-photo": default(
        partial(graphs.labelled, "amazon_photo"),
        baseline=("linear", partial(baselines.neighbour_means, "amazon_photo")),
        at_least=0.955,
    ),
    "acm": default(graphs.acm, baseline=("linear", baselines.acm), at_least=0.90),
    "churn": default(
        graphs.raw_ratings,
        "--labels data/movielens_small/labels_churn.csv.gz --target user",
        metric="roc_auc",
        baseline=("trees", baselines.churn),
        at_least=0.855,
        rate_within=0.05,
    ),
    "bitcoin-otc": default(
        partial(graphs.example, "bitcoin_otc", *graphs.BY_TIME),
        metric="roc_auc",
        baseline=("trees", baselines.bitcoin_otc),
        at_least=0.93,
    ),
    "college-msg": default(
        partial(graphs.example, "college_msg", *graphs.BY_TIME),
        "--task link",
        metric="average_precision",
        baseline=("trees", baselines.college_msg),
        at_least=0.965,
    ),
    "movielens": default(
        partial(graphs.example, "movielens", "--edge-split", "0.8,0.1,0.1", "--split-by", "source-time"),
        "--task link",
        metric="recall@10",
        baseline=("ridge", baselines.recommendations),
        at_least=0.064,
    ),
    "formula1-dnf": default(
        partial(graphs.example, "formula1"),
        "--labels data/formula1/labels_dnf.csv.gz",
        metric="roc_auc",
        baseline=("GraphSAGE, published", 0.726),
        at_least=0.76,
    ),
    "formula1-position": default(
        partial(graphs.example, "formula1"),
        "--labels data/formula1/labels_position.csv.gz",
        metric="mae",
        baseline=("GraphSAGE, published", 4.02),
        at_most=4.0,
    ),
    **{
        name: default(
            partial(graphs.knowledge_graph, name),
            "--task link",
            metric="mrr",
            baseline=("ComplEx", score),
            at_least=goal,
            seconds=seconds,
        )
        for name, score, goal, seconds in [
            ("umls", 0.932, 0.93, 300),
            ("wn18rr", 0.439, 0.43, 300),
            ("fb15k237", 0.324, 0.32, 900),
        ]
    },
}

GENERATED = {kind.replace("_", "-"): default(partial(graphs.planted, kind), seeds=1, at_least=0.95) for kind in KINDS}

TEXT = {
    "names-hashed": Case(graphs.page_names, "--model sage --fanout 10 --hidden 64", 1, hosts=1),
    "names-embedded": Case(
        partial(graphs.page_names, "--text-model", TEXT_MODEL),
        "--model sage --fanout 10 --hidden 64",
        1,
        above=("names-hashed", 0.005),
        hosts=1,
    ),
}

# No default was chosen on these two. Keep it so.
HELD_OUT = {
    "facebook-pages": default(
        partial(graphs.labelled, "facebook_pages"),
        baseline=("linear", partial(baselines.neighbour_means, "facebook_pages")),
    ),
    "blogcatalog": default(graphs.blogcatalog, metric="micro_f1", baseline=("spectral", baselines.blogcatalog)),
}

NAMED_MODELS = {
    "cora-gcn": Case(
        partial(graphs.labelled, "cora"),
        f"--model gcn --fanout all,all {CITATION}",
        5,
        at_least=0.805,
    ),
    "cora-cheb": Case(
        partial(graphs.labelled, "cora"),
        f"--model cheb --order 3 --fanout all,all,all,all {CITATION} --eval-every 2",
        3,
        at_least=0.795,
    ),
    "photo-sage": Case(partial(graphs.labelled, "amazon_photo"), PHOTO, 3, reference=references.photo, within=0.01),
    "photo-sage-labor": Case(
        partial(graphs.labelled, "amazon_photo"), f"{PHOTO} --sampling labor", above=("photo-sage", -0.01)
    ),
    "photo-sage-float16": Case(partial(graphs.labelled, "amazon_photo", "--feature-dtype", "float16"), PHOTO, 1),
    "cora-vgae": Case(
        partial(graphs.labelled, "cora", "--edge-split", "0.85,0.05,0.1"),
        "--model vgae --fanout all,all --hidden 32 --dropout 0 --lr 0.01 --negatives 1 --batch-size 5000 "
        "--epochs 200 --eval-every 10",
        2,
        "roc_auc",
        at_least=0.90,
    ),
    "mutag-gin": Case(
        partial(graphs.small_graphs, "tu_mutag"),
        f"{GIN} --epochs 100",
        6,
        reference=partial(references.gin, "tu_mutag", 100),
        within=0.03,
        draws_splits=True,
    ),
    "aids-gin": Case(
        partial(graphs.small_graphs, "tu_aids"),
        f"{GIN} --epochs 20",
        2,
        reference=partial(references.gin, "tu_aids", 20),
        within=0.03,
    ),
    "acm-rgcn": Case(
        graphs.acm,
        "--model rgcn --fanout all,all --hidden 64 --lr 0.005 --weight-decay 5e-4 --epochs 30",
        3,
        reference=references.acm,
        within=0.02,
    ),
    "movielens-link": Case(
        graphs.movielens,
        f"{LINK} --fanout all,all --hidden 32 --dropout 0 --batch-size 4000 --epochs 10 --metric roc_auc",
        2,
        "roc_auc",
        reference=lambda _, seed: references.movielens(graphs.FOLDER / "ratings.parquet", seed),
        within=0.02,
    ),
    "umls-rgcn": Case(
        partial(graphs.knowledge_graph, "umls"),
        f"{LINK} --fanout all --hidden 64 --bases 8 --negatives 32 --batch-size 256 --epochs 16 --weight-decay 1e-3",
        2,
        "mrr",
        reference=references.umls,
        at_least=0.70,
    ),
}

GROUPS = {"named": NAMED_MODELS, "defaults": DEFAULTS, "generated": GENERATED, "text": TEXT, "held-out": HELD_OUT}
CASES = {name: case for group in GROUPS.values() for name, case in group.items()}
