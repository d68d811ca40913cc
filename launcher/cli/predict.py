"""`graphshard predict`."""

import json
import shutil
import sys
from contextlib import ExitStack
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from graphshard.common.files import locked_folder
from graphshard.common.settings import flag, only, validate
from graphshard.errors import InputError
from graphshard.launcher.backends.config import ClusterConfig
from graphshard.launcher.cli.flags import settings_from, with_flags
from graphshard.launcher.cli.train import locate_model
from graphshard.launcher.predictions.pinned_run import pinned_run
from graphshard.partition.config.text_options import TextOptions
from graphshard.partition.store.manifest import Manifest
from graphshard.trainer.config.alignment import align
from graphshard.trainer.config.choices import labelled_type
from graphshard.trainer.config.settings import QUERIES_FILE, PredictConfig, TrainConfig, saved_config
from graphshard.trainer.run import checkpoint_index
from graphshard.trainer.run.store import METRICS_FILE, RUN_FILE, FolderStore

_LEFT_OUT = {
    "all": "Left out partners from the train, val and test edges (--known all). For recall on held-out edges, "
    "use --known train.",
    "train": "Left out partners from the training edges only (--known train).",
}


class _Flags(TextOptions, ClusterConfig):
    pass


@with_flags(input=TextOptions, cluster=ClusterConfig)
def predict(
    run: Annotated[Path, typer.Argument(help="The folder that `train` wrote.")],
    out: Annotated[Path, typer.Option(help="The .parquet, .csv or .xlsx file to write.")],
    graph: Annotated[
        Path | None, typer.Option(help="Other parts, whose types and columns have the same names.")
    ] = None,
    embeddings: Annotated[bool, typer.Option(help="Add each node's embedding.")] = False,
    pairs: Annotated[Path | None, typer.Option(help="link, edge: score this table's `src`, `dst` pairs.")] = None,
    nodes: Annotated[
        Path | None, typer.Option(help="A table with `id`: the nodes to label, or to find partners for.")
    ] = None,
    top_k: Annotated[int | None, typer.Option(help="link: how many partners. Default: 10.")] = None,
    known: Annotated[
        Literal["train", "all"] | None, typer.Option(help="link: the edges whose partners to leave out. Default: all.")
    ] = None,
    model: Annotated[str | None, typer.Option(help="FILE.py:Class, if your model's file has moved.")] = None,
    force: Annotated[bool, typer.Option(help="Replace --out.")] = False,
    **flags: Any,
) -> None:
    """Write a trained model's predictions, under your own IDs."""
    from graphshard.launcher.job.runner import Program, run_job
    from graphshard.launcher.job.servers import Graph
    from graphshard.launcher.predictions import files as prediction_files
    from graphshard.launcher.predictions.queries import write_queries
    from graphshard.launcher.protocol.messages import RunPrediction

    settings = settings_from(_Flags, flags)
    cluster, text = only(ClusterConfig, settings), only(TextOptions, settings)
    if text.model_fields_set and not (pairs or nodes):
        raise InputError(
            f"{flag(min(text.model_fields_set))} describes the file of --pairs or --nodes, and none is given."
        )
    with ExitStack() as stack:
        pinned = stack.enter_context(pinned_run(run))
        saved = checkpoint_index.latest(FolderStore(pinned), verify=False)
        if saved is None or "config" not in saved.manifest:
            raise InputError(f"{run} holds no checkpoint of `graphshard train`. Give the folder that was its --out.")
        config, model_file = _with_model(saved_config(saved.manifest["config"]), model)
        parts, trained_on = (
            Graph.at(graph or _trained_parts(run)),
            Manifest.model_validate(saved.manifest["trained_on"]),
        )
        if not graph and parts.manifest.fingerprint != saved.manifest["graph"]:
            raise InputError(f"{parts.folder} is no longer the graph that was trained on. To use it, add --graph.")
        alignment = align(trained_on, parts.manifest, config)
        request = _request(config, embeddings, pairs, nodes, top_k, known)
        rows = sum(kind.count for kind in parts.manifest.vertex_types) if embeddings and not nodes else 0
        if config.task in ("node", "graph") and not nodes:
            rows = parts.manifest.node_types[alignment.stored_node_type[labelled_type(trained_on, config)]].count
        prediction_files.check_target(out, force, rows)

        remarks = list(alignment.remarks)
        if not (run / METRICS_FILE).exists():
            remarks.append(f"{run} has not finished. Using its best weights as of step {saved.manifest['step']}.")
        exchange = stack.enter_context(locked_folder(out.absolute().parent, f".{out.name}.partial-"))
        if queries := pairs or nodes:
            remarks += write_queries(
                queries, bool(pairs), trained_on, config, exchange / QUERIES_FILE, text, parts.manifest.clock
            )
        for remark in remarks:
            _warn(remark)
        order = RunPrediction(config=config, request=request)
        clear = lambda: shutil.rmtree(exchange / "rows", ignore_errors=True)  # noqa: E731
        run_job(parts, cluster, Program(order, model_file, pinned, False, exchange, clear))
        rows = prediction_files.merge(sorted(exchange.glob("rows/[0-9]*")), out, request.top_k, _warn)
    if request.top_k:
        print(_LEFT_OUT[request.known])
    print(f"Wrote {rows:,} rows to {out}")


def _warn(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def _with_model(config: TrainConfig, model: str | None) -> tuple[TrainConfig, Path | None]:
    if model and not (".py:" in model and ".py:" in (config.model or "")):
        raise InputError(
            f"--model gives the new place of your own model's file, and this run's model is {config.model}."
        )
    return locate_model(config.model_copy(update={"model": model or config.model}))


def _trained_parts(run: Path) -> Path:
    try:
        folder = Path(json.loads((run / RUN_FILE).read_bytes())["parts"])
    except (OSError, ValueError, KeyError, TypeError):
        raise InputError(f"{run / RUN_FILE} does not say where the parts are. Give them with --graph.") from None
    if not folder.is_dir():
        raise InputError(f"The parts that {run / RUN_FILE} names, {folder}, are gone. Give their place with --graph.")
    return folder


def _request(
    config: TrainConfig, embeddings: bool, pairs: Path | None, nodes: Path | None, top_k: int | None, known: str | None
) -> PredictConfig:
    if known and not (nodes and config.task == "link"):
        raise InputError("--known says which partners --nodes leaves out. Give both, for a link model.")
    if config.task == "edge":
        if not pairs or nodes or embeddings or top_k is not None:
            raise InputError("For an edge model give --pairs FILE, and none of --nodes, --top-k and --embeddings.")
    elif config.task != "link":
        if pairs or top_k is not None:
            raise InputError(f"--pairs and --top-k are for link models, and this is a {config.task} model.")
        if nodes and config.task == "graph":
            raise InputError("--nodes is for node and link models, and this is a graph model.")
    elif sum(map(bool, (embeddings, pairs, nodes))) != 1 or (top_k is not None and not nodes):
        raise InputError("For a link model give one of: --pairs FILE; --nodes FILE with --top-k K; --embeddings.")
    queries = str(pairs or nodes) if pairs or nodes else None
    top_k = 10 if nodes and config.task == "link" and top_k is None else top_k
    return validate(
        PredictConfig, {"embeddings": embeddings, "top_k": top_k, "queries": queries, "known": known or "all"}
    )
