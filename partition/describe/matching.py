"""Finds the table that a column points at, where no key is declared: its name proposes, and its values decide."""

from dataclasses import dataclass
from enum import IntEnum

from graphshard.partition.describe.draft import Draft, Link
from graphshard.partition.describe.key_sets import KeySet
from graphshard.partition.describe.names import Name, abbreviates, endings_of, root_of
from graphshard.partition.describe.scan import leading_columns

MOST_LOST_ROWS = 0.9  # `partition` refuses a key of which more point at nothing
_TELLING_VALUES = 20


class Evidence(IntEnum):
    """How well a column's name fits a table, from worst to best."""

    VALUES_ALONE = 0
    HINT = 1  # dept_no for departments; support_rep_id for employees
    ENDING = 2  # billing_address_id for addresses
    PART = 3  # user_id for auth_user
    EXACT = 4


_LEAST_FOUND = {Evidence.EXACT: 0.5, Evidence.PART: 0.9, Evidence.ENDING: 0.9}  # of a key's distinct values
_NEARLY_ALL = 0.98


@dataclass(frozen=True)
class Target:
    """A column that has a value of its own in each row, and so may be its table's ID."""

    draft: Draft
    column: str
    is_first_choice: bool

    @property
    def values(self) -> KeySet:
        return self.draft.keys[self.column]

    @property
    def name(self) -> Name:
        return self.draft.sample.columns[self.column]

    @property
    def claim(self) -> tuple[bool, bool, bool, int, str]:
        """Of two tables that have the same unique values, the one with the lesser claim points at the other."""
        subject = root_of(self.name.subject)
        table = self.draft.sample.name
        is_named = subject in ("", table.root)
        return is_named, subject in table.endings, self.is_first_choice, self.draft.rows, self.draft.name


@dataclass(frozen=True)
class _Match:
    target: Target
    evidence: Evidence
    closeness: float  # decides between matches with the same evidence
    found: float  # the share of the column's distinct values that the target has
    lost_rows: int

    @property
    def rank(self) -> tuple:
        return self.evidence, self.closeness, self.found, self.target.claim


def guess_link(draft: Draft, column: str, targets: list[Target], by_values: bool) -> Link | None:
    """The likeliest link of `column`. With `by_values`, its name need not fit.

    A column that is named for a table which lacks its values gives a link with an objection.
    """
    values = draft.keys[column]
    own = next((target for target in targets if target.draft is draft and target.column == column), None)
    matches = []
    for target in targets:
        evidence, closeness = _evidence(draft, column, target)
        if target is own or (own and not _may_extend(own, target, evidence)):
            continue
        if evidence == Evidence.VALUES_ALONE and not (by_values and _values_may_tell(draft, column, target.values)):
            continue
        lost_values, lost_rows = values.missing_from(target.values)
        if lost_values == 1 and values.distinct > 3:  # one value, such as 0 or -1, may stand for no key
            lost_values = 0
        found = 1 - lost_values / max(values.distinct, 1)
        matches.append(_Match(target, evidence, closeness, found, lost_rows))

    matches.sort(key=lambda match: match.rank, reverse=True)
    accepted = [match for match in matches if _is_convincing(match, draft.sample.columns[column], values)]
    if accepted:
        return _link(column, accepted[0], accepted[1:])
    if matches and matches[0].evidence == Evidence.EXACT and draft.sample.columns[column].is_key:
        link = _link(column, matches[0], [])
        link.objection = f"that table has only {matches[0].found:.0%} of its values"
        return link
    return None


def _evidence(draft: Draft, column: str, target: Target) -> tuple[Evidence, float]:
    """What the names say, and a number that is higher for a closer fit."""
    name = draft.sample.columns[column]
    table = target.draft.sample.name
    is_own_table = target.draft is draft
    subject = root_of(name.subject)
    if not subject or (name.is_plural and not name.is_key):  # such as `id`; or `orders`, which counts them
        return Evidence.VALUES_ALONE, _coverage(draft.keys[column], target.values)

    with_own_table = root_of(("".join(draft.sample.name.words).removesuffix("s"), *name.subject))
    if not is_own_table:  # there, `order_no` is another name for the row
        has_same_name = name.words == target.name.words
        if table.root in (subject, name.root, with_own_table) or (has_same_name and target.is_first_choice):
            return Evidence.EXACT, 0
        if subject in table.endings or has_same_name:
            return Evidence.PART, 0
    theirs = {table.root, root_of(target.name.subject)}
    shared = endings_of(name.subject[1:]) & (table.endings | theirs)
    if shared:
        return Evidence.ENDING, max(len(each) + (each in theirs) for each in shared)

    if target.is_first_choice:
        if name.names_own_table and is_own_table:
            return Evidence.HINT, 2
        if name.is_key and not is_own_table and abbreviates(subject, table.root):
            return Evidence.HINT, 1 + len(subject) / len(table.root) if table.root.startswith(subject) else 1
        for place, role_table in enumerate(name.role_tables):
            if role_table in table.endings:
                return Evidence.HINT, -place - (role_table != table.root) / 2
    return Evidence.VALUES_ALONE, _coverage(draft.keys[column], target.values)


def _may_extend(own: Target, target: Target, evidence: Evidence) -> bool:
    """Whether a unique column may point at `target`, as the ID of a table that adds columns to another does."""
    if not own.is_first_choice:
        is_same_name = own.name.words == target.name.words
        return evidence > Evidence.VALUES_ALONE and (not is_same_name or target.claim > own.claim)
    is_named_for_own_table = root_of(own.name.subject) in own.draft.sample.name.endings
    return evidence >= (Evidence.EXACT if is_named_for_own_table else Evidence.PART) and target.claim > own.claim


def _values_may_tell(draft: Draft, column: str, target: KeySet) -> bool:
    """Whether chance could hardly put all of a column's values among those of `target`."""
    values = draft.keys[column]
    name = draft.sample.columns[column]
    if values.span is None or target.span is None:
        return values.span == target.span and 3 <= values.distinct <= target.rows + 1
    if not (name.is_key or name.is_edge_end or column in leading_columns(draft.sample)):
        return False
    least, greatest = values.span
    first, last = target.span
    if greatest > last:
        return False
    if name.is_edge_end:
        return True
    # Any small integers are among IDs that count up from 1. They tell only if they take in nearly all of them.
    is_spread_alike = 4 * target.rows < last - first <= 4 * (greatest - least)
    return values.distinct >= _TELLING_VALUES and (is_spread_alike or _coverage(values, target) >= 0.9)


def _is_convincing(match: _Match, name: Name, values: KeySet) -> bool:
    if not values.distinct:
        return name.is_key and match.evidence >= Evidence.ENDING
    if match.lost_rows > MOST_LOST_ROWS * (values.rows - values.gaps):
        return False
    if name.is_key:
        return match.found >= _LEAST_FOUND.get(match.evidence, _NEARLY_ALL)
    is_like_sort_order = values.span and match.evidence in (Evidence.ENDING, Evidence.PART)
    if is_like_sort_order and _coverage(values, match.target.values) < 0.5:
        return False
    return match.found >= _NEARLY_ALL


def _coverage(values: KeySet, target: KeySet) -> float:
    return values.distinct / target.rows


def _link(column: str, match: _Match, others: list[_Match]) -> Link:
    guess = "by its values alone" if match.evidence == Evidence.VALUES_ALONE else "by its name and values"
    names = [other.target.draft.name for other in others if other.evidence >= match.evidence - 1]
    alternatives = [name for name in dict.fromkeys(names) if name != match.target.draft.name]
    if alternatives:
        guess += f". It could also point at {' or '.join(alternatives[:3])}"
    return Link(column, match.target.draft.name, match.target.column, guess, match.lost_rows)
