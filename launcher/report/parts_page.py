"""`inspect --html`: the parts' sizes, and the edges between them."""

import numpy as np

from graphshard.common.settings import format_size
from graphshard.launcher.report.html import Html, bar_cell, page, table, tag
from graphshard.partition.store.manifest import Manifest
from graphshard.partition.store.summary import node_counts, random_cut, stored_bytes, summarize, training_nodes

_MOST_COLUMNS = 16


def parts_page(manifest: Manifest, name: str) -> str:
    summary = summarize(manifest)
    types = ", ".join(f"{kind.name} ({kind.count:,})" for kind in manifest.node_types)
    balance = ", ".join(f"{load} {value:.3f}" for load, value in summary["balance"].items())
    return page(
        f"Parts: {name}",
        tag("p", f"{summary['nodes']:,} nodes and {summary['edges']:,} stored edges. Node types: {types}."),
        tag("p", f"The cut is {summary['cut']:.1%} of the edges, against {random_cut(manifest):.1%} for a random one."),
        tag("h2", "Sizes"),
        tag("p", f"Largest part over the mean: {balance}."),
        _sizes(manifest),
        tag("h2", "Traffic"),
        tag(
            "p",
            "Where the edges that end in each row's part start. Off the diagonal, a neighbour may be on another host.",
        ),
        _traffic(manifest),
    )


def _sizes(manifest: Manifest) -> Html:
    parts = manifest.parts
    counts = [node_counts(manifest), [part.edges for part in parts], list(map(training_nodes, parts))]
    columns = [[bar_cell(f"{value:,}", value / max(*values, 1)) for value in values] for values in counts]
    sizes = list(map(stored_bytes, parts))
    columns.append([bar_cell(format_size(size), size / max(sizes)) for size in sizes])
    return table(["Part", "Nodes", "Edges", "Training nodes", "Bytes"], zip(range(len(parts)), *columns, strict=True))


def _traffic(manifest: Manifest) -> Html:
    """The table of edges between parts. If there are many parts, consecutive ones are grouped."""
    groups = np.array_split(np.arange(len(manifest.parts)), min(len(manifest.parts), _MOST_COLUMNS))
    firsts = [group[0] for group in groups]
    names = [str(group[0]) if len(group) == 1 else f"{group[0]}-{group[-1]}" for group in groups]
    edges = np.add.reduceat(np.add.reduceat([part.edges_from for part in manifest.parts], firsts, 0), firsts, 1)
    shares = edges / np.maximum(edges.sum(axis=1, keepdims=True), 1)
    busiest = max((shares - np.diag(np.diag(shares))).max(), 1e-9)

    def cell(row: int, column: int) -> Html:
        colour = "#eceff3" if row == column else f"rgba(230, 130, 40, {0.7 * shares[row, column] / busiest:.2f})"
        return tag(
            "td", f"{shares[row, column]:.1%}", style=f"background: {colour}", title=f"{edges[row, column]:,} edges"
        )

    indices = range(len(groups))
    return table(["To \\ from", *names], ([names[row], *(cell(row, column) for column in indices)] for row in indices))
