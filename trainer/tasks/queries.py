"""The pairs or nodes that `predict` is asked about, as stored nodes."""

from collections.abc import Callable, Iterator

import numpy as np
import pyarrow as pa
from torch import Tensor

from graphshard.errors import InputError
from graphshard.trainer.inference.layer_wise import Inference
from graphshard.trainer.loaders.assembler import Assembler
from graphshard.trainer.runtime.ranks import Ranks
from graphshard.trainer.tasks.predictions import UserIds, vectors

Answer = Callable[[Tensor, Tensor, np.ndarray], dict[str, pa.Array]]  # from both ends' rows and the edge types


class Queries:
    """Every method is a collective. A query's `type` is in the model's numbering."""

    def __init__(self, asked: pa.Table | None, origin: str | None, assembler: Assembler, ranks: Ranks) -> None:
        assert asked is not None
        self.table = asked.combine_chunks()
        self._origin, self._ranks = origin, ranks
        self._client, self._alignment = assembler.features.client, assembler.alignment

    @property
    def types(self) -> np.ndarray:
        return self.table["type"].to_numpy()

    def end_types(self, end: str) -> np.ndarray:
        """The stored node type of each query's `src` or `dst`."""
        stored = np.array(self._alignment.stored_node_type)
        return stored[self._alignment.model.end_types[self.types, int(end == "dst")]]

    def find(self, column: str, node_type: int | None = None) -> np.ndarray:
        """Look up the stored node ID in a column of each query: of `node_type`, or else of that end of an edge."""
        table, nodes = self.table, np.empty(len(self.table), np.int64)
        types = self.end_types(column) if node_type is None else np.full(len(table), node_type)
        for kind in np.unique(types).tolist():
            ids = table[column].combine_chunks().filter(types == kind)
            nodes[types == kind] = UserIds(self._client, kind).find(ids, self._ranks)
        for row in np.flatnonzero(nodes < 0)[:1]:
            name = self._client.manifest.node_types[types[row]].name
            raise InputError(
                f"{self._origin}, row {table['row'][row]}: the graph has no {name} {table[column][row].as_py()!r}. "
                "Drop the row, or predict on a graph that has it (--graph)."
            )
        return nodes

    def answered(self, rows: np.ndarray, columns: dict[str, pa.Array]) -> pa.Table:
        """These queries as the user gave them, and `columns`."""
        table = self.table.take(rows).drop_columns(
            [n for n in ("type", "row", "ticks") if n in self.table.column_names]
        )
        for name, column in columns.items():
            table = table.append_column(name, column)
        return table

    def outputs(
        self, inference: Inference, nodes: np.ndarray, width: int, with_hidden: bool = False
    ) -> Iterator[tuple[np.ndarray, Tensor]]:
        """This rank's share of the queries, some at a time, with the outputs for their rows of `nodes`."""
        mine = np.array_split(np.arange(len(nodes)), self._ranks.size)[self._ranks.rank]
        times = self.table["ticks"].to_numpy()[mine] if "ticks" in self.table.column_names else None
        return ((mine[span], out) for span, out in inference.rows_at(nodes[mine], times, width, with_hidden))

    def answer_pairs(self, inference: Inference, width: int, answer: Answer) -> Iterator[pa.Table]:
        """This rank's share of the pairs, each with the columns of `answer`."""
        for rows, out in self.outputs(inference, np.stack([self.find("src"), self.find("dst")], 1), width):
            yield self.answered(rows, answer(out[:, 0], out[:, 1], self.types[rows]))

    def embeddings(self, inference: Inference, width: int) -> Iterator[pa.Table]:
        """This rank's share of the nodes, each with its outputs. Here `type` is a node type, the same for all."""
        nodes = self.find("id", self._alignment.stored_node_type[self.types[0]])[:, None]
        for rows, out in self.outputs(inference, nodes, width):
            yield self.answered(rows, {"embedding": vectors(out[:, 0].cpu().numpy())})
