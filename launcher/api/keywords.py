"""The types of the keyword arguments that stand for flags. A test holds them equal to the settings."""

import os
from collections.abc import Mapping, Sequence
from typing import Any, Literal, TypedDict

StrPath = str | os.PathLike[str]


class ConnectKeywords(TypedDict, total=False):
    device: Literal["auto", "cpu", "cuda"]
    cache: str
    gpu_cache: str
    scratch: StrPath
    checkpoints: StrPath
    interface: str
    timeout: float
    tls: bool


class PredictKeywords(ConnectKeywords, total=False):
    local_hosts: int
    hosts: StrPath
    stage: StrPath
    ssh: str
    python: str
    env: Mapping[str, str]
    trainers_per_host: int
    max_restarts: int
    servers: StrPath
    min_hosts: int
    encoding: str
    delimiter: str
    comment: str
    quotes: Literal["double", "backslash", "none"]
    time_unit: Literal["s", "ms", "us", "ns"]
    date_order: Literal["dmy", "mdy", "ymd"]


class TrainKeywords(PredictKeywords, total=False):
    task: Literal["node", "link", "edge", "graph"]
    model: str | type
    target: str | Sequence[str]
    labels: StrPath
    label_kind: str
    missing_label: str | float
    fanout: str | int | Sequence[int | str | Mapping[str, int | str]]
    stored_hop: bool
    hidden: int
    batch_size: int
    global_batch_size: int
    epochs: int
    lr: float
    lr_schedule: Literal["constant", "cosine", "linear"]
    warmup_steps: int
    optimizer: Literal["adam", "adamw", "adagrad"]
    weight_averaging: float
    init_from: StrPath
    weight_decay: float
    dropout: float
    input_dropout: float
    calibrate: bool
    fixed_categories: bool
    normalize_features: bool
    featureless: Literal["learned", "degree", "spectral"]
    patience: int
    metric: str
    eval_every: int
    seed: int
    shuffle: Literal["local", "global"]
    checkpoint_every: int
    precision: Literal["float32", "float64", "bf16"]
    inductive: bool
    weighted: bool
    sampling: Literal["uniform", "labor", "latest"]
    window: str | float
    history: bool
    history_windows: str | Sequence[str | float]
    label_window: str | float
    ignore_time: bool
    edge_features: bool
    class_weights: str | Sequence[float]
    positive: str | int
    sample_on: Literal["host", "device"]
    heads: int
    order: int
    bases: int
    blocks: int
    decoder: Literal["dot", "distmult", "directed", "complex"]
    negatives: int
    negatives_from: Literal["uniform", "degree", "batch"]
    shared_negatives: bool
    cubic_penalty: float
    exclude_targets: Literal["batch", "none"]
    candidates: int
    model_args: Mapping[str, Any]
    tensorboard: bool
