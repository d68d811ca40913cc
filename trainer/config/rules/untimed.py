"""The defaults for nodes and small graphs whose labels have no times."""

import math
from collections.abc import Sequence

from graphshard.partition.store.layout import layout_of
from graphshard.trainer.config.models import WIDEST_DIRECT_INPUTS
from graphshard.trainer.config.rules.facts import Facts
from graphshard.trainer.config.rules.proposal import Candidate, Choice, Proposal
from graphshard.trainer.config.settings import ALL, TrainConfig

_DEPTH = 3
_WHOLE_GRAPH_EDGES = 500_000  # up to here, a step over every edge costs little more than a sample
_NODES_PER_SEED = 1100  # the most that a sample should reach
_FANOUTS = ([15, 10, 5], [10, 5, 3], [5, 3, 2], [15, 10], [10, 5], [5, 3], [10])
_ONE_HOP_FANOUTS = ([64], [25], [10])
_WIDE_INPUTS = 256  # columns. So many are words or embeddings, of which a model can spare some
_FEW_LABELS = 1000  # for each class
_WORK = 6e11  # multiply-adds in all forward passes: under a minute's training on one core
_LEAST_STEPS = 300
_MOST_STEPS = 2000
_MOST_EPOCHS = 400
_MOST_STORED_RELATIONS = 2  # with more, a stored row costs more to fetch than the sample that it replaces
_MOST_STORED_BYTES = 16 << 30  # a larger stored hop may not fit the hosts' disks, or their memory


def propose(facts: Facts, given: TrainConfig) -> Proposal:
    """Sizes and regularisation follow from the statistics. The kind of model is left to the trial."""
    width = _width(facts)
    hidden = given.hidden if "hidden" in given.model_fields_set else width.settings["hidden"]
    if facts.task == "graph":
        return _for_small_graphs(facts, width, hidden)

    batch = _batch_size(facts.train_seeds, least=256, most=1024 if facts.train_seeds < 2_000_000 else 4096)
    depth = _depth(facts, given)
    work = _work_of_step(facts, depth.settings["fanout"], batch, hidden)
    choices = [depth, width, _regularisation(facts, hidden), *_schedule(facts, batch, work)]
    return Proposal(choices, _node_candidates(facts, given, hidden))


def _node_candidates(facts: Facts, given: TrainConfig, hidden: int) -> list[Candidate]:
    """Models that differ in kind. The first is the safest, for where there can be no trial."""
    if not facts.training_edges:
        return [_without_hops()]
    deep = Candidate("residual", [Choice({"model": "residual"}, "it can count neighbours and compare them")])
    fanout = _widest_fanout(facts, _FANOUTS)
    stores_hop = _gains_from_stored_hop(facts, given, hidden, fanout)
    if stores_hop:
        stored = Choice({"fanout": [*fanout[:-1], ALL]}, "the last hop is computed once, over all neighbours")
        deep = Candidate(deep.name, [*deep.choices, stored])
    candidates = [deep]
    is_wide = _input_width(facts, hidden) >= _WIDE_INPUTS
    has_features = bool(facts.node_types[facts.target_types[0]].features)
    labels_per_class = facts.train_seeds / max(facts.label_width, 2)

    if labels_per_class < _FEW_LABELS or not has_features:
        is_safest = len(facts.edge_types) == 1 and (not has_features or (is_wide and labels_per_class < 100))
        candidates.insert(0 if is_safest else 1, _smoothing(facts, given, hidden))
    if not has_features:
        counts = Choice({"model": "residual", "featureless": "degree"}, "the labels follow the graph's shape")
        candidates.append(Candidate("degrees", [counts]))
    if not has_features and given.featureless in (None, "spectral"):
        has_only_edges = not any(kind.features for kind in facts.node_types)
        candidates.insert(0 if has_only_edges else 1, _spectral(facts, given))
    if has_features and "fanout" not in given.model_fields_set:
        if not is_wide:
            candidates.append(_one_hop(facts, given, stores_hop))
        candidates.append(_without_hops())
    return [*candidates, *_with_edge_features(facts)]


def _smoothing(facts: Facts, given: TrainConfig, hidden: int) -> Candidate:
    settings: dict[str, object] = {"model": "appnp", "lr": 0.01, "dropout": 0.5}
    if _takes_every_edge(facts, given) and facts.mean_degree < 10:
        settings["fanout"] = [ALL] * 6  # in a sparse graph, three hops reach few labels
    columns = _input_width(facts, hidden)
    if columns >= _WIDE_INPUTS:
        settings["weight_decay"] = 5e-4
        if facts.train_seeds < columns:  # the hops average the noise away, so it can be stronger
            settings.update(input_dropout=0.75, weight_decay=5e-3)
    return Candidate("appnp", [Choice(settings, "neighbours are alike, and hops without weights cannot overfit")])


def _spectral(facts: Facts, given: TrainConfig) -> Candidate:
    """The vectors already describe a node's wider surroundings, so one hop is enough."""
    settings = {
        "model": "residual",
        "featureless": "spectral",
        "fanout": _fanout_of_one_hop(facts, given),
        "dropout": 0.3,
        "input_dropout": 0.3,
    }
    return Candidate("spectral", [Choice(settings, "fixed vectors from the edges cannot memorise a node's label")])


def _gains_from_stored_hop(facts: Facts, given: TrainConfig, hidden: int, fanout: Sequence[int]) -> bool:
    """Whether `residual` can store its last hop, and that costs less than drawing the last hop of `fanout`."""
    features = facts.node_types[0].features
    if _takes_every_edge(facts, given) or len(facts.node_types) > 1 or not features:
        return False
    drops_inputs = bool(_regularisation(facts, hidden).settings.get("input_dropout") or given.input_dropout)
    is_refused = "stored_hop" in given.model_fields_set and not given.stored_hop
    if drops_inputs or is_refused or given.weighted or given.edge_features:
        return False
    if layout_of(features).coded or features.width > WIDEST_DIRECT_INPUTS * hidden:
        return False
    relations = len(facts.edge_types)
    bytes_per_value = 1 if features.dtype == "int8" and not given.normalize_features else 4
    size = facts.nodes * (features.row_bytes + 2 * relations * features.width * bytes_per_value)
    drawn_in_epoch = facts.train_seeds * _sample_sizes(facts, fanout)[-1]
    is_repaid = drawn_in_epoch >= facts.training_edges  # the build reads each edge once
    return is_repaid and relations <= _MOST_STORED_RELATIONS and size <= _MOST_STORED_BYTES


def _one_hop(facts: Facts, given: TrainConfig, stores_hop: bool) -> Candidate:
    settings = {"model": "residual", "fanout": [ALL] if stores_hop else _fanout_of_one_hop(facts, given)}
    return Candidate("one hop", [Choice(settings, "further hops add only noise")])


def _fanout_of_one_hop(facts: Facts, given: TrainConfig) -> list[int]:
    return [ALL] if _takes_every_edge(facts, given) else _widest_fanout(facts, _ONE_HOP_FANOUTS)


def _without_hops() -> Candidate:
    return Candidate("no hops", [Choice({"model": "residual", "fanout": []}, "the edges add nothing to the features")])


def _with_edge_features(facts: Facts) -> list[Candidate]:
    if not any(kind.feature_width for kind in facts.edge_types):
        return []
    settings = {"model": "residual", "edge_features": True}
    return [Candidate("edge features", [Choice(settings, "the edges' features help")])]


def _for_small_graphs(facts: Facts, width: Choice, hidden: int) -> Proposal:
    nodes_per_graph = facts.nodes / max(facts.graphs, 1)
    most = int(_clip(50_000 / max(nodes_per_graph, 1), 1, 256))
    batch = _batch_size(facts.train_seeds // 16, least=min(32, most), most=most)
    batch = min(batch, facts.train_seeds)
    work = _work(facts, batch * nodes_per_graph, _DEPTH * batch * nodes_per_graph, hidden)
    choices = [
        Choice({"fanout": [ALL] * _DEPTH}, "small graphs are taken whole"),
        width,
        Choice({"dropout": 0.1}, "a graph's label may hang on a single node"),
        *_schedule(facts, batch, work),
    ]
    reason = "it reads each graph's size, and its nodes' mean and maximum"
    residual = Candidate("residual", [Choice({"model": "residual"}, reason)])
    return Proposal(choices, [residual, *_with_edge_features(facts)])


def _width(facts: Facts) -> Choice:
    hidden = 64
    if facts.train_seeds >= 20_000 or facts.label_width > 32:
        hidden = 128
    if facts.train_seeds >= 500_000 or facts.label_width > 256:
        hidden = 256
    outputs = "classes" if facts.label_kind == "class" else "columns"
    return Choice({"hidden": hidden}, f"for {facts.train_seeds:,} labels of {facts.label_width:,} {outputs}")


def _takes_every_edge(facts: Facts, given: TrainConfig) -> bool:
    """Whether to go without sampling. The weights of --weighted act only through a sample."""
    return facts.training_edges <= _WHOLE_GRAPH_EDGES and not given.weighted


def _depth(facts: Facts, given: TrainConfig) -> Choice:
    """Every edge of a small graph. Else the deepest and widest sample of a bounded size."""
    if _takes_every_edge(facts, given):
        settings = {"fanout": [ALL] * _DEPTH, "stored_hop": False}
        return Choice(settings, f"with {facts.training_edges:,} edges, sampling or storing a hop would save little")
    fanout = _widest_fanout(facts, _FANOUTS)
    return Choice({"fanout": fanout}, f"a seed then reaches about {_sample_sizes(facts, fanout)[-1]:,.0f} nodes")


def _widest_fanout(facts: Facts, fanouts: Sequence[list[int]]) -> list[int]:
    """The first of `fanouts` whose samples are small enough, or else the last."""
    fitting = (fanout for fanout in fanouts if _sample_sizes(facts, fanout)[-1] <= _NODES_PER_SEED)
    return list(next(fitting, fanouts[-1]))


def _sample_sizes(facts: Facts, fanout: Sequence[int]) -> list[float]:
    """The nodes that one seed reaches within 0, 1, 2... hops, if all nodes of a type had its mean degrees."""
    reached = [float(index in facts.target_types) for index in range(len(facts.node_types))]
    sizes = [sum(reached)]
    for count in fanout:
        before = list(reached)
        for kind in facts.edge_types:
            degree = kind.count * (1 + kind.undirected) / max(facts.node_types[kind.dst].count, 1)
            reached[kind.src] += before[kind.dst] * (degree if count == ALL else min(degree, count))
        sizes.append(sum(reached))
    return sizes


def _regularisation(facts: Facts, hidden: int) -> Choice:
    """The fewer labels for each input column, the more dropout. Only wide inputs are themselves dropped."""
    columns = _input_width(facts, hidden)
    labels_per_column = facts.train_seeds / columns
    reason = f"{facts.train_seeds:,} labels for {columns:,} input columns"
    is_learned = not any(kind.features for kind in facts.node_types)
    if is_learned:
        return Choice({"dropout": 0.5, "input_dropout": 0.5}, "learned embeddings can hold any node's label")
    if columns < _WIDE_INPUTS or labels_per_column >= 100:
        return Choice({"dropout": 0.1 if labels_per_column >= 10 else 0.3}, reason)
    if labels_per_column >= 1:
        return Choice({"dropout": 0.3, "input_dropout": 0.3, "weight_decay": 5e-5}, reason)
    return Choice({"dropout": 0.5, "input_dropout": 0.5, "weight_decay": 5e-4}, reason)


def _schedule(facts: Facts, batch: int, work: float) -> list[Choice]:
    """The batch size, learning rate and length of training, if a step takes `work` multiply-adds."""
    steps_per_epoch = math.ceil(facts.train_seeds / batch)
    affordable = _clip(_WORK / work, _LEAST_STEPS, _MOST_STEPS)
    least_epochs = _clip(20_000_000 / facts.train_seeds, 3, 20)
    epochs = math.ceil(_clip(affordable / steps_per_epoch, least_epochs, _MOST_EPOCHS))
    eval_every = math.ceil(max(10 / steps_per_epoch, epochs / 50))
    patience = max(math.ceil(epochs / 4), 2)
    rate = 0.005 if facts.train_seeds < 20_000 else 0.003
    return [
        Choice({"global_batch_size": batch}, f"an epoch has {steps_per_epoch:,} step{'s' * (steps_per_epoch > 1)}"),
        Choice({"lr": rate, "weight_averaging": 0.99}, "averaged weights are steady wherever training stops"),
        Choice(
            {"epochs": epochs, "patience": patience, "eval_every": eval_every},
            f"at most {epochs * steps_per_epoch:,} steps",
        ),
    ]


def _batch_size(seeds: int, least: int, most: int) -> int:
    """About a quarter of `seeds`, as a power of two within the limits."""
    return int(_clip(2 ** math.floor(math.log2(max(seeds / 4, 1))), least, most))


def _work_of_step(facts: Facts, fanout: Sequence[int], batch: int, hidden: int) -> float:
    seeds = min(batch, facts.train_seeds)
    *inner, outermost = (min(seeds * size, facts.nodes) for size in _sample_sizes(facts, fanout))
    return _work(facts, outermost, sum(inner), hidden)


def _work(facts: Facts, input_nodes: float, block_rows: float, hidden: int) -> float:
    """Roughly the multiply-adds of a forward pass. An edge costs as much as four for each column."""
    of_inputs = input_nodes * _input_width(facts, hidden) * hidden
    of_blocks = block_rows * (3 * hidden + 4 * min(facts.mean_degree, 50)) * hidden
    return max(of_inputs + of_blocks, 1)


def _input_width(facts: Facts, hidden: int) -> int:
    """The widest node features, or else the width of the learned embeddings."""
    return max(kind.feature_width for kind in facts.node_types) or hidden


def _clip(value: float, least: float, most: float) -> float:
    return min(max(value, least), most)
