"""DGLGraph objects, and the files that `dgl.save_graphs` writes."""

from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from graphshard.common.dgl_import import import_dgl
from graphshard.errors import InputError
from graphshard.partition.formats.description import Builder, Fields, Pieces, edge_type_names, in_pieces

MAGIC = bytes.fromhex("3fa1b446f04f2edd")
_DEFAULT_NAMES = {"_N": "node", "_E": "edge"}


def read(path: Path, builder: Builder) -> None:
    dgl = import_dgl()
    builder.require_memory(2 * path.stat().st_size)
    try:
        graphs, labels = dgl.load_graphs(str(path))
    except dgl.DGLError:
        raise InputError(f"DGL cannot load {path}. Is it whole, and written by dgl.save_graphs?") from None
    convert(graphs, builder, labels)


def convert(graphs: Any, builder: Builder, graph_fields: dict[str, Any] | None = None) -> None:
    """One graph; or many small ones, as a batch, a list, or a list of (graph, label)."""
    dgl = import_dgl()
    graphs = list(graphs) if isinstance(graphs, list | tuple) else [graphs]
    fields = _fields(graph_fields or {})
    if graphs and all(isinstance(item, tuple) and len(item) == 2 for item in graphs):
        graphs, labels = zip(*graphs, strict=True)
        fields = {"label": lambda: [np.array([np.asarray(label) for label in labels])]}
    if not graphs or not all(isinstance(graph, dgl.DGLGraph) for graph in graphs):
        raise InputError("Give a path, a DGLGraph, a list of DGLGraphs, or a list of (DGLGraph, label).")
    graph = graphs[0] if len(graphs) == 1 else dgl.batch(graphs)

    def named(name: str) -> str:
        return _DEFAULT_NAMES.get(name, name)

    for name in graph.ntypes:
        sizes = graph.batch_num_nodes(name).cpu().numpy()
        owner = np.repeat(np.arange(len(sizes)), sizes) if graph.batch_size > 1 else None
        builder.add_nodes(named(name), graph.num_nodes(name), _fields(graph.nodes[name].data), graph=owner)
    for name, triple in zip(edge_type_names(graph.canonical_etypes), graph.canonical_etypes, strict=True):
        src, dst = (in_pieces(end.cpu().numpy()) for end in graph.edges(etype=triple))
        rows = ({"src": u, "dst": v} for u, v in zip(src, dst, strict=True))
        builder.add_edges(named(name), (named(triple[0]), named(triple[2])), rows, _fields(graph.edges[triple].data))
    if graph.batch_size > 1:
        builder.add_graphs(np.arange(graph.batch_size), fields)


def _fields(data: Any) -> Fields:
    return {name: partial(_pieces, data[name]) for name in data}


def _pieces(tensor: Any) -> Pieces:
    tensor = tensor.detach().cpu()
    return in_pieces((tensor.float() if str(tensor.dtype) == "torch.bfloat16" else tensor).numpy())
