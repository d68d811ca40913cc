"""manifest.json: the graph's types and counts, and each part's files. See docs/format.md."""

import errno
import fcntl
import json
import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from enum import IntEnum
from fractions import Fraction
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

import numpy as np
import pydantic

from graphshard.common.files import fingerprint_of
from graphshard.errors import InputError
from graphshard.partition.store.encoders import Encoder, Profile
from graphshard.partition.store.question import Question

FORMAT_VERSION = 4
UNKNOWN_MARK = 255  # a cell of a multi-label row that has no value
MANIFEST_NAME = "manifest.json"
MAX_EDGE_TYPES = 65_535
MAX_TICKS = 2**62  # real times lie strictly within this of 0, so that their differences fit 64 bits
ALWAYS = -(2**63)  # the time of a row whose table has no times: it precedes every seed
NEVER = MAX_TICKS  # the time of a row whose time is unknown: it precedes no seed

FeatureDtype = Literal["float32", "float16", "int8"]
LabelKind = Literal["class", "multilabel", "regression"]
TimeUnit = Literal["s", "ms", "us", "ns"]
UNIT_DECIMALS: dict[TimeUnit, int] = {"s": 0, "ms": 3, "us": 6, "ns": 9}  # a unit is 10**-decimals seconds


class Split(IntEnum):
    """Ordered so that the greater of two splits is the more strictly held out."""

    NONE = 0
    TRAIN = 1
    VAL = 2
    TEST = 3


class View(IntEnum):
    """Which edges a request sees. The value is the mask that an edge's flags must contain."""

    ALL = 0
    TRAIN = 1  # without held-out edges, their reverses and their repeats
    INDUCTIVE = 2  # training edges between training nodes


SPLIT_SHIFT = 2  # an edge's flags hold its Split above the two view bits
_STAND_INS = {
    "node_own_time": "node_time",
    "edge_own_time": "edge_time",
    "node_draw_key": "node_key",
    "edge_draw_key": "edge_key",
    "id_of_draw_key": "id_of_key",
}


class _Record(pydantic.BaseModel):
    model_config = pydantic.ConfigDict(frozen=True)


class Features(_Record):
    width: int
    dtype: FeatureDtype
    columns: list[tuple[str, int]] = []  # each source column's name and width; empty for a matrix file
    encoders: list[Encoder] = []  # of the last of those columns
    # For int8, of each position: its step and shift (see scales.py), and the range that they were fitted to hold.
    scales: list[tuple[float, float, float, float]] = []

    @property
    def row_bytes(self) -> int:
        return self.width * np.dtype(self.dtype).itemsize


class Labels(_Record):
    kind: LabelKind
    names: list[int] | list[str]  # the user's name for each class or target column
    mean: list[float] = []  # regression only: of each target, over the training nodes or edges
    spread: list[float] = []
    dtype: Literal["float32", "float64"] = "float32"  # regression only: of the stored targets
    timed: bool = False  # only for a run's own labels (`train --labels`): each has a time
    trained_until: int | None = None  # of such labels, in ticks: the time of the last one in the train split
    question: Question | None = None  # of such labels, if `graphshard labels` made them


class Clock(_Record):
    """A stored time is an int64 count of ticks: 10**-decimals units. For dates the unit is a second since 1970 UTC."""

    kind: Literal["date", "number"]
    decimals: int
    earliest: int  # in ticks, of all nodes and edges that have a time
    latest: int
    unit: TimeUnit | None = None  # what a time of 1 is. Seconds for dates; None for numbers whose unit is not known.
    val_from: int | None = None  # in ticks: when validation begins, if the split is by time
    test_from: int | None = None

    @property
    def held_out_from(self) -> int | None:
        """When the training period ends, if the split is by time."""
        return self.test_from if self.val_from is None else self.val_from

    @property
    def training_span(self) -> int:
        """The ticks from the earliest time to the end of the training period, or else to the latest time."""
        end = self.latest if self.held_out_from is None else self.held_out_from
        return max(end - self.earliest, 0)

    def convert(self, ticks: int, source: "Clock") -> int:
        """A time in the ticks of the clock `source`, in those of this one, rounded up."""
        shift = self.decimals - source.decimals
        if self.unit and source.unit:
            shift += UNIT_DECIMALS[self.unit] - UNIT_DECIMALS[source.unit]
        return math.ceil(ticks * Fraction(10) ** shift)

    def format(self, ticks: int) -> str:
        """A time as text that reads back exactly."""
        ticks = int(ticks)
        if self.kind == "number" and ticks < 0:
            return "-" + self.format(-ticks)
        whole, fraction = divmod(ticks, 10**self.decimals)
        decimals = f".{fraction:0{self.decimals}}".rstrip("0") if fraction else ""
        if self.kind == "number":
            return f"{whole}{decimals}"
        moment = str(np.datetime64(whole, "s")).replace("T", " ")
        return (moment + decimals).removesuffix(" 00:00:00")


class NodeType(_Record):
    name: str
    count: int
    ids_sha256: str  # of the IDs in key order: equal for two cuts of the same nodes
    features: Features | None = None
    labels: Labels | None = None
    timed: bool = False
    id_column: str = ""  # the node table's name for its IDs, if that is not `id`
    time_column: str = ""  # the node table's name for its times; empty if it has none, or inherits them
    count_before_test: int | None = None  # with --test-from: the nodes that are not of the test period


class EdgeSet(_Record):
    """The edge types that came from one table, and so share their feature columns."""

    name: str
    rows: int  # in the input; an edge's key is its row, counted over all sets
    undirected: bool
    weighted: bool
    features: Features | None = None
    labels: Labels | None = None
    timed: bool = False  # its rows have times of their own
    time_column: str = ""  # the table's name for them
    ordered: bool = False  # split by each source's times, which `edge_time` holds although the graph has no clock


class EdgeType(_Record):
    name: str
    src: int  # indices into the node types
    dst: int
    edge_set: int
    reverse_of: int | None = None


class InputTable(_Record):
    """How a node type's or an edge table's columns were read. New rows of it are read in the same way."""

    has_file: bool = True  # if not, its nodes are the IDs that other tables name
    ids: list[str] = []  # the columns of a node's ID, or an edge's source and destination
    features: list[str] = []  # the columns that are features as they are
    links: dict[str, str] = {}
    graph: str = ""
    relation: str = ""
    weight: str = ""
    reverse: bool = False
    key_ends: list[int] = []  # if its edges count as foreign keys: the ends, 0 or 1, whose rows take times from them
    time: str = ""
    time_unit: TimeUnit | None = None
    holds_days: bool = False  # every time is a whole day
    date_order: Literal["dmy", "mdy", "ymd"] | None = None
    # What all of a column's dates showed together, by column.
    found_orders: dict[str, str] = {}
    first_years: dict[str, int] = {}
    placeholder_days: dict[str, list[int]] = {}


class StoredFile(_Record):
    size: int
    sha256: str


class PartInfo(_Record):
    folder: str
    nodes: list[int]  # for each node type
    split_nodes: list[list[int]]  # for each node type and Split
    edges: int
    edges_from: list[int]  # for each part: how many of these edges start there
    files: dict[str, StoredFile]


class Manifest(_Record):
    format_version: int
    fingerprint: str = ""
    node_types: list[NodeType]
    edge_sets: list[EdgeSet]
    edge_types: list[EdgeType]
    graph_type: int | None = None  # with many small graphs: the last node type, which has a node for each graph
    view_edges: list[int]  # for each View
    split_edges: list[list[int]] = []  # for each edge type and Split: its rows. Reverse types have none
    clock: Clock | None = None  # if any node type or edge set is timed
    fitted_before: int | None = None  # in ticks, if a timed table has encoders or scales: they saw only earlier rows
    profiles: dict[str, Profile] = {}  # of the `features` columns of single numbers, each named TABLE.COLUMN
    inputs: list[InputTable] = []  # for each node type, and then each edge set that is no foreign key
    parts: list[PartInfo]

    @pydantic.model_validator(mode="before")
    @classmethod
    def _migrate(cls, content: Any) -> Any:
        """Bring a stored manifest of an earlier format up to date. Other keys that it lacks have defaults."""
        is_earlier = isinstance(content, dict) and content["format_version"] < 4
        if is_earlier and content.get("clock"):
            # These formats took every number for seconds, and their runs must go on with the same windows.
            return {**content, "clock": {**dict(content["clock"]), "unit": "s"}}
        return content

    def with_fingerprint(self) -> "Manifest":
        return self.model_copy(update={"fingerprint": fingerprint_of(json.loads(self.model_dump_json()))})

    @cached_property
    def range_starts(self) -> np.ndarray:
        """The first ID of each (part, node type), part by part, and then the node count."""
        return np.cumsum([0] + [count for part in self.parts for count in part.nodes])

    @cached_property
    def part_starts(self) -> np.ndarray:
        return self.range_starts[:: len(self.node_types)].copy()

    @cached_property
    def edge_starts(self) -> np.ndarray:
        return np.cumsum([0] + [part.edges for part in self.parts])

    @cached_property
    def key_starts(self) -> np.ndarray:
        """The first key of each node type, and then the node count."""
        return np.cumsum([0] + [node_type.count for node_type in self.node_types])

    @cached_property
    def draw_key_starts(self) -> np.ndarray:
        """The first draw key of each node type, and then that of the test period's nodes, which follow all others."""
        counts = [kind.count if kind.count_before_test is None else kind.count_before_test for kind in self.node_types]
        return np.cumsum([0, *counts])

    @cached_property
    def relation_of_type(self) -> np.ndarray:
        return relations(self.edge_types)

    @cached_property
    def end_types(self) -> np.ndarray:
        """For each edge type: the node types of its source and destination."""
        return np.array([(kind.src, kind.dst) for kind in self.edge_types], np.int64).reshape(-1, 2)

    @cached_property
    def set_of_type(self) -> np.ndarray:
        return np.array([edge_type.edge_set for edge_type in self.edge_types], np.int64)

    @property
    def vertex_types(self) -> list[NodeType]:
        """The node types that edges can join: all but `graph_type`."""
        return self.node_types[: self.graph_type]

    @property
    def time_columns(self) -> list[str]:
        """The graph's own names for its time columns, each once: those of node tables, then those of edge tables."""
        names = [node_type.time_column for node_type in self.node_types]
        names += [edge_set.time_column for edge_set in self.edge_sets]
        return [name for name in dict.fromkeys(names) if name]

    @property
    def featureless_types(self) -> list[int]:
        return [index for index, kind in enumerate(self.vertex_types) if not kind.features]

    @property
    def num_nodes(self) -> int:
        return int(self.range_starts[-1])

    @property
    def num_edges(self) -> int:
        return int(self.edge_starts[-1])

    @property
    def id_dtype(self) -> np.dtype:
        return index_dtype(self.num_nodes)

    def array_name(self, name: str) -> str:
        """The stored array that holds `name`. One that would only repeat another is not written."""
        is_stored = f"{name}.npy" in self.parts[0].files
        return name if is_stored else _STAND_INS.get(name, name)

    def node_range(self, part: int, node_type: int) -> range:
        index = part * len(self.node_types) + node_type
        return range(self.range_starts[index], self.range_starts[index + 1])

    def types_of(self, nodes: np.ndarray) -> np.ndarray:
        if len(self.node_types) == 1:
            return np.zeros(len(nodes), np.int64)
        return (np.searchsorted(self.range_starts, nodes, side="right") - 1) % len(self.node_types)

    def split_size(self, node_type: int, split: Split) -> int:
        return sum(part.split_nodes[node_type][split] for part in self.parts)


def relations(edge_types: list[EdgeType]) -> np.ndarray:
    """For each edge type: itself, or the type that it is the reverse of."""
    origins = [index if kind.reverse_of is None else kind.reverse_of for index, kind in enumerate(edge_types)]
    return np.array(origins, np.int64)


def index_dtype(largest: int) -> np.dtype:
    return np.dtype(np.int32 if largest < 2**31 else np.int64)


def read_manifest(folder: Path, expected: str | None = None) -> Manifest:
    """The checked manifest of the parts in `folder`. If `expected` is given, it must be their fingerprint."""
    path = folder / MANIFEST_NAME
    try:
        content = json.loads(path.read_bytes())
        version = content["format_version"]
        if version > FORMAT_VERSION:
            raise InputError(
                f"{path} has format version {version}, and this graphshard reads up to "
                f"{FORMAT_VERSION}. Upgrade graphshard."
            )
        if fingerprint_of(content) != content["fingerprint"]:
            raise InputError(f"{path} does not match its fingerprint. Copy it or partition again.")
        if expected not in (None, content["fingerprint"]):
            raise InputError(
                f"{folder} holds another graph than the job was started on. Copy that one, or use --stage."
            )
        return Manifest.model_validate(content)
    except (FileNotFoundError, NotADirectoryError):
        raise InputError(
            f"{folder} holds no {MANIFEST_NAME}. Give the folder that `graphshard partition --out` wrote."
        ) from None
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None
    except (ValueError, KeyError, TypeError, RecursionError):
        raise InputError(f"{path} is damaged or is not graphshard's. Copy it or partition again.") from None


@contextmanager
def manifest_lock(parts: Path, *, exclusive: bool = False) -> Iterator[bool]:
    """A job holds this lock shared, and `partition --force` exclusively. Yields False if another process has it."""
    with ExitStack() as stack:
        try:
            # NFS wants a writable file for an exclusive lock.
            file = stack.enter_context(open(parts / MANIFEST_NAME, "r+b" if exclusive else "rb"))
            fcntl.flock(file, (fcntl.LOCK_EX if exclusive else fcntl.LOCK_SH) | fcntl.LOCK_NB)
            is_free = True
        except OSError as error:
            is_free = error.errno != errno.EAGAIN
        yield is_free
