"""Reads each table once in full, but only the columns that may be its keys or its time."""

from collections import defaultdict
from itertools import chain
from pathlib import Path

import numpy as np

from graphshard.errors import InputError
from graphshard.partition.describe.draft import Draft, Drafts, Link, TimeColumn
from graphshard.partition.describe.key_sets import FIRST_ROWS, KeySet
from graphshard.partition.describe.names import TimeRole, endings_of
from graphshard.partition.describe.sample import ROW_NUMBERS, Sample
from graphshard.partition.store.manifest import UNIT_DECIMALS, TimeUnit
from graphshard.partition.tables.table import Chunk
from graphshard.partition.tables.table_file import KEY_JOINER
from graphshard.partition.values.times import read_times
from graphshard.partition.work import Watcher


def scan_tables(samples: dict[str, Sample], scratch: Path, watcher: Watcher) -> Drafts:
    """A draft of each table, with the foreign keys that it declares."""
    declared = {name: _declared_links(sample, samples) for name, sample in samples.items()}
    pointed_at = defaultdict(list)
    for link in chain.from_iterable(declared.values()):
        if not link.objection:
            pointed_at[link.target].append(link.target_column)
    table_names = set().union(*(sample.name.endings for sample in samples.values()))

    drafts = {}
    for index, (name, sample) in enumerate(samples.items()):
        keys = [link.column for link in declared[name] if not link.objection]
        keys += [*filter(None, [primary_key(sample)]), *pointed_at[name], *_named_like_keys(sample, table_names)]
        if not any(declared.values()):
            keys += sample.identifiers
        parts = [part for key in keys for part in parts_of(key, sample)]
        key_sets = {key: KeySet(scratch / f"keys-{index}-{at}") for at, key in enumerate(dict.fromkeys(keys + parts))}
        drafts[name] = _scan(sample, key_sets, watcher)
        drafts[name].all_links = declared[name]
    return drafts


def primary_key(sample: Sample) -> str | None:
    """The one that the table declares, with the names of several columns joined."""
    columns = sample.source.definition.primary_key
    return KEY_JOINER.join(columns) if columns and set(columns) <= set(sample.columns) else None


def parts_of(key: str, sample: Sample) -> list[str]:
    return [key] if key in sample.columns else key.split(KEY_JOINER)


def leading_columns(sample: Sample) -> list[str]:
    """The first two, where a table has its ID or its keys."""
    return [name for name in sample.columns if name not in ROW_NUMBERS][:2]


def _named_like_keys(sample: Sample, table_names: set[str]) -> list[str]:
    names = leading_columns(sample)
    for column, name in sample.columns.items():
        names_a_table = bool(endings_of(name.words) & table_names or name.role_tables or name.names_own_table)
        if name.is_key or name.is_edge_end or names_a_table:
            names.append(column)
    return names


def _declared_links(sample: Sample, samples: dict[str, Sample]) -> list[Link]:
    links = []
    for key in sample.source.definition.foreign_keys:
        target = samples.get(key.target)
        if target is None:
            objection = "that table is left out, or does not exist"
            links.append(Link(KEY_JOINER.join(key.columns), key.target, "", objection=objection))
            continue
        target_key = target.source.definition.primary_key
        theirs = [_spelling(name, target) for name in key.target_columns or target_key]
        own = [_spelling(name, sample) for name in key.columns]
        if len(own) != len(theirs) or not all([*own, *theirs]):
            links.append(Link(KEY_JOINER.join(key.columns), key.target, "", objection="its columns cannot be read"))
            continue
        order = [*target_key, *target.columns]
        pairs = sorted(zip(own, theirs, strict=True), key=lambda pair: order.index(pair[1]))
        column, target_column = map(KEY_JOINER.join, zip(*pairs, strict=True))
        links.append(Link(column, key.target, target_column))
    return links


def _spelling(name: str, sample: Sample) -> str:
    """The column's own spelling, since SQLite takes any case in a key. Empty if there is no such column."""
    return name if name in sample.columns else {each.lower(): each for each in sample.columns}.get(name.lower(), "")


def _scan(sample: Sample, keys: dict[str, KeySet], watcher: Watcher) -> Draft:
    times = [TimeColumn(name, sample.columns[name].time_role(sample.name)) for name in sample.times]
    candidates = [time for time in times if time.role <= TimeRole.LATER]
    names = [*keys, *(time.name for time in candidates)]
    rows = 0
    with sample.source.opened(names) as table:
        watcher.stage(f"Reading {sample.source.name}", table.about_rows)
        for chunk in table.chunks(names):
            for name, key_set in keys.items():
                key_set.add(chunk.columns[name])
            for time in candidates:
                _add_times(time, chunk, sample.times[time.name])
            rows += len(chunk)
            watcher.advance(len(chunk))
    for name, key_set in keys.items():
        key_set.is_usable = all(keys[part].is_usable for part in parts_of(name, sample))
    times.sort(key=lambda time: (time.role, -time.known))
    return Draft(sample, rows, keys, times)


def _add_times(column: TimeColumn, chunk: Chunk, unit: TimeUnit | None) -> None:
    if column.problem:
        return
    try:
        times = read_times(chunk, column.name, "number" if unit else "date")
    except InputError as error:
        column.problem = str(error)
        return
    seconds = np.where(times.known, times.whole / 10 ** UNIT_DECIMALS[unit or "s"], np.nan)
    column.known += int(np.count_nonzero(times.known))
    column.earliest = float(seconds.min(initial=column.earliest, where=times.known))
    column.latest = float(seconds.max(initial=column.latest, where=times.known))
    if not len(column.first_times):
        column.first_times = seconds[:FIRST_ROWS].copy()
