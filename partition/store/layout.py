"""What each position of a stored feature row holds: a magnitude, or a digit of a category's code."""

from dataclasses import dataclass

from graphshard.partition.store.encoders import CODE_WIDTH, Encoder
from graphshard.partition.store.manifest import Features


@dataclass(frozen=True)
class CodedColumn:
    """Where a row has the codes of one column: `slots` codes of `digits` digits each. Code 0 stands for none."""

    span: slice
    slots: int
    digits: int
    largest_code: int


@dataclass(frozen=True)
class Layout:
    """The positions in the stored rows of one table.

    Attributes:
        width: Of a stored row.
        coded: The columns that have codes, in order.
        numbers: The positions of `features` columns, numbers and booleans, without their flags.
        flags: The positions of the categories and tags that have a feature each.
    """

    width: int
    coded: list[CodedColumn]
    numbers: list[int]
    flags: list[int]

    @property
    def plain_spans(self) -> list[slice]:
        """The runs of positions before, between and after the codes."""
        starts = [0, *(column.span.stop for column in self.coded)]
        stops = [*(column.span.start for column in self.coded), self.width]
        return [slice(start, stop) for start, stop in zip(starts, stops, strict=True)]

    @property
    def plain(self) -> list[int]:
        """The positions that hold magnitudes: all but the codes."""
        return [position for span in self.plain_spans for position in range(span.start, span.stop)]

    @property
    def input_width(self) -> int:
        """Of a row as a model reads it: the magnitudes, and then a vector for each column that has codes."""
        return sum(span.stop - span.start for span in self.plain_spans) + CODE_WIDTH * len(self.coded)


def layout_of(features: Features) -> Layout:
    start = features.width - sum(encoder.width for encoder in features.encoders)
    coded = []
    numbers = list(range(start))
    flags: list[int] = []
    for encoder in features.encoders:
        if encoder.kind in ("number", "boolean"):
            numbers += range(start, start + encoder.value_width)
        if encoder.kind in ("category", "tags"):
            flags += range(start, start + encoder.plain_width)
        if encoder.coded_values:
            coded.append(_coded_column(encoder, start))
        start += encoder.width
    return Layout(features.width, coded, numbers, flags)


def _coded_column(encoder: Encoder, start: int) -> CodedColumn:
    span = slice(start + encoder.plain_width, start + encoder.width)
    return CodedColumn(span, encoder.code_slots, encoder.code_digits, len(encoder.coded_values))
