"""Reads dates as people write them, exactly, as seconds and nanoseconds since 1970 UTC."""

from contextlib import suppress
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from graphshard.errors import InputError
from graphshard.partition.tables.table import Chunk, Table
from graphshard.partition.values.cells import TEXT, as_text, mask

DAY = 86_400
_NANOS = 10**9
_PER_SECOND = {"s": 1, "ms": 10**3, "us": 10**6, "ns": _NANOS}
_MONTHS = ("jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec")
_MONTH = (
    r"(?P<m>jan(?:uary)?|feb(?:ruary)?|mar(?:ch)?|apr(?:il)?|may|june?|july?|aug(?:ust)?|sep(?:t|tember)?"
    r"|oct(?:ober)?|nov(?:ember)?|dec(?:ember)?)\.?"
)
_DAY_OF_MONTH, _YEAR = r"(?P<d>\d\d?)(?:st|nd|rd|th|\.)?", r"(?P<y>\d{4}|\d\d)"
_WEEKDAY = r"(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*\.?,? +)?"
_TIME = (
    r"(?:(?:t|_|,? +(?:at )?)(?P<hour>\d\d?):(?P<minute>\d\d)(?::(?P<second>\d\d)(?:[.,](?P<fraction>\d{1,9}))?)?"
    r"[ \x{a0}\x{202f}]?(?:(?P<half>[ap])\.?m\.?)?"
    r" ?(?:z|utc|gmt)?(?:(?P<sign>[-+])(?P<zone_hour>\d\d?):?(?P<zone_minute>\d\d)?)?)?"
)
_UNORDERED = r"(?P<a>\d\d?)(?P<mark>[-/.]) ?(?P<b>\d\d?)[-/.] ?(?P<c>\d{4}|\d\d)"
_FORMS = [
    rf"(?i)^{_WEEKDAY}{day}{_TIME}$"
    for day in (
        r"(?P<y>\d{4})[-/.年] ?(?P<m>\d\d?)[-/.月] ?(?P<d>\d\d?)[.日]?",
        _UNORDERED,
        rf"{_DAY_OF_MONTH}[-/ ]?(?:of )?{_MONTH},?[-/ ]?{_YEAR}",
        rf"{_MONTH}[-/ ]{_DAY_OF_MONTH}(?:, ?|[-/ ]){_YEAR}",
        rf"(?P<y>\d{{4}})[-/ ]{_MONTH}[-/ ]{_DAY_OF_MONTH}",
    )
]
COMPACT_DATE = (
    r"(?i)^(?P<y>(?:19|20)\d\d)(?P<m>0[1-9]|1[0-2])(?P<d>[0-3]\d)"
    r"(?:t(?P<hour>\d\d)(?P<minute>\d\d)(?P<second>\d\d)z?)?$"
)
_ISO = r"^\d{4}-\d\d-\d\d([T ]\d\d:\d\d(:\d\d(\.\d{1,6})?)?)?$"
ANY_DATE = "|".join(_FORMS)  # without 20240131, which is also a number
_ORDER_NAMES = {"dmy": "the day first", "mdy": "the month first", "ymd": "the year first"}


@dataclass(frozen=True)
class Dates:
    """A stray is a filled cell that is no date. Seconds and nanoseconds are 0 wherever there is none."""

    seconds: np.ndarray
    nanos: np.ndarray
    is_date: np.ndarray
    is_stray: np.ndarray


def is_temporal(column: pa.Array) -> bool:
    return bool(pa.types.is_timestamp(column.type) or pa.types.is_date(column.type))


def read_dates(chunk: Chunk, name: str) -> Dates:
    """A date with no zone is taken as UTC. Raises an InputError if the column's days and months could be swapped."""
    column = chunk.columns[name]
    if is_temporal(column):
        return _of_timestamps(column.cast(pa.timestamp("ms")) if pa.types.is_date(column.type) else column)
    cells = as_text(chunk, name, column)
    if pc.all(pc.match_substring_regex(cells, _ISO)).as_py():
        with suppress(pa.ArrowInvalid):  # such as 30 February, whose row is found below
            return _of_timestamps(cells.cast(pa.timestamp("us")))
    encoded = cells.fill_null("").dictionary_encode()
    spellings = encoded.dictionary
    seconds, nanos, is_date = (np.zeros(len(spellings), kind) for kind in (np.int64, np.int64, np.bool_))
    for form in (*_FORMS, COMPACT_DATE):
        if (fits := mask(pc.match_substring_regex(spellings, form))).any():
            fields = _fields(spellings.filter(fits), form)
            if "a" in fields:
                order = chunk.table.decided(f"the order in {name}", lambda: _decide_order(chunk.table, name))
                fields |= dict(zip(order, (fields["a"], fields["b"], fields["c"]), strict=True))
            if pc.min(pc.binary_length(fields["y"])).as_py() <= 2:
                chunk.table.remark(f"{chunk.table.name}: read the two-digit years in column {name!r} as 1969 to 2068.")
            seconds[fits], nanos[fits], is_date[fits] = _of_fields(fields)
    at = np.asarray(encoded.indices)
    is_date = is_date[at]
    return Dates(seconds[at] * is_date, nanos[at] * is_date, is_date, mask(cells.is_valid()) & ~is_date)


def _of_timestamps(column: pa.Array) -> Dates:
    per_second = _PER_SECOND[column.type.unit]
    seconds, rest = np.divmod(np.asarray(column.cast(pa.int64()).fill_null(0)), per_second)
    return Dates(seconds, rest * (_NANOS // per_second), mask(column.is_valid()), np.zeros(len(column), np.bool_))


def _fields(cells: pa.Array, form: str) -> dict[str, pa.Array]:
    found = pc.extract_regex(pc.ascii_lower(cells), form)
    return {field.name: found.field(field.name).cast(TEXT) for field in found.type}


def _integers(digits: pa.Array) -> np.ndarray:
    return np.asarray(pc.ascii_lpad(digits, 1, "0").cast(pa.int64()))


def _of_fields(fields: dict[str, pa.Array]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Seconds, nanoseconds, and whether the calendar and the clock have such a moment."""
    blank = pa.repeat(pa.scalar("", TEXT), len(fields["y"]))
    year, day, hour, minute, second, zone_hour, zone_minute = (
        _integers(fields.get(key, blank)) for key in ("y", "d", "hour", "minute", "second", "zone_hour", "zone_minute")
    )
    named = pc.index_in(pc.utf8_slice_codeunits(fields["m"], 0, 3), pa.array(_MONTHS, TEXT))
    month = _integers(fields["m"]) if named.null_count else np.asarray(named) + 1
    is_short = np.asarray(pc.binary_length(fields["y"])) <= 2
    year = year + is_short * np.where(year < 69, 2000, 1900)  # as POSIX does
    first, following = (
        ((year - 1970) * 12 + month - 1 + ahead).astype("M8[M]").astype("M8[D]").astype(np.int64) for ahead in (0, 1)
    )
    is_am, is_pm = (mask(pc.equal(fields.get("half", blank), half)) for half in "ap")
    is_real = (month >= 1) & (month <= 12) & (day >= 1) & (day <= following - first) & (minute < 60) & (second <= 60)
    is_real &= (hour <= np.where(is_am | is_pm, 12, 23)) & (zone_hour <= 14) & (zone_minute < 60)
    hour = np.where(is_am | is_pm, hour % 12 + 12 * is_pm, hour)
    offset = (zone_hour * 60 + zone_minute) * np.where(mask(pc.equal(fields.get("sign", blank), "-")), -1, 1)
    seconds = (first + day - 1) * DAY + (hour * 60 + minute - offset) * 60 + second
    return seconds, _integers(pc.ascii_rpad(fields.get("fraction", blank), 9, "0")), is_real


def _decide_order(table: Table, name: str) -> str:
    """Whether 01/02/2024 has the day or the month first: from `date_order`, or else from all rows of the column."""
    examples: dict[str, str] = {}
    for chunk in table.chunks([name]):
        cells = as_text(chunk, name, chunk.columns[name])
        rows = np.flatnonzero(mask(pc.match_substring_regex(cells, _FORMS[1])))
        fields = _fields(cells.take(rows), _FORMS[1])
        first, second = _integers(fields["a"]), _integers(fields["b"])
        is_short = np.asarray(pc.binary_length(fields["c"])) == 2
        signs = {
            "dmy": (first > 12) & (second <= 12),
            "mdy": (second > 12) & (first <= 12),
            "either": first != second,
            "maybe ymd": is_short & (mask(pc.equal(fields["mark"], "-")) | (first > 31)),
        }
        for sign, shown in signs.items():
            for row in rows[shown][:1]:
                examples.setdefault(sign, f"{chunk.place(row)} has {cells[row].as_py()!r}")

    order = table.options.date_order
    shown_orders = [each for each in ("dmy", "mdy") if each in examples]
    way_out = "Give --date-order dmy or mdy (`date_order` in graph.yaml), or write the dates like 2024-01-31."
    if order is None and "maybe ymd" in examples:
        raise InputError(
            f"{examples['maybe ymd']} in column {name!r}, where the year could be first or last. "
            + way_out.replace("dmy or mdy", "dmy, mdy or ymd")
        )
    if order is None and len(shown_orders) == 2:
        raise InputError(
            f"Column {name!r} has the day first in some rows and the month first in others: {examples['dmy']}, and "
            f"{examples['mdy']}. Write them alike."
        )
    if order is None and not shown_orders and "either" in examples:
        raise InputError(f"{examples['either']} in column {name!r}, where day and month could be swapped. {way_out}")
    if order in ("dmy", "mdy") and (others := [each for each in shown_orders if each != order]):
        raise InputError(
            f"{examples[others[0]]} in column {name!r}, which cannot have {_ORDER_NAMES[order]}. Correct it, or "
            "change --date-order."
        )
    if order is None and shown_orders:
        table.remark(f"Read column {name!r} with {_ORDER_NAMES[shown_orders[0]]}, since {examples[shown_orders[0]]}.")
    return order or next(iter(shown_orders), "dmy")
