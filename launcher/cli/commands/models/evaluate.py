"""`graphshard evaluate`."""

import json
import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import Annotated, Any

import typer

from graphshard.launcher.backends.config import JobConfig
from graphshard.launcher.cli.commands.models.options import (
    MovedModel,
    OtherGraph,
    RunFolder,
)
from graphshard.launcher.cli.flags import with_flags
from graphshard.launcher.workflows.running import is_follower
from graphshard.launcher.workflows.settings import PredictFlags, settings_from
from graphshard.partition.config.text_options import TextOptions


@with_flags(input=TextOptions, cluster=JobConfig)
def evaluate(
    run: RunFolder,
    graph: OtherGraph = None,
    labels: Annotated[
        Path | None, typer.Option(help="Other labels, as for `train`. Without a `split` column, all are of the test.")
    ] = None,
    model: MovedModel = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print what metrics.json would hold.")] = False,
    **flags: Any,
) -> None:
    """Score a trained model as it is, on newer parts or labels."""
    from graphshard.launcher.report.display import format_metrics
    from graphshard.launcher.workflows import evaluation

    with redirect_stdout(sys.stderr):  # standard output has the scores alone
        metrics = evaluation.evaluate(run, evaluation.Scored(graph, labels, model), flags)
    if is_follower(settings_from(PredictFlags, flags)):
        return
    if as_json:
        print(json.dumps(metrics, indent=1))
        return
    baseline = metrics.get("baseline")
    for split in filter(metrics.get, ("val", "test")):
        print(f"{split}: {format_metrics(metrics[split])}")
        if baseline:
            print(f"  without the graph: {format_metrics(baseline[split])}")
    if baseline:
        print(f"Without the graph, {baseline['name']} gives those scores.")
    if "ranked_against" in metrics:
        print(f"Edges were ranked against {metrics['ranked_against']}.")
