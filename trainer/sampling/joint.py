"""Asks each other host once for a hop of all the steps of a round, and of all this host's trainers."""

from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from graphshard.server.client import GraphClient
from graphshard.server.kernels.sampling import Neighbours, Query
from graphshard.trainer.runtime.host_calls import Arrays
from graphshard.trainer.runtime.rounds import Round


class _Asked(NamedTuple):
    """One step's share of a hop that other hosts must draw."""

    state: int
    nodes: np.ndarray
    before: np.ndarray


def sample_jointly(
    client: GraphClient, in_round: Round, nodes: np.ndarray, query: Query, before: np.ndarray
) -> Neighbours:
    """What `client.sample` gives. The queries of the round's steps must differ only in their states."""

    def ask(remote_nodes: np.ndarray, their_times: np.ndarray) -> Neighbours:
        asked = _Asked(query.state, remote_nodes, their_times)
        return in_round.together(asked, partial(_for_steps, client, in_round, query))

    return client.sample_with(nodes, query, before, ask)


def _for_steps(client: GraphClient, in_round: Round, query: Query, of_steps: list[_Asked]) -> list[Neighbours]:
    """The edges of each step's nodes."""
    states = tuple(sorted(asked.state for asked in of_steps))  # the threads come in any order
    query = replace(query, state=0, states=states)
    sizes = [len(asked.nodes) for asked in of_steps]
    steps = np.array([states.index(asked.state) for asked in of_steps], np.uint8)
    request = [
        np.concatenate([asked.nodes for asked in of_steps]),
        np.concatenate([asked.before for asked in of_steps]),
        np.repeat(steps, sizes),
    ]
    reply, position = in_round.with_host("sample", repr(query), request, partial(_for_trainers, client, query))
    first_nodes, counts, *columns = reply
    pieces = Neighbours(counts, columns).split(first_nodes[position] + np.cumsum([0, *sizes]))
    if position == 0:
        return pieces
    # These are read-only views of another trainer's reply.
    return [Neighbours(piece.counts.copy(), [column.copy() for column in piece.columns]) for piece in pieces]


def _for_trainers(client: GraphClient, query: Query, requests: list[Arrays]) -> Arrays:
    """Where each request's nodes start, and then the counts and columns of all their edges."""
    nodes, before, steps = (np.concatenate(arrays) for arrays in zip(*requests, strict=True))
    edges = client.sample_steps(nodes, query, before, steps)
    first_nodes = np.cumsum([0, *(len(request[0]) for request in requests)])
    return [first_nodes, edges.counts, *edges.columns]
