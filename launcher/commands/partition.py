"""`graphshard partition`."""

from pathlib import Path
from typing import Annotated, Any

import typer
from pydantic import Field

from graphshard.errors import InputError
from graphshard.launcher.commands.inspect import print_summary
from graphshard.launcher.flags import only, settings_from, with_flags
from graphshard.launcher.signals import handling_signals
from graphshard.partition.manifest import LabelKind
from graphshard.partition.options import PartitionOptions
from graphshard.partition.settings import Settings, flag, validate
from graphshard.partition.spec import GraphSpec, read_spec


class InputFlags(Settings):
    edges: str | None = Field(None, description="CSV or Parquet with `src` and `dst`: a file, folder or glob.")
    nodes: str | None = Field(None, description="A table with `id`, and optionally `label` and `split`.")
    features: str | None = Field(None, description="A .npy or sparse .npz file with a row for each node.")
    labels: str | None = Field(None, description="A .npy file of labels, or the label column's name.")
    label_kind: LabelKind | None = Field(None, description="By default, what the labels look like.")
    undirected: bool = Field(False, description="Store each distinct pair once in both directions.")


class _Flags(InputFlags, PartitionOptions):
    pass


@with_flags(input=InputFlags, cut=PartitionOptions)
def partition(
    out: Annotated[Path, typer.Option(help="The folder to write.")],
    graph: Annotated[Path | None, typer.Argument(help="A graph.yaml, in place of the input flags.")] = None,
    **flags: Any,
) -> None:
    """Cut a graph into parts."""
    settings = settings_from(_Flags, flags)
    spec, base = _spec(graph, only(InputFlags, settings))
    from rich.console import Console

    from graphshard.partition import pipeline

    with handling_signals(), Console(stderr=True).status("Starting") as status:
        outcome = pipeline.partition(spec, base, out, only(PartitionOptions, settings), status.update)
    if any(edge_set.undirected for edge_set in outcome.manifest.edge_sets):
        print(f"Merged {outcome.merged_repeats:,} rows that repeated an undirected pair.")
    print_summary(outcome.manifest)
    print(f"Wrote {out}")


def _spec(graph: Path | None, given: InputFlags) -> tuple[GraphSpec, Path]:
    if graph:
        if given.model_fields_set:
            raise InputError(f"{graph} describes the input, so {flag(min(given.model_fields_set))} belongs in it.")
        return read_spec(graph), graph.parent
    if not given.edges:
        raise InputError("Give a graph.yaml, or --edges FILE.")
    nodes = {"file": given.nodes, "features": given.features, "label": given.labels, "label_kind": given.label_kind}
    edges = {"file": given.edges, "undirected": given.undirected}
    return validate(GraphSpec, {"nodes": {"node": nodes}, "edges": {"edge": edges}}), Path()
