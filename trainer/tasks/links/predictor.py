"""What `predict` gives for a link model: scores of pairs, each node's best partners, or embeddings."""

from collections.abc import Iterator

import numpy as np
import pyarrow as pa
import torch

from graphshard.partition.store.manifest import View
from graphshard.trainer.config.settings import PredictConfig
from graphshard.trainer.inference.layer_wise import Embed, Inference
from graphshard.trainer.loaders.assembler import Assembler
from graphshard.trainer.runtime.ranks import Ranks
from graphshard.trainer.tasks.links.decoder import Decoder
from graphshard.trainer.tasks.links.known_edges import KnownEdges, in_edges
from graphshard.trainer.tasks.links.ranking import SCORES_AT_ONCE
from graphshard.trainer.tasks.predictions import UserIds, vectors
from graphshard.trainer.tasks.queries import Queries

_ROWS_AT_ONCE = 1 << 15


class LinkPredictor:
    """Makes a link model's predictions. Every method is a collective. A query's `type` is in the model's numbering."""

    def __init__(self, inference: Inference, decoder: Decoder, assembler: Assembler, ranks: Ranks) -> None:
        self._inference, self._decoder, self._ranks = inference, decoder, ranks
        self._client, self._alignment = assembler.features.client, assembler.alignment
        self._manifest = self._client.manifest
        self._ids = [UserIds(self._client, index) for index in range(len(self._manifest.vertex_types))]
        self._assembler = assembler

    def rows(self, request: PredictConfig, asked: pa.Table | None) -> Iterator[pa.Table]:
        if request.queries is None:
            return self._embeddings()
        queries = Queries(asked, request.queries, self._assembler, self._ranks)
        if request.embeddings:
            return queries.embeddings(self._inference, self._decoder.width)
        if request.top_k:
            return self._top_k(queries, request)
        return queries.answer_pairs(self._inference, self._decoder.width, self._scores)

    def _embeddings(self) -> Iterator[pa.Table]:
        for out in self._inference.outputs(self._inference.plan(np.concatenate([ids.nodes() for ids in self._ids]))):
            types, rows = self._manifest.types_of(out.nodes), out.rows[:, : self._decoder.width].cpu().numpy()
            for index in np.unique(types):
                chosen = types == index
                columns = {"id": self._ids[index].of(out.nodes[chosen]), "embedding": vectors(rows[chosen])}
                if len(self._ids) > 1:
                    columns = {"type": pa.repeat(self._manifest.node_types[index].name, int(chosen.sum())), **columns}
                yield pa.table(columns)

    def _query_vectors(self, rows: torch.Tensor, types: np.ndarray) -> torch.Tensor:
        return self._decoder.queries(rows, torch.tensor(types, device=rows.device))

    def _scores(self, src: torch.Tensor, dst: torch.Tensor, types: np.ndarray) -> dict[str, pa.Array]:
        return {"score": pa.array((self._query_vectors(src, types) * dst).sum(1).float().cpu().numpy())}

    def _top_k(self, queries: Queries, request: PredictConfig) -> Iterator[pa.Table]:
        """Each rank ranks its own host's nodes for every query, and the launcher keeps the best of all."""
        src, types = queries.find("src"), queries.types
        placement, wanted = self._ranks.placement, queries.end_types("dst")
        own = {i: self._ids[i].nodes()[placement.local_rank :: placement.trainers_per_host] for i in np.unique(wanted)}
        plan = self._inference.plan(np.concatenate([src, *own.values()]))
        with self._inference.published(plan, self._decoder.width) as embed:
            for index in (index for index, candidates in own.items() if len(candidates)):
                rows = np.flatnonzero(wanted == index)
                scores, best = self._best(embed, src[rows], types[rows], own[index], request)
                query, place = np.nonzero(np.isfinite(scores))
                if len(query):
                    found = {"dst": self._ids[index].of(best[query, place]), "score": pa.array(scores[query, place])}
                    yield queries.answered(rows[query], {**found, "query": pa.array(rows[query])})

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
