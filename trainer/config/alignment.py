"""Matches a graph's types and feature columns, by name, to those of the graph that a model was trained on."""

from dataclasses import dataclass, field

import numpy as np

from graphshard.errors import InputError
from graphshard.partition.store.encoders import Encoder
from graphshard.partition.store.manifest import Features, Manifest
from graphshard.trainer.config.choices import listed
from graphshard.trainer.config.plan import RunPlan
from graphshard.trainer.config.settings import TrainConfig
from graphshard.trainer.config.times import require_same_clock


@dataclass(frozen=True)
class Alignment:
    """Translates between the stored graph's numbering and the model's."""

    model: Manifest  # of the training graph
    stored_node_type: list[int]  # for each of the model's node types
    model_edge_type: np.ndarray  # for each stored edge type
    stored_edge_set: dict[int, int]  # for each of the model's edge sets that has features and occurs here
    # The stored columns in the model's order, where the two differ: by stored node type, and by stored edge set.
    node_columns: dict[int, np.ndarray] = field(default_factory=dict)
    edge_columns: dict[int, np.ndarray] = field(default_factory=dict)
    remarks: list[str] = field(default_factory=list)

    @classmethod
    def identity(cls, manifest: Manifest) -> "Alignment":
        sets = {index: index for index, edge_set in enumerate(manifest.edge_sets) if edge_set.features}
        return cls(manifest, list(range(len(manifest.node_types))), np.arange(len(manifest.edge_types)), sets)


def align(model: Manifest, graph: Manifest, config: TrainConfig) -> Alignment:
    """Match `graph` to `model`, the manifest that a model of these settings was trained on.

    Raises an InputError if `graph` lacks something that the model needs, or has a type that it never saw.
    """
    if model.fingerprint == graph.fingerprint:
        return Alignment.identity(graph)
    plan = RunPlan(config, model)
    stored_node_type = _match_node_types(model, graph)
    require_same_clock(model.clock, graph.clock)
    found = Alignment(model, stored_node_type, np.zeros(len(graph.edge_types), np.int64), {})
    for kind, stored in zip(model.node_types, stored_node_type, strict=True):
        columns = _match_columns(kind.name, kind.features, graph.node_types[stored].features, found.remarks)
        if columns is not None:
            found.node_columns[stored] = columns
    if plan.reads_edge_types or config.history:
        _match_edge_types(graph, found)
    if plan.reads_edge_features:
        _match_edge_features(graph, found)
    return found


def _match_node_types(model: Manifest, graph: Manifest) -> list[int]:
    """For each of the model's node types, its index in `graph`."""
    trained = [kind.name for kind in model.node_types]
    given = [kind.name for kind in graph.node_types]
    if sorted(trained) != sorted(given):
        raise InputError(
            f"The model was trained on the node types {', '.join(trained)}, and this graph has {', '.join(given)}. "
            "Partition it with the same names."
        )
    return [given.index(name) for name in trained]


def _match_edge_types(graph: Manifest, found: Alignment) -> None:
    known = {kind.name: index for index, kind in enumerate(found.model.edge_types)}
    for index, kind in enumerate(graph.edge_types):
        if kind.name not in known:
            raise InputError(
                f"This graph has edge type {kind.name!r}, and the model was trained on {listed(list(known))}. "
                "Rename it, or drop its edges."
            )
        trained = found.model.edge_types[known[kind.name]]
        if [found.stored_node_type[end] for end in (trained.src, trained.dst)] != [kind.src, kind.dst]:
            raise InputError(f"Edge type {kind.name!r} joins other node types than in training. Check `from` and `to`.")
        found.model_edge_type[index] = known[kind.name]


def _match_edge_features(graph: Manifest, found: Alignment) -> None:
    trained_sets = found.model.set_of_type[found.model_edge_type].tolist()
    for trained, stored in sorted(set(zip(trained_sets, graph.set_of_type.tolist(), strict=True))):
        edge_set = graph.edge_sets[stored]
        features = found.model.edge_sets[trained].features
        columns = _match_columns(edge_set.name, features, edge_set.features, found.remarks)
        if columns is not None:
            found.edge_columns[stored] = columns
        if not features:
            continue
        if trained in found.stored_edge_set or stored in found.stored_edge_set.values():
            raise InputError(
                f"The edge types of {edge_set.name!r} came from other tables in training. Group them alike."
            )
        found.stored_edge_set[trained] = stored


def _match_columns(
    owner: str, trained: Features | None, given: Features | None, remarks: list[str]
) -> np.ndarray | None:
    """Which stored columns make up the model's input row, in order; None if the stored row already is that."""
    if trained:
        _require_same_encoders(owner, trained, given.encoders if given else [])
    if trained and given and trained.columns and given.columns:
        return _columns_by_name(owner, trained, given, remarks)
    trained_width = trained.width if trained else "no"
    given_width = given.width if given else "no"
    if trained_width != given_width:
        raise InputError(
            f"The model was trained on {owner} ({trained_width} features), and this graph has {owner} "
            f"({given_width} features). Partition it with the same features."
        )
    if trained and given and (trained.columns or given.columns):
        remarks.append(
            f"The features of {owner} have column names in only one of the two graphs, so they are matched by "
            "position. Check their order."
        )
    return None


def _require_same_encoders(owner: str, trained: Features, given: list[Encoder]) -> None:
    """Equal widths are not enough: another mean or vocabulary gives the features another meaning."""
    remedy = "Partition it with --like and the parts that the model was trained on."
    for encoder in trained.encoders:
        of_column = [other for other in given if other.column.casefold() == encoder.column.casefold()]
        if not any(encoder.works_like(other) for other in of_column):
            problem = "encoded it differently" if of_column else "did not encode it"
            raise InputError(
                f"The model was trained on column {encoder.column!r} of {owner} as a {encoder.kind}, and this graph "
                f"{problem}. {remedy}"
            )
    if given and not trained.columns:
        raise InputError(f"This graph has encoded columns of {owner}, and the model was trained on none. {remedy}")


def _columns_by_name(owner: str, trained: Features, given: Features, remarks: list[str]) -> np.ndarray | None:
    if trained.columns == given.columns:
        return None
    ends = np.cumsum([width for _, width in given.columns])
    spans = {name: np.arange(end - width, end) for (name, width), end in zip(given.columns, ends, strict=True)}
    spans_ignoring_case = {name.casefold(): span for name, span in spans.items()}
    chosen = []
    for name, width in trained.columns:
        span = spans.get(name, spans_ignoring_case.get(name.casefold()))
        if span is None or len(span) != width:
            raise InputError(
                f"The model was trained on column {name!r} of {owner}, with {width} value(s) a row, and this graph "
                f"has no such column: it has {', '.join(spans)}. Partition it with the same columns."
            )
        chosen.append(span)
    positions = np.concatenate(chosen)
    unused = [name for name, span in spans.items() if span[0] not in positions]
    if unused:
        remarks.append(f"The model was not trained on {', '.join(unused)} of {owner}, and does not read them.")
    return positions
