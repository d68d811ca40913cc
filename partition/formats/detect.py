"""Finds out which format the user gave, and calls its reader."""

import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from graphshard.common.settings import flag, validate
from graphshard.common.yaml_files import read_yaml
from graphshard.errors import InputError
from graphshard.partition.config.options import InputOptions
from graphshard.partition.config.sources import Frame, is_frame, is_url
from graphshard.partition.config.spec import GraphSpec
from graphshard.partition.config.text_options import TextOptions
from graphshard.partition.formats.builder import Builder
from graphshard.partition.formats.description import Description
from graphshard.partition.formats.files import adjacency_npz, jodie, konect, matrix_market, metis_graph
from graphshard.partition.formats.flags import with_flags
from graphshard.partition.formats.libraries import dgl_chunked, dgl_csv, dgl_graph, ogb, pyg_file, pyg_graph, tu
from graphshard.partition.tables.storage.location import reading, refuse_database_url
from graphshard.partition.tables.text import SQLITE_ADVICE, SQLITE_MAGIC, first_line
from graphshard.partition.work import Work

Reader = Callable[[Any, Builder], None]
_BY_SUFFIX: dict[str, Reader] = {
    ".json": dgl_chunked.read,
    ".mtx": matrix_market.read,
    ".npz": adjacency_npz.read,
    ".graph": metis_graph.read,
    ".mgraph": metis_graph.read,
    ".metis": metis_graph.read,
    ".pt": pyg_file.read,
    ".pth": pyg_file.read,
}
_BY_PACKAGE: dict[str, tuple[str, Reader]] = {
    "dgl": ("the DGL graph", dgl_graph.convert),
    "torch_geometric": ("the PyG graph", pyg_graph.convert),
}
_NOT_READ = {".gml": "GML", ".gexf": "GEXF", ".graphml": "GraphML"}
_YAML = (".yaml", ".yml")
_MAIN_FILES = ("graph.yaml", "meta.yaml", "metadata.json")  # each stands for the folder that it is in


def describe(source: Any, given: InputOptions, work: Work) -> Description:
    """The graph's tables, with the flags applied. A format that is no table is converted in `work.scratch`.

    `source` is anything that `partition_graph` takes, or None if `given.edges` is set.
    """
    if (source is None) == (given.edges is None):
        raise InputError("Give either a graph.yaml (or another graph file or folder), or --edges FILE.")
    if source is None:
        source = given.edges
    if isinstance(source, str | os.PathLike) and not is_url(os.fspath(source)):
        with reading(Path(source)):
            return _describe_path(os.fspath(source), given, work)
    if isinstance(source, Mapping):
        return _from_spec(dict(source), "the graph's description", given)
    if isinstance(source, str):
        refuse_database_url(source)
    if isinstance(source, str) and _suffix(Path(source)) in (*_YAML, *_BY_SUFFIX):
        raise InputError(f"Only tables are read from a URL. Copy {source} to this machine, and give its path.")
    if given.edges is not None or isinstance(source, str | Frame) or is_frame(source):
        return _from_spec({"edges": {"edge": {"file": source}}}, "the edges", given)
    origin, convert = _converter_of(source)
    return _converted(convert, source, origin, given, work)


def _describe_path(name: str, given: InputOptions, work: Work) -> Description:
    """`name` is a local file, folder or glob."""
    path = Path(name)
    if given.edges is None:
        path = next((path / main for main in _MAIN_FILES if (path / main).is_file()), path)
    reader = _folder_reader(path) if path.is_dir() else _file_reader(path)
    if reader:
        return _converted(reader, path, str(path), given, work)
    if _suffix(path) in _YAML:
        return _from_spec(read_yaml(path), path, given, base=path.parent)
    header = first_line(path) if path.is_file() else ""
    if konect.HEADER.match(header):
        return _from_spec(konect.spec_of(path), path, given)
    if jodie.HEADER.match(header):
        return _from_spec(jodie.spec_of(path), path, given)
    return _from_spec({"edges": {"edge": {"file": name}}}, path, given)


def _from_spec(content: Any, origin: str | Path, given: InputOptions, base: Path = Path()) -> Description:
    return with_flags(Description(validate(GraphSpec, content, origin), base), given, names_are_taken=False)


def _converted(reader: Reader, source: Any, origin: str, given: InputOptions, work: Work) -> Description:
    if reader is not dgl_csv.read and given.nodes is None:
        for name in [*TextOptions.model_fields, "encode"]:
            if name != "time_unit" and getattr(given, name) is not None:
                raise InputError(f"{flag(name)} is for text tables, and the format of {origin} has none. Drop it.")
    builder = Builder(origin, given, work)
    reader(source, builder)
    return with_flags(builder.finish(), given, names_are_taken=given.nodes is None)


def _suffix(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def _folder_reader(folder: Path) -> Reader | None:
    """None for a folder of tables. PyG keeps a set's own files in raw/, and they say more than its processed/."""
    if tu.files_folder(folder):
        return tu.read
    if ogb.root_of(folder):
        return ogb.read
    if pyg_file.processed_files(folder):
        return pyg_file.read_folder
    return None


def _file_reader(path: Path) -> Reader | None:
    """None for a graph.yaml or a table."""
    if not path.is_file():
        return None
    with open(path, "rb") as file:
        start = file.read(max(len(dgl_graph.MAGIC), len(SQLITE_MAGIC)))
    if start.startswith(dgl_graph.MAGIC):
        return dgl_graph.read
    if start.startswith(SQLITE_MAGIC):
        raise InputError(f"{path} is {SQLITE_ADVICE}.")
    suffix = _suffix(path)
    if suffix in _YAML:
        return dgl_csv.read if "dataset_name" in read_yaml(path) else None
    if suffix in _NOT_READ:
        name = _NOT_READ[suffix]
        raise InputError(
            f"{path} is {name}, which graphshard does not read. Export its nodes and edges as CSV tables: from "
            f"Gephi's data laboratory, or with networkx.read_{name.lower()} and networkx.to_pandas_edgelist."
        )
    if matrix_market.BANNER.match(first_line(path)):
        return matrix_market.read
    return _BY_SUFFIX.get(suffix)


def _converter_of(source: Any) -> tuple[str, Reader]:
    """The words for a library's graph or collection of graphs, and its reader. No library is imported to tell."""
    item = source
    for _ in range(3):  # a collection, then a pair of a graph and its label, then the graph
        for ancestor in type(item).__mro__:
            package = ancestor.__module__.partition(".")[0]
            if package in _BY_PACKAGE:
                return _BY_PACKAGE[package]
        try:
            item = item[0]
        except (TypeError, LookupError):
            break
    raise InputError(
        f"Cannot read a graph from this {type(source).__name__}. Give a path, a table of edges, a dict like "
        "graph.yaml, a DGLGraph, a PyG Data or HeteroData, or a list or data set of such graphs."
    )
