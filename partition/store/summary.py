"""The figures by which a cut is judged, from the manifest alone."""

from typing import Any

from graphshard.partition.store.manifest import Manifest, PartInfo, Split


def training_nodes(part: PartInfo) -> int:
    return sum(counts[Split.TRAIN] for counts in part.split_nodes)


def node_counts(manifest: Manifest) -> list[int]:
    return [sum(part.nodes[: manifest.graph_type]) for part in manifest.parts]


def stored_bytes(part: PartInfo) -> int:
    return sum(file.size for file in part.files.values())


def random_cut(manifest: Manifest) -> float:
    """The share of edges, other than self loops, that a random assignment would cut."""
    return 1 - 1 / len(manifest.parts)


def summarize(manifest: Manifest) -> dict[str, Any]:
    parts = manifest.parts
    inner = sum(part.edges_from[index] for index, part in enumerate(parts))
    nodes = node_counts(manifest)
    return {
        "parts": len(parts),
        "nodes": sum(nodes),
        "edges": manifest.num_edges,
        "cut": 1 - inner / manifest.num_edges if manifest.num_edges else 0.0,
        "balance": {
            "nodes": _largest_over_mean(nodes),
            "edges": _largest_over_mean([part.edges for part in parts]),
            "train": _largest_over_mean([training_nodes(part) for part in parts]),
        },
    }


def _largest_over_mean(counts: list[int]) -> float:
    return max(counts) * len(counts) / sum(counts) if any(counts) else 1.0
