"""Shares each step's seeds among the ranks.

Seeds sit in pools, each with a shuffled order. A step's shares depend only on how many seeds each pool
has left, so an epoch can go on from those counts alone, and on any cluster shape.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

NO_HOME = -1


class Run(NamedTuple):
    """Positions `start:stop` of a pool's shuffled order."""

    pool: int
    start: int
    stop: int


def share_out(
    sizes: Sequence[int],
    taken: Sequence[int],
    homes: Sequence[int],
    rank_hosts: Sequence[int],
    batch_size: int,
    step_size: int | None = None,
) -> list[list[Run]]:
    """Each rank's runs of seeds for the next step. Seeds go to their pool's host, as far as its batches have room.

    Args:
        sizes: The number of seeds in each pool.
        taken: How many of each pool's seeds this epoch has used.
        homes: The host that has each pool's seeds, or `NO_HOME`.
        rank_hosts: The host of each rank.
        batch_size: The most seeds for one rank.
        step_size: The most seeds for all ranks together.
    """
    left = [size - done for size, done in zip(sizes, taken, strict=True)]
    total = min(sum(left), batch_size * len(rank_hosts), step_size or sum(left))
    room = _apportion(total, [1] * len(rank_hosts))
    # Drawing from every pool in proportion spreads a host's surplus over the epoch.
    stops = [done + count for done, count in zip(taken, _apportion(total, left), strict=True)]
    cursors = list(taken)
    shares: list[list[Run]] = [[] for _ in rank_hosts]

    def fill(ranks: list[int], pools: list[int]) -> None:
        pools = [pool for pool in reversed(pools) if cursors[pool] < stops[pool]]
        for rank in ranks:
            while room[rank] and pools:
                pool = pools[-1]
                count = min(room[rank], stops[pool] - cursors[pool])
                shares[rank].append(Run(pool, cursors[pool], cursors[pool] + count))
                cursors[pool] += count
                room[rank] -= count
                if cursors[pool] == stops[pool]:
                    pools.pop()

    host_of_rank = np.array(rank_hosts)
    home_of_pool = np.array(homes)
    for host in set(homes) - {NO_HOME}:
        fill(np.flatnonzero(host_of_rank == host).tolist(), np.flatnonzero(home_of_pool == host).tolist())
    fill(list(range(len(rank_hosts))), list(range(len(sizes))))
    return shares


def _apportion(total: int, weights: Sequence[int]) -> list[int]:
    """Whole numbers in proportion to `weights` that sum to `total`, by largest remainder."""
    whole = sum(weights)
    counts = [total * weight // whole for weight in weights]
    remainders = [total * weight % whole for weight in weights]
    largest_first = sorted(range(len(weights)), key=lambda index: -remainders[index])
    for index in largest_first[: total - sum(counts)]:
        counts[index] += 1
    return counts
