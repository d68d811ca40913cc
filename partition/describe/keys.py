"""Settles each table's ID and foreign keys. Declared ones come first, and the rest are guessed."""

from collections import Counter, defaultdict

from graphshard.partition.describe.draft import Draft, Drafts, Link, links_to
from graphshard.partition.describe.matching import MOST_LOST_ROWS, Target, guess_link
from graphshard.partition.describe.names import root_of
from graphshard.partition.describe.scan import leading_columns, parts_of, primary_key

_MANY_VALUES = 20
_NEARLY_UNIQUE = 0.9


def choose_keys(drafts: Drafts) -> None:
    """Set each draft's `id` and `all_links`."""
    declares_keys = any(draft.all_links for draft in drafts.values())
    for draft in drafts.values():
        draft.flawed_id = _flawed_id(draft)
    candidates = {name: _id_candidates(draft) for name, draft in drafts.items()}
    targets = [
        Target(drafts[name], column, is_first_choice=column == columns[0])
        for name, columns in candidates.items()
        for column in columns
        if column in drafts[name].sample.columns
    ]
    for draft in drafts.values():
        _check_declared(draft, drafts)
        guesses = [guess_link(draft, column, targets, not declares_keys) for column in _free_columns(draft, drafts)]
        draft.all_links += filter(None, guesses)
    for name, draft in drafts.items():
        _choose_id(draft, candidates[name], [link for _, link in links_to(draft, drafts)])
    _link_to_types_without_tables(drafts, declares_keys)
    for draft in drafts.values():
        _sort_links(draft)


def polymorphic_keys(draft: Draft, drafts: Drafts) -> list[str]:
    """The columns that point at a different table in each row, as Rails' `owner_id` does beside `owner_type`."""
    names = {name.words for name in draft.sample.columns.values()}
    tables = {ending for other in drafts.values() for ending in other.sample.name.endings}
    found = []
    for column, name in draft.sample.columns.items():
        has_type = (*name.subject, "type") in names and root_of(name.subject) not in {"", *tables}
        is_djangos = name.subject == ("object",) and ("content", "type", "id") in names
        if name.is_key and (has_type or is_djangos):
            found.append(column)
    return found


def _is_own_id(column: str, draft: Draft) -> bool:
    """Whether it is like `order_id` in the table `orders`."""
    name = draft.sample.columns[column]
    return name.is_key and root_of(name.subject) in {"", *draft.sample.name.endings}


def _flawed_id(draft: Draft) -> str | None:
    """Keys to such a column are still keys. To drop them would hide a mistake in the export, and lose the edges."""
    own = [column for column, name in draft.sample.columns.items() if _is_own_id(column, draft) and "id" in name.words]
    if not own or primary_key(draft.sample):
        return None
    values = draft.keys[own[0]]
    return own[0] if values.is_usable and _NEARLY_UNIQUE * draft.rows <= values.distinct < draft.rows else None


def _id_candidates(draft: Draft) -> list[str]:
    """The columns that have a value of their own in each row and look like an ID, likeliest first."""
    columns = draft.sample.columns
    declared = filter(None, [primary_key(draft.sample)])
    own = [column for column in columns if _is_own_id(column, draft)]
    own.sort(key=lambda column: columns[column].words[-1] != "id")
    first = leading_columns(draft.sample)[:1]
    others = [column for column, name in columns.items() if name.is_key]
    ordered = dict.fromkeys([*declared, *own, *first, *others])
    ends = _edge_ends(draft)
    unique = [column for column in ordered if column not in ends and draft.keys[column].is_unique]
    return [draft.flawed_id, *unique] if draft.flawed_id else unique


def _edge_ends(draft: Draft) -> list[str]:
    """The columns like `src` and `dst`, if the table has just two."""
    ends = [column for column, name in draft.sample.columns.items() if name.is_edge_end]
    return ends if len(ends) == 2 else []


def _check_declared(draft: Draft, drafts: Drafts) -> None:
    """SQLite enforces a key only if it is asked to, so the rows may not follow it."""
    for link in draft.links:
        values = draft.keys[link.column]
        theirs = drafts[link.target].keys[link.target_column]
        if next(other for other in draft.links if other.column == link.column) is not link:
            link.objection = "the column has another link"
        elif not values.is_usable:
            link.objection = "keys must be integers or text"
        elif not theirs.is_unique:
            link.objection = f"{link.target_column} cannot be that table's ID: it has gaps, repeats or fractions"
        else:
            _, link.lost_rows = values.missing_from(theirs)
            if link.lost_rows > max(MOST_LOST_ROWS * (values.rows - values.gaps), _MANY_VALUES - 1):
                link.objection = "hardly any of its values are in that table"


def _free_columns(draft: Draft, drafts: Drafts) -> list[str]:
    """The columns that may be keys, and have no link yet."""
    taken = {link.column for link in draft.all_links}
    taken |= {part for link in draft.links for part in parts_of(link.column, draft.sample) if not link.guess}
    taken |= set(polymorphic_keys(draft, drafts))
    usable = [column for column, values in draft.keys.items() if values.is_usable]
    return [column for column in usable if column in draft.sample.columns and column not in taken]


def _choose_id(draft: Draft, candidates: list[str], pointers: list[Link]) -> None:
    """A table has one ID. If keys point at several of its columns, those to the others are left out."""
    declared = primary_key(draft.sample)
    wanted = Counter(link.target_column for link in pointers if not link.guess)
    wanted = wanted or Counter(link.target_column for link in pointers)
    if wanted:
        draft.id = next((column for column in candidates[:1] if column in wanted), wanted.most_common(1)[0][0])
    else:
        draft.id = next((column for column in candidates if column == declared or _is_plainly_id(column, draft)), None)
    for link in pointers:
        if link.target_column != draft.id:
            link.objection = f"it points at the column {link.target_column}, and that table's ID is {draft.id}"

    if draft.id and declared and draft.id != declared:
        draft.id_note = f"in place of the primary key, {declared}"
    elif draft.id and draft.id == draft.flawed_id:
        draft.id_note = "guess: keys point at it. It needs mending, as it has gaps or repeats"
    elif draft.id and not declared:
        others = [column for column in candidates if column != draft.id]
        draft.id_note = "guess: it is unique" + (f". So is {' and '.join(others[:3])}" if others else "")


def _is_plainly_id(column: str, draft: Draft) -> bool:
    """For a table that nothing points at. Other columns may be unique today, and repeat tomorrow."""
    if column == draft.flawed_id or any(link.column == column for link in draft.links):
        return False
    is_first = column == leading_columns(draft.sample)[0]
    return _is_own_id(column, draft) or (is_first and draft.sample.columns[column].is_key)


def _link_to_types_without_tables(drafts: Drafts, declares_keys: bool) -> None:
    """Keys may name things that have no table, as ratings name users. Such a type takes its nodes from the keys."""
    by_type: dict[str, list[tuple[Draft, str]]] = defaultdict(list)
    for draft in drafts.values():
        for column in _free_columns(draft, drafts):
            name = draft.sample.columns[column]
            values = draft.keys[column]
            repeats = values.distinct > 1 and 2 * values.distinct <= values.rows - values.gaps
            if column in _edge_ends(draft) and not draft.id and len(draft.links) < 2:
                by_type["node"].append((draft, column))
            elif name.subject and name.words[-1] == "id" and repeats:
                by_type["_".join(name.subject)].append((draft, column))

    for type_name, columns in by_type.items():
        is_needed = any(not draft.id and len(draft.links) < 2 for draft, _ in columns)
        is_shared = sum(draft.keys[column].distinct >= _MANY_VALUES for draft, column in columns) > 1
        if is_needed or (is_shared and not declares_keys):
            target = f"{type_name}_id" if type_name in drafts else type_name
            for draft, column in columns:
                draft.all_links.append(Link(column, target, "", "by its name. No table lists these"))


def _sort_links(draft: Draft) -> None:
    """In the order of their columns, so that it does not matter whether they were declared."""
    positions = {column: index for index, column in enumerate(draft.sample.columns)}
    draft.all_links.sort(key=lambda link: [positions.get(part, -1) for part in parts_of(link.column, draft.sample)])
