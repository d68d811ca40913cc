"""`graphshard inspect`."""

import json
from pathlib import Path
from typing import Annotated, Any

import typer

from graphshard.common.files import write_atomically
from graphshard.common.settings import format_size
from graphshard.launcher.backends.config import InspectConfig
from graphshard.launcher.cli.flags import with_flags
from graphshard.launcher.report.parts_page import parts_page
from graphshard.launcher.workflows.settings import settings_from
from graphshard.partition.store.holders import Holders, read_holders
from graphshard.partition.store.manifest import EdgeSet, Manifest, NodeType, Split
from graphshard.partition.store.summary import node_counts, random_cut, stored_bytes, summarize, training_nodes

_UNEVEN = 1.1
_LABEL_UNITS = {"class": "classes", "multilabel": "labels, several a node", "regression": "regression target(s)"}


@with_flags(cluster=InspectConfig)
def inspect(
    parts: Annotated[Path, typer.Argument(help="The folder that `partition` wrote.")],
    as_json: Annotated[bool, typer.Option("--json", help="Print the figures as JSON.")] = False,
    verify: Annotated[
        bool, typer.Option("--verify", help="Check every file's checksum, on the host that has it.")
    ] = False,
    html: Annotated[Path | None, typer.Option(help="Draw the parts and their traffic in this file.")] = None,
    **flags: Any,
) -> None:
    """Show the size, cut and balance of stored parts."""
    from graphshard.launcher.workflows import verifying

    manifest = verifying.inspect(parts, verify, settings_from(InspectConfig, flags))
    if html:
        write_atomically(html, parts_page(manifest, parts.resolve().name))
    if as_json:
        print(json.dumps(summarize(manifest)))
        return
    print_summary(manifest)
    _print_parts(manifest, read_holders(parts))
    if verify:
        print("Every checksum matches.")


def print_summary(manifest: Manifest) -> None:
    """Print the graph's sizes, its types with their features and labels, and the cut."""
    summary = summarize(manifest)
    print(f"{summary['nodes']:,} nodes and {summary['edges']:,} stored edges in {summary['parts']} part(s)")
    for index, kind in enumerate(manifest.node_types):
        facts = [f"{kind.count:,}", *_contents(kind)]
        sizes = [manifest.split_size(index, split) for split in (Split.TRAIN, Split.VAL, Split.TEST)]
        if any(sizes):
            facts.append("train/val/test " + "/".join(f"{size:,}" for size in sizes))
        _print_type(kind, facts)
    for edges in manifest.edge_sets:
        if (edges.features and edges.features.encoders) or edges.labels or edges.timed:
            _print_type(edges, [f"{edges.rows:,} edge rows", *_contents(edges)])
    clock = manifest.clock
    if clock:
        print(f"Times: {clock.kind}s, from {clock.format(clock.earliest)} to {clock.format(clock.latest)}")
    balance = ", ".join(f"{name} {value:.3f}" for name, value in summary["balance"].items())
    print(f"Cut: {summary['cut']:.1%} of edges, against {random_cut(manifest):.1%} for a random one")
    print(f"Largest part over the mean: {balance}")
    if max(summary["balance"].values()) > _UNEVEN:
        print("The parts are uneven: there is too little to share out, or one node has too many of the edges.")


def _contents(kind: NodeType | EdgeSet) -> list[str]:
    facts = []
    if kind.features:
        facts.append(f"{kind.features.width} {kind.features.dtype} features")
    if kind.labels:
        facts.append(f"{len(kind.labels.names):,} {_LABEL_UNITS[kind.labels.kind]}")
    if kind.timed:
        facts.append("timed")
    return facts


def _print_type(kind: NodeType | EdgeSet, facts: list[str]) -> None:
    print(f"  {kind.name}: {'; '.join(facts)}")
    if kind.features:
        for encoder in kind.features.encoders:
            print(f"    {encoder.column} -> {encoder.describe()}")


def _print_parts(manifest: Manifest, holders: Holders | None) -> None:
    print(f"{'part':>6}{'nodes':>16}{'edges':>16}{'training':>14}{'bytes':>12}{'  host' if holders else ''}")
    for index, (part, nodes) in enumerate(zip(manifest.parts, node_counts(manifest), strict=True)):
        size = format_size(stored_bytes(part))
        holder = holders.of(index) if holders else None
        host = f"  {holder.name}" if holder else ""
        print(f"{index:>6}{nodes:>16,}{part.edges:>16,}{training_nodes(part):>14,}{size:>12}{host}")
