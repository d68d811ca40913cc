"""Where a worker runs, as whoever started it knows that."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import pydantic

from graphshard.partition.store.holders import Holder, Holders
from graphshard.partition.workers.group import Group


class Prepared(pydantic.BaseModel):
    """Every host has its parts whole on its disk. No earlier parts have been touched yet."""

    manifest: str  # the content of manifest.json
    holders: Holders
    mark: str  # starts the name of the file that each worker has put on its disk


@dataclass(frozen=True)
class Site:
    """The default is this machine alone.

    Attributes:
        group: The workers, one on each host.
        hosts: Each one's host. By default they are named by rank.
        stage: A folder on each host for its parts, in place of --out.
        cores: This worker's share of its machine's. By default all.
        commit: `publishing.commit` on the launching machine, for rank 0 to call. By default that is rank 0's machine.
    """

    group: Group = field(default_factory=Group)
    hosts: list[Holder] | None = None
    stage: Path | None = None
    cores: int | None = None
    commit: Callable[[Prepared], int | None] | None = None

    def host(self, rank: int) -> Holder:
        return self.hosts[rank] if self.hosts else Holder(name=f"worker-{rank}")
