"""Samples and relabels in torch ops. It draws exactly what the host's kernels do, and must change with them.

The sizes of a sample depend on its values, so the loader's thread waits for its own stream. The step does not.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from graphshard.common.compiled.hashing import SPLITMIX
from graphshard.server.client import GraphClient
from graphshard.server.kernels.sampling import ALL, Query
from graphshard.trainer.config.settings import MAX_DEVICE_FANOUT
from graphshard.trainer.runtime.device import to_device
from graphshard.trainer.sampling.device_edges import load_edges
from graphshard.trainer.sampling.neighbourhood import Excluded, Hop, Neighbourhood
from graphshard.trainer.sampling.sampler import SampleRequest

Edges = list[Tensor]  # each edge's destination, as a position, and then the columns of `Neighbours`
_STEP, _FIRST, _SECOND = np.array(SPLITMIX).astype(np.int64).tolist()  # signed products wrap to the same bits


class DeviceSampler:
    """A `Sampler` whose hops are tensors on the device. Other hosts' nodes are still sampled by their servers."""

    def __init__(self, client: GraphClient, queries: Sequence[Query], device: torch.device) -> None:
        """Copy this host's edges to the device. All queries must have one view, and agree on details."""
        assert all(not query.weighted and max(query.fanout, default=0) <= MAX_DEVICE_FANOUT for query in queries)
        assert len({(query.view, query.details) for query in queries}) == 1
        self._client = client
        self._queries = queries
        self._device = device
        self._edges = load_edges(client, queries[0].view, queries[0].details, device)
        self._has_all_parts = len(client.local.parts) == len(client.manifest.parts)

    def sample(self, request: SampleRequest) -> Neighbourhood:
        nodes = self._move(request.roots.copy())
        hops = []
        for depth, query in enumerate(self._queries):
            edges = self._sample_hop(nodes, request.query_at(depth, query))
            if request.excluded:
                edges = self._without(request.excluded, nodes, edges)
            dst, src, *details = edges
            undrawn = details.pop() if query.undrawn else None
            edge_type, edge_id = details or (src[:0], src[:0])
            indptr = torch.searchsorted(dst, torch.arange(len(nodes) + 1, device=self._device))
            nodes, positions = _relabel(nodes, src)
            shares = _type_shares(dst, edge_type)
            hops.append(Hop(indptr, positions, len(nodes), edge_type, edge_id, shares, undrawn=undrawn))
        return Neighbourhood(nodes.cpu().numpy(), hops)

    def _move(self, values: np.ndarray) -> Tensor:
        return to_device(values, self._device)

    def _sample_hop(self, nodes: Tensor, query: Query) -> Edges:
        """In-edges of `nodes`, sorted by destination: drawn here for this host's nodes, and by servers for others."""
        rows = self._edges.rows_of(nodes)
        if self._has_all_parts:
            return self._sample_rows(rows, query)
        here = (rows >= 0).nonzero()[:, 0]
        away = (rows < 0).nonzero()[:, 0]
        remote = self._client.sample(nodes[away].cpu().numpy(), query)
        local_dst, *local_columns = self._sample_rows(rows[here], query)
        remote_dst = away.repeat_interleave(self._move(remote.counts), output_size=len(remote.src))
        dst, order = torch.cat([here[local_dst], remote_dst]).sort(stable=True)
        columns = zip(local_columns, remote.columns, strict=True)
        return [dst, *(torch.cat([local, self._move(other)])[order] for local, other in columns)]

    def _sample_rows(self, rows: Tensor, query: Query) -> Edges:
        """In-edges of this host's nodes. Each run of edges with one destination and type is drawn from on its own."""
        edges = self._edges
        first_run = edges.row_runs[rows].long()
        dst_of_run, nth_run = _expand(edges.row_runs[rows + 1] - first_run)
        runs = first_run[dst_of_run] + nth_run
        run_type = edges.run_type[runs].long()
        first_edge = edges.run_edges[runs].long()
        choices = edges.run_edges[runs + 1] - first_edge

        fanout_of_type = np.resize(np.array(query.fanout, np.int64), len(self._client.manifest.edge_types))
        fanout = self._move(fanout_of_type)[run_type]
        wanted = torch.where(fanout == ALL, choices, choices.minimum(fanout))
        run, nth_edge = _expand(wanted)
        most = max(query.fanout, default=0)
        if most > 0:
            node_state = mix(query.state, edges.draw_key[rows].long())
            run_state = mix(node_state[dst_of_run], run_type)
            picks = _floyd(run_state, choices - wanted, most)[nth_edge.clamp(max=most - 1), run]
            nth_edge = torch.where((wanted == choices)[run], nth_edge, picks)

        chosen = first_edge[run] + nth_edge
        columns = [dst_of_run[run], edges.src[chosen].long()]
        if query.details:
            columns += [run_type[run], edges.edge_id[chosen].long()]
        if query.undrawn:
            columns.append((choices - wanted)[run].long())
        return columns

    def _without(self, excluded: Excluded, nodes: Tensor, edges: Edges) -> Edges:
        """As `Excluded.remove_from`."""
        dst, src, edge_type = edges[:3]
        relation = self._move(excluded.relation)[edge_type]
        excluded_codes = self._move(excluded.codes)
        dst_ids = nodes[dst]
        codes = mix(mix(mix(relation, 0), src.minimum(dst_ids)), src.maximum(dst_ids))
        nearest = excluded_codes[torch.searchsorted(excluded_codes[:-1], codes)]
        kept = (nearest != codes).nonzero()[:, 0]
        return [column[kept] for column in edges]


def mix(state: Tensor | int, value: Tensor | int) -> Tensor:
    """`hashing.mix` for tensors of int64. At least one argument is a tensor."""

    def shifted(bits: Tensor, by: int) -> Tensor:
        return (bits >> by).bitwise_and_((1 << 64 - by) - 1)

    z = state + (value + 1) * _STEP
    assert isinstance(z, Tensor)
    z = z.bitwise_xor_(shifted(z, 30)).mul_(_FIRST)
    z = z.bitwise_xor_(shifted(z, 27)).mul_(_SECOND)
    return shifted(z.bitwise_xor_(shifted(z, 31)), 1)


def _expand(counts: Tensor) -> tuple[Tensor, Tensor]:
    """For groups of these sizes, laid end to end: each item's group, and its position in that."""
    group = torch.repeat_interleave(counts)
    return group, torch.arange(len(group), device=counts.device) - (counts.cumsum(0) - counts)[group]


def _floyd(draws: Tensor, left_out: Tensor, count: int) -> Tensor:
    """Floyd's algorithm for all runs at once. Row j has each run's pick number j, from `left_out + j + 1` choices."""
    turns = torch.arange(count, device=draws.device)[:, None]
    tops = left_out + turns
    uniform = (mix(draws, turns) >> 10).double() * 2.0**-53
    picks = (uniform * (tops + 1)).long()
    for turn in range(1, count):
        is_taken = (picks[:turn] == picks[turn]).any(0)
        picks[turn] = torch.where(is_taken, tops[turn], picks[turn])
    return picks


def _relabel(known: Tensor, reached: Tensor) -> tuple[Tensor, Tensor]:
    """As the host's `relabel`: the distinct nodes in the order first seen, and the position of each of `reached`."""
    distinct, inverse = torch.cat([known, reached]).unique(return_inverse=True)
    seen_at = torch.arange(len(inverse), device=known.device)
    first_seen_at = torch.full_like(distinct, len(inverse)).scatter_reduce_(0, inverse, seen_at, "amin")
    order = first_seen_at.argsort()
    position = torch.empty_like(order).scatter_(0, order, seen_at[: len(order)])
    return distinct[order], position[inverse[len(known) :]]


def _type_shares(dst: Tensor, edge_type: Tensor) -> Tensor:
    """As the host's `type_shares`."""
    if not len(edge_type):
        return edge_type.double()
    _, run, lengths = (dst << 16 | edge_type).unique_consecutive(return_inverse=True, return_counts=True)
    return lengths.double().reciprocal()[run]
