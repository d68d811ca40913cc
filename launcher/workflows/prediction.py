"""`predict`: from a run and a request to a file of predictions."""

import shutil
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from graphshard.common.files import locked_folder
from graphshard.common.settings import flag, only, validate
from graphshard.errors import InputError
from graphshard.launcher.backends.config import JobConfig
from graphshard.launcher.job.program import Program
from graphshard.launcher.job.servers import Graph
from graphshard.launcher.predictions import files as prediction_files
from graphshard.launcher.predictions import formulas
from graphshard.launcher.predictions.queries import write_queries
from graphshard.launcher.protocol.messages import RunPrediction
from graphshard.launcher.workflows.running import Runner, follow, is_follower, lead
from graphshard.launcher.workflows.settings import PredictFlags, settings_from
from graphshard.launcher.workflows.trained_run import model_file, open_run
from graphshard.partition.config.text_options import TextOptions
from graphshard.partition.store.manifest import Clock, Manifest
from graphshard.partition.store.new_rows import NewRows, latest_time, pack_rows
from graphshard.trainer.config.alignment import Alignment, align
from graphshard.trainer.config.plan import RunPlan
from graphshard.trainer.config.settings import DEFAULT_TOP_K, NEW_ROWS_FILE, QUERIES_FILE, PredictConfig
from graphshard.trainer.run.store import FolderStore

_LEFT_OUT = {
    "all": "Left out partners from the train, val and test edges (--known all). For recall on held-out edges, "
    "use --known train.",
    "train": "Left out partners from the training edges only (--known train).",
}


@dataclass(frozen=True, kw_only=True)
class SharedArguments:
    """The arguments that `predict` and `explain` share: what to run the model on, and how to write the result."""

    graph: Path | None = None
    pairs: Path | None = None
    nodes: Path | None = None
    top_k: int | None = None
    model: str | None = None
    force: bool = False
    allow_formulas: bool = False
    unknown: str = "error"
    new: Sequence[tuple[str, str]] = ()  # each table's name, with a file of its new rows

    @property
    def queries(self) -> Path | None:
        """The user's table of pairs or nodes, if there is one."""
        return self.pairs or self.nodes


@dataclass(frozen=True, kw_only=True)
class Asked(SharedArguments):
    """The arguments of `graphshard predict`."""

    embeddings: bool = False
    known: str | None = None


def predict(run: Path, out: Path, asked: Asked, flags: Mapping[str, Any], runner: Runner = lead) -> None:
    """Write the predictions of `run` in the file `out`. `runner` runs the trainers."""
    cluster, text = _read_flags(flags, asked)
    if is_follower(cluster):
        follow(cluster, asked.graph, None)
        return
    with open_run(run, cluster.checkpoints, cluster.timeout) as trained:
        plan = trained.plan_with_model(asked.model)
        graph = trained.graph(asked.graph)
        alignment = align(plan.graph, graph.manifest, plan.config)
        request = _request(plan, asked)
        listed_types = _listed_types(plan, graph.manifest, alignment, asked)
        prediction_files.check_target(out, asked.force, sum(graph.manifest.node_types[i].count for i in listed_types))

        with locked_folder(out.absolute().parent, f".{out.name}.partial-") as exchange:
            trained.supply_old_ids(graph.manifest, exchange)
            clock, remarks = supply_new_rows(graph.manifest, asked, text, exchange)
            remarks += _supply_queries(plan, clock, asked, text, exchange)
            if not asked.allow_formulas:
                _refuse_formulas(out, plan, graph, alignment, asked, exchange)
            for remark in alignment.remarks + trained.remarks + remarks:
                print(remark, file=sys.stderr, flush=True)
            program = Program(
                RunPrediction(config=plan.config, request=request),
                model_file(plan.config),
                exchange=exchange,
                source=trained.source,
                before_attempt=lambda: shutil.rmtree(exchange / "rows", ignore_errors=True),
                on_success=lambda: _merge(exchange / "rows", out, request, asked.allow_formulas),
            )
            runner(graph, cluster, program)


def _read_flags(flags: Mapping[str, Any], asked: Asked) -> tuple[JobConfig, TextOptions]:
    settings = settings_from(PredictFlags, flags)
    text = only(TextOptions, settings)
    if text.model_fields_set and not (asked.queries or asked.new):
        raise InputError(
            f"{flag(min(text.model_fields_set))} describes the file of --pairs or --nodes, or those of --new, and none "
            "is given."
        )
    if asked.unknown != "error" and not (asked.queries or asked.new):
        raise InputError("--unknown is for the IDs in --pairs, --nodes or --new, and none is given.")
    return only(JobConfig, settings), text


def _request(plan: RunPlan, asked: Asked) -> PredictConfig:
    """What to ask of the trainers. Refuses arguments that this kind of model has no use for."""
    task = plan.config.task
    has_top_k = asked.top_k is not None
    finds_partners = task == "link" and (asked.nodes is not None or has_top_k)
    if asked.known and not finds_partners:
        raise InputError("--known says which partners --top-k leaves out. Give both, for a link model.")
    if task == "link":
        if sum([asked.embeddings, bool(asked.pairs), finds_partners]) != 1:
            raise InputError(
                "For a link model give one of: --pairs FILE; --top-k K, for every source or for those in --nodes FILE; "
                "--embeddings."
            )
    elif task == "edge":
        if not asked.pairs or asked.nodes or asked.embeddings or has_top_k:
            raise InputError("For an edge model give --pairs FILE, and none of --nodes, --top-k and --embeddings.")
    elif asked.pairs or has_top_k:
        raise InputError(f"--pairs and --top-k are for link models, and this is a {task} model.")
    values = {
        "embeddings": asked.embeddings,
        "top_k": DEFAULT_TOP_K if finds_partners and not has_top_k else asked.top_k,
        "queries": str(asked.queries) if asked.queries else None,
        "known": asked.known or "all",
        "unknown": asked.unknown,
        "has_new_rows": bool(asked.new),
    }
    return validate(PredictConfig, values)


def _listed_types(plan: RunPlan, graph: Manifest, alignment: Alignment, asked: Asked) -> list[int]:
    """The node types of `graph` of which every node gets a row. There are none if the user lists the rows."""
    if asked.queries or asked.top_k:
        return []
    if plan.seeds_are_edges:
        return list(range(len(graph.vertex_types)))
    return [alignment.stored_node_type[plan.node_type]]


def supply_new_rows(
    graph: Manifest, asked: SharedArguments, text: TextOptions, exchange: Path
) -> tuple[Clock | None, list[str]]:
    """Read and encode the files of --new into `exchange`. Returns the graph's clock with their times, and remarks."""
    if not asked.new:
        return graph.clock, []
    from graphshard.partition.new_rows.reader import find_table, read_new_rows  # loads the encoders

    tables: list[NewRows] = []
    remarks = []
    for name, file in asked.new:
        rows, own_remarks = read_new_rows(graph, find_table(graph, name), file, text)
        tables += filter(None, [rows])
        remarks += own_remarks
    FolderStore(exchange).write(NEW_ROWS_FILE, pack_rows(tables))
    clock = graph.clock
    return clock and clock.model_copy(update={"latest": max(clock.latest, latest_time(tables))}), remarks


def _supply_queries(plan: RunPlan, clock: Clock | None, asked: Asked, text: TextOptions, exchange: Path) -> list[str]:
    """Read the user's pairs or nodes into `exchange`, for the trainers. Returns remarks."""
    if not asked.queries:
        return []
    target = exchange / QUERIES_FILE
    return write_queries(asked.queries, bool(asked.pairs), plan.graph, plan.config, target, text, clock)


def _refuse_formulas(
    out: Path, plan: RunPlan, graph: Graph, alignment: Alignment, asked: Asked, exchange: Path
) -> None:
    """Refuse a .csv that would hold an ID or a class name which a spreadsheet runs as a formula."""
    node_types = _listed_types(plan, graph.manifest, alignment, asked)
    if plan.seeds_are_edges and (asked.nodes or asked.top_k):  # any destination may be a partner
        ends = plan.graph.end_types[list(plan.edge_types), int(bool(asked.nodes)) :]
        node_types = sorted({alignment.stored_node_type[end] for end in ends.ravel()})
    names = plan.labels.names if plan.labels else []
    formulas.check_before_job(out, names, exchange / QUERIES_FILE, graph.folder, graph.manifest, node_types)


def _merge(pieces: Path, out: Path, request: PredictConfig, allow_formulas: bool) -> None:
    """Join the files that the trainers wrote in `pieces` into `out`."""
    rows = prediction_files.merge(sorted(pieces.glob("[0-9]*")), out, request.top_k, allow_formulas)
    if request.top_k:
        print(_LEFT_OUT[request.known])
    print(f"Wrote {rows:,} rows to {out}")
