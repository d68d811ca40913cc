"""Starts a search in a folder, or takes up the one that is there."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from graphshard.common.files import checksum
from graphshard.common.settings import flag, format_value
from graphshard.errors import InputError
from graphshard.launcher.workflows.settings import TrainRequest
from graphshard.launcher.workflows.tuning.record import BEST_FOLDER, TRIALS_FOLDER, SearchRecord
from graphshard.launcher.workflows.tuning.space import MODEL_ARGUMENT, Space
from graphshard.partition.store.manifest import Manifest
from graphshard.trainer.run.store import REPORT_FILE


def open_search(out: Path, graph: Manifest, request: TrainRequest, space: Space) -> SearchRecord:
    """The search in `out`, or a new one. `space` is empty unless the user gave one. Nothing is written."""
    named = {name: value for name, value in request.training.items() if value is not None}
    flags = json.loads(json.dumps(named | request.text.model_dump(exclude_unset=True), default=str))
    stored = SearchRecord.read(out)
    if stored and stored.metric:  # until the first trial has ended, a mistake in the flags can still be mended
        _require_same_search(out, stored, graph, flags, space)
        return stored
    if not stored:
        _require_free(out)
    _require_apart(flags, space)
    return SearchRecord(graph=graph.fingerprint, labels=_labels_checksum(flags), flags=flags, space=space)


def _labels_checksum(flags: Mapping[str, Any]) -> str | None:
    path = Path(flags.get("labels", ""))
    return checksum(path) if path.is_file() else None


def _require_free(out: Path) -> None:
    for name in (TRIALS_FOLDER, BEST_FOLDER, REPORT_FILE):
        if (out / name).exists():
            raise InputError(f"{out} is not a search, and its {name} would be overwritten. Choose another --out.")


def _require_apart(flags: Mapping[str, Any], space: Space) -> None:
    fixed = [*flags, *(f"{MODEL_ARGUMENT}{name}" for name in flags.get("model_args", {}))]
    for name in fixed:
        if name in space:
            raise InputError(f"{name} is both in the space and among the fixed settings. Leave it out of one.")


def _require_same_search(
    out: Path, stored: SearchRecord, graph: Manifest, flags: Mapping[str, Any], space: Space
) -> None:
    if stored.graph != graph.fingerprint:
        raise InputError(f"{out} holds a search on another graph. Give the same parts, or choose another --out.")
    remedy = "out to resume it, or choose another --out."
    for name, value in flags.items():
        if value != stored.flags.get(name):
            then = format_value(stored.flags.get(name, "left out"))
            raise InputError(f"{out} holds a search with {flag(name)} {then}. Leave that setting {remedy}")
    if space and space != stored.space:
        raise InputError(f"{out} holds a search of another space. Leave --space {remedy}")
    if stored.labels != _labels_checksum(stored.flags):
        raise InputError(
            f"{stored.flags['labels']} has changed or moved since the search in {out} began. Put it back, or choose "
            "another --out."
        )
