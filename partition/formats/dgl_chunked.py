"""DGL's chunked graph format: a metadata.json, and lists of edge and feature files."""

import json
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from graphshard.common.yaml_files import MAX_YAML_BYTES
from graphshard.errors import InputError
from graphshard.partition.formats.arrays import as_edges, text_rows
from graphshard.partition.formats.description import Builder, Fields, edge_type_names, in_pieces
from graphshard.partition.tables.matrices import load_matrix
from graphshard.partition.tables.numbers import numbers
from graphshard.partition.tables.table import Table, reading

_MAX_METADATA_BYTES = 64 * MAX_YAML_BYTES


def read(path: Path, builder: Builder) -> None:
    try:
        with reading(path), open(path, "rb") as file:
            meta = json.loads(file.read(_MAX_METADATA_BYTES))
        # DGL's docs and its own tools disagree on which of the two spellings to use.
        counts = meta.get("num_nodes_per_type") or [sum(sizes) for sizes in meta["num_nodes_per_chunk"]]
        nodes = {name: int(count) for name, count in zip(meta["node_type"], counts, strict=True)}
        triples = [(src, relation, dst) for src, relation, dst in (key.split(":") for key in meta["edge_type"])]
        edges = [_Files(path.parent, meta["edges"][key]) for key in meta["edge_type"]]
        node_fields = [_fields(path.parent, meta.get("node_data", {}).get(name, {})) for name in nodes]
        edge_fields = [_fields(path.parent, meta.get("edge_data", {}).get(key, {})) for key in meta["edge_type"]]
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        raise InputError(f"{path} is not the metadata of DGL's chunked format: check {error}.") from None
    for (name, count), fields in zip(nodes.items(), node_fields, strict=True):
        builder.add_nodes(name, count, fields)
    for name, triple, files, fields in zip(edge_type_names(triples), triples, edges, edge_fields, strict=True):
        builder.add_edges(name, (triple[0], triple[2]), as_edges(files.rows(np.int64)), fields)


def _fields(base: Path, listed: dict[str, Any]) -> Fields:
    return {name: partial(_Files(base, entry).rows, np.float64) for name, entry in listed.items()}


class _Files:
    def __init__(self, base: Path, entry: dict[str, Any]) -> None:
        self._paths = [base / name for name in entry["data"]]
        self._format, self._separator = entry["format"]["name"], entry["format"].get("delimiter", " ")
        if self._format not in ("csv", "numpy", "parquet"):
            raise ValueError(f"the format {self._format!r}")

    def rows(self, dtype: type) -> Iterator[np.ndarray]:
        """Edges are read with an integer `dtype`."""
        for path in self._paths:
            if self._format == "csv":
                yield from text_rows(path, dtype, 2 if dtype is np.int64 else None, self._separator)
            elif self._format == "numpy":
                yield from in_pieces(load_matrix(path))
            else:
                table = Table(Path(), str(path), [], [""])
                for chunk in table.chunks(table.files[0].names if table.files else []):
                    columns = (
                        np.asarray(c) if dtype is np.int64 else numbers(chunk, n) for n, c in chunk.columns.items()
                    )
                    yield np.column_stack(list(columns))
