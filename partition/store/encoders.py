"""How a table's column became features, as the manifest stores it. See docs/tables.md."""

from typing import Literal

import pydantic

ColumnKind = Literal["number", "boolean", "category", "tags", "text", "date"]
TagSeparator = Literal["|", ",", ";", "[]", "<>"]  # the last two stand for lists in brackets, and for <a><b>

# A code is stored as digits, the lowest first. Each is exact in any type that features have, down to int8.
CODE_BASE = 128
CODE_WIDTH = 32  # of the vector that a model reads in place of a column's codes
TAIL_START = 8  # in standard deviations


class Profile(pydantic.BaseModel):
    """How a column's cells were distributed, for `partition --like` to compare newer ones with.

    Attributes:
        counts: For each bin, and last for the missing cells. The bins of categories and tags are an encoder's `values`,
            then all its `coded_values`, and then all others. Dates have one bin.
        bounds: Of numbers: where each bin but the first begins.
        mean: Of numbers.
    """

    model_config = pydantic.ConfigDict(frozen=True)

    counts: list[int]
    bounds: list[float] = []
    mean: float = 0


class Encoder(pydantic.BaseModel):
    """The defaults are those of a stored encoder that lacks the field, so they must never change."""

    model_config = pydantic.ConfigDict(frozen=True)

    column: str
    kind: ColumnKind
    # Categories, tags, or the marks of odd numbers and dates, that have a feature each. All others share one.
    values: list[str] = []
    # Further categories or tags, the commonest first. Each has the shared feature, and its position from 1 as a code.
    coded_values: list[str] = []
    code_slots: int = 0  # how many codes a row has room for
    separator: TagSeparator = "|"
    # Rows up to this time have no features, as the encoder was fitted on them. In seconds, if the clock has a unit.
    blank_until: float | None = None

    buckets: int = 0  # the width of text
    text_model: str = ""  # the name or folder of the model that embeds text; empty for hashed words
    text_checksum: str = ""  # of that model's vectors for some fixed sentences

    # Of numbers, booleans and dates. A date's value is its seconds since 1970.
    mean: float = 0
    spread: float = 1
    extremes: tuple[float, float] = (0, 0)  # the least and the greatest value, which stand in for infinities
    compresses_tails: bool = False  # beyond TAIL_START, a standardised value grows by its logarithm
    quantiles: list[tuple[float, float]] = []  # if the tails are heavy: values and their normal scores, in order
    flags_odd: bool = False  # there are features for cells such as `<5` and `unknown`
    flags_missing: bool = False  # the last feature is 1 where the cell is missing
    has_time_of_day: bool = False
    placeholder_days: list[int] = []  # since 1970: dates that are missing in this column, besides the impossible ones
    hides_later_dates: bool = False  # a date after its row's own time is missing
    # A literal encoder takes 9999-12-31 as a date, 55 as 2055, and `<5`, `$-` and infinity as missing.
    is_literal: bool = True

    profile: Profile | None = None  # of the rows that it was fitted on. Text has none.

    @property
    def name(self) -> str:
        """Its name in `Features.columns`."""
        return f"{self.column}:{self.kind}"

    @property
    def width(self) -> int:
        """The values that a row stores: the features, and then the digits of any codes."""
        return self.plain_width + self.code_slots * self.code_digits

    @property
    def code_digits(self) -> int:
        digits = 0
        while CODE_BASE**digits <= len(self.coded_values):
            digits += 1
        return digits

    @property
    def plain_width(self) -> int:
        if self.kind in ("category", "tags"):
            return len(self.values) + 1
        if self.kind == "text":
            return self.buckets
        marks = len(self.values) + 1 if self.flags_odd else 0
        return self.value_width + marks + self.flags_missing

    @property
    def value_width(self) -> int:
        """Of a number, a boolean or a date: the features that come before the flags."""
        if self.kind == "date":
            return 5 + 2 * self.has_time_of_day
        return 2 if self.quantiles else 1

    def works_like(self, other: "Encoder") -> bool:
        """Whether both give the same features for the same cells."""
        names = {"column", "text_model", "profile"}
        return self.model_dump(exclude=names) == other.model_dump(exclude=names)

    def describe(self) -> str:
        """What the column became, in a few words."""
        values = self.values + self.coded_values[:4]
        shown = [repr(value[:20])[1:-1] for value in values[:3]]
        if len(values) > 3:
            shown.append("...")
        listed = f" ({', '.join(shown)})" if shown else ""

        words: str = self.kind
        if self.kind == "number":
            words += f" (mean {self.mean:.6g}, spread {self.spread:.6g})"
        elif self.kind == "text":
            words += f" embedded by {self.text_model}" if self.text_model else " as hashed words"
        elif self.kind in ("category", "tags"):
            words += listed
        if self.has_time_of_day:
            words += " with a time of day"
        if self.quantiles:
            words += ", with its quantile for heavy tails"
        if self.flags_odd:
            words += f", with flags for odd cells{listed}"
        if self.flags_missing:
            words += ", with a flag for missing"
        embedded = f", and embeddings of {len(self.coded_values):,} more values" if self.coded_values else ""
        return f"{words}: {self.plain_width} feature(s){embedded}"
