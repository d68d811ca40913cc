"""Matches a graph's types and feature columns, by name, to those of the graph that a model was trained on."""

from dataclasses import dataclass, field

import numpy as np

from graphshard.errors import InputError
from graphshard.partition.store.manifest import Features, Manifest
from graphshard.trainer.config.settings import BUILT_IN_MODELS, TrainConfig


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
    """Raises an InputError if `graph` lacks something that the model needs, or has a type that it never saw."""
    if model.fingerprint == graph.fingerprint:
        return Alignment.identity(graph)
    names, given = ([kind.name for kind in manifest.node_types] for manifest in (model, graph))
    if sorted(names) != sorted(given):
        raise InputError(
            f"The model was trained on the node types {', '.join(names)}, and this graph has {', '.join(given)}. "
            "Partition it with the same names."
        )
    if model.clock and (graph.clock is None or graph.clock.kind != model.clock.kind):
        raise InputError(
            f"The model was trained on times that are {model.clock.kind}s, and this graph has "
            f"{f'{graph.clock.kind}s' if graph.clock else 'none'}. Partition it with the same `time` columns."
        )
    found = Alignment(model, [given.index(name) for name in names], np.zeros(len(graph.edge_types), np.int64), {})
    for kind, stored in zip(model.node_types, found.stored_node_type, strict=True):
        columns = _match_columns(kind.name, kind.features, graph.node_types[stored].features, found.remarks)
        if columns is not None:
            found.node_columns[stored] = columns
    is_built_in = config.model in BUILT_IN_MODELS
    if config.task in ("link", "edge") or config.model == "rgcn" or not is_built_in or config.edge_features:
        _match_edge_types(graph, found)
    if not is_built_in or config.edge_features:
        _match_edge_features(graph, found)
    return found


def _match_edge_types(graph: Manifest, found: Alignment) -> None:
    known = {kind.name: index for index, kind in enumerate(found.model.edge_types)}
    for index, kind in enumerate(graph.edge_types):
        if kind.name not in known:
            raise InputError(
                f"This graph has edge type {kind.name!r}, and the model was trained on {', '.join(list(known)[:12])}. "
                "Rename it, or drop its edges."
            )
        trained = found.model.edge_types[known[kind.name]]
        if [found.stored_node_type[end] for end in (trained.src, trained.dst)] != [kind.src, kind.dst]:
            raise InputError(f"Edge type {kind.name!r} joins other node types than in training. Check `from` and `to`.")
        found.model_edge_type[index] = known[kind.name]


def _match_edge_features(graph: Manifest, found: Alignment) -> None:
    pairs = set(zip(found.model.set_of_type[found.model_edge_type].tolist(), graph.set_of_type.tolist(), strict=True))
    for trained, stored in sorted(pairs):
        name, features = graph.edge_sets[stored].name, found.model.edge_sets[trained].features
        if (columns := _match_columns(name, features, graph.edge_sets[stored].features, found.remarks)) is not None:
            found.edge_columns[stored] = columns
        if features:
            if trained in found.stored_edge_set or stored in found.stored_edge_set.values():
                raise InputError(f"The edge types of {name!r} came from other tables in training. Group them alike.")
            found.stored_edge_set[trained] = stored


def _require_same_encoders(owner: str, trained: Features | None, given: Features | None) -> None:
    """Equal widths are not enough: another mean or vocabulary gives the features another meaning."""
    remedy = "Partition it with --like and the parts that the model was trained on."
    found = given.encoders if given else []
    for encoder in trained.encoders if trained else ():
        own = [other for other in found if other.column.casefold() == encoder.column.casefold()]
        if not any(encoder.works_like(other) for other in own):
            problem = "encoded it differently" if own else "did not encode it"
            raise InputError(
                f"The model was trained on column {encoder.column!r} of {owner} as a {encoder.kind}, and this graph "
                f"{problem}. {remedy}"
            )
    if found and trained and not trained.columns:
        raise InputError(f"This graph has encoded columns of {owner}, and the model was trained on none. {remedy}")


def _match_columns(
    owner: str, trained: Features | None, given: Features | None, remarks: list[str]
) -> np.ndarray | None:
    """Which stored columns make up the model's input row, in order; None if the stored row already is that."""
    _require_same_encoders(owner, trained, given)
    if not (trained and given and trained.columns and given.columns):
        widths = [features.width if features else "no" for features in (trained, given)]
        if widths[0] != widths[1]:
            raise InputError(
                f"The model was trained on {owner} ({widths[0]} features), and this graph has {owner} "
                f"({widths[1]} features). Partition it with the same features."
            )
        if trained and given and (trained.columns or given.columns):
            remarks.append(
                f"The features of {owner} have column names in only one of the two graphs, so they are matched by "
                "position. Check their order."
            )
        return None
    if trained.columns == given.columns:
        return None
    ends = np.cumsum([width for _, width in given.columns])
    spans = {name: np.arange(end - width, end) for (name, width), end in zip(given.columns, ends, strict=True)}
    spans = {**{name.casefold(): span for name, span in spans.items()}, **spans}
    chosen = []
    for name, width in trained.columns:
        chosen.append(spans.get(name, spans.get(name.casefold(), np.empty(0))))
        if len(chosen[-1]) != width:
            listed = ", ".join(name for name, _ in given.columns)
            raise InputError(
                f"The model was trained on column {name!r} of {owner}, with {width} value(s) a row, and this graph "
                f"has no such column: it has {listed}. Partition it with the same columns."
            )
    positions = np.concatenate(chosen)
    if unused := [name for name, _ in given.columns if spans[name][0] not in positions]:
        remarks.append(f"The model was not trained on {', '.join(unused)} of {owner}, and does not read them.")
    return positions
