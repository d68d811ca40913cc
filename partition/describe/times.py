"""Chooses each table's time column, and leaves out the keys and times that would hide rows from the past."""

import numpy as np

from graphshard.partition.describe.draft import Draft, Drafts, Link, TimeColumn, links_to
from graphshard.partition.describe.names import TimeRole
from graphshard.partition.values.date_forms import DAY

_OBJECTIONS = {
    TimeRole.LATER: "comes after the row",
    TimeRole.PLANNED: "lies in the row's future",
    TimeRole.CHANGED: "says when the row was changed",
    TimeRole.BIRTH: "is a date of birth or death",
}
_LATER_KEY_WORDS = {"last", "latest", "current", "accepted", "best", "next", "final", "winning"}
_MOST_GAPS = 0.5  # of a column that is plainly named as the rows' time
_FEW_GAPS = 0.05  # of any other
_MOST_EARLIER = 2 / 3  # of the rows that point at a table
_LEEWAY = 7 * DAY
_MOST_HIDDEN = 0.01  # of a table's rows


def choose_times(drafts: Drafts) -> None:
    """Set each draft's `time`, and the objections to its other columns of times and to some links."""
    for draft in drafts.values():
        is_joined = bool(draft.links or links_to(draft, drafts))
        for time in draft.times:
            time.objection = _objection(time, draft) if is_joined else "is of no use, as no key joins the table"
        _choose(draft)
    for draft in drafts.values():
        while draft.time and draft.time.role != TimeRole.OWN and _follows_its_events(draft, draft.time, drafts):
            _reject(draft, "is later than most rows that point here")
    for draft in drafts.values():
        _fall_back_on_later_time(draft, drafts)
    for draft in drafts.values():
        for link in draft.links:
            _check_direction(draft, link, drafts)
    for draft in drafts.values():
        if not draft.time and links_to(draft, drafts):
            _keep_rows_visible(draft, drafts)


def time_sources(table: str, drafts: Drafts) -> list[Draft]:
    """The table, if it has a time column; and else those with one that its keys lead to first."""
    sources = []
    seen = set()
    waiting = [table]
    while waiting:
        name = waiting.pop(0)
        if name in drafts and name not in seen:
            seen.add(name)
            if drafts[name].time:
                sources.append(drafts[name])
            else:
                waiting += [link.target for link in drafts[name].links]
    return sources


def _objection(time: TimeColumn, draft: Draft) -> str | None:
    if time.role in _OBJECTIONS:
        return _OBJECTIONS[time.role]
    is_plain = time.role <= TimeRole.CREATED
    if time.problem:  # to pass over a table's real time would let the future in
        return None if is_plain else "has cells that are no times"
    if draft.rows - time.known > draft.rows * (_MOST_GAPS if is_plain else _FEW_GAPS):
        return f"is empty in {draft.rows - time.known:,} rows"
    if time.role != TimeRole.OWN and time.earliest == time.latest and draft.rows > 2:
        return "is the same in all rows"
    if time.role == TimeRole.UNKNOWN and not draft.links:
        return "is not named like a row's own time"
    return None


def _choose(draft: Draft) -> None:
    draft.time = next((time for time in draft.times if not time.objection), None)


def _reject(draft: Draft, objection: str) -> None:
    assert draft.time
    draft.time.objection = objection
    _choose(draft)


def _follows_its_events(draft: Draft, time: TimeColumn, drafts: Drafts) -> bool:
    """Whether most rows that point at the table are well before their row's `time`, as after an import."""
    if time.problem or not draft.id:
        return False
    ids = draft.keys[draft.id].first_hashes
    order = np.argsort(ids)
    earlier = 0.0
    total = 0
    for child, link in links_to(draft, drafts):
        if child.time and not child.time.problem and child is not draft:
            keys = child.keys[link.column].first_hashes
            rows = order[np.searchsorted(ids, keys, sorter=order) % len(ids)]
            # A row that is not among the table's first is at least as late as its earliest.
            theirs = np.where(ids[rows] == keys, time.first_times[rows], time.earliest)
            earlier += child.rows * float(np.mean(child.time.first_times < theirs - _LEEWAY))
            total += child.rows
    return earlier > _MOST_EARLIER * total


def _fall_back_on_later_time(draft: Draft, drafts: Drafts) -> None:
    """For a table of events, a time such as `delivered_at` is safer than none, unless it belongs to another event."""
    if draft.time or not draft.links or links_to(draft, drafts):
        return
    if any(source.time and source.time.role == TimeRole.OWN for source in time_sources(draft.name, drafts)):
        return
    for time in draft.times:
        if time.role == TimeRole.LATER and not time.problem and time.known >= (1 - _FEW_GAPS) * draft.rows:
            time.objection = None
    _choose(draft)


def _check_direction(draft: Draft, link: Link, drafts: Drafts) -> None:
    """A row is known only after those that it points at. So a key to a later row would hide it until then."""
    target = drafts.get(link.target)
    if target is None or target.time is None or link.column not in draft.sample.columns:
        return
    points_back = any(other.target == draft.name for other in target.links)
    is_named_so = bool(_LATER_KEY_WORDS.intersection(draft.sample.columns[link.column].words))
    if target is draft or points_back:
        is_later = is_named_so or draft.rows < target.rows
        if is_later and not is_named_so and target.time.role == TimeRole.START:
            _reject(target, f"would hide the rows of {draft.name} until then")
        elif is_later:
            link.objection = "it seems to be filled in afterwards, and would hide the row until then"


def _keep_rows_visible(draft: Draft, drafts: Drafts) -> None:
    """`draft` has no time column, and other tables point at it. It should not take times that hide its rows.

    A row whose keys lead to no time is never seen, and a row is not seen before the time that they do lead to.
    """
    timed = [link for link in draft.links if link.target != draft.name and time_sources(link.target, drafts)]
    least_gaps = min((draft.keys[link.column].gaps for link in timed), default=0)
    events = [child.time.earliest for child, _ in links_to(draft, drafts) if child.time]
    for link in timed:
        has_unknown_rows = max(least_gaps, link.lost_rows) > _MOST_HIDDEN * draft.rows
        for source in time_sources(link.target, drafts):
            assert source.time
            is_start = source.time.role == TimeRole.START
            has_parents = any(other.target != source.name for other in source.links)
            is_dispensable = is_start or (source.time.role != TimeRole.OWN and not has_parents)
            is_late = is_start and source.time.latest > min(events, default=np.inf)
            if is_dispensable and (has_unknown_rows or is_late):
                while source.time:
                    _reject(source, f"would hide rows of {draft.name}, which takes its times from here")
            elif has_unknown_rows and source.rows > draft.rows:
                link.objection = "the rows without it would have no time, and so would never be seen"
