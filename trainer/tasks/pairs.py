"""The pairs or nodes that `predict` is asked about, as stored nodes."""

from collections.abc import Callable, Iterator

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from torch import Tensor

from graphshard.errors import InputError
from graphshard.trainer.config.settings import QUERIES_FILE
from graphshard.trainer.inference.layer_wise import Inference
from graphshard.trainer.loaders.assembler import Assembler
from graphshard.trainer.run.store import RunStore
from graphshard.trainer.runtime.ranks import Ranks
from graphshard.trainer.tasks.predictions import UserIds

Answer = Callable[[Tensor, Tensor, np.ndarray], dict[str, pa.Array]]  # from both ends' rows and the edge types


class Queries:
    """Every method is a collective. A query's `type` is in the model's numbering."""

    def __init__(self, exchange: RunStore, origin: str | None, assembler: Assembler, ranks: Ranks) -> None:
        self.table = pq.read_table(pa.BufferReader(exchange.read(QUERIES_FILE))).combine_chunks()
        self.types, self._origin, self._ranks = self.table["type"].to_numpy(), origin, ranks
        self._client, alignment = assembler.features.client, assembler.alignment
        self.end_types = np.array(alignment.stored_node_type)[alignment.model.end_types][self.types]

    def find(self, end: str) -> np.ndarray:
        """Look up the stored node ID for one end of each query."""
        table, types, nodes = self.table, self.end_types[:, int(end == "dst")], np.empty(len(self.table), np.int64)
        for kind in np.unique(types).tolist():
            ids = table[end].combine_chunks().filter(types == kind)
            nodes[types == kind] = UserIds(self._client, kind).find(ids, self._ranks)
        for row in np.flatnonzero(nodes < 0)[:1]:
            name = self._client.manifest.node_types[types[row]].name
            raise InputError(
                f"{self._origin}, row {table['row'][row]}: the graph has no {name} {table[end][row].as_py()!r}. "
                "Drop the row, or predict on a graph that has it (--graph)."
            )
        return nodes

    def as_given(self, rows: np.ndarray) -> pa.Table:
        return self.table.take(rows).drop_columns([n for n in ("type", "row", "ticks") if n in self.table.column_names])

    def answer_pairs(self, inference: Inference, width: int, answer: Answer) -> Iterator[pa.Table]:
        """This rank's share of the pairs, each with the columns of `answer`."""
        ends = np.stack([self.find("src"), self.find("dst")], 1)
        mine = np.array_split(np.arange(len(ends)), self._ranks.size)[self._ranks.rank]
        times = self.table["ticks"].to_numpy()[mine] if "ticks" in self.table.column_names else None
        for span, out in inference.rows_at(ends[mine], times, width):
            table = self.as_given(mine[span])
            for name, column in answer(out[:, 0], out[:, 1], self.types[mine[span]]).items():
                table = table.append_column(name, column)
            yield table
