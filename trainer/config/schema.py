"""The shape of a graph, as a model's constructor needs it."""

from dataclasses import dataclass

from graphshard.partition.store.layout import layout_of
from graphshard.partition.store.manifest import Features, Manifest


@dataclass(frozen=True)
class Schema:
    """A graph's types and sizes, for building a model. A plain graph has one node type, "node".

    Attributes:
        num_nodes: The number of nodes of each type.
        edge_types: (source type, name, destination type) for each edge type, in the order of their numbers.
        feature_widths: The feature width of each node type that has features, as a batch gives them.
        edge_feature_widths: The same for edge types.
        label_names: For each labelled type, the name of each class. Labels of small graphs are under "graph".

    Example:
        model = MyModel(job.schema.feature_widths["node"], len(job.schema.label_names["node"]))
    """

    num_nodes: dict[str, int]
    edge_types: list[tuple[str, str, str]]
    feature_widths: dict[str, int]
    edge_feature_widths: dict[str, int]
    label_names: dict[str, list[int] | list[str]]


def _input_widths(by_type: dict[str, Features | None]) -> dict[str, int]:
    return {name: layout_of(features).input_width for name, features in by_type.items() if features}


def schema_of(manifest: Manifest) -> Schema:
    names = [node_type.name for node_type in manifest.node_types]
    edge_features = {kind.name: manifest.edge_sets[kind.edge_set].features for kind in manifest.edge_types}
    node_features = {kind.name: kind.features for kind in manifest.vertex_types}
    return Schema(
        num_nodes={kind.name: kind.count for kind in manifest.vertex_types},
        edge_types=[(names[kind.src], kind.name, names[kind.dst]) for kind in manifest.edge_types],
        feature_widths=_input_widths(node_features),
        edge_feature_widths=_input_widths(edge_features),
        label_names={kind.name: list(kind.labels.names) for kind in manifest.node_types if kind.labels},  # type: ignore[misc]
    )
