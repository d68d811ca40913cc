"""What `predict` gives for a link model: scores of pairs, each node's best partners, or embeddings."""

from collections.abc import Iterator

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch

from graphshard.errors import InputError
from graphshard.partition.store.manifest import View
from graphshard.trainer.config.settings import QUERIES_FILE, PredictConfig
from graphshard.trainer.inference.layer_wise import Embed, Inference
from graphshard.trainer.loaders.assembler import Assembler
from graphshard.trainer.run.store import RunStore
from graphshard.trainer.runtime.ranks import Ranks
from graphshard.trainer.tasks.decoder import Decoder
from graphshard.trainer.tasks.known_edges import KnownEdges, in_edges
from graphshard.trainer.tasks.predictions import UserIds, vectors
from graphshard.trainer.tasks.ranking import SCORES_AT_ONCE

_ROWS_AT_ONCE = 1 << 15


class LinkPredictor:
    """Makes a link model's predictions. Every method is a collective. A query's `type` is in the model's numbering."""

    def __init__(self, inference: Inference, decoder: Decoder, assembler: Assembler, ranks: Ranks) -> None:
        self._inference, self._decoder, self._ranks = inference, decoder, ranks
        self._client, self._alignment = assembler.features.client, assembler.alignment
        self._manifest = self._client.manifest
        self._ids = [UserIds(self._client, index) for index in range(len(self._manifest.vertex_types))]
        self._end_types = np.array(self._alignment.stored_node_type)[self._alignment.model.end_types]

    def rows(self, request: PredictConfig, exchange: RunStore) -> Iterator[pa.Table]:
        if request.queries is None:
            return self._embeddings()
        queries = pq.read_table(pa.BufferReader(exchange.read(QUERIES_FILE))).combine_chunks()
        return self._top_k(queries, request) if request.top_k else self._pairs(queries, request)

    def _embeddings(self) -> Iterator[pa.Table]:
        for out in self._inference.outputs(self._inference.plan(np.concatenate([ids.nodes() for ids in self._ids]))):
            types, rows = self._manifest.types_of(out.nodes), out.rows[:, : self._decoder.width].cpu().numpy()
            for index in np.unique(types):
                chosen = types == index
                columns = {"id": self._ids[index].of(out.nodes[chosen]), "embedding": vectors(rows[chosen])}
                if len(self._ids) > 1:
                    columns = {"type": pa.repeat(self._manifest.node_types[index].name, int(chosen.sum())), **columns}
                yield pa.table(columns)

    def _find(self, queries: pa.Table, end: str, origin: str | None) -> np.ndarray:
        """Look up the stored node ID for one end of each query."""
        types, nodes = self._end_types[queries["type"].to_numpy(), int(end == "dst")], np.empty(len(queries), np.int64)
        for kind in np.unique(types):
            nodes[types == kind] = self._ids[kind].find(
                queries[end].combine_chunks().filter(types == kind), self._ranks
            )
        for row in np.flatnonzero(nodes < 0)[:1]:
            raise InputError(
                f"{origin}, row {queries['row'][row]}: the graph has no {self._manifest.node_types[types[row]].name} "
                f"{queries[end][row].as_py()!r}. Drop the row, or predict on a graph that has it (--graph)."
            )
        return nodes

    def _query_vectors(self, rows: torch.Tensor, types: np.ndarray) -> torch.Tensor:
        return self._decoder.queries(rows, torch.tensor(types, device=rows.device))

    def _pairs(self, queries: pa.Table, request: PredictConfig) -> Iterator[pa.Table]:
        src, dst = (self._find(queries, end, request.queries) for end in ("src", "dst"))
        mine, types = (
            np.array_split(np.arange(len(src)), self._ranks.size)[self._ranks.rank],
            queries["type"].to_numpy(),
        )
        with self._inference.published(self._inference.plan(np.concatenate([src, dst])), self._decoder.width) as embed:
            for rows in (mine[start : start + _ROWS_AT_ONCE] for start in range(0, len(mine), _ROWS_AT_ONCE)):
                scores = (self._query_vectors(embed(src[rows]), types[rows]) * embed(dst[rows])).sum(1)
                answered = queries.take(rows).drop_columns(["type", "row"])
                yield answered.append_column("score", pa.array(scores.float().cpu().numpy()))

    def _top_k(self, queries: pa.Table, request: PredictConfig) -> Iterator[pa.Table]:
        """Each rank ranks its own host's nodes for every query, and the launcher keeps the best of all."""
        src, types = self._find(queries, "src", request.queries), queries["type"].to_numpy()
        placement, wanted = self._ranks.placement, self._end_types[types, 1]
        own = {i: self._ids[i].nodes()[placement.local_rank :: placement.trainers_per_host] for i in np.unique(wanted)}
        plan = self._inference.plan(np.concatenate([src, *own.values()]))
        with self._inference.published(plan, self._decoder.width) as embed:
            for index in (index for index, candidates in own.items() if len(candidates)):
                rows = np.flatnonzero(wanted == index)
                scores, best = self._best(embed, src[rows], types[rows], own[index], request)
                query, place = np.nonzero(np.isfinite(scores))
                if len(query):
                    found = queries.take(rows[query]).drop_columns(["type", "row"])
                    found = found.append_column("dst", self._ids[index].of(best[query, place]))
                    yield found.append_column("score", [scores[query, place]]).append_column("query", [rows[query]])

    def _best(
        self, embed: Embed, src: np.ndarray, types: np.ndarray, candidates: np.ndarray, request: PredictConfig
    ) -> tuple[np.ndarray, np.ndarray]:
        """The k best scores for each query and their nodes, other than the node itself and its known partners."""
        asked, k, model_type = (
            self._query_vectors(embed(src), types),
            request.top_k or 0,
            self._alignment.model_edge_type,
        )
        stored_types, view = np.flatnonzero(np.isin(model_type, types)), View[request.known.upper()]
        scores, nodes = torch.full((len(src), k), -torch.inf), torch.zeros((len(src), k), dtype=torch.int64)
        for some in np.array_split(candidates, len(candidates) // _ROWS_AT_ONCE + 1):
            partners, kinds, positions = in_edges(self._client, some, stored_types, view)
            table, known = embed(some), KnownEdges(partners, model_type[kinds], positions)
            step = SCORES_AT_ONCE // len(some) + 1
            for span in (slice(start, start + step) for start in range(0, len(src), step)):
                mask = known.mask(src[span], types[span], len(some)) | (src[span, None] == some)
                new = (asked[span] @ table.T).masked_fill_(torch.from_numpy(mask).to(table.device), -torch.inf)
                top = new.topk(min(k, len(some)))
                merged = torch.cat([scores[span], top.values.float().cpu()], 1).topk(k)
                both = torch.cat([nodes[span], torch.from_numpy(some)[top.indices.cpu()]], 1)
                scores[span], nodes[span] = merged.values, both.gather(1, merged.indices)
        return scores.numpy(), nodes.numpy()
