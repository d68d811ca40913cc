"""Opens the run that `predict`, `load` or `--init-from` names."""

import json
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from graphshard.common.files import needing_room
from graphshard.errors import InputError
from graphshard.launcher.job.program import Source
from graphshard.launcher.job.servers import Graph
from graphshard.launcher.predictions.pinned_run import pinned_run
from graphshard.partition.store.manifest import Manifest, read_manifest
from graphshard.partition.store.part import Part
from graphshard.trainer.config.settings import BUILT_IN_MODELS, OLD_IDS_FILE, TrainConfig, saved_config
from graphshard.trainer.run import checkpoint_index
from graphshard.trainer.run.store import METRICS_FILE, RUN_FILE
from graphshard.trainer.run.url_store import is_url, open_store


def about_run(run: Path) -> dict[str, Any]:
    """The content of run.json; {} if that is missing or damaged."""
    try:
        return dict(json.loads((run / RUN_FILE).read_bytes()))
    except (OSError, ValueError, TypeError):
        return {}


def checkpoints_of(run: Path) -> str | None:
    """The --checkpoints that a run was last given."""
    return about_run(run).get("cluster", {}).get("checkpoints") or None


def locate_model(config: TrainConfig) -> tuple[TrainConfig, Path | None]:
    """Make the path of a user's model absolute, so that every host and a later `predict` find it."""
    if config.model is None or config.model in BUILT_IN_MODELS:
        return config, None
    file, _, class_name = config.model.rpartition(":")
    path = Path(file).absolute()
    if not path.is_file():
        raise InputError(f"There is no model file {path}. Give --model FILE.py:Class.")
    return config.model_copy(update={"model": f"{path}:{class_name}"}), path


@dataclass(frozen=True)
class TrainedRun:
    folder: Path
    source: Source
    saved: checkpoint_index.Saved
    config: TrainConfig
    trained_on: Manifest

    @property
    def remarks(self) -> list[str]:
        if (self.folder / METRICS_FILE).exists():
            return []
        return [f"{self.folder} has not finished. Using its best weights as of step {self.saved.manifest['step']}."]

    def with_model(self, model: str | None) -> tuple[TrainConfig, Path | None]:
        """Its settings and its model's file, which `model` says has moved."""
        if model and not (".py:" in model and ".py:" in (self.config.model or "")):
            raise InputError(
                f"--model gives the new place of your own model's file, and this run's model is {self.config.model}."
            )
        return locate_model(self.config.model_copy(update={"model": model or self.config.model}))

    def graph(self, other: Path | None) -> Graph:
        """The `other` parts, or else those that it was trained on."""
        if other:
            return Graph.at(other)
        about = self.folder / RUN_FILE
        if not isinstance(place := about_run(self.folder).get("parts"), str):
            raise InputError(f"{about} does not say where the parts are. Give them with --graph.")
        if not Path(place).is_dir():
            raise InputError(f"The parts that {about} names, {place}, are gone. Give their place with --graph.")
        graph = Graph.at(Path(place))
        if graph.manifest.fingerprint != self.saved.manifest["graph"]:
            raise InputError(f"{graph.folder} is no longer the graph that was trained on. To use it, add --graph.")
        return graph

    def supply_old_ids(self, graph: Manifest, exchange: Path) -> None:
        """Write the IDs of the learned embeddings, if `graph` has other nodes and the checkpoint has no IDs."""
        import pyarrow as pa
        import pyarrow.parquet as pq

        old, now = self.trained_on, {kind.name: kind.ids_sha256 for kind in graph.node_types}
        learned = old.featureless_types if self.config.featureless == "learned" else []
        changed = [
            old.node_types[i].name for i in learned if old.node_types[i].ids_sha256 != now[old.node_types[i].name]
        ]
        if not changed or self.saved.manifest["format_version"] >= checkpoint_index.FIRST_WITH_IDS:
            return
        folder = Path(about_run(self.folder).get("parts") or self.folder)
        try:
            stored = read_manifest(folder, self.saved.manifest["graph"])
        except InputError:
            raise InputError(
                f"This graph has other {changed[0]} nodes than {self.folder} learned embeddings for, and that run is "
                f"from a release that kept their IDs only in its parts. Put those back in {folder}."
            ) from None
        pieces = []
        for part in (Part(folder, stored, index) for index in range(len(stored.parts))):
            for index in learned:
                nodes = stored.node_range(part.index, index)
                keys = part["node_key"][nodes.start - part.start : nodes.stop - part.start].astype(np.int64)
                pieces.append(pa.table({"key": keys, "id": part.user_ids(index).cast(pa.large_string())}))
        with needing_room(exchange):
            pq.write_table(pa.concat_tables(pieces).sort_by("key"), exchange / OLD_IDS_FILE)


@contextmanager
def open_run(run: Path, checkpoints: str | None = None) -> Iterator[TrainedRun]:
    """`checkpoints` is their place, if they have moved. In a folder they stay readable while `train` goes on."""
    shared = checkpoints or checkpoints_of(run)
    with nullcontext(shared) if shared and is_url(shared) else pinned_run(Path(shared or run)) as place:
        saved = checkpoint_index.latest(open_store(str(place)), verify=False)
        if saved is None or "config" not in saved.manifest:
            remedy = "Give its place with --checkpoints" if shared else "Give the folder that was its --out"
            raise InputError(f"{shared or run} holds no checkpoint of `graphshard train`. {remedy}.")
        config, trained_on = saved_config(saved.manifest["config"]), Manifest(**saved.manifest["trained_on"])
        yield TrainedRun(run, Source(str(place), bool(shared)), saved, config, trained_on)
