"""Brings a checkpoint of an earlier format up to date when it is opened. No other module knows those formats."""

from typing import Any

import numpy as np

from graphshard.common.files import fingerprint_of
from graphshard.errors import InputError
from graphshard.partition.store.manifest import Manifest
from graphshard.trainer.config.plan import RunPlan, metric_name
from graphshard.trainer.config.settings import TrainConfig

FORMAT_VERSION = 4


def migrated_manifest(stored: dict[str, Any], name: str) -> dict[str, Any] | None:
    """The content of the checkpoint manifest `name` in today's form, or None if it fails its fingerprint.

    An earlier format may be left with an empty `sha256`, and with `embeddings_have_ids` false.
    """
    version = stored["format_version"]
    if version > FORMAT_VERSION:
        raise InputError(
            f"{name} has format version {version}, and this graphshard reads up to {FORMAT_VERSION}. "
            "Upgrade graphshard."
        )
    if version != 1 and stored["fingerprint"] != fingerprint_of(stored):
        return None
    manifest = {"sha256": {}, "embeddings_have_ids": version >= 3, **stored}
    if version < 4 and "config" in stored:
        manifest["config"] = _migrated_settings(stored["config"], Manifest.model_validate(stored["trained_on"]))
    return manifest


def migrate_state(manifest: dict[str, Any], state: dict[str, dict[str, Any]]) -> None:
    """Change the content of a checkpoint's state.pt into today's form. `manifest` is its migrated manifest."""
    if "config" not in manifest:
        return
    plan = RunPlan(TrainConfig(**manifest["config"]), Manifest.model_validate(manifest["trained_on"]))
    best = state["values"]["best"]
    _complete_objective(state["objects"]["model"], plan)
    if best["weights"]:
        _complete_objective(best["weights"], plan)
    if manifest["format_version"] < 4:
        best["val"] = {metric_name(name, plan): value for name, value in best["val"].items()}


def _complete_objective(weights: dict[str, Any], plan: RunPlan) -> None:
    """Add the state that earlier weights lack for their objective. None leaves the objective as it is."""
    labels = plan.labels
    if labels is None:
        return
    kind = plan.config.label_kind or labels.kind
    prefix = "objective." if plan.config.task == "graph" else "head.objective."
    if kind in ("class", "multilabel"):
        weights.setdefault(f"{prefix}calibration._extra_state", None)
    if kind == "class":
        weights.setdefault(f"{prefix}_extra_state", None)
    if kind == "regression":
        scale = np.array([labels.mean, labels.spread], labels.dtype)
        if f"{prefix}mean" in weights:
            scale = np.array([weights.pop(f"{prefix}{name}").tolist() for name in ("mean", "spread")])
        weights.setdefault(f"{prefix}_extra_state", scale)


def _migrated_settings(stored: dict[str, Any], graph: Manifest) -> dict[str, Any]:
    settings = {"featureless": "learned", **stored}  # the only choice in format 1
    plan = RunPlan(TrainConfig(**settings), graph)
    settings["metric"] = metric_name(settings["metric"], plan)
    if plan.labels and settings["metric"] == "average_precision":
        # Its epochs so far were scored by the second class, and later ones are compared with them.
        settings["positive"] = str(plan.labels.names[1])
    return settings
