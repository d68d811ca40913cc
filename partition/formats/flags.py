"""Applies the input flags on top of what a graph's own files say."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from graphshard.common.settings import validate
from graphshard.errors import InputError
from graphshard.partition.config.options import InputOptions
from graphshard.partition.config.sources import is_url
from graphshard.partition.config.spec import GraphSpec
from graphshard.partition.config.text_options import TextOptions
from graphshard.partition.formats.description import Description
from graphshard.partition.tables.matrices import is_matrix_file

Entries = dict[str, dict[str, Any]]  # of graph.yaml, by name


def with_flags(description: Description, given: InputOptions, names_are_taken: bool) -> Description:
    """With `names_are_taken`, the names in --features and --labels are of fields, and the reader has used them."""
    content = description.spec.model_dump(by_alias=True)
    nodes: Entries = {name: spec.model_dump() for name, spec in description.spec.node_types().items()}
    edges: Entries = content["edges"]
    content["nodes"] = nodes

    node_changes = _node_changes(given, description.base, names_are_taken)
    if node_changes and len(nodes) > 1:
        raise InputError("The graph has several node types, so --nodes, --features and --labels belong in graph.yaml.")
    for entry in nodes.values():
        entry |= node_changes
    for entry in edges.values():
        entry |= given.model_dump(include={"undirected", "reverse"}, exclude_unset=True)
    _set_reverses(edges, given.reverse_of)

    tables = [*nodes.values(), *edges.values()]
    for entry in tables:
        if entry["encode"] is None and (entry["file"] is not None or entry["table"] is not None):
            entry["encode"] = given.encode
    if content["graphs"]:
        tables.append(content["graphs"])
    for entry in tables:
        entry |= given.model_dump(include={*TextOptions.model_fields, "label_kind"}, exclude_none=True)
    return replace(description, spec=validate(GraphSpec, content, "the input flags"))


def _node_changes(given: InputOptions, base: Path, names_are_taken: bool) -> dict[str, Any]:
    """The keys of the node type's entry that --nodes, --features and --labels set."""
    changes: dict[str, Any] = {}
    if given.nodes is not None:
        changes["file"] = _located(given.nodes, base)
        changes["table"] = None
    if given.features and is_matrix_file(given.features):
        changes["features"] = _located(given.features, base)
    elif given.features and not names_are_taken:
        changes["features"] = given.features.split(",")
    if given.labels and is_matrix_file(given.labels):
        changes["label"] = _located(given.labels, base)
    elif given.labels and not names_are_taken:
        changes["label"] = given.labels
    return changes


def _located(files: Any, base: Path) -> Any:
    """A flag's paths start from the working folder, and those of graph.yaml from `base`."""
    if isinstance(files, list):
        return [_located(file, base) for file in files]
    if not isinstance(files, str) or is_url(files) or base == Path():
        return files
    return str(Path(files).absolute())


def _set_reverses(edges: Entries, reverse_of: dict[str, str]) -> None:
    """Each name of --reverse-of is an edge table or, failing that, a value in a `relation` column."""
    with_relations = [entry for entry in edges.values() if entry["relation"]]
    for name, other in reverse_of.items():
        if name in edges and not edges[name]["relation"]:
            edges[name]["reverse_of"] = other
        elif with_relations:
            entry = with_relations[0]
            entry["reverse_of"] = {**(entry["reverse_of"] or {}), name: other}
        else:
            raise InputError(f"--reverse-of names {name!r}, but the edge types are {', '.join(edges)}.")
