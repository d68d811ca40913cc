"""The stages of `graphshard labels`, in order: find the route, check the SQL, load the rows, and ask at each time."""

import shlex
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import duckdb
import numpy as np
import pyarrow as pa

from graphshard.common.files import locked_folder, needing_room
from graphshard.common.machine import free_memory
from graphshard.errors import InputError
from graphshard.partition.config.options import AllOptions
from graphshard.partition.config.text_options import TextOptions
from graphshard.partition.database.graph_tables import Snapshot
from graphshard.partition.formats.detect import describe
from graphshard.partition.graph.clock import TimeReader
from graphshard.partition.graph.readers.inputs import Inputs
from graphshard.partition.questions.columns import SqlColumns
from graphshard.partition.questions.options import LabelOptions
from graphshard.partition.questions.output import LabelWriter, SplitTally, as_labels
from graphshard.partition.questions.routes import Route, find_route
from graphshard.partition.questions.rows import RouteRows
from graphshard.partition.questions.schedule import Period, Schedule, Spans, format_span, format_time, plan_schedule
from graphshard.partition.questions.sql import LabelSql, locked_database
from graphshard.partition.questions.windows import Windows
from graphshard.partition.store.manifest import ALWAYS, MAX_TICKS, NEVER, Clock, Split
from graphshard.partition.store.question import MAX_LABELS, Question
from graphshard.partition.work import Watcher, Work

_SAMPLED_ROWS = 100_000
_FITTED_SHARE = 0.55  # `partition` fits encoders on half of the rows. The rest allows for the error of a sample.
_COLUMNS_SHOWN = 40


@dataclass(frozen=True)
class Outcome:
    """What was written.

    Attributes:
        summary: The figures that `gs.labels` returns.
        lines: The same for a person.
        remarks: What was skipped or assumed, and what to look out for.
    """

    summary: dict[str, Any]
    lines: list[str]
    remarks: list[str]


def write_labels(graph: Any, target: str, source: str, out: Path, options: LabelOptions, watcher: Watcher) -> Outcome:
    """Write the labels of the nodes `target` from their rows of `source`. `graph` is what `partition` takes."""
    if out.suffix.lower() != ".parquet" or out.is_dir():
        raise InputError(f"--out must be a .parquet file, which can record the question for `train`, not {out}.")
    if out.exists() and not options.force:
        raise InputError(f"{out} already exists. Choose another --out, or add --force to replace it.")
    label = LabelSql(options.label, source)
    given = options.model_dump(include={*TextOptions.model_fields, "val_from", "test_from"})
    read_options = AllOptions(parts=1, **given)

    parent = (options.scratch or out.parent).expanduser().absolute()
    with locked_folder(parent, f".{out.name}.partial-") as scratch, needing_room(f"in {parent}"):
        work = Work(scratch, options.memory or free_memory(), watcher)
        work.require_memory(0)
        watcher.stage("Opening the input", 1)
        description = describe(graph, read_options, work)
        route = find_route(description.spec, source, target, options.via)
        with description.naming_originals():
            with Snapshot(description.spec, description.base, work) as snapshot:
                tables = snapshot.sorted_tables()
            inputs = Inputs(description.spec, tables, read_options.with_split_times_of(description.spec), work)
            outcome = _Labeller(inputs, route, label, options, work).write(out)
        remarks = [description.with_original_names(remark) for remark in outcome.remarks]
        return Outcome(outcome.summary, outcome.lines, remarks)


class _Labeller:
    def __init__(self, inputs: Inputs, route: Route, label: LabelSql, options: LabelOptions, work: Work) -> None:
        time_reader = inputs.read_clock()
        if time_reader is None:
            raise InputError("No table has a time, so there is no future to ask about. Set `time` in graph.yaml.")
        self._inputs = inputs
        self._route = route
        self._label = label
        self._options = options
        self._work = work
        self._time_reader = time_reader
        self._clock = time_reader.clock
        splits_are_in_graph = self._clock.val_from is not None and options.val_from is None
        is_encoded = any(reader.encoding() for reader in inputs.table_readers)
        self._encoders_lack_splits = is_encoded and not splits_are_in_graph
        self._spans = Spans.of(options, self._clock)
        self._rows = RouteRows(inputs, route, time_reader, work)

    def write(self, out: Path) -> Outcome:
        rows = self._rows
        rows.read()
        names = [word for word in self._label.words if any(table.has(word) for table in rows.tables)]
        columns = SqlColumns.of(rows.tables, names)
        self._work.remarks += columns.remarks
        with locked_database(self._work.scratch / "duckdb", self._work) as database:
            of_no_rows = self._check_label(database, columns)
            windows = Windows(database, columns.schema)
            windows.add_rows(rows.events(columns))
            period = self._period(windows)
            schedule = plan_schedule(self._spans, period, self._clock, len(rows.target))
            self._link(windows)
            writer = self._ask(windows, schedule, of_no_rows)

        if not writer.tallies[Split.TRAIN].rows:
            raise InputError(f"No label is left for training. {self._why_none(writer)}")
        question = self._question(writer)
        out.parent.mkdir(parents=True, exist_ok=True)
        writer.write(out, question)
        remarks = [remark for table in rows.tables for remark in table.remarks()]
        remarks += [*self._work.remarks, *self._remarks_on_labels(writer, of_no_rows)]
        if schedule.val_from < period.fitted_until:
            remarks.append(
                f"Give `partition` {self._split_flags(schedule)}. Otherwise it may fit its encoders on rows of the "
                "held-out periods, and `train` would refuse those parts."
            )
        lines = self._lines(question, schedule, writer)
        return Outcome(self._summary(schedule, writer), lines, list(dict.fromkeys(remarks)))

    def _check_label(self, database: duckdb.DuckDBPyConnection, columns: SqlColumns) -> pa.Array:
        """The label of a node with no rows in the window. Raises an InputError if the SQL cannot give labels."""
        names = list(dict.fromkeys(name for table in self._rows.tables for name in table.names))
        hint = f"The columns of {self._route.source} are {', '.join(names[:_COLUMNS_SHOWN]) or 'none'}."
        return as_labels(self._label.of_no_rows(database, columns.schema, [*columns.remarks, hint]))

    def _period(self, windows: Windows) -> Period:
        """The time that --from covers, without any stray rows: one mistyped year would add decades of silence."""
        source = self._route.source
        times = windows.sampled_times()
        if not len(times):
            raise InputError(f"No row of {source} has a time. Fill in the times, or give another --from.")
        low = int(np.quantile(times, 0.01, method="lower"))
        high = int(np.quantile(times, 0.99, method="higher"))
        margin = max(high - low, self._spans.within)
        start, end, strays = windows.times_between(max(low - margin, -MAX_TICKS), min(high + margin, MAX_TICKS))
        if strays:
            self._work.remarks.append(
                f"{strays:,} row(s) of {source} lie far from all others, so its times are taken to run from "
                f"{format_time(start, self._clock)} to {format_time(end, self._clock)}."
            )
        if not self._encoders_lack_splits:
            return Period(start, end, start)
        samples = [times, _sampled_times(self._inputs, self._time_reader)]
        return Period(start, end, max(int(np.quantile(each, _FITTED_SHARE, method="higher")) for each in samples) + 1)

    def _link(self, windows: Windows) -> None:
        rows = self._rows
        route = self._route
        self._work.watcher.stage(f"Sorting {route.source}", 1)
        unlinked = windows.link([rows.links(hop) for hop in rows.later_hops], rows.first_target_key, len(rows.target))
        if unlinked == windows.rows - windows.undated:
            raise InputError(
                f"No row of {route.source} leads to one of {route.target} by {route.describe()}. Check that `links` "
                "and `id` name the right columns, and that the IDs are written alike."
            )
        for count, reason in ((windows.undated, "have no time"), (unlinked, f"lead to none of {route.target}")):
            if count:
                self._work.remarks.append(
                    f"{count:,} of {windows.rows:,} row(s) of {route.source} {reason}, so they count for no label."
                )

    def _ask(self, windows: Windows, schedule: Schedule, of_no_rows: pa.Array) -> LabelWriter:
        """Find the labels at each time of the schedule."""
        nodes = self._rows.target
        known = nodes.times.known if nodes.times else np.full(len(nodes), ALWAYS)
        all_times = [time for times in schedule.times.values() for time in times]
        self._work.watcher.stage("Finding labels", len(all_times))
        with LabelWriter(nodes.ids.own, of_no_rows.type, self._clock, all_times, self._work.scratch) as writer:
            for split, times in schedule.times.items():
                for time in times:
                    asked = self._candidates(windows, time)
                    asked = asked[known[asked] < time]
                    writer.add(time, split, asked, self._labels_at(windows, time, asked, of_no_rows))
                    self._work.advance(1)
        return writer

    def _candidates(self, windows: Windows, time: int) -> np.ndarray:
        """In order, all nodes or those that are --active."""
        if self._spans.active is None:
            return np.arange(len(self._rows.target))
        return np.sort(windows.active(max(time - self._spans.active, -MAX_TICKS), time))

    def _labels_at(self, windows: Windows, time: int, asked: np.ndarray, of_no_rows: pa.Array) -> pa.Array:
        if not len(asked):
            return of_no_rows[:0]
        with_rows, labels = windows.labels(self._label, time, time + self._spans.within)
        position = np.full(len(self._rows.target), len(labels), np.int32)
        position[with_rows] = np.arange(len(labels))
        return pa.concat_arrays([as_labels(labels).cast(of_no_rows.type), of_no_rows]).take(position[asked])

    def _question(self, writer: LabelWriter) -> Question:
        route = self._route
        return Question(
            target=route.target,
            source=route.source,
            source_is_edges=route.source_is_edges,
            route=[hop.step for hop in route.hops],
            label=self._options.label.strip(),
            kind=writer.kind,
            within=self._options.within,
            active=self._options.active,
        )

    def _why_none(self, writer: LabelWriter) -> str:
        if writer.left_out:
            return "--label is null for every window there. Check it, or give it a value with `coalesce`."
        if self._spans.active:
            return f"None of {self._route.target} is active at those times. Give a longer --active."
        return f"None of {self._route.target} exists by then. Check the `time` of that table."

    def _remarks_on_labels(self, writer: LabelWriter, of_no_rows: pa.Array) -> list[str]:
        route = self._route
        remarks = []
        if writer.left_out:
            remark = f"Left out {writer.left_out:,} label(s) that are null."
            if of_no_rows.null_count and writer.has_numbers:
                remark += " So is that of a window without rows: to count it as 0, write `coalesce(..., 0)`."
            remarks.append(remark)
        nodes = self._rows.target
        undated = int(np.count_nonzero(nodes.times.known == NEVER)) if nodes.times else 0
        if undated:
            remarks.append(f"{undated:,} of {len(nodes):,} row(s) of {route.target} have no time, and so no labels.")
        if not (self._spans.active or nodes.time_column or of_no_rows.null_count):
            remarks.append(
                f"{route.target} has no time column, so a row also has labels from before its first row of "
                f"{route.source}. To ask only of those that were there by then, give --active."
            )
        if sum(tally.rows for tally in writer.tallies.values()) > MAX_LABELS:
            remarks.append(
                f"`train` takes at most {MAX_LABELS:,} labels. For fewer, give a longer --every, or --active."
            )
        for split, tally in writer.tallies.items():
            if writer.has_numbers and writer.kind == "class" and tally.rows and tally.total in (0, tally.rows):
                remarks.append(f"All labels of the {split.name.lower()} split are {int(tally.total > 0)}.")
        return remarks

    def _summary(self, schedule: Schedule, writer: LabelWriter) -> dict[str, Any]:
        summary: dict[str, Any] = {
            "kind": writer.kind,
            "every": format_span(schedule.every, self._clock),
            "val_from": format_time(schedule.val_from, self._clock),
            "test_from": format_time(schedule.test_from, self._clock),
        }
        for split, tally in writer.tallies.items():
            figures: dict[str, Any] = {"rows": tally.rows, "times": len(tally.times)}
            if writer.has_numbers and tally.rows:
                figures["positive_rate" if writer.kind == "class" else "mean"] = tally.total / tally.rows
            summary[split.name.lower()] = figures
        return summary

    def _lines(self, question: Question, schedule: Schedule, writer: LabelWriter) -> list[str]:
        clock = self._clock
        lines = [f"The label is {question.describe()}. It is taken every {format_span(schedule.every, clock)}."]
        if len(self._route.hops) > 1:
            lines.append(f"The rows are linked by {self._route.describe()}.")
        lines += [_split_line(split, tally, writer, clock) for split, tally in writer.tallies.items()]
        if self._encoders_lack_splits:
            lines.append(
                f"To fit encoders on the whole training period, give `partition` {self._split_flags(schedule)}."
            )
        return lines

    def _split_flags(self, schedule: Schedule) -> str:
        val_from, test_from = (
            shlex.quote(format_time(time, self._clock)) for time in (schedule.val_from, schedule.test_from)
        )
        return f"--val-from {val_from} --test-from {test_from}"


def _split_line(split: Split, tally: SplitTally, writer: LabelWriter, clock: Clock) -> str:
    name = f"{split.name.lower()}:"
    if not tally.rows:
        return f"  {name:<6} no labels"
    line = f"  {name:<6} {tally.rows:,} labels at {len(tally.times):,} time(s)"
    line += f" from {format_time(tally.times[0], clock)} to {format_time(tally.times[-1], clock)}"
    mean = tally.total / tally.rows
    if not writer.has_numbers:
        return f"{line}; {'one class' if writer.kind == 'class' else 'several classes'} each"
    return f"{line}; {mean:.1%} positive" if writer.kind == "class" else f"{line}; a quantity with mean {mean:.4g}"


def _sampled_times(inputs: Inputs, time_reader: TimeReader) -> np.ndarray:
    """The times of evenly spaced rows of all tables that have a time column."""
    columns = [(table, reader.time) for reader in inputs.table_readers if reader.time for table in reader.tables]
    stride = sum(table.about_rows for table, _ in columns) // _SAMPLED_ROWS + 1
    pieces = []
    for table, name in columns:
        for chunk in table.chunks([name]):
            known = time_reader.read(chunk, name).known
            pieces.append(known[known != NEVER][::stride].copy())
    return np.concatenate(pieces)
