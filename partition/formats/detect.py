"""Finds out which format the user gave, and applies the input flags on top of what it says."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from graphshard.common.settings import flag, validate
from graphshard.common.yaml_files import read_yaml
from graphshard.errors import InputError
from graphshard.partition.config.options import InputOptions
from graphshard.partition.config.spec import GraphSpec
from graphshard.partition.config.text_options import TextOptions
from graphshard.partition.formats import (
    adjacency_npz,
    dgl_chunked,
    dgl_csv,
    dgl_graph,
    konect,
    matrix_market,
    metis_graph,
    ogb,
    tu,
)
from graphshard.partition.formats.description import Builder, Description
from graphshard.partition.tables.matrices import is_matrix_file
from graphshard.partition.tables.table import reading
from graphshard.partition.tables.text import first_line
from graphshard.partition.work import Work

Reader = Callable[[Path, Builder], None]
_BY_SUFFIX: dict[str, Reader] = {
    ".json": dgl_chunked.read,
    ".mtx": matrix_market.read,
    ".npz": adjacency_npz.read,
    **dict.fromkeys((".graph", ".mgraph", ".metis"), metis_graph.read),
}
_NOT_READ = {".gml": "GML", ".gexf": "GEXF", ".graphml": "GraphML"}


def describe(source: Any, given: InputOptions, work: Work) -> Description:
    if (source is None) == (given.edges is None):
        raise InputError("Give either a graph.yaml (or another graph file or folder), or --edges FILE.")
    path = Path(given.edges) if given.edges else source
    if not isinstance(path, Path):
        dgl_graph.convert(source, builder := Builder("the DGL graph", given, work))
        return _with_flags(builder.finish(), given, has_fields=True)
    with reading(path):
        for name in ("graph.yaml", "meta.yaml", "metadata.json") if source else ():
            path = path / name if (path / name).is_file() else path
        if reader := _reader_of(path):
            if reader is not dgl_csv.read and not given.nodes:
                for name in given.model_fields_set & {*TextOptions.model_fields, "encode"}:
                    raise InputError(f"{flag(name)} is for text tables, and the format of {path} has none. Drop it.")
            reader(path, builder := Builder(path, given, work))
            return _with_flags(builder.finish(), given, has_fields=not given.nodes)
        if _suffix(path) in (".yaml", ".yml"):
            content, base = read_yaml(path), path.parent
        elif path.is_file() and konect.HEADER.match(first_line(path)):
            content, base = konect.spec_of(path), Path()
        else:
            content, base = {"edges": {"edge": {"file": given.edges or str(path)}}}, Path()
    return _with_flags(Description(validate(GraphSpec, content, path), base), given, has_fields=False)


def _suffix(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def _reader_of(path: Path) -> Reader | None:
    if path.is_dir():
        return ogb.read if (path / "raw").is_dir() else tu.read if any(path.glob(tu.PATTERN)) else None
    if not path.is_file():
        return None
    with open(path, "rb") as file:
        if file.read(len(dgl_graph.MAGIC)) == dgl_graph.MAGIC:
            return dgl_graph.read
    if _suffix(path) in (".yaml", ".yml"):
        return dgl_csv.read if "dataset_name" in read_yaml(path) else None
    if name := _NOT_READ.get(_suffix(path)):
        raise InputError(
            f"{path} is {name}, which graphshard does not read. Export its nodes and edges as CSV tables: from "
            f"Gephi's data laboratory, or with networkx.read_{name.lower()} and networkx.to_pandas_edgelist."
        )
    return matrix_market.read if matrix_market.BANNER.match(first_line(path)) else _BY_SUFFIX.get(_suffix(path))


def _with_flags(description: Description, given: InputOptions, has_fields: bool) -> Description:
    """With `has_fields`, the reader has already taken the names in --features and --labels."""
    content = description.spec.model_dump(by_alias=True)
    content["nodes"] = {name: spec.model_dump() for name, spec in description.spec.node_types().items()}

    def located(value: str) -> str:
        return value if description.base == Path() else str(Path(value).absolute())

    changes: dict[str, Any] = {"file": located(given.nodes)} if given.nodes else {}
    for key, value in (("features", given.features), ("label", given.labels)):
        if value and is_matrix_file(value):
            changes[key] = located(value)
        elif value and not has_fields:
            changes[key] = value.split(",") if key == "features" else value
    if changes and len(content["nodes"]) > 1:
        raise InputError("The graph has several node types, so --nodes, --features and --labels belong in graph.yaml.")
    for entry in content["nodes"].values():
        entry |= changes
    tables = [*content["nodes"].values(), *content["edges"].values()]
    for entry in [*tables, content["graphs"] or {}] if given.label_kind else ():
        entry["label_kind"] = given.label_kind
    for entry in filter(None, [*tables, content["graphs"]]):
        entry |= given.model_dump(include=set(TextOptions.model_fields), exclude_none=True)
    for entry in content["edges"].values():
        entry |= given.model_dump(include={"undirected", "reverse"}, exclude_unset=True)
    for entry in tables if given.encode else ():
        entry["encode"] = entry["encode"] or (given.encode if entry["file"] else None)
    with_relations = [entry for entry in content["edges"].values() if entry["relation"]]
    for name, other in given.reverse_of.items():
        if name in content["edges"] and not content["edges"][name]["relation"]:
            content["edges"][name]["reverse_of"] = other
        elif with_relations:
            with_relations[0]["reverse_of"] = {**(with_relations[0]["reverse_of"] or {}), name: other}
        else:
            raise InputError(f"--reverse-of names {name!r}, but the edge types are {', '.join(content['edges'])}.")
    return replace(description, spec=validate(GraphSpec, content, "the input flags"))
