"""graphshard's side of the speed benchmark, run under `graphshard launch`."""

import json
import sys
from collections.abc import Iterator

import torch
import workload

import graphshard as gs
from graphshard.trainer.config.plan import plan_run
from graphshard.trainer.config.settings import TrainConfig
from graphshard.trainer.loop import Training


def with_dgl_blocks(job: gs.Job, settings: dict) -> None:
    options = {name: settings[name] for name in ("fanout", "batch_size", "sampling")}
    if settings["fanout"][-1] == "all":
        options["stored_hop"] = "mean"
    loader = gs.NodeLoader(job, **options)
    if "gs.Dropout" in settings["phases"]:
        gs.Dropout()(torch.ones(1, 1))  # compiles its kernel, if this is the first run of this installation

    def epoch() -> Iterator[tuple]:
        for batch in loader:
            yield batch.dgl_blocks(), batch.x, batch.y

    workload.run(epoch, settings, {**workload.TORCH_DROPOUTS, "gs.Dropout": gs.Dropout})


def built_in_epoch(training: Training) -> Iterator[int]:
    """The steps of `graphshard train`, without the validation that DistDGL's side does not run either."""
    work = training._train_epoch()
    yield from [work.cost.input_nodes // work.steps] * work.steps


def built_in(job: gs.Job, settings: dict) -> None:
    names = ("fanout", "batch_size", "hidden", "dropout", "lr", "precision")
    config = TrainConfig(model="sage", **{name: settings[name] for name in names})
    training = Training(job._components, plan_run(config, job._components.manifest).config)
    workload.ready()
    for batch in training._loader:  # one step, which compiles its kernels if this is the first run of this installation
        training._train_step(batch)
        break
    del batch
    for _ in range(settings["phases"]["built-in"]):
        workload.timed("built-in", built_in_epoch(training))


def main() -> None:
    settings = json.loads(sys.argv[1])
    with gs.connect() as job:
        if "built-in" in settings["phases"]:
            built_in(job, settings)
        else:
            with_dgl_blocks(job, settings)


if __name__ == "__main__":
    main()
