"""Converts subgraphs to DGL and PyG objects."""

import importlib
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from graphshard.common.dgl_import import dgl_for
from graphshard.errors import InputError
from graphshard.trainer.config.schema import schema_of
from graphshard.trainer.loaders.subgraph import Block, Subgraph


class EdgesOfType(NamedTuple):
    """A block's edges of one type, with their ends numbered within their node types."""

    name: tuple[str, str, str]  # source type, edge type, destination type
    src: Tensor
    dst: Tensor
    data: dict[str, Tensor]  # `x` for the features, and the block's `edge_data`


class DglBlocks:
    """A subgraph's DGL blocks. A loader thread may make them ahead, in the forms that the loop took of earlier batches.

    A form is a value of `homogeneous`.
    """

    def __init__(self, subgraph: Subgraph) -> None:
        self.taken_forms: set[bool] = set()  # a loader gives all its batches the same set
        self._subgraph = subgraph
        self._made_ahead: dict[bool, list[Any]] = {}

    def make_ahead(self) -> None:
        """Make the blocks, with the sparse formats that DGL would otherwise derive in the middle of the step."""
        for homogeneous in self.taken_forms.copy():
            blocks = self._new(homogeneous)
            for block in blocks:
                block.create_formats_()  # sums read CSC, their gradients CSR, and attention COO
            self._made_ahead[homogeneous] = blocks

    def take(self, homogeneous: bool) -> list[Any]:
        """Blocks that no other caller has, so that the model may write to their data."""
        self.taken_forms.add(homogeneous)
        return self._made_ahead.pop(homogeneous, None) or self._new(homogeneous)

    def _new(self, homogeneous: bool) -> list[Any]:
        return [dgl_block(self._subgraph, block, homogeneous) for block in self._subgraph.blocks]


def typed_edges(subgraph: Subgraph, block: Block) -> list[EdgesOfType]:
    """The block's edges for every edge type, even one that has none."""
    device = block.src.device
    number_in_type = torch.empty(len(subgraph.nodes), dtype=torch.int64, device=device)
    for rows in subgraph.rows_of_type.values():
        number_in_type[rows] = torch.arange(len(rows), device=device)

    feature_row = torch.empty_like(block.src)
    sets = _edge_sets(subgraph, block)
    for edge_set, features in block.edge_features.items():
        feature_row[sets == edge_set] = torch.arange(len(features), device=device)

    names = schema_of(subgraph.manifest).edge_types
    types = block.edge_type if len(names) > 1 else torch.zeros_like(block.src)
    groups = types.argsort(stable=True).split(types.bincount(minlength=len(names)).tolist())
    found = []
    for name, kind, edges in zip(names, subgraph.manifest.edge_types, groups, strict=True):
        data = {key: values[edges] for key, values in block.edge_data.items()}
        if kind.edge_set in block.edge_features:
            data["x"] = block.edge_features[kind.edge_set][feature_row[edges]]
        found.append(EdgesOfType(name, number_in_type[block.src[edges]], number_in_type[block.dst[edges]], data))
    return found


def one_block(subgraph: Subgraph) -> Block:
    """Merge all hops into one block. A node's edges come from the first hop that sampled it, so none is repeated."""
    outward = subgraph.blocks[::-1]
    if subgraph.boundary:
        outward.append(subgraph.boundary)
    device = next(iter(subgraph.rows_of_type.values())).device
    empty = torch.empty(0, dtype=torch.int64, device=device)
    counts = [empty.new_zeros(1)]
    src = [empty]
    types = [empty]
    features: dict[int, list[Tensor]] = {}
    data: dict[str, list[Tensor]] = {}

    merged = 0  # this many leading nodes have their edges
    for block in outward:
        first_edge = int(block.indptr[merged])
        counts.append(block.indptr[merged:].diff())
        src.append(block.src[first_edge:])
        types.append(block.edge_type[first_edge:])
        for name, values in block.edge_data.items():
            data.setdefault(name, []).append(values[first_edge:])
        for edge_set, rows in block.edge_features.items():
            first_row = int((_edge_sets(subgraph, block)[:first_edge] == edge_set).sum())
            features.setdefault(edge_set, []).append(rows[first_row:])
        merged = block.num_dst
    counts.append(empty.new_zeros(len(subgraph.nodes) - merged))

    return Block(
        indptr=torch.cat(counts).cumsum(0),
        src=torch.cat(src),
        num_src=len(subgraph.nodes),
        edge_type=torch.cat(types),
        type_share=empty,
        degree=empty,
        edge_features={edge_set: torch.cat(pieces) for edge_set, pieces in features.items()},
        out_degree=outward[-1].out_degree if outward else None,
        edge_data={name: torch.cat(pieces) for name, pieces in data.items()},
    )


def dgl_block(subgraph: Subgraph, block: Block, homogeneous: bool) -> Any:
    """One hop as a DGL block. On a typed graph it is a heterograph block, unless `homogeneous`."""
    dgl = dgl_for(block.src.device)
    if homogeneous or not _is_typed(subgraph):
        graph = _plain_block(dgl, block)
        _add_plain_data(dgl, graph, subgraph, block)
    else:
        edges = typed_edges(subgraph, block)
        src_counts = _type_counts(subgraph, block.num_src)
        dst_counts = _type_counts(subgraph, block.num_dst)
        graph = dgl.create_block({each.name: (each.src, each.dst) for each in edges}, src_counts, dst_counts)
        _add_typed_data(graph, edges)
    return _with_out_degrees(graph, subgraph, block)


def dgl_graph(subgraph: Subgraph, homogeneous: bool) -> Any:
    """All hops as one DGL graph. On a typed graph it is a heterograph, unless `homogeneous`."""
    block = one_block(subgraph)
    dgl = dgl_for(block.src.device)
    if homogeneous or not _is_typed(subgraph):
        graph = dgl.graph((block.src, block.dst), num_nodes=block.num_src)
        _add_plain_data(dgl, graph, subgraph, block)
    else:
        edges = typed_edges(subgraph, block)
        counts = _type_counts(subgraph, block.num_src)
        graph = dgl.heterograph({each.name: (each.src, each.dst) for each in edges}, counts)
        _add_typed_data(graph, edges)
    return _with_out_degrees(graph, subgraph, block)


def mark_batch(graph: Any, subgraph: Subgraph, graph_of_node: Tensor, graphs: int) -> None:
    """Tell DGL where each small graph ends, so that its readouts and `unbatch` work."""
    is_plain = graph.ntypes[0] not in subgraph.rows_of_type
    of_nodes = {graph.ntypes[0]: graph_of_node} if is_plain else subgraph.by_type(graph_of_node)
    graph.set_batch_num_nodes({name: owner.bincount(minlength=graphs) for name, owner in of_nodes.items()})
    edge_counts = {}
    for name in graph.canonical_etypes:
        _, dst = graph.edges(etype=name)
        edge_counts[name] = of_nodes[name[2]][dst].bincount(minlength=graphs)
    graph.set_batch_num_edges(edge_counts)


def pyg_data(subgraph: Subgraph) -> Any:
    """All hops as PyG `Data`, or as `HeteroData` on a typed graph."""
    try:
        from torch_geometric.data import Data, HeteroData
    except ImportError:
        raise InputError("batch.to_pyg() needs PyG. Install it with `pip install torch_geometric`.") from None
    block = one_block(subgraph)
    if not _is_typed(subgraph):
        return Data(
            x=next(iter(subgraph.features.values()), None),
            edge_index=torch.stack([block.src, block.dst]),
            edge_attr=block.edge_features.get(0),
            num_nodes=block.num_src,
            edge_age=block.age,
        )
    data = HeteroData()
    for name, rows in subgraph.rows_of_type.items():
        data[name].num_nodes = len(rows)
        data[name].x = subgraph.features.get(name)
    for edges in typed_edges(subgraph, block):
        data[edges.name].edge_index = torch.stack([edges.src, edges.dst])
        data[edges.name].edge_attr = edges.data.get("x")
        data[edges.name].edge_age = edges.data.get("age")
    return data


def _is_typed(subgraph: Subgraph) -> bool:
    return len(subgraph.rows_of_type) > 1 or len(subgraph.manifest.edge_types) > 1


def _edge_sets(subgraph: Subgraph, block: Block) -> Tensor:
    """The edge set of each of the block's edges."""
    return torch.as_tensor(subgraph.manifest.set_of_type, device=block.src.device)[block.edge_type]


def _type_counts(subgraph: Subgraph, leading: int) -> dict[str, int]:
    """How many of the first `leading` nodes have each type."""
    return {name: int((rows < leading).sum()) for name, rows in subgraph.rows_of_type.items()}


def _add_typed_data(graph: Any, edges: list[EdgesOfType]) -> None:
    for each in edges:
        graph.edges[each.name].data.update(each.data)


def _add_plain_data(dgl: Any, graph: Any, subgraph: Subgraph, block: Block) -> None:
    if len(subgraph.manifest.edge_types) > 1:
        graph.edata[dgl.ETYPE] = block.edge_type
    if len(subgraph.manifest.edge_sets) == 1 and block.edge_features:
        graph.edata["x"] = block.edge_features[0]
    for name, values in block.edge_data.items():
        graph.edata[name] = values


def _plain_block(dgl: Any, block: Block) -> Any:
    """As `dgl.create_block`, without its search for the largest ID, which is slow and makes the host wait for a GPU."""
    # DGL accepts an empty list of edge IDs here, and then crashes in its kernels.
    edge_ids = torch.arange(len(block.src), device=block.src.device)
    sizes = [block.num_src, block.num_dst]
    formats = ["coo", "csr", "csc"]
    edges = dgl.heterograph_index.create_unitgraph_from_csr(2, *sizes, block.indptr, block.src, edge_ids, formats, True)
    metagraph = dgl.graph_index.from_coo(2, [0], [1], True)
    index = dgl.heterograph_index.create_heterograph_from_relations(
        metagraph, [edges], dgl.utils.toindex(sizes, "int64")
    )
    return importlib.import_module("dgl.heterograph").DGLBlock(index, (["_N"], ["_N"]), ["_E"])


def _with_out_degrees(graph: Any, subgraph: Subgraph, block: Block) -> Any:
    """Make `graph.out_degrees()` count the edges that lead out of the batch, as it would on the whole graph."""
    if block.out_degree is None:
        return graph
    names = schema_of(subgraph.manifest).edge_types
    for name in graph.canonical_etypes:
        source_type, edge_type, _ = name
        if name in names and _is_typed(subgraph):
            whole = subgraph.by_type(block.out_degree[:, names.index(name)])[source_type]
        else:
            whole = block.out_degree.sum(1)
        # Kept as node data, so that it follows the graph through slices and `add_self_loop`.
        graph.srcnodes[source_type].data[f"_edges_out_{edge_type}"] = whole - graph.out_degrees(etype=name)
    graph.__class__ = _subclass_with_out_degrees(graph.__class__)
    return graph


@cache
def _subclass_with_out_degrees(base: Any) -> Any:
    """A subclass of a DGL graph class whose `out_degrees` adds the counts that `_with_out_degrees` stored."""

    def out_degrees(graph: Any, u: Any = "__ALL__", etype: Any = None) -> Any:
        source_type, edge_type, _ = graph.to_canonical_etype(etype)
        inside = base.out_degrees(graph, u, etype)
        outside = graph.srcnodes[source_type].data.get(f"_edges_out_{edge_type}")
        if outside is None:
            return inside
        return inside + (outside if isinstance(u, str) else outside[u])

    return type(base.__name__, (base,), {"out_degrees": out_degrees})
