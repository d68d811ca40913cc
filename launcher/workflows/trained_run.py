"""Opens the run that `predict`, `load` or `--init-from` names."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from graphshard.common.files import needing_room
from graphshard.errors import InputError
from graphshard.launcher.job.program import Source
from graphshard.launcher.job.servers import Graph
from graphshard.launcher.predictions.pinned_run import pinned_run
from graphshard.launcher.workflows.checkpoints.place import CheckpointPlace, about_run, checkpoints_of
from graphshard.partition.store.manifest import Manifest, read_manifest
from graphshard.partition.store.part import Part
from graphshard.trainer.config.plan import RunPlan
from graphshard.trainer.config.settings import OLD_IDS_FILE, TrainConfig
from graphshard.trainer.run import checkpoint_index
from graphshard.trainer.run.store import METRICS_FILE, RUN_FILE
from graphshard.trainer.run.url_store import DEFAULT_TIMEOUT, is_url, open_store

if TYPE_CHECKING:
    import pyarrow as pa


def model_file(config: TrainConfig) -> Path | None:
    """The absolute path of the file of a user's own model; None for a built-in one, or for MODULE:Class."""
    if config.model is None or ".py:" not in config.model:
        return None
    return Path(config.model.rpartition(":")[0]).absolute()


def with_located_model(plan: RunPlan) -> RunPlan:
    """Make the path of a user's model absolute, so that every host and a later `predict` find it."""
    path = model_file(plan.config)
    if path is None:
        return plan
    if not path.is_file():
        raise InputError(f"There is no model file {path}. Give --model FILE.py:Class.")
    class_name = str(plan.config.model).rpartition(":")[2]
    return _with_model(plan, f"{path}:{class_name}")


def _with_model(plan: RunPlan, model: str) -> RunPlan:
    return replace(plan, config=plan.config.model_copy(update={"model": model}))


@dataclass(frozen=True)
class TrainedRun:
    """A run with a checkpoint: its folder, where its checkpoints can be read, the newest of them, and its plan."""

    folder: Path
    source: Source
    saved: checkpoint_index.Saved
    plan: RunPlan

    @property
    def remarks(self) -> list[str]:
        if (self.folder / METRICS_FILE).exists():
            return []
        return [f"{self.folder} has not finished. Using its best weights as of step {self.saved.manifest['step']}."]

    def plan_with_model(self, moved: str | None) -> RunPlan:
        """Its plan, once its model's file is found. `moved` is FILE.py:Class, if that file has moved."""
        if not moved:
            return with_located_model(self.plan)
        if self.plan.model.is_built_in or ":" not in moved:
            raise InputError(
                "--model gives the new place of your own model's file, and this run's model is "
                f"{self.plan.config.model}."
            )
        return with_located_model(_with_model(self.plan, moved))

    def graph(self, other: Path | None) -> Graph:
        """The `other` parts, or else those that it was trained on."""
        if other:
            return Graph.at(other)
        about = self.folder / RUN_FILE
        place = about_run(self.folder).get("parts")
        if not isinstance(place, str):
            raise InputError(f"{about} does not say where the parts are. Give them with --graph.")
        if not Path(place).is_dir():
            raise InputError(f"The parts that {about} names, {place}, are gone. Give their place with --graph.")
        graph = Graph.at(Path(place))
        if graph.manifest.fingerprint != self.saved.manifest["graph"]:
            raise InputError(f"{graph.folder} is no longer the graph that was trained on. To use it, add --graph.")
        return graph

    def supply_old_ids(self, graph: Manifest, exchange: Path) -> None:
        """Write the table of `old_ids` in `exchange`, if there is one."""
        table = self.old_ids(graph)
        if table is not None:
            import pyarrow.parquet as pq

            with needing_room(exchange):
                pq.write_table(table, exchange / OLD_IDS_FILE)

    def old_ids(self, graph: Manifest) -> "pa.Table | None":
        """The learned embeddings' keys and IDs, if `graph` has other nodes and the checkpoint no IDs."""
        if self.saved.manifest["embeddings_have_ids"] or self.plan.config.featureless != "learned":
            return None
        id_digests = {kind.name: kind.ids_sha256 for kind in graph.node_types}
        learned = [self.plan.graph.node_types[index] for index in self.plan.graph.featureless_types]
        changed = [kind.name for kind in learned if kind.ids_sha256 != id_digests[kind.name]]
        if not changed:
            return None
        folder = Path(about_run(self.folder).get("parts") or self.folder)
        try:
            old = read_manifest(folder, self.saved.manifest["graph"])
        except InputError:
            raise InputError(
                f"This graph has other {changed[0]} nodes than {self.folder} learned embeddings for, and that run is "
                f"from a release that kept their IDs only in its parts. Put those back in {folder}."
            ) from None
        return _featureless_ids(folder, old)


def _featureless_ids(folder: Path, manifest: Manifest) -> "pa.Table":
    """A table with the `key` and the user's `id` of each node without features, in the order of the keys."""
    import pyarrow as pa

    pieces = []
    for part_index in range(len(manifest.parts)):
        part = Part(folder, manifest, part_index)
        for node_type in manifest.featureless_types:
            nodes = manifest.node_range(part_index, node_type)
            keys = part["node_key"][nodes.start - part.start : nodes.stop - part.start].astype(np.int64)
            pieces.append(pa.table({"key": keys, "id": part.user_ids(node_type).cast(pa.large_string())}))
    return pa.concat_tables(pieces).sort_by("key")


@contextmanager
def open_run(
    run: Path, checkpoints: str | None = None, timeout: float = DEFAULT_TIMEOUT, pins: bool = True
) -> Iterator[TrainedRun]:
    """Open the run in the folder `run`. `checkpoints` is their place, if they have moved.

    With `pins`, checkpoints in a folder stay readable within the context, even if `train` goes on and deletes them.
    """
    place = CheckpointPlace(run, checkpoints or checkpoints_of(run), timeout)
    place.require_readable()
    with ExitStack() as stack:
        location = str(place)
        if pins and not is_url(location):
            location = str(stack.enter_context(pinned_run(Path(location))))
        saved = checkpoint_index.latest(open_store(location, timeout), verify=False)
        if saved is None or saved.is_of_script:
            remedy = "Give its place with --checkpoints" if place.shared else "Give the folder that was its --out"
            raise InputError(f"{place} holds no checkpoint of `graphshard train`. {remedy}.")
        yield TrainedRun(run, Source(location, bool(place.shared)), saved, saved.plan)
