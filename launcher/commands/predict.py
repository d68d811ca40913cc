"""`graphshard predict`."""

import json
import shutil
from pathlib import Path
from typing import Annotated, Any

import typer

from graphshard.errors import InputError
from graphshard.launcher.cluster import ClusterConfig
from graphshard.launcher.commands.train import locate_model
from graphshard.launcher.flags import settings_from, with_flags
from graphshard.partition.manifest import Manifest
from graphshard.partition.output import locked_folder
from graphshard.partition.settings import validate
from graphshard.trainer import checkpoint_index
from graphshard.trainer.choices import require_same_columns
from graphshard.trainer.config import QUERIES_FILE, PredictConfig, TrainConfig
from graphshard.trainer.run_folder import RunFiles, RunFolder


@with_flags(cluster=ClusterConfig)
def predict(
    run: Annotated[Path, typer.Argument(help="The folder that `train` wrote.")],
    out: Annotated[Path, typer.Option(help="The .parquet or .csv file to write.")],
    graph: Annotated[Path | None, typer.Option(help="Other parts with the same columns.")] = None,
    embeddings: Annotated[bool, typer.Option("--embeddings", help="Add each node's embedding.")] = False,
    pairs: Annotated[Path | None, typer.Option(help="link: score this table's `src`, `dst` pairs.")] = None,
    nodes: Annotated[Path | None, typer.Option(help="link: find partners for this table's `id` column.")] = None,
    top_k: Annotated[int | None, typer.Option(help="link: how many partners. Default: 10.")] = None,
    model: Annotated[str | None, typer.Option(help="FILE.py:Class, if your model's file has moved.")] = None,
    force: Annotated[bool, typer.Option("--force", help="Replace --out.")] = False,
    **flags: Any,
) -> None:
    """Write a trained model's predictions, under your own IDs."""
    from graphshard.launcher import prediction_files
    from graphshard.launcher.job_runner import Program, run_job
    from graphshard.launcher.servers import Graph

    cluster = settings_from(ClusterConfig, flags)
    saved = checkpoint_index.latest(RunFolder(RunFiles(run)))
    if saved is None or "config" not in saved.manifest:
        raise InputError(f"{run} holds no checkpoint of `graphshard train`. Give the folder that was its --out.")
    config = TrainConfig(**saved.manifest["config"])
    if model and not (".py:" in model and ".py:" in (config.model or "")):
        raise InputError(
            f"--model gives the new place of your own model's file, and this run's model is {config.model}."
        )
    config, model_file = locate_model(config.model_copy(update={"model": model or config.model}))
    parts = Graph.at(graph or _trained_parts(run))
    if not graph and parts.manifest.fingerprint != saved.manifest["graph"]:
        raise InputError(f"{parts.folder} is no longer the graph that was trained on. To use it anyway, add --graph.")
    require_same_columns(Manifest.model_validate(saved.manifest["trained_on"]), parts.manifest, config)
    request = _request(config, embeddings, pairs, nodes, top_k)
    prediction_files.check_target(out, force)

    with locked_folder(out.absolute().parent, f".{out.name}.partial-") as exchange:
        if queries := pairs or nodes:
            prediction_files.write_queries(queries, bool(pairs), parts.manifest, config, exchange / QUERIES_FILE)
        order = {"kind": "predict", "config": config.model_dump(), "request": request.model_dump()}
        clear = lambda: shutil.rmtree(exchange / "rows", ignore_errors=True)  # noqa: E731
        run_job(parts, cluster, Program(order, model_file, run.absolute(), False, exchange, clear))
        rows = prediction_files.merge(sorted(exchange.glob("rows/[0-9]*")), out, request.top_k)
    print(f"Wrote {rows:,} rows to {out}")


def _trained_parts(run: Path) -> Path:
    from graphshard.launcher.run_lock import RUN_FILE

    try:
        folder = Path(json.loads((run / RUN_FILE).read_bytes())["parts"])
    except (OSError, ValueError, KeyError):
        raise InputError(f"{run / RUN_FILE} does not say where the parts are. Give them with --graph.") from None
    if not folder.is_dir():
        raise InputError(f"The run's parts are no longer at {folder}. Give their new place with --graph.")
    return folder


def _request(
    config: TrainConfig, embeddings: bool, pairs: Path | None, nodes: Path | None, top_k: int | None
) -> PredictConfig:
    if config.task != "link":
        if pairs or nodes or top_k is not None:
            raise InputError(f"--pairs, --nodes and --top-k are for link models, and this is a {config.task} model.")
    elif sum(map(bool, (embeddings, pairs, nodes))) != 1 or (top_k is not None and not nodes):
        raise InputError("For a link model give one of: --pairs FILE; --nodes FILE with --top-k K; --embeddings.")
    queries = str(pairs or nodes) if pairs or nodes else None
    top_k = 10 if nodes and top_k is None else top_k
    return validate(PredictConfig, {"embeddings": embeddings, "top_k": top_k, "queries": queries})
