"""The settings of `graphshard train`. Each is a flag, and a key of the --config file."""

from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field

from graphshard.common.settings import Settings, split_commas
from graphshard.trainer.config.label_kinds import LABEL_KINDS
from graphshard.trainer.config.models import MODELS

LINK_SETTINGS = (
    "decoder",
    "negatives",
    "negatives_from",
    "shared_negatives",
    "cubic_penalty",
    "exclude_targets",
    "candidates",
)
ALL = -1
MAX_WIDTH = 1 << 20
MAX_NEGATIVES = 1 << 20
MAX_HOPS = 1024
DEFAULT_TOP_K = 10
DEFAULT_REASONS = 10
MAX_DEVICE_FANOUT = 64  # above it the host's kernel draws with a heap, in an order that no parallel code repeats
# Files that the launcher writes for the trainers.
QUERIES_FILE = "queries.parquet"
OLD_IDS_FILE = "old-ids.parquet"

Shuffle = Literal["local", "global"]
Sampling = Literal["uniform", "labor", "latest"]
Exclusion = Literal["batch", "none"]
NegativeSource = Literal["uniform", "degree", "batch"]


def _count(value: Any) -> int:
    text = str(value)
    if text in ("all", str(ALL)):
        return ALL
    if not (text.isdecimal() and int(text) < 2**31):
        raise ValueError(f"a fan-out is a count or `all`, not {value!r}; write it like 15,10,5")
    return int(text)


def parse_fanout(value: Any) -> list[int | dict[str, int]]:
    """For each hop, its count or a count for each edge type. Raises ValueError if `value` is no fan-out."""
    hops = split_commas(value)
    if hops == ["none"]:
        return []
    if not isinstance(hops, list | tuple):
        raise ValueError("give a list with an entry for each hop, from the seeds outward")
    if len(hops) > MAX_HOPS:
        raise ValueError(f"give at most {MAX_HOPS:,} hops")
    return [{name: _count(n) for name, n in hop.items()} if isinstance(hop, dict) else _count(hop) for hop in hops]


def _weights(value: Any) -> Any:
    if value == "balanced":
        return value
    try:
        weights = [float(weight) for weight in split_commas(value)]
    except (TypeError, ValueError):
        weights = []
    if not weights or not all(0 < weight < float("inf") for weight in weights):
        raise ValueError("give `balanced`, or a positive number for each class, like 1,10")
    return weights


def _check_label_kind(name: str) -> str:
    if name not in LABEL_KINDS:
        raise ValueError(f"give one of {', '.join(LABEL_KINDS)}, not {name!r}")
    return name


def _as_texts(value: Any) -> list[str]:
    items = split_commas(value)
    return [str(item) for item in items] if isinstance(items, list | tuple) else [str(items)]


Spans = Annotated[list[str], BeforeValidator(_as_texts), Field(min_length=1, max_length=16)]
Fanout = Annotated[list[int | dict[str, int]], BeforeValidator(parse_fanout)]
ClassWeights = Annotated[Literal["balanced"] | list[float], BeforeValidator(_weights)]
Names = Annotated[list[str], BeforeValidator(split_commas)]


class TrainConfig(Settings):
    task: Literal["node", "link", "edge", "graph"] | None = Field(
        None, description="By default node; graph or edge if only those have labels; link for vgae."
    )
    model: str | None = Field(
        None,
        description=f"{', '.join(MODELS)}, FILE.py:Class or MODULE:Class. By default it is chosen from the data, "
        "with the settings that you leave out. The defaults shown here are those of the other models than residual "
        "and embedding.",
    )
    target: Names | None = Field(None, description="The node type to label, or the edge types to predict.")
    labels: str | None = Field(
        None, description="A table of `id`, `label`, `split` and optionally `time`, in place of the parts' node labels."
    )
    label_kind: Annotated[str, AfterValidator(_check_label_kind)] | None = Field(
        None, description=f"Of --labels: {', '.join(LABEL_KINDS)}. By default, what they look like."
    )
    missing_label: Annotated[str, BeforeValidator(str)] | None = Field(
        None, description="Of --labels: the value that stands for no label, such as -1."
    )
    fanout: Fanout = Field(
        [15, 10], description="Neighbours to sample at each hop, from the seeds outward: a count or `all`. Or `none`."
    )
    stored_hop: bool = Field(
        False,
        description="If the last fan-out is `all`: compute that hop once, and keep it. A new run does by default.",
    )
    hidden: int = Field(256, ge=1, le=MAX_WIDTH, description="The width of hidden layers and learned embeddings.")
    batch_size: int = Field(1000, ge=1, description="Seed nodes, edges or graphs in a step, for each trainer.")
    global_batch_size: int | None = Field(
        None, ge=1, description="Seeds in a step over all trainers together, in place of --batch-size."
    )
    epochs: int = Field(10, ge=1, description="Passes over the training seeds.")
    lr: float = Field(0.003, gt=0, description="The learning rate.")
    lr_schedule: Literal["constant", "cosine", "linear"] = Field(
        "constant", description="cosine and linear lower the learning rate to 0 over --epochs."
    )
    warmup_steps: int = Field(0, ge=0, description="Steps over which the learning rate first rises to its value.")
    optimizer: Literal["adam", "adamw", "adagrad"] = Field(
        "adam", description="adamw shrinks the weights by --weight-decay apart from their gradients."
    )
    weight_averaging: float = Field(
        0, ge=0, lt=1, description="Validate and keep a moving average of the weights, with this decay for each step."
    )
    init_from: str | None = Field(
        None, description="A run whose best weights to start from. Settings that you leave out are that run's."
    )
    weight_decay: float = Field(0, ge=0, description="The optimizer's L2 penalty.")
    dropout: float = Field(0.5, ge=0, lt=1, description="The dropout rate between layers.")
    input_dropout: float = Field(0, ge=0, lt=1, description="residual, appnp: the dropout rate of the input columns.")
    calibrate: bool = Field(False, description="Fit probabilities to the validation split. The default for classes.")
    fixed_categories: bool = Field(
        False, description="The nodes' rarer categories and tags get fixed random vectors, and not learned ones."
    )
    normalize_features: bool = Field(False, description="Scale each feature row to an L1 norm of 1.")
    featureless: Literal["learned", "degree", "spectral"] | None = Field(
        None,
        description="The input of a node without features. By default learned, or degree where that cannot work. "
        "spectral is fixed, and computed from the edges.",
    )
    patience: int | None = Field(None, ge=1, description="Stop after this many epochs with no better metric.")
    metric: str | None = Field(None, description="The validation metric that picks the best epoch.")
    eval_every: int = Field(1, ge=1, description="Epochs between validations.")
    seed: int = Field(0, ge=0, lt=2**31, description="The random seed of weights, shuffles and samples.")
    shuffle: Shuffle = Field("local", description="global gives the same batches on any cluster shape.")
    checkpoint_every: int | None = Field(None, ge=1, description="Steps between checkpoints, besides epoch ends.")
    precision: Literal["float32", "float64", "bf16"] = Field("float32", description="bf16 trains under autocast.")
    inductive: bool = Field(False, description="Train only on edges among training nodes.")
    weighted: bool = Field(False, description="Sample edges in proportion to their stored weight.")
    sampling: Sampling = Field(
        "uniform",
        description="labor makes the seeds' samples overlap, so fewer rows are read; latest takes the newest edges.",
    )
    window: Annotated[str, BeforeValidator(str)] | None = Field(
        None, description="With times: a seed sees only edges from this long before it, such as 30d."
    )
    history: bool = Field(
        False, description="With times: give each node and pair exact counts, ages and means of its past as inputs."
    )
    history_windows: Spans | None = Field(
        None, description="Of --history, such as 7d,30d,365d. By default five that suit the training period."
    )
    label_window: Annotated[str, BeforeValidator(str)] | None = Field(
        None,
        description="Of --labels: how long after its time a label is known, such as 90d, or `none`. It is then "
        "history. By default the --within of `graphshard labels`.",
    )
    ignore_time: bool = Field(False, description="Train although only one of the graph and the target has times.")
    edge_features: bool = Field(
        False, description="Built-in models read edge features. By default, if seeds have times."
    )
    class_weights: ClassWeights | None = Field(None, description="In the loss: `balanced`, or one for each class.")
    positive: Annotated[str, BeforeValidator(str)] | None = Field(
        None,
        description="Of two classes, the one that metrics count as a hit. By default 1, true or yes, else the rarer.",
    )
    sample_on: Literal["host", "device"] = Field(
        "host", description="device draws the same samples on the GPU, and keeps the host's edges there."
    )
    heads: int = Field(4, ge=1, description="gat: attention heads, which share --hidden.")
    order: int = Field(3, ge=2, description="cheb: the number K of polynomial terms. A layer spans K-1 hops.")
    bases: int | None = Field(None, ge=1, description="rgcn: basis matrices that the relations share.")
    blocks: int | None = Field(None, ge=1, description="rgcn: diagonal blocks in each relation's matrix.")
    decoder: Literal["dot", "distmult", "directed", "complex"] | None = Field(
        None,
        description="link: how a pair is scored. directed and complex tell a to b from b to a.",
    )
    negatives: int = Field(5, ge=1, le=MAX_NEGATIVES, description="link: negatives for each training edge.")
    negatives_from: NegativeSource = Field(
        "uniform", description="link: draw them uniformly, by degree, or from the ends of the batch's other edges."
    )
    shared_negatives: bool = Field(
        False, description="link: all edges of a step have the same --negatives nodes, so a thousand cost little."
    )
    cubic_penalty: float = Field(0, ge=0, description="link: the weight of the cubes of an edge's vectors in its loss.")
    exclude_targets: Exclusion | None = Field(
        None, description="link: keep a batch's edges out of its sample. By default batch; none for vgae."
    )
    candidates: int = Field(
        50_000, ge=1, description="link: rank against all nodes of a type up to this many, else a sample of them."
    )
    model_args: dict[str, Any] = Field({}, description="NAME=VALUE for your own model's constructor.")
    tensorboard: bool = Field(False, description="Also write TensorBoard events in the run folder.")


# The settings that may change on resume. None alters the model, or which seeds are left in the epoch.
CHANGEABLE_ON_RESUME = (
    "epochs",
    "patience",
    "batch_size",
    "global_batch_size",
    "checkpoint_every",
    "eval_every",
    "tensorboard",
    "sample_on",
    "stored_hop",
    "labels",  # the path; the content is compared
    "init_from",  # it is read only until the first checkpoint
)


Unknown = Literal["error", "skip", "new"]  # what becomes of an ID that neither the parts nor the new rows describe
NEW_ROWS_FILE = "new-rows.arrow"


class PredictConfig(Settings):
    """What `predict` asks of the trainers."""

    known: Literal["train", "all"] = "all"  # `top_k` leaves out nodes that are already joined by these edges
    embeddings: bool = False
    top_k: int | None = Field(None, ge=1, le=10_000)
    queries: str | None = None  # the name of the user's file of pairs or nodes, for messages
    unknown: Unknown = "error"
    has_new_rows: bool = False  # the exchange folder has NEW_ROWS_FILE


class ExplainConfig(PredictConfig):
    """What `explain` asks of the trainers."""

    queries: str
    reasons: int = Field(DEFAULT_REASONS, ge=1)  # the most for each prediction
    label: Annotated[str, BeforeValidator(str)] | None = None  # the class, label or target to explain
