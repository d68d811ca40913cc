"""The steps of `describe`, in order: list the tables, sample them, scan them, choose keys and times, and write."""

import re
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

import fsspec

from graphshard.common.files import scratch_folder
from graphshard.common.settings import only
from graphshard.errors import InputError
from graphshard.partition.config.describe_options import DescribeOptions
from graphshard.partition.config.sources import VARIABLE, is_url, passwords_in, without_password
from graphshard.partition.config.text_options import TextOptions
from graphshard.partition.database.address import Address
from graphshard.partition.database.reading import connect
from graphshard.partition.describe.document import Document, Setting, require_replaceable
from graphshard.partition.describe.draft import Drafts
from graphshard.partition.describe.entries import edge_entries, is_connected, node_entries
from graphshard.partition.describe.keys import choose_keys
from graphshard.partition.describe.sample import Sample
from graphshard.partition.describe.scan import scan_tables
from graphshard.partition.describe.sources import LeftOut, SourceTable, database_tables, folder_tables, is_sqlite
from graphshard.partition.describe.times import choose_times
from graphshard.partition.tables.storage.listing import locate
from graphshard.partition.work import Watcher

_PREFACE = [
    "Check each line that says `guess`. `time` must be when a row came to exist.",
    "`encode: auto` takes all other columns as they are today. If one is overwritten as time goes on, as a customer's",
    "status is, it tells the future: name the safe ones instead, like `encode: {city: auto}`.",
]


@dataclass(frozen=True)
class Outcome:
    document: Document
    summary: str
    remarks: list[str]  # what was left out, or needs mending


def describe(source: str, out: Path | None, options: DescribeOptions, watcher: Watcher | None = None) -> Outcome:
    """Find the graph in `source`, which is a database's file or URL, or a folder of tables, and write it to `out`."""
    watcher = watcher or Watcher()
    if out:
        require_replaceable(out, options.force)
    text_options = only(TextOptions, options)
    with scratch_folder(options.scratch) as scratch:
        if _is_database(source, options.driver):
            address = Address.parse(source, Path(), options.driver)
            top = _naming(address, source, options.driver)
            with closing(connect(address)) as database:
                tables, left_out = database_tables(database, text_options, scratch, watcher)
                drafts = _drafts_of(tables, left_out, scratch, watcher)
        else:
            top = []
            tables, left_out = folder_tables(locate(Path(), source), text_options)
            drafts = _drafts_of(tables, left_out, scratch, watcher)
        choose_keys(drafts)
        choose_times(drafts)

    if not any(draft.links for draft in drafts.values()):
        raise _no_keys(without_password(source), drafts, left_out)
    outcome = _outcome(top, drafts, left_out)
    if passwords_in(source):
        outcome.remarks.append(
            "graph.yaml does not hold the password. Give it in PGPASSWORD or ~/.pgpass, or write ${NAME} in its place "
            "in the URL for an environment variable."
        )
    if out:
        outcome.document.write(out, options.force)
    return outcome


def _is_database(source: str, driver: str | None) -> bool:
    """False for a folder. Raises an InputError if `source` is neither."""
    if driver or VARIABLE.fullmatch(source):
        return True
    if is_url(source):
        return re.split("[:+]", source)[0] not in fsspec.available_protocols()
    path = Path(source).expanduser()
    if not (path.is_dir() or is_sqlite(path)):
        problem = "is no SQLite database" if path.exists() else "does not exist"
        raise InputError(
            f"{without_password(source)} {problem}. Give a SQLite file, a URL like postgresql://host/name, or a folder "
            "with a file for each table. For another system's file, name its ADBC driver with --driver."
        )
    return not path.is_dir()


def _naming(address: Address, source: str, driver: str | None) -> list[Setting]:
    """The settings that name the database."""
    is_file = address.file and not VARIABLE.fullmatch(source)
    settings = [Setting("database", address.file if is_file else without_password(source))]
    return [*settings, Setting("driver", driver)] if driver else settings


def _drafts_of(tables: list[SourceTable], left_out: LeftOut, scratch: Path, watcher: Watcher) -> Drafts:
    """Sample and scan the tables. Those that are of no use are added to `left_out`."""
    samples = {}
    # The order of the node types must be the same for InvoiceLine as for invoice_line.
    for table in sorted(tables, key=lambda table: (table.name.casefold().replace("_", ""), table.name)):
        sample = Sample.of(table)
        if sample.is_empty:
            left_out[table.name] = "it has no rows"
        elif _lists_labels(sample):
            left_out[table.name] = "it holds labels, which would give the answers away. Give it to `train --labels`"
        else:
            samples[table.name] = sample
    _share_date_order(list(samples.values()))
    return scan_tables(samples, scratch, watcher)


def _lists_labels(sample: Sample) -> bool:
    """Whether it has just a key, a time, a label and a split, as the files that `graphshard labels` writes do."""
    has_columns = sample.has_splits and sample.column_named("label") and sample.times and len(sample.columns) == 4
    return bool(has_columns) and "node" not in sample.source.name.lower()


def _share_date_order(samples: list[Sample]) -> None:
    """One program wrote all tables. So if some show that the day comes first, that holds for those which do not."""
    signs = set().union(*(sample.date_orders for sample in samples))
    orders = signs - {"either"}
    if orders in ({"dmy"}, {"mdy"}):
        for source in (sample.source for sample in samples if sample.date_orders):
            source.options = source.options.model_copy(update={"date_order": source.options.date_order or min(orders)})


def _no_keys(source: str, drafts: Drafts, left_out: LeftOut) -> InputError:
    if not drafts:
        return InputError(f"{source} has no table with rows that can be read.")
    names = ", ".join(map(repr, list(drafts)[:10]))
    return InputError(
        f"No key joins the tables of {source} ({names}), by what they declare or by their names and values. Name each "
        f"key after its table, like customer_id, or write graph.yaml yourself. {' '.join(_said(left_out)[:5])}".strip()
    )


def _said(left_out: LeftOut) -> list[str]:
    return [f"Left out {name}: {reason}." for name, reason in sorted(left_out.items())]


def _outcome(top: list[Setting], drafts: Drafts, left_out: LeftOut) -> Outcome:
    left_out |= {name: "it has neither an ID nor a key" for name, draft in drafts.items() if not is_connected(draft)}
    drafts = {name: draft for name, draft in drafts.items() if name not in left_out}
    nodes = node_entries(drafts)
    edges = edge_entries(drafts)
    settings = [*top, Setting("nodes", children=nodes)]
    if edges:
        settings.append(Setting("edges", children=edges))
    remarks = _said(left_out)
    document = Document(_PREFACE, settings, list(remarks))

    for name, draft in drafts.items():
        for link in draft.all_links:
            if link.objection:
                remarks.append(f"Left out the key {link.column} from {name} to {link.target}: {link.objection}.")
        if draft.time and draft.time.problem:
            remarks.append(f"The time of {name} needs mending. {draft.time.problem}")
        if draft.flawed_id:
            effect = "`partition` will name the first" if draft.id == draft.flawed_id else "It is not taken as the ID"
            remarks.append(f"Column {draft.flawed_id!r} of {name} has gaps or repeats. {effect}.")
    links = [link for draft in drafts.values() for link in draft.links]
    guessed = sum(bool(link.guess) for link in links)
    times = [f"{name}.{draft.time.name}" for name, draft in drafts.items() if draft.time]
    summary = (
        f"{len(nodes)} node type(s), {len(edges)} table(s) of edges, and {len(links)} key(s), of which {guessed} "
        f"guessed.\nTimes: {', '.join(times) or 'none'}."
    )
    return Outcome(document, summary, remarks)
