"""`explain`: from a run and a file of nodes or pairs to a file of reasons, and a page of them."""

import shutil
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pyarrow.parquet as pq

from graphshard.common.files import locked_folder, write_atomically
from graphshard.common.settings import only, validate
from graphshard.errors import InputError
from graphshard.launcher.backends.config import JobConfig
from graphshard.launcher.job.program import Program
from graphshard.launcher.predictions import files as prediction_files
from graphshard.launcher.predictions.queries import write_queries
from graphshard.launcher.protocol.messages import RunExplanation
from graphshard.launcher.report.reasons_page import Subject, reasons_page
from graphshard.launcher.workflows import prediction
from graphshard.launcher.workflows.running import Runner, follow, is_follower, lead
from graphshard.launcher.workflows.settings import PredictFlags, settings_from
from graphshard.launcher.workflows.trained_run import model_file, open_run
from graphshard.partition.config.text_options import TextOptions
from graphshard.trainer.config.alignment import align
from graphshard.trainer.config.plan import RunPlan
from graphshard.trainer.config.settings import DEFAULT_REASONS, QUERIES_FILE, ExplainConfig


@dataclass(frozen=True, kw_only=True)
class Asked(prediction.SharedArguments):
    """The arguments of `graphshard explain`."""

    html: Path | None = None
    reasons: int = DEFAULT_REASONS
    label: str | int | None = None


def explain(run: Path, out: Path, asked: Asked, flags: Mapping[str, Any], runner: Runner = lead) -> None:
    """Write the reasons for the predictions of `run` in the file `out`. `runner` runs the trainers."""
    settings = settings_from(PredictFlags, flags)
    cluster = only(JobConfig, settings)
    text = only(TextOptions, settings)
    if is_follower(cluster):
        for _ in range(1 if asked.top_k is None else 2):  # finding the partners is a job of its own
            follow(cluster, asked.graph, None)
        return
    with open_run(run, cluster.checkpoints, cluster.timeout) as trained:
        plan = trained.plan_with_model(asked.model)
        graph = trained.graph(asked.graph)
        remarks = align(plan.graph, graph.manifest, plan.config).remarks + trained.remarks
        queries = _queries(plan, asked)
        request = _request(queries, asked)
        _check_targets(out, asked)

        with locked_folder(out.absolute().parent, f".{out.name}.partial-") as exchange:
            if asked.top_k is not None:
                queries = exchange / "partners.parquet"
                prediction.predict(run, queries, _as_predict_takes(asked), flags, runner)
            trained.supply_old_ids(graph.manifest, exchange)
            clock, on_new_rows = prediction.supply_new_rows(graph.manifest, asked, text, exchange)
            target = exchange / QUERIES_FILE
            options = text if asked.top_k is None else None
            remarks += on_new_rows
            remarks += write_queries(queries, plan.seeds_are_edges, plan.graph, plan.config, target, options, clock)
            for remark in remarks:
                print(remark, file=sys.stderr, flush=True)
            program = Program(
                RunExplanation(config=plan.config, request=request),
                model_file(plan.config),
                exchange=exchange,
                source=trained.source,
                before_attempt=lambda: shutil.rmtree(exchange / "rows", ignore_errors=True),
                on_success=lambda: _write(exchange / "rows", out, asked, _subject(run, plan)),
            )
            runner(graph, cluster, program)


def require_explainable(plan: RunPlan) -> None:
    if plan.config.task == "graph":
        raise InputError("`explain` is for node, edge and link models, and this one labels small graphs.")


def _queries(plan: RunPlan, asked: Asked) -> Path:
    """The user's file. Refuses arguments that this kind of model has no use for."""
    require_explainable(plan)
    task = plan.config.task
    given = {name for name in ("nodes", "pairs", "top_k") if getattr(asked, name) is not None}
    if task == "node" and given != {"nodes"}:
        raise InputError("For a node model give --nodes FILE, such as some rows of the file that `predict` wrote.")
    if task == "edge" and given != {"pairs"}:
        raise InputError("For an edge model give --pairs FILE, and neither --nodes nor --top-k.")
    if task == "link" and given not in ({"pairs"}, {"nodes", "top_k"}):
        raise InputError("For a link model give --pairs FILE; or --nodes FILE with --top-k K, for their best partners.")
    assert asked.queries
    return asked.queries


def _request(queries: Path, asked: Asked) -> ExplainConfig:
    values = {name: getattr(asked, name) for name in ("reasons", "label", "unknown")}
    return validate(ExplainConfig, {**values, "queries": str(queries), "has_new_rows": bool(asked.new)})


def _as_predict_takes(asked: Asked) -> prediction.Asked:
    shared = ("graph", "pairs", "nodes", "top_k", "model", "unknown", "new")
    return prediction.Asked(**{name: getattr(asked, name) for name in shared})


def _check_targets(out: Path, asked: Asked) -> None:
    prediction_files.check_target(out, asked.force, 0)
    html = asked.html
    if html is None:
        return
    if html.suffix.lower() not in (".html", ".htm") or html.is_dir():
        raise InputError(f"--html must be an .html file, not {html}.")
    if not html.absolute().parent.is_dir():
        raise InputError(f"There is no folder {html.parent} for --html. Make it, or choose another place.")
    if html.exists() and not asked.force:
        raise InputError(f"{html} already exists. Choose another --html, or add --force to replace it.")


def _subject(run: Path, plan: RunPlan) -> Subject:
    labels = plan.labels
    table = None if plan.seeds_are_edges else plan.graph.node_types[plan.node_type].name
    if labels is None:
        return Subject(run.absolute().name, table, has_log_odds=False)
    return Subject(run.absolute().name, table, labels.kind != "regression", labels.question)


def _write(pieces: Path, out: Path, asked: Asked, subject: Subject) -> None:
    """Join the files that the trainers wrote in `pieces` into `out`, and write the page if one is asked for."""
    files = sorted(pieces.glob("[0-9]*"))
    page = reasons_page(map(pq.read_table, files), subject) if asked.html else ""  # merging deletes the files
    rows = prediction_files.merge(files, out, None, asked.allow_formulas)
    print(f"Wrote {rows:,} reasons to {out}")
    if asked.html:
        write_atomically(asked.html, page)
        print(f"Wrote {asked.html}")
