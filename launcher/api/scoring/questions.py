"""One call's arguments, and its result."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import pyarrow as pa

from graphshard.launcher.api.query_tables import Ids
from graphshard.trainer.config.settings import Unknown

ORIGIN = "The IDs given"  # in messages


@dataclass(frozen=True)
class Question:
    """The arguments of one call to `Model.predict`, or with `src` and `dst` to `predict_pairs`.

    With `embeds`, they are those of `Model.embed`.

    Example:
        model.answer_all([gs.Question(ids=["u17"]), gs.Question(ids=["u42"], unknown="new")])
    """

    ids: Ids | None = None
    src: Ids | None = None
    dst: Ids | None = None
    time: Any = None
    relation: str | Sequence[str] | None = None
    top_k: int | None = None
    new: Mapping[str, Any] | None = None
    unknown: Unknown = "error"
    embeds: bool = False
    node_type: str | None = None


@dataclass(frozen=True)
class Answer:
    """The result of a `Question`.

    Attributes:
        table: The predictions.
        remarks: What was assumed or left out.
        skipped: The distinct IDs whose rows `unknown="skip"` left out.

    Example:
        print(answer.table.to_pylist(), answer.skipped)
    """

    table: pa.Table
    remarks: list[str] = field(default_factory=list)
    skipped: list[int | str] = field(default_factory=list)
