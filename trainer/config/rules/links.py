"""The defaults for link prediction without times.

Two kinds of model serve. A vector for each node wins where the edges themselves say most: in knowledge graphs, and
between users and items. A GNN wins where nodes have features and few edges. Where it could be either, both are tried.
"""

import math

from graphshard.trainer.config.models import MODELS, options_of_other_models
from graphshard.trainer.config.rules.facts import EdgeFacts, Facts
from graphshard.trainer.config.rules.proposal import Candidate, Choice, Proposal
from graphshard.trainer.config.settings import TrainConfig

_POOLED = 30  # of a source's partners
_POOLED_IN_ORDER = 80  # the older of which weigh little
_MANY_NODES = 5_000_000  # from here, the vectors and the optimizer's state take gigabytes
_FEW_EDGES_PER_NODE = 5  # below this, a node's own edges may be too few to learn its vector from
_MANY_RELATIONS = 8
_FEWEST_SHARED = 64  # a user who asks for fewer negatives means each edge's own
_LEAST_ADAGRAD_RATE = 0.03  # a user who gives a lower rate means Adam's
_MOST_VALIDATIONS = 10


def propose(facts: Facts, given: TrainConfig) -> Proposal:
    if not given.model and _names_a_gnn(given):
        return Proposal()
    candidates = []
    if _allows_vectors(facts, given):
        make = _recommender if _is_bipartite(facts) else _factorisation
        candidates.append(Candidate("embedding", make(facts, given)))
    if not candidates or (given.model != "embedding" and given.fanout and _may_need_gnn(facts)):
        gnn = Candidate("gnn", _gnn(facts, given))
        candidates.insert(0 if _have_features(facts) else len(candidates), gnn)
    choices = []
    if _is_bipartite(facts) and len(facts.target_types) == 1:
        choices.append(Choice({"metric": "recall@10"}, "the edges join two node types, as users and items"))
    return Proposal(choices, candidates)


def _allows_vectors(facts: Facts, given: TrainConfig) -> bool:
    """Whether the user's flags leave room for --model embedding."""
    if given.model or not given.fanout:
        return given.model in (None, "embedding")
    if given.featureless == "degree" or given.edge_features:
        return False
    has_hop = _is_bipartite(facts)
    if "fanout" in given.model_fields_set:
        return has_hop and len(given.fanout) == 1
    return has_hop or not (given.weighted or given.sampling != "uniform")


def _names_a_gnn(given: TrainConfig) -> bool:
    """Whether the user gives a setting that only some GNN has, such as --bases."""
    return not given.model_fields_set.isdisjoint(options_of_other_models(MODELS["embedding"]))


def _may_need_gnn(facts: Facts) -> bool:
    if _is_bipartite(facts):
        return _have_features(facts) and _edges_per_node(facts) < _FEW_EDGES_PER_NODE
    return _have_features(facts) or len(facts.target_types) == 1


def _factorisation(facts: Facts, given: TrainConfig) -> list[Choice]:
    # The sparser the graph, the less its edges pin the vectors down.
    pairs = sum(facts.node_types[index].count for index in _end_types(facts)) ** 2
    pairs_per_edge = max(pairs / max(facts.train_seeds, 1), 2)
    penalty = round(min(0.0075 * math.log(pairs_per_edge), 0.075), 3)
    if _is_directed(facts) or len(facts.target_types) > 1:
        decoder = Choice({"decoder": "complex"}, "it learns both symmetric and directed relations")
    else:
        decoder = Choice({"decoder": "dot"}, "the edges are undirected")
    return [
        Choice({"model": "embedding", "fanout": []}, "a vector for each node learns from the edges alone"),
        decoder,
        _width(facts),
        _negatives(given, 1000),
        _optimizer(given, 0.2),
        Choice({"cubic_penalty": penalty}, f"there is one edge for {pairs_per_edge:,.0f} pairs of nodes"),
        _schedule(facts, 1024, least_steps=1500, epochs=15),
    ]


def _recommender(facts: Facts, given: TrainConfig) -> list[Choice]:
    negatives = _negatives(given, 500)
    choices = [
        Choice({"model": "embedding"}, "who chose an item says more than its features"),
        Choice({"decoder": _symmetric_decoder(facts)}, "the two ends are of different types"),
        _width(facts),
        negatives,
        _optimizer(given, 0.1),
        Choice({"cubic_penalty": 0.1}, "most items have few edges"),
        _schedule(facts, 1024, least_steps=500, epochs=10),
    ]
    is_shared = negatives.settings["shared_negatives"]
    if is_shared:
        choices.append(Choice({"negatives_from": "degree"}, "popular items are the hardest rivals"))
    return [*choices, _pooling(facts, given, is_shared)]


def _pooling(facts: Facts, given: TrainConfig, has_shared_negatives: bool) -> Choice:
    """Which of its partners a source's vector is pooled from. They are found by the edges that lead back to it."""
    sources = _targets(facts)[0].src
    back = [kind for kind in facts.edge_types if kind.relation in facts.target_types and kind.dst == sources]
    if not back or not given.fanout:
        return Choice({"fanout": []}, "no edge leads from an item back to its users")
    are_ordered = all(kind.ordered for kind in [*back, *_targets(facts)])
    is_in_order = are_ordered and has_shared_negatives and not given.weighted
    count = _POOLED_IN_ORDER if is_in_order else _POOLED
    fanout = [{**{kind.name: count for kind in back}, "*": 0}]
    if is_in_order:
        return Choice({"fanout": fanout, "sampling": "latest"}, "a user's latest items say most about the next")
    return Choice({"fanout": fanout}, "a user is described by their items")


def _gnn(facts: Facts, given: TrainConfig) -> list[Choice]:
    relations = len(facts.edge_types)
    if relations <= 2:
        model = Choice({"model": "gcn", "fanout": [10, 10]}, "nodes with common neighbours get similar outputs")
    elif relations <= _MANY_RELATIONS:
        model = Choice({"model": "rgcn", "fanout": [5, 5]}, f"there are {relations} edge types")
    else:
        model = Choice({"model": "rgcn", "fanout": [5], "bases": 8}, f"there are {relations} edge types")
    if not _is_directed(facts):
        decoder = Choice({"decoder": _symmetric_decoder(facts)}, "no edge could also run the other way")
    else:
        name = "complex" if len(facts.target_types) > 1 else "directed"
        decoder = Choice({"decoder": name}, "the edges are directed")
    return [
        model,
        decoder,
        _width(facts),
        _negatives(given, 256),
        Choice({"lr": 0.005, "dropout": 0.3, "weight_decay": 0.001}, "the usual ones for a small GNN"),
        _schedule(facts, 1024, least_steps=500, epochs=6),
    ]


def _width(facts: Facts) -> Choice:
    if facts.nodes >= _MANY_NODES:
        return Choice({"hidden": 64}, f"{facts.nodes:,} nodes need much memory")
    return Choice({"hidden": 128}, "wider vectors cost more than they gain")


def _negatives(given: TrainConfig, count: int) -> Choice:
    is_shared = "negatives" not in given.model_fields_set or given.negatives >= _FEWEST_SHARED
    if "shared_negatives" in given.model_fields_set:
        is_shared = given.shared_negatives
    if is_shared:
        return Choice(
            {"shared_negatives": True, "negatives": count}, "many negatives teach most, and shared cost little"
        )
    return Choice({"shared_negatives": False, "negatives": 32}, "each edge has negatives of its own")


def _optimizer(given: TrainConfig, adagrad_rate: float) -> Choice:
    uses_adagrad = "lr" not in given.model_fields_set or given.lr >= _LEAST_ADAGRAD_RATE
    if "optimizer" in given.model_fields_set:
        uses_adagrad = given.optimizer == "adagrad"
    if uses_adagrad:
        return Choice({"optimizer": "adagrad", "lr": adagrad_rate}, "rarely seen nodes need larger steps")
    return Choice({"lr": 0.01}, "learned vectors need larger steps than layers do")


def _schedule(facts: Facts, batch_size: int, least_steps: int, epochs: int) -> Choice:
    """`batch_size` and `epochs` are for a graph of a few 100,000 edges. A small one gets `least_steps` all the same."""
    edges = max(facts.train_seeds, 1)
    if edges < 20 * batch_size:
        batch_size //= 4
    batch_size = max(batch_size, min(2 ** int(math.log2(edges / 1000 + 1)), 32_768))
    if edges > 10_000_000:
        epochs //= 3
    steps = math.ceil(edges / batch_size)
    epochs = max(epochs, min(math.ceil(least_steps / steps), 100))
    eval_every = math.ceil(epochs / _MOST_VALIDATIONS)
    settings: dict[str, int | str] = {
        "global_batch_size": batch_size,
        "epochs": epochs,
        "eval_every": eval_every,
        "patience": 3 * eval_every,
    }
    settings["lr_schedule"] = "linear"
    return Choice(settings, f"{edges:,} training edges")


def _targets(facts: Facts) -> list[EdgeFacts]:
    return [facts.edge_types[index] for index in facts.target_types]


def _end_types(facts: Facts) -> set[int]:
    return {end for kind in _targets(facts) for end in (kind.src, kind.dst)}


def _is_bipartite(facts: Facts) -> bool:
    """Whether all edges to predict lead from one node type to one other."""
    return len({(kind.src, kind.dst) for kind in _targets(facts)}) == 1 and len(_end_types(facts)) == 2


def _is_directed(facts: Facts) -> bool:
    """Whether an edge from a to b could exist without the one from b to a."""
    return any(kind.src == kind.dst and not kind.undirected for kind in _targets(facts))


def _symmetric_decoder(facts: Facts) -> str:
    return "distmult" if len(facts.target_types) > 1 else "dot"


def _have_features(facts: Facts) -> bool:
    return any(facts.node_types[index].features for index in _end_types(facts))


def _edges_per_node(facts: Facts) -> float:
    return facts.train_seeds / max(sum(facts.node_types[index].count for index in _end_types(facts)), 1)
