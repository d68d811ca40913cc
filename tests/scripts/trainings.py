"""Runs several trainings in one job, since starting a cluster costs more than they do.

Arguments: a folder, and JSON that maps each run's name to its settings. Besides those of `train`:
`folder` (another run's, to resume it), `cache` (false drops it), `records` (false writes down no batches),
`predict`, `defaults` (true applies the rules) and `rivals` (the settings of each candidate, in place of the rules').
"""

import json
import sys
from contextlib import contextmanager, nullcontext
from pathlib import Path
from unittest import mock

import psutil
import pyarrow as pa
import pyarrow.parquet as pq
import torch

import graphshard as gs
from graphshard.trainer.config.plan import plan_run
from graphshard.trainer.config.rules import choosing
from graphshard.trainer.config.rules.choosing import plan_with_rules
from graphshard.trainer.config.rules.proposal import Candidate, Choice, Proposal
from graphshard.trainer.config.settings import PredictConfig, TrainConfig
from graphshard.trainer.loop import Training
from graphshard.trainer.run.checkpoint import Checkpoints
from graphshard.trainer.run.store import FolderStore
from graphshard.trainer.selection import choose


def recording(loader, client, path):
    """Write down each batch's seeds and sampled edges, by key."""
    from graphshard.server.tables import key_table

    original = type(loader).__iter__

    class Recording(type(loader)):
        def __iter__(self):
            for batch in original(self):
                keys = torch.from_numpy(client.fetch(key_table(client.manifest), batch._subgraph.nodes))
                blocks = batch._subgraph.blocks if len(batch) else []
                edges = [torch.stack([keys[b.src.cpu()], keys[b.dst.cpu()]], 1).tolist() for b in blocks]
                with open(path, "a") as file:
                    seeds = batch.index[: len(batch)].tolist()
                    print(json.dumps({"seeds": seeds, "rows": len(batch.index), "edges": edges}), file=file)
                yield batch

    loader.__class__ = Recording


@contextmanager
def proposing(*rivals, **shared):
    """In place of the rules: the `shared` settings, and a candidate named a, b, ... for each of the `rivals`."""
    candidates = [Candidate(chr(ord("a") + at), [Choice(rival, "its own")]) for at, rival in enumerate(rivals)]
    proposal = Proposal([Choice(shared, "for all")], candidates)
    with mock.patch.object(choosing, "_rule_for", lambda facts: lambda facts, given: proposal):
        yield


def resolved(own, settings):
    """The settings as the launcher hands them on, with --labels read into the run. After any trial, the winner's."""
    from graphshard.launcher.job.label_file import read_labels

    settings = dict(settings)
    rivals, defaults = settings.pop("rivals", None), settings.pop("defaults", False)
    config, manifest = TrainConfig(**settings), own.manifest
    if config.labels:
        labels, _ = read_labels(manifest, config, None)
        labels.write(own.supervisor.run)
        config, manifest = labels.as_target(config, manifest)
    if not (rivals or defaults):
        return plan_run(config, manifest).config
    with proposing(*rivals) if rivals else nullcontext():
        plan, choices = plan_with_rules(config, manifest)
    return choose(own, choices) if choices else plan.config


def run(job, out, runs):
    own = job._components
    for name, given in runs.items():
        settings = dict(given)
        folder = out / settings.pop("folder", name)
        folder.mkdir(parents=True, exist_ok=True)
        own.supervisor.run = FolderStore(folder)
        own.checkpoints = Checkpoints(own.ranks, own.supervisor, own.client.local)
        keeps_cache, predicts = settings.pop("cache", True), settings.pop("predict", False)
        dies_at, records, cache = settings.pop("die_at", None), settings.pop("records", True), own.features.cache
        training = Training(job._components, resolved(own, settings))
        if not keeps_cache:
            own.features.cache = {}
        if records:
            recording(training._loader, own.client, folder / f"batches-{job.rank}.jsonl")
        if dies_at:
            die_at(training, dies_at)
        try:
            training.run()
        except InterruptedError:
            own.ranks.barrier()
        if not keeps_cache:
            own.features.cache = cache
        if predicts:
            with torch.no_grad():
                tables = list(training._task.predict(PredictConfig(embeddings=True), None))
            if tables:
                joined = pa.concat_tables(table.set_column(*as_text(table)) for table in tables)
                pq.write_table(joined, folder / f"rows-{job.rank}.parquet")


def as_text(table):
    return table.schema.get_field_index("id"), "id", table["id"].cast(pa.large_string())


def die_at(training, last_step):
    add_step = training._logs.add_step

    def add(epoch, step, *rest):
        add_step(epoch, step, *rest)
        if step == last_step:
            raise InterruptedError

    training._logs.add_step = add


def mapped_parts(process):
    folders = {name for entry in process.memory_maps() for name in Path(entry.path).parent.parts}
    return sorted(name for name in folders if name.startswith("part-0"))


if __name__ == "__main__":
    with gs.connect() as job:
        run(job, Path(sys.argv[1]), json.loads(sys.argv[2]))
        agent = psutil.Process().parent()
        parts = sorted({part for process in [agent, *agent.children(recursive=True)] for part in mapped_parts(process)})
        Path(sys.argv[1], f"mapped-{job.rank}.json").write_text(json.dumps(parts))
        job._components.ranks.barrier()
