"""What one date may not show, but its column does: the order of day and month, and the century."""

import numpy as np
import pyarrow.compute as pc

from graphshard.errors import InputError
from graphshard.partition.tables.table import Chunk
from graphshard.partition.values.cells import as_text, describe_value, mask, matches
from graphshard.partition.values.date_forms import FORMS, UNORDERED_DATE, Fields, fields_of, integers, is_short

_ORDER_NAMES = {"dmy": "the day first", "mdy": "the month first"}
_GIVE_ORDER = "Give --date-order {} (`date_order` in graph.yaml), or write the dates like 2024-01-31."


def fields_by_form(chunk: Chunk, name: str) -> tuple[np.ndarray, list[tuple[np.ndarray, Fields]]]:
    """Parse each distinct cell of column `name` once.

    Returns each row's index among the distinct cells; and for each form that occurs, the indices of the cells
    that have it, with their fields `y`, `m` and `d` in place.
    """
    encoded = as_text(chunk, name, chunk.columns[name]).fill_null("").dictionary_encode()
    unread = np.arange(len(encoded.dictionary))
    groups = []
    for form in FORMS:
        fits = matches(encoded.dictionary.take(unread), form)
        if not fits.any():
            continue
        fields = fields_of(encoded.dictionary.take(unread[fits]), form)
        if form == UNORDERED_DATE:
            order = _date_order(chunk, name, fields)
            fields |= dict(zip(order, (fields["a"], fields["b"], fields["c"]), strict=True))
        groups.append((unread[fits], fields))
        unread = unread[~fits]
    return np.asarray(encoded.indices), groups


def order_signs(fields: Fields) -> dict[str, np.ndarray]:
    """Which unordered dates show each thing about the order."""
    first = integers(fields["a"])
    second = integers(fields["b"])
    return {
        "dmy": (first > 12) & (second <= 12),
        "mdy": (second > 12) & (first <= 12),
        "either": first != second,
        "maybe ymd": is_short(fields["c"]) & (mask(pc.equal(fields["mark"], "-")) | (first > 31)),
    }


def _order_examples(chunk: Chunk, name: str) -> dict[str, str]:
    """For each sign of the order that the chunk shows: a place, and the cell there."""
    cells = as_text(chunk, name, chunk.columns[name])
    rows = np.flatnonzero(matches(cells, UNORDERED_DATE))
    examples = {}
    for sign, is_shown in order_signs(fields_of(cells.take(rows), UNORDERED_DATE)).items():
        for row in rows[is_shown][:1]:
            examples[sign] = f"{chunk.place(row)} has {cells[row].as_py()!r}"
    return examples


def _date_order(chunk: Chunk, name: str, fields: Fields) -> str:
    """`dmy`, `mdy` or `ymd`, for the chunk's unordered dates. Raises an InputError if one contradicts it."""
    signs = order_signs(fields)
    given = chunk.table.options.date_order
    if given == "ymd":
        return given
    if given is None and signs["maybe ymd"].any():
        raise InputError(
            f"{_order_examples(chunk, name)['maybe ymd']} in column {name!r}, where the year could be first or last. "
            + _GIVE_ORDER.format("dmy, mdy or ymd")
        )
    if given is None and not signs["either"].any():
        return "dmy"

    order, evidence = (given, "") if given else chunk.table.decided(f"order {name}", lambda: _find_order(chunk, name))
    other = "mdy" if order == "dmy" else "dmy"
    if not signs[other].any():
        return order
    example = _order_examples(chunk, name)[other]
    if given:
        raise InputError(
            f"{example} in column {name!r}, which cannot have {_ORDER_NAMES[order]}. Correct it, or change "
            "--date-order."
        )
    raise InputError(
        f"Column {name!r} has the day first in some rows and the month first in others: {evidence}, and {example}. "
        "Write them alike."
    )


def _find_order(chunk: Chunk, name: str) -> tuple[str, str]:
    """The order that the first telling date of the column shows, and that date."""
    unclear = ""
    for each in chunk.table.chunks([name]):
        examples = _order_examples(each, name)
        unclear = unclear or examples.get("either", "")
        for order, order_name in _ORDER_NAMES.items():
            if order in examples:
                chunk.table.remark(f"Read column {name!r} with {order_name}, since {examples[order]}.")
                return order, examples[order]
    raise InputError(
        f"{unclear} in column {name!r}, where day and month could be swapped. " + _GIVE_ORDER.format("dmy or mdy")
    )


def full_years(chunk: Chunk, name: str, fields: Fields, first_year: int | None) -> np.ndarray:
    """The years of dates in the chunk's column `name`. Two digits count from `first_year`, if that is given.

    Otherwise 00 to 29 are of this century and 50 to 99 of the last, as in both Excel and SQL Server.
    They disagree on 30 to 49, which follow the column's other years.
    """
    years = integers(fields["y"])
    lacks_century = is_short(fields["y"])
    if not lacks_century.any():
        return years
    if first_year is None:
        first_year = 1950
        if (lacks_century & (years >= 30) & (years < 50)).any():
            first_year = chunk.table.decided(f"century {name}", lambda: _find_first_year(chunk, name))
    chunk.table.remark(f"{chunk.table.name}: column {name!r} has years of two digits, such as 99 for 1999.")
    return np.where(lacks_century, first_year + (years - first_year) % 100, years)


def _find_first_year(chunk: Chunk, name: str) -> int:
    """1930 if the years 30 to 49 lead up to the column's 1950s and 60s, and 1950 if they go on from its 2020s."""
    is_seen = np.zeros(100, np.bool_)
    example = ""
    for each in chunk.table.chunks([name]):
        indices, groups = fields_by_form(each, name)
        for cells, fields in groups:
            lacks_century = is_short(fields["y"])
            years = integers(fields["y"])[lacks_century]
            is_seen[years] = True
            for cell in cells[lacks_century][(years >= 30) & (years < 50)][:1]:
                example = example or describe_value(each, name, int(np.argmax(indices == cell)))
    has_recent = is_seen[15:30].any()
    has_old = is_seen[50:70].any()
    if has_recent == has_old:
        raise InputError(f"{example}, which could be in the 1900s or the 2000s. Write the years with four digits.")
    return 1930 if has_old else 1950
