"""OGB's node-property folders: CSV or .npz, plain or heterogeneous."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np

from graphshard.errors import InputError
from graphshard.partition.formats.arrays import as_edges, npz_names, npz_rows, read_column, text_rows
from graphshard.partition.formats.description import Builder, Pieces, edge_type_names
from graphshard.partition.tables.table import reading
from graphshard.partition.tables.text import TextFile

Found = dict[str, Callable[[], Pieces]]
# Whether a set lists each undirected edge once is recorded in OGB's package, not in the folder.
_UNDIRECTED = ("ogbn_products", "ogbn_proteins")


def read(root: Path, builder: Builder) -> None:
    raw = root / "raw"
    if (raw / "num_nodes_dict.npz").exists():
        _typed_npz(raw, builder)
    elif (raw / "num-node-dict.csv.gz").exists():
        _typed_csv(raw, builder)
    elif (raw / "data.npz").exists():
        data = raw / "data.npz"
        found = {name: partial(npz_rows, data, name) for name in npz_names(data)}
        nodes, edges = ({k[5:]: v for k, v in found.items() if k.startswith(kind)} for kind in ("node_", "edge_"))
        edges.pop("index", None)
        if (raw / "node-label.npz").exists():
            nodes["label"] = partial(npz_rows, raw / "node-label.npz", "node_label")
        counts = np.concatenate(list(npz_rows(data, "num_nodes_list")))
        _plain(root, builder, counts, nodes, npz_rows(data, "edge_index", transposed=True), edges)  # type: ignore[arg-type]
    else:
        pairs = text_rows(raw / "edge.csv.gz", np.int64, 2)
        counts = read_column(raw / "num-node-list.csv.gz")
        _plain(root, builder, counts, _csv_fields(raw, "node"), pairs, _csv_fields(raw, "edge"))


def _plain(root: Path, builder: Builder, counts: np.ndarray, nodes: Found, pairs: Pieces, edges: Found) -> None:
    count = _one_graph(root, counts)
    builder.add_nodes("node", count, {**nodes, **_masks(root, "", count)})
    is_undirected = root.resolve().name in _UNDIRECTED
    builder.add_edges("edge", ("node", "node"), as_edges(iter(pairs)), edges, undirected=is_undirected)


def _typed_csv(raw: Path, builder: Builder) -> None:
    names, *counts = _cells(raw / "num-node-dict.csv.gz")
    for index, name in enumerate(names):
        count = _one_graph(raw.parent, np.array([row[index] for row in counts], np.int64))
        fields = {**_csv_fields(raw / "node-feat" / name, "node"), **_csv_fields(raw / "node-label" / name, "node")}
        builder.add_nodes(name, count, {**fields, **_masks(raw.parent, name, count)})
    triples = [(src, relation, dst) for src, relation, dst in _cells(raw / "triplet-type-list.csv.gz")]
    for name, triple in zip(edge_type_names(triples), triples, strict=True):
        folder = raw / "relations" / "___".join(triple)
        fields = _csv_fields(folder, "edge")
        fields.pop("reltype", None)  # the same for all of a relation's edges
        builder.add_edges(
            name, (triple[0], triple[2]), as_edges(text_rows(folder / "edge.csv.gz", np.int64, 2)), fields
        )


def _typed_npz(raw: Path, builder: Builder) -> None:
    def fields(kind: str, key: str) -> Found:
        files = {path.stem[5:]: path for path in sorted(raw.glob(f"{kind}[-_]*.npz")) if key in npz_names(path)}
        wanted = {name: path for name, path in files.items() if name not in ("index_dict", "reltype")}
        return {name.removesuffix("_dict"): partial(npz_rows, path, key) for name, path in wanted.items()}

    for name in npz_names(raw / "num_nodes_dict.npz"):
        count = _one_graph(raw.parent, np.concatenate(list(npz_rows(raw / "num_nodes_dict.npz", name))))
        builder.add_nodes(name, count, {**fields("node", name), **_masks(raw.parent, name, count)})
    keys = npz_names(raw / "edge_index_dict.npz")
    triples = [(src, relation, dst) for src, relation, dst in (key.split("___") for key in keys)]
    for name, key, triple in zip(edge_type_names(triples), keys, triples, strict=True):
        pairs = npz_rows(raw / "edge_index_dict.npz", key, transposed=True)
        builder.add_edges(name, (triple[0], triple[2]), as_edges(pairs), fields("edge", key))


def _one_graph(root: Path, counts: np.ndarray) -> int:
    if counts.size != 1:
        raise InputError(f"{root} holds {counts.size:,} graphs. Of OGB's sets, only the ogbn ones can be read.")
    return int(counts.item())


def _cells(path: Path) -> list[list[str]]:
    with reading(path):
        return [line.split(",") for line in TextFile(path).first_lines(100_000) if line]


def _csv_fields(folder: Path, kind: str) -> Found:
    paths = {path.name[5:].removesuffix(".csv.gz"): path for path in sorted(folder.glob(f"{kind}[-_]*.csv.gz"))}
    return {
        name: partial(text_rows, path, np.float64 if name == "label" else np.float32) for name, path in paths.items()
    }


def _masks(root: Path, node_type: str, count: int) -> Found:
    schemes = sorted(path for path in root.glob("split/*") if path.is_dir())
    if len(schemes) > 1:
        raise InputError(f"{root / 'split'} has {len(schemes)} splits. Move all but the one you want elsewhere.")

    def mask(path: Path) -> Pieces:
        rows, flags = read_column(path), np.zeros(count, np.bool_)
        if len(rows) and not 0 <= rows.min() <= rows.max() < count:
            raise InputError(f"{path} names a node outside 0..{count - 1}. Download the set again.")
        flags[rows] = True
        return [flags]

    paths = {name: scheme / node_type / f"{name}.csv.gz" for scheme in schemes for name in ("train", "valid", "test")}
    return {f"{name}_mask": partial(mask, path) for name, path in paths.items() if path.exists()}
