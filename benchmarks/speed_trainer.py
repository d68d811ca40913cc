"""graphshard's side of the speed benchmark, run under `graphshard launch`."""

import sys
from collections.abc import Iterator

import workload

import graphshard as gs
from graphshard.trainer.config.choices import resolve
from graphshard.trainer.config.settings import TrainConfig
from graphshard.trainer.loop import Training


def built_in_epoch(training: Training) -> Iterator[int]:
    """The steps of `graphshard train`, without the validation that DistDGL's side does not run either."""
    rows = training._train_epoch().cost.rows
    steps = len(training._loader)
    yield from [rows.total() // steps] * steps


def loader_only(job: gs.Job, epochs: int) -> None:
    loader = gs.NodeLoader(job, fanout=workload.FANOUT, batch_size=workload.BATCH)
    workload.run(lambda: ((batch.dgl_blocks(), batch.x, batch.y) for batch in loader), epochs, train_epochs=0)


def main() -> None:
    loader_epochs, built_in_epochs = map(int, sys.argv[1:])
    with gs.connect() as job:
        loader_only(job, loader_epochs)
        if built_in_epochs:
            config = TrainConfig(
                fanout=workload.FANOUT,
                batch_size=workload.BATCH,
                hidden=workload.HIDDEN,
                dropout=workload.DROPOUT,
                lr=workload.LEARNING_RATE,
            )
            training = Training(job._components, resolve(config, job._components.manifest))
            for _ in range(built_in_epochs):
                workload.timed("built_in", built_in_epoch(training))


if __name__ == "__main__":
    main()
