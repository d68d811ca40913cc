"""What `predict` gives for a link model: scores of pairs, each node's best partners, or embeddings."""

from collections.abc import Iterator

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from graphshard.partition.store.manifest import View
from graphshard.trainer.config.alignment import Alignment
from graphshard.trainer.config.settings import PredictConfig
from graphshard.trainer.inference.base import Embed, Inference
from graphshard.trainer.links.decoder import Decoder
from graphshard.trainer.links.known_edges import KnownEdges, in_edges
from graphshard.trainer.links.pair_history import PairScores
from graphshard.trainer.links.ranking import SCORES_AT_ONCE
from graphshard.trainer.objectives.columns import vectors
from graphshard.trainer.runtime.ranks import Ranks
from graphshard.trainer.targets.base import Target
from graphshard.trainer.targets.user_ids import UserIds

_CANDIDATES_AT_ONCE = 1 << 15
Columns = dict[str, pa.Array]


class LinkPredictor:
    """Makes a link model's predictions. Making it is a collective. Edge types are in the model's numbering."""

    def __init__(
        self, target: Target, inference: Inference, decoder: Decoder, alignment: Alignment, ranks: Ranks
    ) -> None:
        self._target = target
        self._client = target.client
        self._inference = inference
        self._decoder = decoder
        self._alignment = alignment
        self._placement = ranks.placement
        self._past = PairScores(decoder.pair_term, target, ranks) if decoder.pair_term else None
        self._ids = [UserIds(self._client, index) for index in range(len(self._client.manifest.vertex_types))]

    def embeddings(self) -> Iterator[pa.Table]:
        """A collective: this rank's share of a table with every node's embedding."""
        manifest = self._client.manifest
        own = np.concatenate([self._own_nodes(node_type) for node_type in range(len(self._ids))])
        for nodes, rows in self._inference.outputs_by_owner(self._target.seeds_at(own), self._decoder.width):
            types = manifest.types_of(nodes)
            host_rows = rows.cpu().numpy()
            for node_type in np.unique(types):
                chosen = types == node_type
                columns = {"id": self._ids[node_type].of(nodes[chosen]), "embedding": vectors(host_rows[chosen])}
                if len(self._ids) > 1:
                    columns = {"type": pa.repeat(manifest.node_types[node_type].name, int(chosen.sum())), **columns}
                yield pa.table(columns)

    def scores(self, rows: Tensor, types: np.ndarray) -> Columns:
        """The `score` of each pair, from what `Inference.outputs` gives for its ends, and its edge type."""
        scores = self._decoder.pair_scores(rows, torch.tensor(types, device=rows.device))[:, 0]
        return {"score": pa.array(scores.float().cpu().numpy())}

    def top_k(self, src: np.ndarray, types: np.ndarray, request: PredictConfig) -> Iterator[tuple[np.ndarray, Columns]]:
        """A collective. Each rank ranks its own nodes for every query, and the launcher keeps the best of all.

        Yields the positions of some queries, with the columns of one partner for each.
        """
        stored_types = np.array(self._alignment.stored_node_type)
        partner_types = stored_types[self._alignment.model.end_types[types, 1]]
        own = {node_type: self._own_nodes(node_type) for node_type in np.unique(partner_types)}
        with self._inference.published(np.concatenate([src, *own.values()]), self._decoder.width) as embed:
            for node_type, candidates in own.items():
                if not len(candidates):
                    continue
                asking = np.flatnonzero(partner_types == node_type)
                scores, partners = self._best(embed, src[asking], types[asking], candidates, request)
                is_found = np.isfinite(scores)
                queries = asking[np.nonzero(is_found)[0]]
                if len(queries):
                    ids = self._ids[node_type].of(partners[is_found])
                    yield queries, {"dst": ids, "score": pa.array(scores[is_found]), "query": pa.array(queries)}

    def _own_nodes(self, node_type: int) -> np.ndarray:
        """This rank's share of its host's nodes of one type."""
        return self._ids[node_type].nodes()[self._placement.local_rank :: self._placement.trainers_per_host]

    def _queries(self, rows: Tensor, types: np.ndarray) -> Tensor:
        return self._decoder.queries(rows, torch.tensor(types, device=rows.device))

    def _best(
        self, embed: Embed, src: np.ndarray, types: np.ndarray, candidates: np.ndarray, request: PredictConfig
    ) -> tuple[np.ndarray, np.ndarray]:
        """The k best scores for each query and their nodes, other than the node itself and its known partners."""
        k = min(request.top_k or 0, len(candidates))
        queries = self._queries(embed(src), types)
        best_scores = torch.full((len(src), k), -torch.inf)
        best_nodes = torch.zeros((len(src), k), dtype=torch.int64)
        for some in np.array_split(candidates, len(candidates) // _CANDIDATES_AT_ONCE + 1):
            table = embed(some)
            known = self._known_partners(some, types, View[request.known.upper()])
            past = self._past.against(some) if self._past else None
            step = SCORES_AT_ONCE // len(some) + 1
            for start in range(0, len(src), step):
                span = slice(start, start + step)
                mask = known.mask(src[span], types[span], len(some)) | (src[span, None] == some)
                scores = (queries[span] @ table.T).masked_fill_(torch.from_numpy(mask).to(table.device), -torch.inf)
                if past:
                    past.add_to(scores, src[span], types[span], mask)
                top = scores.topk(min(k, len(some)))
                both_scores = torch.cat([best_scores[span], top.values.float().cpu()], 1)
                both_nodes = torch.cat([best_nodes[span], torch.from_numpy(some)[top.indices.cpu()]], 1)
                merged = both_scores.topk(k)
                best_scores[span] = merged.values
                best_nodes[span] = both_nodes.gather(1, merged.indices)
        return best_scores.numpy(), best_nodes.numpy()

    def _known_partners(self, candidates: np.ndarray, types: np.ndarray, view: View) -> KnownEdges:
        """The edges of these types that end at one of the candidates."""
        model_type = self._alignment.model_edge_type
        edges = in_edges(self._client, candidates, np.flatnonzero(np.isin(model_type, types)), view)
        return KnownEdges(edges.src, model_type[edges.types], edges.positions)
