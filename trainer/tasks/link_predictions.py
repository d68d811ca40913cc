"""What `predict` gives for a link model: scores of pairs, each node's best partners, or embeddings."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch

from graphshard.errors import InputError
from graphshard.partition.store.manifest import View
from graphshard.trainer.config.settings import QUERIES_FILE, PredictConfig
from graphshard.trainer.tasks.known_edges import KnownEdges, in_edges
from graphshard.trainer.tasks.predictions import UserIds, vectors
from graphshard.trainer.tasks.ranking import SCORES_AT_ONCE, Embed

if TYPE_CHECKING:
    from graphshard.trainer.tasks.link import LinkTask

_ROWS_AT_ONCE = 1 << 15


def predict_links(task: "LinkTask", request: PredictConfig) -> Iterator[pa.Table]:
    ids = [UserIds(task.runtime, index) for index in range(len(task.runtime.manifest.vertex_types))]
    if request.queries is None:
        return _embeddings(task, ids)
    queries = pq.read_table(pa.BufferReader(task.runtime.supervisor.exchange.read(QUERIES_FILE))).combine_chunks()
    return _top_k(task, ids, queries, request) if request.top_k else _pairs(task, ids, queries, request)


def _embeddings(task: "LinkTask", ids: list[UserIds]) -> Iterator[pa.Table]:
    manifest = task.runtime.manifest
    for out in task.inference.outputs(task.inference.plan(np.concatenate([of_type.nodes() for of_type in ids]))):
        types, rows = manifest.types_of(out.nodes), out.rows[:, : task.decoder.width].cpu().numpy()
        for index in np.unique(types):
            chosen = types == index
            columns = {"id": ids[index].of(out.nodes[chosen]), "embedding": vectors(rows[chosen])}
            if len(ids) > 1:
                columns = {"type": pa.repeat(manifest.node_types[index].name, int(chosen.sum())), **columns}
            yield pa.table(columns)


def _end_types(task: "LinkTask", queries: pa.Table, end: str) -> np.ndarray:
    """The stored node type at one end of each query, whose `type` is in the model's numbering."""
    stored = [task.alignment.stored_node_type[getattr(kind, end)] for kind in task.trained_on.edge_types]
    return np.array(stored)[queries["type"].to_numpy()]


def _find(task: "LinkTask", ids: list[UserIds], queries: pa.Table, end: str, origin: str | None) -> np.ndarray:
    """A collective: the stored ID at one end of each query."""
    manifest = task.runtime.manifest
    types = _end_types(task, queries, end)
    nodes = np.empty(len(queries), np.int64)
    for index in np.unique(types):
        nodes[types == index] = ids[index].find(queries[end].combine_chunks().filter(types == index))
    if nodes.min() < 0:
        row = int(np.argmin(nodes))
        raise InputError(
            f"{origin}, row {queries['row'][row]}: the graph has no {manifest.node_types[types[row]].name} "
            f"{queries[end][row].as_py()!r}. Drop the row, or predict on a graph that has it (--graph)."
        )
    return nodes


def _query_vectors(task: "LinkTask", embed: Embed, src: np.ndarray, types: np.ndarray) -> torch.Tensor:
    return task.decoder.queries(embed(src), torch.tensor(types, device=task.runtime.device))


def _pairs(task: "LinkTask", ids: list[UserIds], queries: pa.Table, request: PredictConfig) -> Iterator[pa.Table]:
    src, dst = (_find(task, ids, queries, end, request.queries) for end in ("src", "dst"))
    ranks, types = task.runtime.ranks, queries["type"].to_numpy()
    mine = np.array_split(np.arange(len(queries)), ranks.size)[ranks.rank]
    with task.embedder(task.inference.plan(np.concatenate([src, dst]))) as embed:
        for start in range(0, len(mine), _ROWS_AT_ONCE):
            rows = mine[start : start + _ROWS_AT_ONCE]
            scores = (_query_vectors(task, embed, src[rows], types[rows]) * embed(dst[rows])).sum(1)
            answered = queries.take(rows).drop_columns(["type", "row"])
            yield answered.append_column("score", pa.array(scores.float().cpu().numpy()))


def _top_k(task: "LinkTask", ids: list[UserIds], queries: pa.Table, request: PredictConfig) -> Iterator[pa.Table]:
    """Each rank ranks its own host's nodes for every query, and the launcher keeps the best of all."""
    placement = task.runtime.placement
    src, types = _find(task, ids, queries, "src", request.queries), queries["type"].to_numpy()
    wanted_type = _end_types(task, queries, "dst")
    own = {i: ids[i].nodes()[placement.local_rank :: placement.trainers_per_host] for i in np.unique(wanted_type)}
    with task.embedder(task.inference.plan(np.concatenate([src, *own.values()]))) as embed:
        for index, candidates in own.items():
            rows = np.flatnonzero(wanted_type == index)
            if len(candidates):
                scores, best = _best(task, embed, src[rows], types[rows], candidates, request)
                query, place = np.nonzero(np.isfinite(scores))
                if len(query):
                    found = queries.take(rows[query]).drop_columns(["type", "row"])
                    found = found.append_column("dst", ids[index].of(best[query, place]))
                    yield found.append_column("score", [scores[query, place]]).append_column("query", [rows[query]])


def _best(
    task: "LinkTask", embed: Embed, src: np.ndarray, types: np.ndarray, candidates: np.ndarray, request: PredictConfig
) -> tuple[np.ndarray, np.ndarray]:
    """The k best scores for each query and their nodes, other than the node itself and its known partners."""
    vectors_of, k = _query_vectors(task, embed, src, types), request.top_k or 0
    model_type = task.alignment.model_edge_type
    stored_types, view = np.flatnonzero(np.isin(model_type, types)), View[request.known.upper()]
    scores, nodes = torch.full((len(src), k), -torch.inf), torch.zeros((len(src), k), dtype=torch.int64)
    for some in np.array_split(candidates, len(candidates) // _ROWS_AT_ONCE + 1):
        partners, kinds, positions = in_edges(task.runtime.client, some, stored_types, view)
        table, known = embed(some), KnownEdges(partners, model_type[kinds], positions)
        step = SCORES_AT_ONCE // len(some) + 1
        for start in range(0, len(src), step):
            span = slice(start, start + step)
            mask = known.mask(src[span], types[span], len(some)) | (src[span, None] == some)
            new = (vectors_of[span] @ table.T).masked_fill_(torch.from_numpy(mask).to(table.device), -torch.inf)
            top = new.topk(min(k, len(some)))
            merged = torch.cat([scores[span], top.values.float().cpu()], 1).topk(k)
            nodes[span] = torch.cat([nodes[span], torch.from_numpy(some)[top.indices.cpu()]], 1).gather(
                1, merged.indices
            )
            scores[span] = merged.values
    return scores.numpy(), nodes.numpy()
