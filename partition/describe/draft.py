"""One table on its way into graph.yaml: what all of its rows show, and what has been decided for it."""

from dataclasses import dataclass, field

import numpy as np

from graphshard.partition.describe.key_sets import KeySet
from graphshard.partition.describe.names import TimeRole
from graphshard.partition.describe.sample import Sample


@dataclass
class TimeColumn:
    """A column of dates or Unix times. Its times are in seconds, and are read only if it may be the rows' own."""

    name: str
    role: TimeRole
    known: int = 0
    earliest: float = np.inf
    latest: float = -np.inf
    first_times: np.ndarray = field(default_factory=lambda: np.zeros(0))  # of the first rows, with NaN for a gap
    problem: str | None = None  # the error that reading it gives
    objection: str | None = None  # why it is not the table's time


@dataclass
class Link:
    """A foreign key. The names of a composite key's columns are joined by `|`."""

    column: str
    target: str  # a table, or a node type that has none
    target_column: str
    guess: str | None = None  # the evidence, unless the key is declared
    lost_rows: int = 0  # whose key points at nothing
    objection: str | None = None  # why it is left out


@dataclass(eq=False)
class Draft:
    sample: Sample
    rows: int
    keys: dict[str, KeySet]  # the columns that may be keys
    times: list[TimeColumn]  # likeliest first
    all_links: list[Link] = field(default_factory=list)
    id: str | None = None
    id_note: str = ""
    flawed_id: str | None = None  # a column that is named as the ID, and has a few gaps or repeats
    time: TimeColumn | None = None

    @property
    def name(self) -> str:
        return self.sample.source.name

    @property
    def links(self) -> list[Link]:
        return [link for link in self.all_links if not link.objection]


Drafts = dict[str, Draft]  # by name


def links_to(target: Draft, drafts: Drafts) -> list[tuple[Draft, Link]]:
    """The keys that point at `target`, its own too, each with its table."""
    return [(draft, link) for draft in drafts.values() for link in draft.links if link.target == target.name]
