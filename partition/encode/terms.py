"""Categories and tags: each of the commonest gets a feature, and each other one that repeats gets a code."""

from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from graphshard.partition.encode.rows import Piece
from graphshard.partition.encode.statistics import CommonValues
from graphshard.partition.store.encoders import Encoder, Profile
from graphshard.partition.store.id_index import ZERO_FRACTION
from graphshard.partition.tables.numbers import is_list
from graphshard.partition.tables.table import Chunk
from graphshard.partition.values.cells import MAYBE_NULL_WORDS, NULL_WORDS, TEXT, as_text, filled, is_among, mask
from graphshard.partition.values.lists import split_lists

MOST_VALUES = {"category": 32, "tags": 64}  # that have a feature each
MAX_VALUE_LENGTH = 100  # keeps the manifest small
_MOST_CODES_IN_A_ROW = 32
_LEARNABLE_COUNT = 4


@dataclass(frozen=True)
class Terms:
    """The values in a chunk: for each occurrence, its row and its index in `values`."""

    rows: np.ndarray
    codes: np.ndarray
    values: pa.Array

    def select(self, is_kept: np.ndarray) -> "Terms":
        """The occurrences that a mask keeps."""
        return Terms(self.rows[is_kept], self.codes[is_kept], self.values)

    def add_to(self, common: CommonValues) -> None:
        common.add(self.values, np.bincount(self.codes, minlength=len(self.values)))

    def are_among(self, words: tuple[str, ...]) -> np.ndarray:
        """Which occurrences are one of these lower-case words."""
        return mask(is_among(self.values, words))[self.codes]

    def slots(self, kept: list[str]) -> np.ndarray:
        """Each occurrence's position in `kept`, or `len(kept)` if it is not there."""
        slots = pc.index_in(self.values, value_set=pa.array(kept, TEXT)).fill_null(len(kept))
        return np.asarray(slots)[self.codes]


def terms_of(cells: pa.Array, rows: np.ndarray) -> Terms:
    """The text `cells`, which are in these `rows`. Those that differ in case, Unicode form or a final `.0` are one."""
    spellings = cells.fill_null("").dictionary_encode()
    values = pc.utf8_lower(pc.utf8_normalize(filled(spellings.dictionary, NULL_WORDS), "NFD"))
    values = pc.replace_substring_regex(values, ZERO_FRACTION, r"\1")
    distinct = pc.utf8_slice_codeunits(values, 0, MAX_VALUE_LENGTH).dictionary_encode()
    codes = np.asarray(distinct.indices.fill_null(-1))[np.asarray(spellings.indices)]
    return Terms(rows, codes, distinct.dictionary).select(codes >= 0)


def read_terms(chunk: Chunk, encoder: Encoder) -> Terms:
    """The categories or tags in the encoder's column, with those that may stand for a missing value."""
    name = encoder.column
    column = chunk.columns[name]
    rows = np.arange(len(chunk))
    if encoder.kind == "tags":
        if not is_list(column):
            column = split_lists(as_text(chunk, name, column, NULL_WORDS), encoder.separator)
        rows = np.repeat(rows, np.asarray(pc.list_value_length(column).fill_null(0)))
        column = column.flatten()
    return terms_of(column if column.type == TEXT else as_text(chunk, name, column, NULL_WORDS), rows)


def _without_missing(terms: Terms, encoder: Encoder) -> Terms:
    """Words such as `NA` are missing, unless the encoder has a feature for them."""
    return terms.select(~terms.are_among(tuple(word for word in MAYBE_NULL_WORDS if word not in encoder.values)))


def term_slots(chunk: Chunk, encoder: Encoder) -> tuple[np.ndarray, np.ndarray]:
    """The column's occurrences: their rows, in order, and their positions in `values` followed by `coded_values`."""
    terms = _without_missing(read_terms(chunk, encoder), encoder)
    return terms.rows, terms.slots(encoder.values + encoder.coded_values)


@dataclass(eq=False)
class TermFit:
    """Counts the values of a column's fitted rows. It starts from a draft with the kind and the separator."""

    draft: Encoder
    common: CommonValues = field(default_factory=CommonValues)
    null_words: set[str] = field(default_factory=set)  # those of MAYBE_NULL_WORDS that occur
    has_empty_rows: bool = False
    has_null_word_among_tags: bool = False
    rows_without_values: int = 0  # of the fitted ones. Words such as `NA` are no values here.
    most_in_a_fitted_row: int = 0
    most_in_a_row: int = 0

    def add(self, piece: Piece) -> None:
        terms = read_terms(piece.chunk, self.draft)
        self.most_in_a_row = _most_per_row(terms.rows, self.most_in_a_row)
        terms = terms.select(piece.fitted[terms.rows])
        self.most_in_a_fitted_row = _most_per_row(terms.rows, self.most_in_a_fitted_row)
        is_null_word = terms.are_among(MAYBE_NULL_WORDS)
        terms.select(~is_null_word).add_to(self.common)

        per_row = np.bincount(terms.rows, minlength=len(piece.chunk))
        self.has_empty_rows |= bool((per_row[piece.fitted] == 0).any())
        values_per_row = np.bincount(terms.rows[~is_null_word], minlength=len(piece.chunk))
        self.rows_without_values += int(np.count_nonzero(values_per_row[piece.fitted] == 0))
        self.has_null_word_among_tags |= bool((per_row[terms.rows[is_null_word]] > 1).any())
        self.null_words.update(terms.values.take(np.unique(terms.codes[is_null_word])).to_pylist())

    def merge(self, other: "TermFit") -> None:
        self.common.merge(other.common)
        self.null_words |= other.null_words
        self.has_empty_rows |= other.has_empty_rows
        self.rows_without_values += other.rows_without_values
        self.has_null_word_among_tags |= other.has_null_word_among_tags
        self.most_in_a_fitted_row = max(self.most_in_a_fitted_row, other.most_in_a_fitted_row)
        self.most_in_a_row = max(self.most_in_a_row, other.most_in_a_row)

    @property
    def is_constant(self) -> bool:
        has_gaps = self.has_empty_rows or self.null_words
        return not has_gaps and list(self._commonest().values()) == [self.common.total]

    @property
    def coverage(self) -> float:
        """The share of occurrences whose value repeats and has a feature of its own."""
        return sum(count for count in self._commonest().values() if count > 1) / max(self.common.total, 1)

    @property
    def learnable_share(self) -> float:
        """As `coverage`, with the values that have a code and occur often enough to show what they mean."""
        coded = sum(count for count in self._coded().values() if count >= _LEARNABLE_COUNT)
        return self.coverage + coded / max(self.common.total, 1)

    def _commonest(self) -> dict[str, int]:
        return self.common.commonest(MOST_VALUES[self.draft.kind])

    def _coded(self) -> dict[str, int]:
        commonest = self._commonest()
        return {value: count for value, count in self.common.repeated().items() if value not in commonest}

    def encoder(self) -> Encoder:
        values = set(self._commonest())
        # Where `NA` is the only kind of gap, a row of zeros tells it from all else. Otherwise it needs a feature.
        if self.has_empty_rows + len(self.null_words) > 1 or self.has_null_word_among_tags:
            values |= self.null_words
        coded = list(self._coded())
        slots = min(self.most_in_a_fitted_row, len(coded), _MOST_CODES_IN_A_ROW)
        fitted = {"values": sorted(values), "coded_values": coded, "code_slots": slots}
        return self.draft.model_copy(update={**fitted, "profile": self._profile(sorted(values))})

    def _profile(self, values: list[str]) -> Profile:
        commonest = self._commonest()
        counts = [*(commonest.get(value, 0) for value in values), sum(self._coded().values())]
        return Profile(counts=[*counts, self.common.total - sum(counts), self.rows_without_values])

    def remarks(self, origin: str) -> list[str]:
        remarks = _remarks_on_slots(origin, self.encoder(), self.most_in_a_row)
        rare = self.common.total - sum(self._commonest().values()) - sum(self._coded().values())
        if rare:
            remarks.append(
                f"{origin}: {rare:,} of {self.common.total:,} values in column {self.draft.column!r} are rare, and "
                "share one feature."
            )
        return remarks


@dataclass(eq=False)
class TermCheck:
    """Counts the values that an earlier graph's encoder has neither a feature nor a code for."""

    earlier: Encoder
    occurrences: int = 0
    unseen: int = 0
    most_in_a_row: int = 0

    def add(self, piece: Piece) -> None:
        rows, slots = term_slots(piece.chunk, self.earlier)
        self.occurrences += len(rows)
        self.unseen += int(np.count_nonzero(slots == len(self.earlier.values) + len(self.earlier.coded_values)))
        self.most_in_a_row = _most_per_row(rows, self.most_in_a_row)

    def merge(self, other: "TermCheck") -> None:
        self.occurrences += other.occurrences
        self.unseen += other.unseen
        self.most_in_a_row = max(self.most_in_a_row, other.most_in_a_row)

    def encoder(self) -> Encoder:
        return self.earlier

    def remarks(self, origin: str) -> list[str]:
        remarks = _remarks_on_slots(origin, self.earlier, self.most_in_a_row)
        if self.unseen:
            remarks.append(
                f"{origin}: {self.unseen:,} of {self.occurrences:,} values in column {self.earlier.column!r} are "
                "new or rare, and share one feature."
            )
        return remarks


def _most_per_row(rows: np.ndarray, so_far: int) -> int:
    return int(np.bincount(rows).max(initial=so_far))


def _remarks_on_slots(origin: str, encoder: Encoder, most_in_a_row: int) -> list[str]:
    if min(most_in_a_row, len(encoder.coded_values)) <= encoder.code_slots:
        return []
    return [
        f"{origin}: column {encoder.column!r} has up to {most_in_a_row:,} tags in a row. Of those without a feature "
        f"of their own, a row keeps the {encoder.code_slots} commonest."
    ]
