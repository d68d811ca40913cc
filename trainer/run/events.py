"""What the training loop reports while it runs."""

from typing import NamedTuple

from pydantic import BaseModel

from graphshard.common.messages import Message
from graphshard.trainer.config.rules.record import Choices

Metrics = dict[str, float]
MANY_EPOCHS = 50  # a run with more neither prints nor saves each quick epoch


class Notice(Message):
    """A warning for the user."""

    text: str


class Trying(Message):
    """A candidate's trial begins. `done` of the `total` candidates have had theirs."""

    name: str
    steps: int
    done: int
    total: int


class Chosen(Message):
    """The run's settings are settled."""

    choices: Choices


class StepDone(Message):
    """A line of log.jsonl. `seeds` and `loss` are of the global batch."""

    epoch: int
    step: int
    seeds: int
    loss: float
    total_steps: int


class EpochDone(Message):
    """A line of epochs.jsonl."""

    epoch: int
    loss: float
    val: Metrics
    seconds: float
    val_seconds: float
    seeds_per_second: float
    stage_seconds: dict[str, float]
    remote_share: float
    cache_hit_rate: float
    input_nodes: float  # the mean for a step and trainer
    received_bytes: int  # over all hosts
    bottleneck: str
    ranks: list[dict[str, float]]
    total_epochs: int


class Resumed(Message):
    step: int


class Baseline(BaseModel):
    """What a cheap method scores without the graph. `name` follows the words "Without the graph,"."""

    name: str
    val: Metrics
    test: Metrics


class Result(Message):
    """The content of metrics.json. `epoch` is 0 if a warm start has kept its starting weights."""

    val: Metrics
    test: Metrics
    epoch: int
    ranked_against: str | None = None
    baseline: Baseline | None = None
    starting_val: Metrics | None = None  # of a warm start: what its starting weights score on validation


class Trained(NamedTuple):
    batch_size: int  # over all ranks
    losses: list[float]
    test: Metrics


class SelfTested(Message):
    trained: dict[str, Trained]
    gigabytes_per_second: dict[str, list[float]]  # for each path, each rank's rate
