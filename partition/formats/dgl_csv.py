"""DGL's CSVDataset: a meta.yaml, and a CSV file for each type. Every column but the IDs is a field."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from graphshard.common.yaml_files import read_yaml
from graphshard.errors import InputError
from graphshard.partition.formats.description import Builder, Fields, edge_type_names
from graphshard.partition.tables import ids
from graphshard.partition.tables.numbers import numbers
from graphshard.partition.tables.table import Chunk


def read(path: Path, builder: Builder) -> None:
    meta = read_yaml(path)
    try:
        nodes = [
            (entry.get("ntype", "_V"), _File(builder, path.parent, entry, ["node_id"])) for entry in meta["node_data"]
        ]
        triples = [(s, r, d) for s, r, d in (entry.get("etype", ["_V", "_E", "_V"]) for entry in meta["edge_data"])]
        edges = [_File(builder, path.parent, entry, ["src_id", "dst_id"]) for entry in meta["edge_data"]]
        graphs = _File(builder, path.parent, meta["graph_data"], ["graph_id"]) if meta.get("graph_data") else None
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        raise InputError(f"{path} is not the meta.yaml of DGL's CSVDataset: check {error}.") from None
    graph_ids = [file.column(file.graph) for _, file in nodes if file.graph]
    has_graphs = len(graph_ids) == len(nodes) and len(ids.sorted_distinct(graph_ids)) > 1
    for name, file in nodes:
        own = ids.concatenate([file.ids(chunk, 0, has_graphs) for chunk in file.chunks()])
        builder.add_nodes(name, len(own), file.fields(), ids=own, graph=file.column(file.graph) if has_graphs else None)
    for name, triple, file in zip(edge_type_names(triples), triples, edges, strict=True):
        ends = (
            {"src": file.ids(chunk, 0, has_graphs), "dst": file.ids(chunk, 1, has_graphs)} for chunk in file.chunks()
        )
        as_text = ({end: column.cast(pa.large_string()) for end, column in row.items()} for row in ends)
        builder.add_edges(name, (triple[0], triple[2]), as_text, file.fields())
    if has_graphs and graphs:
        builder.add_graphs(graphs.column(graphs.keys[0]), graphs.fields())


class _File:
    def __init__(self, builder: Builder, base: Path, entry: dict[str, Any], keys: list[str]) -> None:
        self.keys = [entry.get(f"{key}_field", key) for key in keys]
        self._table = builder.add_table(base, entry["file_name"], self.keys)
        graph = entry.get("graph_id_field", "graph_id")
        self.graph = graph if self._table.has(graph) else ""

    def chunks(self) -> Iterator[Chunk]:
        return self._table.chunks([*self.keys, *filter(None, [self.graph])])

    def column(self, name: str) -> pa.Array:
        return ids.concatenate([ids.id_column(chunk, name) for chunk in self.chunks()])

    def ids(self, chunk: Chunk, key: int, has_graphs: bool) -> pa.Array:
        """Each small graph numbers its nodes anew, so there an ID is GRAPH:NODE."""
        own = ids.id_column(chunk, self.keys[key])
        if not (has_graphs and self.graph):
            return own
        colon = pa.scalar(":", pa.large_string())
        return pc.binary_join_element_wise(chunk.columns[self.graph], chunk.columns[self.keys[key]], colon)

    def fields(self) -> Fields:
        names = [
            n for n in self._table.files[0].names if n not in (*self.keys, self.graph) and n and "Unnamed" not in n
        ]
        return {name: partial(self._values, name) for name in names}

    def _values(self, name: str) -> Iterator[np.ndarray]:
        """A vector is a quoted cell with commas, and a mask holds True and False."""
        for chunk in self._table.chunks([name]):
            chunk = replace(chunk, number_reader=None)  # DGL has no decimal commas
            text = pc.utf8_trim(pc.utf8_lower(chunk.columns[name]), "[] ")
            text = pc.replace_substring(pc.replace_substring(text, "true", "1"), "false", "0")
            is_missing = pc.equal(text, "")
            if pc.any(is_missing).as_py() and not pc.any(pc.match_substring(text, ",")).as_py():
                values = numbers(replace(chunk, columns={name: pc.if_else(is_missing, "0", text)}), name)
                yield np.where(np.asarray(is_missing)[:, None], np.nan, values)
            else:
                yield numbers(replace(chunk, columns={name: pc.split_pattern(text, ",")}), name)
