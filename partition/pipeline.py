"""The partitioner's stages, in order: read, sort, cut, write."""

import errno
from collections.abc import Callable
from dataclasses import dataclass
from itertools import chain
from pathlib import Path

import numpy as np

from graphshard.errors import InputError
from graphshard.partition.adjacency import build_adjacency
from graphshard.partition.cut import cut_graph
from graphshard.partition.edge_types import number_edge_types
from graphshard.partition.edges import EdgeReader
from graphshard.partition.manifest import Manifest, Split
from graphshard.partition.nodes import NodeSet, read_nodes
from graphshard.partition.options import PartitionOptions
from graphshard.partition.output import new_output
from graphshard.partition.spec import GraphSpec
from graphshard.partition.writer import PartWriter

Announce = Callable[[str], object]


@dataclass(frozen=True)
class Outcome:
    manifest: Manifest
    merged_repeats: int


def partition(
    spec: GraphSpec, base: Path, out: Path, options: PartitionOptions, announce: Announce = lambda stage: None
) -> Outcome:
    """Cut the graph whose files `spec` names, relative to `base`."""
    try:
        with new_output(out, options.force) as (folder, scratch):
            return _run(spec, base, folder, scratch, options, announce)
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):
            raise
        raise InputError(f"The disk that holds {out} is full. Free some space, or choose another --out.") from None


def _run(
    spec: GraphSpec, base: Path, folder: Path, scratch: Path, options: PartitionOptions, announce: Announce
) -> Outcome:
    announce("Reading nodes")
    readers = [EdgeReader(name, edges, base, spec.ends(edges)) for name, edges in spec.edges.items()]
    nodes = []
    for index, (name, node_spec) in enumerate(spec.node_types().items()):
        mentions = chain.from_iterable([reader.end_ids(index) for reader in readers])
        nodes.append(read_nodes(name, node_spec, base, mentions, options, scratch / f"nodes-{index}.npy"))
    _check_options(options, nodes, readers)

    announce("Reading edges")
    tables = [reader.spill(nodes, options, scratch / f"edges-{i}") for i, reader in enumerate(readers)]
    numbering = number_edge_types(tables)

    announce("Sorting edges")
    is_seed = np.concatenate([node_set.split == Split.TRAIN for node_set in nodes])
    # A type with no split at all, such as the authors of labelled papers, stays in the inductive view.
    has_no_split = np.concatenate([np.full(len(node_set), not node_set.split.any()) for node_set in nodes])
    graph = build_adjacency(tables, numbering, is_seed | has_no_split, scratch)

    announce("Cutting")
    owner = cut_graph(graph, is_seed, options.parts, options.seed, scratch)

    announce("Writing parts")
    manifest = PartWriter(folder, owner, options, scratch).write(nodes, tables, numbering.types, graph)
    return Outcome(manifest, graph.merged)


def _check_options(options: PartitionOptions, nodes: list[NodeSet], readers: list[EdgeReader]) -> None:
    count = sum(map(len, nodes))
    if options.parts > count:
        remedy = f"Ask for at most {count:,}." if count else "Check the input files."
        raise InputError(f"--parts is {options.parts}, but the graph has only {count:,} nodes. {remedy}")
    if options.split and not any(node_set.labels for node_set in nodes):
        raise InputError("--split divides the labelled nodes, and there are none. Add a `label` column.")
    if options.edge_split and all(reader.has_own_split for reader in readers):
        raise InputError("The edges have a split already. Drop --edge-split, or drop that split.")
