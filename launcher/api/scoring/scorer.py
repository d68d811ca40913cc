"""`Scorer`: answers questions with a loaded model, as many as it can in one pass."""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

from graphshard.errors import InputError
from graphshard.launcher.api.query_tables import query_table
from graphshard.launcher.api.scoring.given_rows import read_given
from graphshard.launcher.api.scoring.kept import KeptRows, Snapshot
from graphshard.launcher.api.scoring.plain_queries import plain_queries
from graphshard.launcher.api.scoring.questions import ORIGIN, Answer, Question
from graphshard.launcher.api.scoring.requests import Request, joined, require_choice
from graphshard.launcher.api.scoring.threads import most_rows_on_one_core, on_one_core
from graphshard.launcher.api.turns import Turns
from graphshard.launcher.predictions.files import best_rows
from graphshard.launcher.predictions.queries import read_queries
from graphshard.partition.config.sources import Frame
from graphshard.trainer.config.plan import RunPlan
from graphshard.trainer.config.settings import Unknown
from graphshard.trainer.on_demand.task import LoadedTask, require_own_outputs
from graphshard.trainer.on_demand.unknown_ids import settle, with_nodes
from graphshard.trainer.overlay.adding.resolving import Rules, resolve
from graphshard.trainer.overlay.numbering import MOST_SCOPES
from graphshard.trainer.targets.queries import INTERNAL_COLUMNS, End, find_ends
from graphshard.trainer.targets.times import given_times

Results = dict[int, Answer | InputError]  # by the question's position


@dataclass(frozen=True)
class Asked:
    """The queries of some requests, as the task takes them.

    Attributes:
        table: That of `read_queries`, with each ID's node.
        spans: Each request, with the rows of `table` that its answer is about.
        remarks: Those of its one request. With several there are none.
    """

    table: pa.Table
    spans: list[tuple[Request, range]]
    scope: int = 0
    remarks: list[str] = field(default_factory=list)
    skipped: list[int | str] = field(default_factory=list)


class Scorer:
    """A question's answer is the same alone and in any batch. Threads, and processes forked later, may share it.

    Attributes:
        plan: The run's.
        graph: The task's client.
        location: The folder or URL of the run's checkpoints and labels.
    """

    def __init__(self, plan: RunPlan, loaded: LoadedTask, location: str, max_kept: int) -> None:
        self.plan = plan
        self.task = loaded.task
        self.graph = loaded.passing
        self.location = location
        self.kept = KeptRows(loaded.kept, max_kept)
        self._loaded = loaded
        self._turns = Turns(on_gpu=self.task.features.device.type == "cuda")
        self._most_small = most_rows_on_one_core(self.task, self.graph.stored.manifest)
        self._is_closed = False

    def answer_all(self, questions: Sequence[Question]) -> list[Answer | InputError]:
        """Each question's answer, or what is wrong with it."""
        results: Results = {}
        requests = []
        for position, question in enumerate(questions):
            try:
                requests.append(Request.of(position, question, self.plan))
            except InputError as error:
                results[position] = error
        with self._turn():
            for batch in _batches(requests):
                try:
                    self._answer(self._read_all(batch, results), results)
                finally:
                    self._loaded.end_call()
            self.graph.local.require_not_overwritten()
        return [results[position] for position in range(len(questions))]

    @contextmanager
    def prepared(self, question: Question) -> Iterator[Asked]:
        """Take a turn with the model, with the question's new rows in scope 0. Its table may have no rows."""
        request = Request.of(0, question, self.plan)
        with self._turn():
            try:
                asked = self._read_alone(request, scope=0)
                yield replace(asked, table=asked.table[: len(asked.spans[0][1])])
            finally:
                self._loaded.end_call()

    def keep(self, new: Mapping[str, Any], unknown: Unknown) -> list[str]:
        """Keep all of these rows, or none. Returns remarks."""
        require_choice(unknown)
        given, remarks = read_given(self.graph.manifest, new)
        with self._turn():
            require_own_outputs(self.task.inference)
            return remarks + self.kept.keep(given, unknown)

    def kept_snapshot(self) -> Snapshot:
        with self._turns.lock:
            return self.kept.snapshot()

    def carry(self, earlier: Snapshot) -> int:
        with self._turn():
            if earlier.count:
                require_own_outputs(self.task.inference)
            return self.kept.carry(earlier)

    def forget(self) -> None:
        with self._turns.lock:
            self.kept.forget()

    def some_question(self) -> Question:
        """One that the model can answer."""
        plan = self.plan
        stored_type = self.task.alignment.stored_node_type
        types = plan.graph.end_types[plan.edge_types[0]].tolist() if plan.seeds_are_edges else [plan.node_type]
        with self._turn():
            ids = [self.graph.user_ids(stored_type[kind], self.graph.some_node(stored_type[kind])) for kind in types]
        if not plan.seeds_are_edges:
            return Question(ids=ids[0])
        return Question(src=ids[0], dst=ids[1], relation=plan.graph.edge_types[plan.edge_types[0]].name)

    def close(self) -> None:
        """Wait for the call that is under way, and close the connections. Another model can still take its rows."""
        with self._turns.lock:
            self._is_closed = True
            self.graph.stored.close()

    @contextmanager
    def _turn(self) -> Iterator[None]:
        with self._turns.computing():
            if self._is_closed:
                raise InputError("This model is closed. Load it again.")
            yield

    def _read_all(self, requests: list[Request], results: Results) -> list[Asked]:
        """Read the requests that are spelled alike as one table, and each other one by itself."""
        if len(requests) == 1:
            return self._try_alone(requests[0], results, scope=0)
        alike: dict[Hashable, list[Request]] = defaultdict(list)
        for request in requests:
            alike[None if request.question.new else request.spelling].append(request)
        alone = alike.pop(None, [])
        found = [asked for group in alike.values() for asked in self._read_together(group, alone)]
        for request in alone:
            may_add = request.question.new or request.question.unknown == "new"
            found += self._try_alone(request, results, self.graph.new_scope() if may_add else 0)
        return found

    def _read_together(self, requests: list[Request], left_over: list[Request]) -> list[Asked]:
        """Those of the requests that need no word. The others, such as one with an unknown ID, go to `left_over`."""
        if len(requests) == 1:
            left_over += requests
            return []
        try:
            table, sizes, remarks = self._read(requests, 0)
            is_plain = not remarks
        except InputError:
            is_plain = False
        if not is_plain:
            half = len(requests) // 2
            return self._read_together(requests[:half], left_over) + self._read_together(requests[half:], left_over)

        ends = self._find(table, 0)
        is_known = np.all([end.nodes >= 0 for end in ends], axis=0)
        is_whole = np.logical_and.reduceat(is_known, np.cumsum(sizes) - sizes)
        spans = []
        start = 0
        for request, size, has_its_nodes in zip(requests, sizes, is_whole.tolist(), strict=True):
            if has_its_nodes:
                spans.append((request, range(start, start + size)))
                start += size
            else:
                left_over.append(request)
        table = with_nodes(table, ends)
        return [Asked(table if is_whole.all() else table.filter(np.repeat(is_whole, sizes)), spans)] if spans else []

    def _try_alone(self, request: Request, results: Results, scope: int) -> list[Asked]:
        try:
            return [self._read_alone(request, scope)]
        except InputError as error:
            results[request.position] = error
            return []

    def _read_alone(self, request: Request, scope: int) -> Asked:
        """Read one request, and add its new rows to `scope`."""
        question = request.question
        remarks: list[str] = []
        if question.new or question.unknown == "new":
            require_own_outputs(self.task.inference)
        if question.new is not None:
            given, remarks = read_given(self.graph.manifest, question.new)
            if given:
                addition = resolve(self.graph, [table.rows for table in given], Rules(question.unknown), scope)
                self.graph.add(addition)
                remarks += addition.remarks
        table, _, on_queries = self._read([request], scope)
        ends = self._find(table, scope)
        settled = settle(self.graph, table, ends, question.unknown, ORIGIN, scope)
        remarks += filter(None, [*on_queries, settled.remark])
        spans = [(request, range(len(settled.table)))]
        if len(settled.table):
            return Asked(settled.table, spans, scope, remarks, settled.skipped)
        # An answer with no rows still has its columns, so some row must be computed.
        stand_ins = [end._replace(nodes=self.graph.some_node(end.types[0])) for end in ends]
        return Asked(with_nodes(table[:1], stand_ins), spans, 0, remarks, settled.skipped)

    def _read(self, requests: Sequence[Request], scope: int) -> tuple[pa.Table, list[int], list[str]]:
        """The requests' table as `read_queries` gives it, how many rows each has, and remarks."""
        first = requests[0]
        plan = self.plan
        clock = self.graph.clock(scope)
        ids, extras, sizes = joined(requests) if first.spelling else (first.ids, first.extras, [])
        plain = plain_queries(ids, extras, first, plan, clock) if first.spelling else None
        if plain is not None:
            return plain, sizes, []
        table, remarks = read_queries(
            Frame(query_table(ids, extras), ORIGIN),
            are_pairs=first.question.ids is None,
            manifest=plan.graph,
            config=plan.config,
            clock=clock,
            node_type=first.node_type,
        )
        return table, sizes or [len(table)], remarks

    def _find(self, table: pa.Table, scope: int) -> list[End]:
        return find_ends(table, self.plan, self.task.alignment, partial(self.graph.find, scope=scope))

    def _answer(self, read: list[Asked], results: Results) -> None:
        """Run the task once for all that ask for the same kind of output."""
        by_output = defaultdict(list)
        for asked in read:
            request, _ = asked.spans[0]
            by_output[request.output, "dst" in asked.table.schema.names].append(asked)
        for group in by_output.values():
            try:
                outputs = self._outputs(group)
            except InputError as error:
                results |= {request.position: error for asked in group for request, _ in asked.spans}
                continue
            start = 0
            for asked in group:
                self._share_out(asked, outputs, start, results)
                start += len(asked.table)

    def _outputs(self, group: list[Asked]) -> pa.Table | None:
        """The task's columns for all rows. Partners come with the `position` of their row, and None if it has none."""
        wanted = group[0].spans[0][0].wanted
        names = [name for name in group[0].table.schema.names if name in INTERNAL_COLUMNS]
        table = pa.concat_tables([asked.table.select(names) for asked in group])
        if wanted.top_k:
            table = table.append_column("position", pa.array(np.arange(len(table))))
        with on_one_core(len(table) <= self._most_small and not wanted.top_k):
            pieces = list(self.task.predict(wanted, table))
        if not pieces:
            return None
        return best_rows(iter(pieces), wanted.top_k) if wanted.top_k else pa.concat_tables(pieces)

    def _share_out(self, asked: Asked, outputs: pa.Table | None, start: int, results: Results) -> None:
        """Give each request its rows. Those of `asked` begin at position `start` of all that were run."""
        table, firsts = _with_outputs(asked.table, outputs, start)
        times = self.task.target.times
        ticks = given_times(asked.table)
        has_warnings = ticks is not None and times.warning(ticks, asked.scope)
        for request, rows in asked.spans:
            own = table[firsts[rows.start] : firsts[rows.stop]]
            if rows and not len(own):
                results[request.position] = InputError("Every node that could be a partner of these already is one.")
                continue
            remarks = list(asked.remarks)
            if ticks is not None and has_warnings:
                remarks += filter(None, [times.warning(ticks[rows.start : rows.stop], asked.scope)])
            results[request.position] = Answer(own, remarks, list(asked.skipped))


def _batches(requests: list[Request]) -> Iterator[list[Request]]:
    """As many requests as there are scopes. Partners are sought in scope 0, so a request that adds to it goes alone."""
    together = []
    for request in requests:
        question = request.question
        if request.wanted.top_k and (question.new or question.unknown == "new"):
            yield [request]
        else:
            together.append(request)
    for start in range(0, len(together), MOST_SCOPES - 1):
        yield together[start : start + MOST_SCOPES - 1]


def _with_outputs(queries: pa.Table, outputs: pa.Table | None, start: int) -> tuple[pa.Table, Sequence[int]]:
    """The user's columns with their outputs; and where each query's rows begin in that, and then their number."""
    given = queries.select([name for name in queries.schema.names if name not in INTERNAL_COLUMNS])
    if outputs is None:
        return given[:0], [0] * (len(queries) + 1)
    firsts: Sequence[int] = range(len(queries) + 1)
    if "position" in outputs.schema.names:
        positions = outputs["position"].to_numpy() - start
        bounds = np.searchsorted(positions, firsts)
        given = given.take(positions[bounds[0] : bounds[-1]])
        own = outputs.drop_columns("position")[bounds[0] : bounds[-1]]
        firsts = (bounds - bounds[0]).tolist()
    else:
        own = outputs[start : start + len(queries)]
    return pa.table([*given.columns, *own.columns], [*given.schema.names, *own.schema.names]), firsts
