"""OGB's folders: one graph, plain or heterogeneous, or many small ones; as CSV or as .npz."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

from graphshard.errors import InputError
from graphshard.partition.formats.arrays import as_edges, npz_names, npz_rows, read_column, text_rows
from graphshard.partition.formats.builder import Builder
from graphshard.partition.formats.fields import Field, Pieces, edge_type_names, field_of
from graphshard.partition.formats.libraries.ogb_split import OgbSplit
from graphshard.partition.tables.storage.location import reading
from graphshard.partition.tables.text import open_text

Found = dict[str, Field]
_MAIN_FILES = ("num-node-list.csv.gz", "data.npz", "num-node-dict.csv.gz", "num_nodes_dict.npz")
_ENDS = ("node", "node")
# OGB's package, not the folder, records which sets list each undirected edge once. The name of a set's split tells
# them apart, also in a folder that was renamed: products; proteins and ogbg-ppa; molecules; ogbl-ppa; ddi.
_UNDIRECTED_SPLITS = ("sales_ranking", "species", "scaffold", "throughput", "target")
_UNDIRECTED_FOLDERS = ("ogbn_products", "ogbn_proteins", "ogbg_mol", "ogbg_ppa", "ogbl_collab", "collab")


@dataclass(frozen=True)
class _Untyped:
    """The arrays of a set with one node type. With many graphs, each numbers its nodes from 0."""

    node_counts: np.ndarray  # of each graph
    edge_counts: Field
    pairs: Pieces
    node_fields: Found
    edge_fields: Found
    graph_fields: Found
    is_undirected: bool


def root_of(folder: Path) -> Path | None:
    """The set's folder, if `folder` is that or its raw/."""
    root = folder.parent if folder.name == "raw" else folder
    return root if any((root / "raw" / name).exists() for name in _MAIN_FILES) else None


def read(folder: Path, builder: Builder) -> None:
    root = root_of(folder) or folder
    raw = root / "raw"
    split = OgbSplit(root)
    if (raw / "num_nodes_dict.npz").exists():
        _add_typed_npz(raw, split, builder)
    elif (raw / "num-node-dict.csv.gz").exists():
        _add_typed_csv(raw, split, builder)
    else:
        arrays = _untyped_npz(raw) if (raw / "data.npz").exists() else _untyped_csv(raw, split)
        add = _add_one_graph if len(arrays.node_counts) == 1 else _add_small_graphs
        add(arrays, split, builder)
    if split.unread_files:
        builder.remark_unused(f"split/{split.name}", split.unread_files)


def _untyped_csv(raw: Path, split: OgbSplit) -> _Untyped:
    has_undirected_name = raw.resolve().parent.name.startswith(_UNDIRECTED_FOLDERS)
    return _Untyped(
        node_counts=read_column(raw / "num-node-list.csv.gz"),
        edge_counts=partial(text_rows, raw / "num-edge-list.csv.gz", np.int64, 1),
        pairs=text_rows(raw / "edge.csv.gz", np.int64, 2),
        node_fields=_csv_fields(raw, "node"),
        edge_fields=_csv_fields(raw, "edge"),
        graph_fields=_csv_fields(raw, "graph"),
        is_undirected=has_undirected_name or split.name in _UNDIRECTED_SPLITS,
    )


def _untyped_npz(raw: Path) -> _Untyped:
    data = raw / "data.npz"

    def fields(kind: str) -> Found:
        names = [name for name in npz_names(data) if name.startswith(f"{kind}_") and name != "edge_index"]
        found: Found = {name.removeprefix(f"{kind}_"): partial(npz_rows, data, name) for name in names}
        if (raw / f"{kind}-label.npz").exists():
            found["label"] = partial(npz_rows, raw / f"{kind}-label.npz", f"{kind}_label")
        return found

    return _Untyped(
        node_counts=_joined(npz_rows(data, "num_nodes_list")),
        edge_counts=partial(npz_rows, data, "num_edges_list"),
        pairs=npz_rows(data, "edge_index", transposed=True),
        node_fields=fields("node"),
        edge_fields=fields("edge"),
        graph_fields=fields("graph"),
        is_undirected=False,  # this form stores both directions
    )


def _add_one_graph(arrays: _Untyped, split: OgbSplit, builder: Builder) -> None:
    count = int(arrays.node_counts[0])
    builder.add_nodes("node", count, arrays.node_fields | split.masks(count))
    edges = as_edges(arrays.pairs, builder.origin)
    builder.add_edges("edge", _ENDS, edges, arrays.edge_fields, undirected=arrays.is_undirected)
    builder.remark_unused("the graph as a whole", arrays.graph_fields)


def _add_small_graphs(arrays: _Untyped, split: OgbSplit, builder: Builder) -> None:
    node_counts = arrays.node_counts
    edge_counts = _joined(arrays.edge_counts())
    graphs = len(node_counts)
    if len(edge_counts) != graphs or (node_counts < 0).any() or (edge_counts < 0).any():
        raise InputError(f"{builder.origin} must count the nodes and the edges of each graph. Download it again.")
    nodes = int(node_counts.sum())
    builder.work.require_memory(nodes + graphs)
    builder.add_nodes("node", nodes, arrays.node_fields, graph=np.repeat(np.arange(graphs), node_counts))
    pairs = _numbered_throughout(arrays.pairs, node_counts, edge_counts, builder.origin)
    edges = as_edges(pairs, builder.origin)
    builder.add_edges("edge", _ENDS, edges, arrays.edge_fields, undirected=arrays.is_undirected)
    builder.add_graphs(np.arange(graphs), _graph_fields(arrays.graph_fields, split.masks(graphs), builder))


def _numbered_throughout(
    pairs: Pieces, node_counts: np.ndarray, edge_counts: np.ndarray, origin: str
) -> Iterator[np.ndarray]:
    """The edges of small graphs, with the nodes of each graph numbered after those of the one before."""
    first_nodes = np.cumsum(node_counts) - node_counts
    edge_stops = np.cumsum(edge_counts)
    total = int(edge_counts.sum())
    done = 0
    for piece in pairs:
        rows = np.arange(done, done + len(piece))
        done += len(piece)
        if done > total:
            continue  # the error needs the full count
        graph = np.searchsorted(edge_stops, rows, side="right")
        outside = np.flatnonzero(((piece < 0) | (piece >= node_counts[graph, None])).any(axis=1))
        if len(outside):
            raise InputError(
                f"{origin}: edge {rows[outside[0]]} (counted from 0) names a node that graph {graph[outside[0]]} "
                "does not have. Download the set again."
            )
        yield piece + first_nodes[graph, None]
    if done != total:
        raise InputError(f"{origin} has {done:,} edges, and its counts add up to {total:,}. Download it again.")


def _graph_fields(fields: Found, masks: Found, builder: Builder) -> Found:
    """The fields and masks. In a set of many tasks a graph may have a label for none, and it is then in no split."""
    if "label" not in fields:
        return fields | masks
    try:
        labels = builder.mapped("graph label", fields["label"]())
    except InputError as error:
        raise InputError(f"{error} Labels must be numbers: the sentences of ogbg-code2 cannot be learned.") from None
    is_labelled = ~np.isnan(labels).all(axis=1)
    kept = {}
    for name, mask in masks.items():
        is_member = _joined(mask())
        if len(is_member) != len(labels):
            raise InputError(f"{builder.origin} has {len(labels):,} labels for {len(is_member):,} graphs.")
        unlabelled = np.count_nonzero(is_member & ~is_labelled)
        if unlabelled:
            split = name.removesuffix("_mask")
            builder.work.remarks.append(f"Left {unlabelled:,} graphs out of the {split} split, as they have no label.")
        kept[name] = field_of(is_member & is_labelled)
    return {**fields, "label": field_of(labels), **kept}


def _add_typed_csv(raw: Path, split: OgbSplit, builder: Builder) -> None:
    names, *rows = _text_cells(raw / "num-node-dict.csv.gz")
    _require_one_graph(len(rows), raw)
    if len(rows[0]) != len(names) or not all(cell.isdecimal() for cell in rows[0]):
        raise InputError(f"{raw / 'num-node-dict.csv.gz'} must count the nodes of each type. Download it again.")
    for name, count in zip(names, map(int, rows[0]), strict=True):
        fields = _csv_fields(raw / "node-feat" / name, "node") | _csv_fields(raw / "node-label" / name, "node")
        builder.add_nodes(name, count, fields | split.masks(count, name))
    triples = _triples(_text_cells(raw / "triplet-type-list.csv.gz"), raw)
    for name, triple in zip(edge_type_names(triples), triples, strict=True):
        folder = raw / "relations" / "___".join(triple)
        fields = _csv_fields(folder, "edge")
        fields.pop("reltype", None)  # the same for all of a relation's edges
        edges = as_edges(text_rows(folder / "edge.csv.gz", np.int64, 2), folder)
        builder.add_edges(name, (triple[0], triple[2]), edges, fields)


def _add_typed_npz(raw: Path, split: OgbSplit, builder: Builder) -> None:
    for name in npz_names(raw / "num_nodes_dict.npz"):
        counts = _joined(npz_rows(raw / "num_nodes_dict.npz", name))
        _require_one_graph(len(counts), raw)
        count = int(counts[0])
        builder.add_nodes(name, count, _npz_fields(raw, "node", name) | split.masks(count, name))
    edge_file = raw / "edge_index_dict.npz"
    keys = npz_names(edge_file)
    triples = _triples([key.split("___") for key in keys], raw)
    for name, key, triple in zip(edge_type_names(triples), keys, triples, strict=True):
        edges = as_edges(npz_rows(edge_file, key, transposed=True), edge_file)
        builder.add_edges(name, (triple[0], triple[2]), edges, _npz_fields(raw, "edge", key))


def _require_one_graph(graphs: int, raw: Path) -> None:
    if graphs != 1:
        raise InputError(
            f"{raw.parent} holds {graphs:,} heterogeneous graphs, and its folder is read only if it has one. "
            "Load the set with OGB's package, and give it to graphshard.partition_graph."
        )


def _triples(rows: list[list[str]], raw: Path) -> list[tuple[str, str, str]]:
    if any(len(row) != 3 for row in rows):
        raise InputError(f"{raw} must name each edge type by its head, relation and tail. Download the set again.")
    return [(src, relation, dst) for src, relation, dst in rows]


def _joined(pieces: Pieces) -> np.ndarray:
    """A short array of one column, whole."""
    columns = [piece.ravel() for piece in pieces]
    return np.concatenate(columns) if columns else np.zeros(0, np.int64)


def _text_cells(path: Path) -> list[list[str]]:
    with reading(path):
        rows = [line.split(",") for line in open_text(path).first_lines(100_000) if line]
    if not rows:
        raise InputError(f"{path} is empty. Download the set again.")
    return rows


def _csv_fields(folder: Path, kind: str) -> Found:
    """A field for each file such as node-feat.csv.gz or node_year.csv.gz, where `kind` is "node"."""
    fields: Found = {}
    for path in sorted(folder.glob(f"{kind}[-_]*.csv.gz")):
        name = path.name[len(kind) + 1 :].removesuffix(".csv.gz")
        fields[name] = partial(text_rows, path, np.float32 if name == "feat" else np.float64)
    return fields


def _npz_fields(raw: Path, kind: str, key: str) -> Found:
    """A field for each archive such as node_feat.npz that has an array for the type `key`."""
    fields: Found = {}
    for path in sorted(raw.glob(f"{kind}[-_]*.npz")):
        name = path.stem[len(kind) + 1 :].removesuffix("_dict")
        if name not in ("index", "reltype") and key in npz_names(path):
            fields[name] = partial(npz_rows, path, key)
    return fields
