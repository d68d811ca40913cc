"""Turns the drafts into graph.yaml's entries: a node type for each table, or edges for one that only joins two."""

from graphshard.partition.config.spec import NO_COLUMN, NO_TIME, link_name
from graphshard.partition.describe.document import Setting
from graphshard.partition.describe.draft import Draft, Drafts, Link, links_to
from graphshard.partition.describe.keys import polymorphic_keys
from graphshard.partition.describe.names import TimeRole
from graphshard.partition.describe.sample import ROW_NUMBERS
from graphshard.partition.describe.scan import parts_of
from graphshard.partition.describe.times import time_sources

_MOST_SORTED_ROWS = 10_000_000  # one host sorts a file, while all would share its reading
_TIME_REASONS = {
    TimeRole.OWN: "named as the rows' own time",
    TimeRole.CREATED: "named for the rows' creation",
    TimeRole.START: "named for a beginning",
    TimeRole.UNKNOWN: "it holds times",
    TimeRole.LATER: "the rows exist no later than this",
}


def is_connected(draft: Draft) -> bool:
    """Whether it can be a node type: one with no keys needs an ID."""
    return bool(draft.id or draft.links)


def node_entries(drafts: Drafts) -> list[Setting]:
    entries = [_node_entry(draft, drafts) for draft in drafts.values() if not _is_edges(draft, drafts)]
    targets = dict.fromkeys(link.target for draft in drafts.values() for link in draft.links)
    without_table = [name for name in targets if name not in drafts]
    return entries + [Setting(name, {}, "no table: the keys that point here name its nodes") for name in without_table]


def edge_entries(drafts: Drafts) -> list[Setting]:
    return [_edge_entry(draft, drafts) for draft in drafts.values() if _is_edges(draft, drafts)]


def _is_edges(draft: Draft, drafts: Drafts) -> bool:
    """Whether it only joins two tables, or its rows are events between two that have no ID, as ratings are."""
    links = draft.links
    if len(links) != 2 or links_to(draft, drafts):
        return False
    for link in links:  # an edge needs both of its ends
        if link.lost_rows or draft.keys[link.column].gaps or link.column not in draft.sample.columns:
            return False
    if any(link_name(other.name, link.column) == draft.name for other in drafts.values() for link in other.links):
        return False
    has_own_id = draft.id in draft.sample.columns
    return not has_own_id if draft.time else not _features(draft)


def _features(draft: Draft) -> list[str]:
    """The columns that have no role, but for those that say when a row was changed."""
    keys = [*filter(None, [draft.id]), *(link.column for link in draft.links)]
    taken = {part for key in keys for part in parts_of(key, draft.sample)}
    taken |= {time.name for time in draft.times if time is draft.time or time.role == TimeRole.CHANGED}
    return [column for column in draft.sample.columns if column not in taken and column not in ROW_NUMBERS]


def _node_entry(draft: Draft, drafts: Drafts) -> Setting:
    settings = _reading(draft)
    if draft.id:
        parts = parts_of(draft.id, draft.sample)
        settings.append(Setting("id", parts if len(parts) > 1 else draft.id, draft.id_note))
    elif draft.sample.column_named("id"):
        settings.append(Setting("id", NO_COLUMN, f"{draft.sample.column_named('id')} is not unique, or is a key"))
    settings += _time(draft, drafts)
    settings += _columns(draft)
    if draft.all_links:
        settings.append(Setting("links", children=list(map(_link, draft.all_links))))
    remarks = _remarks(draft, drafts)
    sources = [source.name for source in time_sources(draft.name, drafts) if source is not draft]
    if sources:
        remarks.append(f"Its times come through its keys, from {' and '.join(sources)}")
    if not (draft.links or links_to(draft, drafts)):
        remarks.append("No key joins it to another table")
    return Setting(draft.name, note=". ".join(remarks), children=settings)


def _edge_entry(draft: Draft, drafts: Drafts) -> Setting:
    first, second = draft.links
    settings = _reading(draft)
    settings += [Setting("from", first.target, _note_on(first)), Setting("src", first.column)]
    settings += [Setting("to", second.target, _note_on(second)), Setting("dst", second.column)]
    settings += _time(draft, drafts)
    settings += _columns(draft)
    settings.append(Setting("reverse", True))
    return Setting(draft.name, note=". ".join(_remarks(draft, drafts)), children=settings)


def _reading(draft: Draft) -> list[Setting]:
    """Where the table is, and how to read it."""
    source = draft.sample.source
    given = source.options.model_dump(exclude_none=True)
    settings = [Setting(key, value) for key, value in {**source.place(), **given}.items()]
    is_in_order = draft.id in draft.sample.columns and draft.keys[draft.id or ""].is_rising
    if source.is_one_file and not is_in_order and draft.rows <= _MOST_SORTED_ROWS:
        settings.append(Setting("sort", True, "so that the order of the export changes nothing"))
    return settings


def _time(draft: Draft, drafts: Drafts) -> list[Setting]:
    others = [time for time in draft.times if time is not draft.time]
    notes = [f"{time.name} {time.objection}" if time.objection else f"Or {time.name}" for time in others]
    time = draft.time
    if time:
        reason = f"guess: {_TIME_REASONS[time.role]}"
        if time.problem:
            reason += f". It needs mending: {time.problem.rstrip('.')}"
        elif time.known < draft.rows:
            reason += f". It is empty in {draft.rows - time.known:,} rows, which no forecast will see"
        return [Setting("time", time.name, ". ".join([reason, *notes]))]

    graph_has_times = any(other.time for other in drafts.values())
    if draft.times or (graph_has_times and draft.sample.seems_timed):
        return [Setting("time", NO_TIME, "guess: " + (". ".join(notes) or "no column holds dates or Unix times"))]
    return []


def _columns(draft: Draft) -> list[Setting]:
    """`partition` takes columns named `label` and `split` for those of a data set, which a business's are not."""
    settings = []
    for role in ("label", "split"):
        if draft.sample.column_named(role) and not draft.sample.has_splits:
            settings.append(Setting(role, NO_COLUMN, f"guess: the column of this name is not the {role} to train on"))
    return [*settings, Setting("encode", "auto")] if _features(draft) else settings


def _link(link: Link) -> Setting:
    if link.objection:
        return Setting(link.column, link.target, f"left out: {link.objection}", is_comment=True)
    return Setting(link.column, link.target, _note_on(link))


def _note_on(link: Link) -> str:
    notes = [f"guess: {link.guess}"] if link.guess else []
    if link.lost_rows:
        notes.append(f"{link.lost_rows:,} row(s) point at nothing")
    return ". ".join(notes)


def _remarks(draft: Draft, drafts: Drafts) -> list[str]:
    remarks = [f"{draft.rows:,} row(s)"]
    linked = {link.column for link in draft.links}
    polymorphic = [column for column in polymorphic_keys(draft, drafts) if column not in linked]
    if polymorphic:
        remarks.append(f"No link for {', '.join(polymorphic)}, whose table differs from row to row")
    if draft.sample.binary_columns:
        remarks.append(f"Not read, as bytes: {', '.join(draft.sample.binary_columns)}")
    return remarks
