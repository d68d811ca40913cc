"""How a table's column became features, as the manifest stores it. See docs/tables.md."""

from typing import Literal

import pydantic

ColumnKind = Literal["number", "boolean", "category", "tags", "text", "date"]


class Encoder(pydantic.BaseModel):
    model_config = pydantic.ConfigDict(frozen=True)

    column: str
    kind: ColumnKind
    mean: float = 0  # of a number, or of a date's seconds since 1970
    spread: float = 1
    flags_missing: bool = False  # a number, boolean or date has a last feature that is 1 where it is missing
    has_time_of_day: bool = False
    values: list[str] = []  # of a category or tags: those with a slot of their own. All others share the last.
    buckets: int = 0  # of text

    @property
    def name(self) -> str:
        """Its name in `Features.columns`."""
        return f"{self.column}:{self.kind}"

    @property
    def width(self) -> int:
        if self.kind in ("category", "tags"):
            return len(self.values) + 1
        if self.kind == "text":
            return self.buckets
        return (5 + 2 * self.has_time_of_day if self.kind == "date" else 1) + self.flags_missing

    def works_like(self, other: "Encoder") -> bool:
        """Whether both give the same features for the same cells."""
        return self.model_dump(exclude={"column"}) == other.model_dump(exclude={"column"})

    def describe(self) -> str:
        """What the column became, in a few words."""
        shown = ", ".join(repr(value[:20])[1:-1] for value in self.values[:3]) + (
            ", ..." if len(self.values) > 3 else ""
        )
        detail = {
            "number": f" (mean {self.mean:.6g}, spread {self.spread:.6g})",
            "date": " with a time of day" if self.has_time_of_day else "",
            "text": " as hashed words",
        }.get(self.kind, f" ({shown})" if shown else "")
        flag = ", with a flag for missing" if self.flags_missing else ""
        return f"{self.kind}{detail}{flag}: {self.width} feature(s)"
