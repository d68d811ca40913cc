"""Converts subgraphs to DGL and PyG objects."""

import importlib
from collections.abc import Iterator
from functools import cache
from typing import Any

import torch
from torch import Tensor

from graphshard.common.dgl_import import dgl_for
from graphshard.errors import InputError
from graphshard.trainer.config.schema import schema_of
from graphshard.trainer.loaders.subgraph import Block, Subgraph

TypedEdges = tuple[tuple[str, str, str], Tensor, Tensor, dict[str, Tensor]]


def _is_typed(subgraph: Subgraph) -> bool:
    return len(subgraph.rows_of_type) > 1 or len(subgraph.manifest.edge_types) > 1


def _edge_sets(subgraph: Subgraph, block: Block) -> Tensor:
    return torch.as_tensor(subgraph.manifest.set_of_type, device=block.src.device)[block.edge_type]


def typed_edges(subgraph: Subgraph, block: Block) -> Iterator[TypedEdges]:
    """For every edge type, even an empty one: its ends, numbered within their node types, and its data."""
    device = block.src.device
    rank = torch.empty(len(subgraph.nodes), dtype=torch.int64, device=device)
    for rows in subgraph.rows_of_type.values():
        rank[rows] = torch.arange(len(rows), device=device)
    feature_row, sets = torch.empty_like(block.src), _edge_sets(subgraph, block)
    for edge_set, features in block.edge_features.items():
        feature_row[sets == edge_set] = torch.arange(len(features), device=device)
    names = schema_of(subgraph.manifest).edge_types
    types = block.edge_type if len(names) > 1 else torch.zeros_like(block.src)
    groups = types.argsort(stable=True).split(types.bincount(minlength=len(names)).tolist())
    for name, kind, edges in zip(names, subgraph.manifest.edge_types, groups, strict=True):
        table = block.edge_features.get(kind.edge_set)
        values = {} if table is None else {"x": table[feature_row[edges]]}
        if block.age is not None:
            values["age"] = block.age[edges]
        yield name, rank[block.src[edges]], rank[block.dst[edges]], values


def _type_counts(subgraph: Subgraph, leading: int) -> dict[str, int]:
    return {name: int((rows < leading).sum()) for name, rows in subgraph.rows_of_type.items()}


def _with_typed_features(graph: Any, edges: list[TypedEdges]) -> Any:
    for name, _, _, values in edges:
        graph.edges[name].data.update(values)
    return graph


def _with_plain_features(dgl: Any, graph: Any, subgraph: Subgraph, block: Block) -> Any:
    if len(subgraph.manifest.edge_types) > 1:
        graph.edata[dgl.ETYPE] = block.edge_type
    if len(subgraph.manifest.edge_sets) == 1 and block.edge_features:
        graph.edata["x"] = block.edge_features[0]
    if block.age is not None:
        graph.edata["age"] = block.age
    return graph


def _plain_block(dgl: Any, block: Block) -> Any:
    """As `dgl.create_block`, without its search for the largest ID, which is slow and makes the host wait for a GPU."""
    # DGL accepts an empty list of edge IDs here, and then crashes in its kernels.
    arrays = block.indptr, block.src, torch.arange(len(block.src), device=block.src.device)
    sizes, indices = [block.num_src, block.num_dst], dgl.heterograph_index
    edges = indices.create_unitgraph_from_csr(2, *sizes, *arrays, ["coo", "csr", "csc"], True)
    types = dgl.graph_index.from_coo(2, [0], [1], True)
    index = indices.create_heterograph_from_relations(types, [edges], dgl.utils.toindex(sizes, "int64"))
    return importlib.import_module("dgl.heterograph").DGLBlock(index, (["_N"], ["_N"]), ["_E"])


def dgl_block(subgraph: Subgraph, block: Block, homogeneous: bool) -> Any:
    dgl = dgl_for(block.src.device)
    if homogeneous or not _is_typed(subgraph):
        plain = _plain_block(dgl, block)
        return _with_out_degrees(_with_plain_features(dgl, plain, subgraph, block), subgraph, block)
    edges = list(typed_edges(subgraph, block))
    counts = (_type_counts(subgraph, leading) for leading in (block.num_src, block.num_dst))
    typed = dgl.create_block({name: (u, v) for name, u, v, _ in edges}, *counts)
    return _with_out_degrees(_with_typed_features(typed, edges), subgraph, block)


def _with_out_degrees(graph: Any, subgraph: Subgraph, block: Block) -> Any:
    """Make `graph.out_degrees()` count the edges that lead out of the batch, as it would on the whole graph."""
    if block.out_degree is None:
        return graph
    names = schema_of(subgraph.manifest).edge_types
    for name in graph.canonical_etypes:
        if name in names and _is_typed(subgraph):
            whole = subgraph.by_type(block.out_degree[:, names.index(name)])[name[0]]
        else:
            whole = block.out_degree.sum(1)
        # Kept as node data, so that it follows the graph through slices and `add_self_loop`.
        graph.srcnodes[name[0]].data[f"_edges_out_{name[1]}"] = whole - graph.out_degrees(etype=name)
    graph.__class__ = _counting_edges_out(graph.__class__)
    return graph


@cache
def _counting_edges_out(base: Any) -> Any:
    def out_degrees(graph: Any, u: Any = "__ALL__", etype: Any = None) -> Any:
        source, name, _ = graph.to_canonical_etype(etype)
        outside, inside = graph.srcnodes[source].data.get(f"_edges_out_{name}"), base.out_degrees(graph, u, etype)
        return inside if outside is None else inside + (outside if isinstance(u, str) else outside[u])

    return type(base.__name__, (base,), {"out_degrees": out_degrees})


def one_block(subgraph: Subgraph) -> Block:
    """Merge all hops into one block. A node's edges come from the first hop that sampled it, so none is repeated."""
    device = next(iter(subgraph.rows_of_type.values())).device
    nothing = torch.empty(0, dtype=torch.int64, device=device)
    counts, src, types = [nothing], [nothing], [nothing]
    features: dict[int, list[Tensor]] = {}
    ages, done = [], 0
    outward = [*reversed(subgraph.blocks), *filter(None, [subgraph.rim])]
    for block in outward:
        first = int(block.indptr[done])
        counts.append(block.indptr[done:].diff())
        src.append(block.src[first:])
        types.append(block.edge_type[first:])
        ages += [] if block.age is None else [block.age[first:]]
        for edge_set, rows in block.edge_features.items():
            features.setdefault(edge_set, []).append(
                rows[int((_edge_sets(subgraph, block)[:first] == edge_set).sum()) :]
            )
        done = block.num_dst
    size = len(subgraph.nodes)
    indptr = torch.cat([nothing.new_zeros(1), *counts, nothing.new_zeros(size - done)]).cumsum(0)
    joined = {edge_set: torch.cat(rows) for edge_set, rows in features.items()}
    out_degree = outward[-1].out_degree if outward else None
    return Block(
        indptr,
        torch.cat(src),
        size,
        torch.cat(types),
        nothing,
        nothing,
        joined,
        out_degree,
        age=torch.cat(ages) if ages else None,
    )


def dgl_graph(subgraph: Subgraph, homogeneous: bool) -> Any:
    block = one_block(subgraph)
    dgl = dgl_for(block.src.device)
    if homogeneous or not _is_typed(subgraph):
        graph = dgl.graph((block.src, block.dst), num_nodes=block.num_src)
        return _with_out_degrees(_with_plain_features(dgl, graph, subgraph, block), subgraph, block)
    edges = list(typed_edges(subgraph, block))
    graph = dgl.heterograph({name: (u, v) for name, u, v, _ in edges}, _type_counts(subgraph, block.num_src))
    return _with_out_degrees(_with_typed_features(graph, edges), subgraph, block)


def mark_batch(graph: Any, subgraph: Subgraph, graph_of_node: Tensor, graphs: int) -> None:
    """Tell DGL where each small graph ends, so that its readouts and `unbatch` work."""
    is_plain = graph.ntypes[0] not in subgraph.rows_of_type
    owners = {graph.ntypes[0]: graph_of_node} if is_plain else subgraph.by_type(graph_of_node)
    graph.set_batch_num_nodes({name: owner.bincount(minlength=graphs) for name, owner in owners.items()})
    of_edges = {name: owners[name[2]][graph.edges(etype=name)[1]] for name in graph.canonical_etypes}
    graph.set_batch_num_edges({name: owner.bincount(minlength=graphs) for name, owner in of_edges.items()})


def pyg_data(subgraph: Subgraph) -> Any:
    try:
        from torch_geometric.data import Data, HeteroData
    except ImportError:
        raise InputError("batch.to_pyg() needs PyG. Install it with `pip install torch_geometric`.") from None
    block = one_block(subgraph)
    if not _is_typed(subgraph):
        x = next(iter(subgraph.features.values()), None)
        return Data(
            x,
            torch.stack([block.src, block.dst]),
            block.edge_features.get(0),
            num_nodes=block.num_src,
            edge_age=block.age,
        )
    data = HeteroData()
    for name, rows in subgraph.rows_of_type.items():
        data[name].num_nodes = len(rows)
        data[name].x = subgraph.features.get(name)
    for edge_name, src, dst, values in typed_edges(subgraph, block):
        data[edge_name].edge_index = torch.stack([src, dst])
        data[edge_name].edge_attr, data[edge_name].edge_age = values.get("x"), values.get("age")
    return data
