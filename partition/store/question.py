"""The question that `graphshard labels` asked, as its file and a run store it. See docs/labels.md."""

from typing import Literal

import pydantic

MAX_LABELS = 50_000_000  # that `train --labels` takes, since every trainer holds them all
QUESTION_KEY = b"graphshard.question"  # in the metadata of a Parquet file of labels


class Step(pydantic.BaseModel):
    """One move on the way from a row to the node that it counts for."""

    model_config = pydantic.ConfigDict(frozen=True)

    edge_set: str  # an edge table, or the edges of a foreign key
    is_forward: bool  # it arrives at the edges' destination, which for a key is the row that the key names


class Question(pydantic.BaseModel):
    """For each node of `target`: the SQL aggregate `label` over its rows of `source`, for the time `within`."""

    model_config = pydantic.ConfigDict(frozen=True)

    target: str
    source: str
    source_is_edges: bool  # then the first step goes from an edge to one of its ends
    route: list[Step]
    label: str
    kind: Literal["class", "multilabel", "regression"]
    within: str
    active: str | None = None  # it is asked only of nodes that had a row of `source` in this long before

    def describe(self) -> str:
        """The question in words."""
        text = f"`{self.label}` over {self.source} in the next {self.within}, for each row of {self.target}"
        return f"{text} that had any in the last {self.active}" if self.active else text
