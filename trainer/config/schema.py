"""The shape of a graph, as a model's constructor needs it."""

from dataclasses import dataclass

from graphshard.partition.store.manifest import Manifest


@dataclass(frozen=True)
class Schema:
    """Names and sizes, each in a dict by type name."""

    num_nodes: dict[str, int]
    edge_types: list[tuple[str, str, str]]  # (source type, name, destination type), in index order
    feature_widths: dict[str, int]  # of the node types that have features
    edge_feature_widths: dict[str, int]  # of the edge types that have features
    label_names: dict[str, list[int] | list[str]]  # class i's name; under "graph" for graphs' labels


def schema_of(manifest: Manifest) -> Schema:
    names = [node_type.name for node_type in manifest.node_types]
    edge_features = {kind.name: manifest.edge_sets[kind.edge_set].features for kind in manifest.edge_types}
    return Schema(
        num_nodes={kind.name: kind.count for kind in manifest.vertex_types},
        edge_types=[(names[kind.src], kind.name, names[kind.dst]) for kind in manifest.edge_types],
        feature_widths={kind.name: kind.features.width for kind in manifest.vertex_types if kind.features},
        edge_feature_widths={name: features.width for name, features in edge_features.items() if features},
        label_names={kind.name: list(kind.labels.names) for kind in manifest.node_types if kind.labels},  # type: ignore[misc]
    )
