"""The defaults for seeds that have times, and for labelled edges. See docs/defaults.md."""

import math

from graphshard.trainer.config.rules.facts import EdgeFacts, Facts
from graphshard.trainer.config.rules.proposal import Candidate, Choice, Proposal
from graphshard.trainer.config.settings import TrainConfig

_FEW_SEEDS = 20_000
_MANY_SEEDS = 1_000_000
_FEW_COLUMNS = 10
_LEAST_STEPS = 600
_STEPS_BETWEEN_VALIDATIONS = 60
_VALIDATIONS_OF_PATIENCE = 4
_EDGES_OF_A_SEED = 40  # that the first hop draws at most, over all relations
_MOST_RELATIONS_FOR_TWO_HOPS = 16


def propose(facts: Facts, given: TrainConfig) -> Proposal:
    """A small residual model with history. A trial on validation says how far around a seed it is worth looking."""
    choices = [_model(facts), _schedule(facts)]
    has_history = facts.timed and (given.history or "history" not in given.model_fields_set)
    if has_history:
        choices.append(Choice({"history": True}, "seeds have times, and a sample of a few edges cannot count"))
    if facts.timed and not given.weighted:
        choices.append(Choice({"sampling": "latest"}, "the newest events say the most about the next"))
    if facts.task == "link":
        choices.append(_decoder(facts))
    if facts.task == "node":
        return Proposal(choices, _for_nodes(facts, has_history))
    return Proposal(choices, _for_pairs(facts, has_history))


def _model(facts: Facts) -> Choice:
    hidden = 32
    if facts.train_seeds >= 5 * _FEW_SEEDS or facts.label_width > hidden:
        hidden = 64
    if facts.train_seeds >= _MANY_SEEDS or facts.label_width > hidden:
        hidden = 128
    settings = {"model": "residual", "hidden": hidden, "weight_averaging": 0.99}
    return Choice(settings, f"{facts.train_seeds:,} training seeds; averaged weights vary less from epoch to epoch")


def _schedule(facts: Facts) -> Choice:
    batch = 256
    epochs = 10
    if facts.train_seeds >= 5 * _FEW_SEEDS:
        batch = 1024
    if facts.train_seeds >= _MANY_SEEDS:
        batch = 4096
        epochs = 5
    steps = math.ceil(max(facts.train_seeds, 1) / batch)
    eval_every = math.ceil(_STEPS_BETWEEN_VALIDATIONS / steps)
    settings = {
        "global_batch_size": batch,
        "epochs": max(epochs, math.ceil(_LEAST_STEPS / steps)),
        "eval_every": eval_every,
        "patience": _VALIDATIONS_OF_PATIENCE * eval_every,
    }
    return Choice(settings, f"an epoch has {steps:,} step(s), and a run gets at least {_LEAST_STEPS}")


def _decoder(facts: Facts) -> Choice:
    if _is_bipartite(facts):
        return Choice({"decoder": "directed", "negatives": 16}, "more negatives sharpen the top of a list of items")
    return Choice({"decoder": "directed", "negatives": 4}, "a link at a time has a source that picks its destination")


def _for_nodes(facts: Facts, has_history: bool) -> list[Candidate]:
    """The first is the one to take without evidence. With few labels, that is the smallest model."""
    degree = Choice({"featureless": "degree"}, "a vector learned for a node would not hold for its future")
    fanout = _fanout(facts)
    found = [_candidate("one hop", [fanout], _dropout(facts), degree)]
    if _most_relations(facts) <= _MOST_RELATIONS_FOR_TWO_HOPS:
        found.append(_candidate("two hops", [fanout, 2], _dropout(facts), degree))

    target = facts.target_types[0]
    into_target = [kind for kind in facts.edge_types if kind.dst == target]
    is_event = facts.node_types[target].timed  # such as an order, whose past is in its neighbours' history
    if facts.train_seeds >= _FEW_SEEDS:
        # One hop from a customer ends at an order. What was ordered is one further.
        has_event_rows = any(facts.node_types[kind.src].timed for kind in into_target)
        return found[::-1] if has_event_rows or is_event else found
    timed_edges = [kind for kind in into_target if kind.timed or facts.node_types[kind.src].timed]
    if has_history and timed_edges and not is_event:
        return [_candidate("own history", [], _for_few_labels(facts, timed_edges), degree), *found]
    return found


def _for_pairs(facts: Facts, has_history: bool) -> list[Candidate]:
    """Each pair has two ends or more to sample from, so these stay within one hop if they have a history."""
    dropout = _dropout(facts)
    fanout = _fanout(facts)
    if facts.task == "link":
        fanout = max(fanout // (4 if _is_bipartite(facts) else 2), 2)  # each negative has a sample too
    reaches = {"one hop": [fanout], "two hops": [fanout, 2]}
    if has_history:
        reaches = {"own history": [], "one hop": [fanout]}
    degree = Choice({"featureless": "degree"}, "this also describes a node that training never saw")
    learned = Choice({"featureless": "learned"}, "a learned vector can hold which partners a node prefers")
    has_features = all(facts.node_types[end].features for end in _seed_types(facts))
    recommends = facts.task == "link" and _is_bipartite(facts)

    # Vectors are slow to start, so a short trial would underrate them. Where they are the favourite, all have them.
    if not has_features and (recommends or not facts.timed):
        return [_candidate(name, hops, dropout, learned) for name, hops in reaches.items()]
    found = [_candidate(name, hops, dropout, degree) for name, hops in reaches.items()]
    if facts.task == "edge" and has_history and facts.train_seeds >= _FEW_SEEDS:
        return found[1:]  # with labels enough, a model without hops only starts faster
    if has_features:
        return found[::-1] if has_history else found
    if facts.task == "edge":
        return found  # vectors would memorise past labels, which shows only after the trial
    return [*found, _candidate("learned vectors", next(iter(reaches.values())), dropout, learned)]


def _is_bipartite(facts: Facts) -> bool:
    """Whether each seed edge joins two types of node, such as a user and an item."""
    return all(facts.edge_types[index].src != facts.edge_types[index].dst for index in facts.target_types)


def _candidate(name: str, fanout: list[int], *choices: Choice) -> Candidate:
    reach = f"{len(fanout)} hop(s) around each seed" if fanout else "a seed's own columns and history alone"
    return Candidate(name, [Choice({"fanout": fanout}, reach), *choices])


def _dropout(facts: Facts) -> Choice:
    inputs = hidden = 0.1
    if facts.timed and facts.train_seeds < _FEW_SEEDS:
        inputs = 0.2
    if facts.train_seeds >= _MANY_SEEDS:
        inputs = hidden = 0
    return Choice({"input_dropout": inputs, "dropout": hidden}, f"{facts.train_seeds:,} training seeds")


def _for_few_labels(facts: Facts, timed_edges: list[EdgeFacts]) -> Choice:
    """Dropping inputs spreads the weight over a history's many similar figures, which holds up when they drift."""
    columns = 0
    for kind in timed_edges:
        source = facts.node_types[kind.src]
        columns += 1 + kind.feature_width + (source.feature_width if source.timed else 0)
    settings = {"input_dropout": 0.5 if columns > _FEW_COLUMNS else 0.2, "dropout": 0.3, "weight_decay": 0.003}
    settings["fixed_categories"] = True  # a learned vector of a rare value would memorise its few nodes
    return Choice(settings, f"only {facts.train_seeds:,} labels, for the history of {columns:,} column(s)")


def _fanout(facts: Facts) -> int:
    """Of the first hop. It counts for each relation."""
    return min(max(_EDGES_OF_A_SEED // _most_relations(facts), 2), 10)


def _most_relations(facts: Facts) -> int:
    """The most edge types that end at one type of the seeds' nodes."""
    into = [sum(kind.dst == node_type for kind in facts.edge_types) for node_type in _seed_types(facts)]
    return max(*into, 1)


def _seed_types(facts: Facts) -> set[int]:
    if facts.task == "node":
        return set(facts.target_types)
    targets = [facts.edge_types[index] for index in facts.target_types]
    return {kind.src for kind in targets} | {kind.dst for kind in targets}
