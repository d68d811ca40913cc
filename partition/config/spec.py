"""graph.yaml: which files and tables hold the graph, and what their columns mean."""

from datetime import date
from numbers import Real
from typing import Annotated, Any, Literal, get_args

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from graphshard.common.settings import Settings, split_commas
from graphshard.partition.config.sources import DatabaseUrl, Files
from graphshard.partition.config.text_options import TextOptions
from graphshard.partition.store.encoders import ColumnKind
from graphshard.partition.store.manifest import LabelKind


def _check_shares(shares: list[float]) -> list[float]:
    if len(shares) != 3 or min(shares) < 0 or not 0 < sum(shares) <= 1 + 1e-9:
        raise ValueError("give three shares, for train, val and test, that sum to at most 1: 0.6,0.2,0.2")
    return shares


def _check_encode(value: Any) -> Any:
    kinds = (*get_args(ColumnKind), "auto")
    if not isinstance(value, dict):
        if value not in (None, "auto"):
            raise ValueError("give `auto`, or a kind for each column, like {age: number, city: category}")
        return value
    for column, kind in value.items():
        if kind not in kinds:
            raise ValueError(f"the kind of {column!r} is {kind!r}, and must be one of {', '.join(kinds)}")
    return value


def link_name(node_type: str, column: str) -> str:
    """The edge type that a foreign key gives."""
    return f"{node_type}_{column}"


def _as_text(value: Any) -> Any:
    """YAML and Python give -1 or 2024-01-31 as a number or a date. A flag gives it as text."""
    return str(value) if isinstance(value, Real | date) else value


Text = Annotated[str, BeforeValidator(_as_text)]
Encode = Literal["auto"] | dict[str, ColumnKind | Literal["auto"]]
Shares = Annotated[list[float], BeforeValidator(split_commas), AfterValidator(_check_shares)]
GRAPH_TYPE = "graph"
DriverName = Annotated[str, Field(pattern=r"^[A-Za-z0-9_]+$")]
NO_COLUMN = "none"  # as `id`, `label` or `split`: the column of that name has no such role
NO_TIME = "none"  # as `time`: the table's rows have always existed, whatever its columns look like


class Threshold(Settings):
    """Two classes from a column of numbers: 1 where the number is strictly below, or above, and else 0."""

    column: str
    below: float | None = None
    above: float | None = None


def _check_label(value: Any) -> Any:
    keys = {key for key in value if value[key] is not None} if isinstance(value, dict) else set()
    is_threshold = keys in ({"column", "below"}, {"column", "above"})
    if not (is_threshold or value is None or isinstance(value, str | Threshold)):
        raise ValueError("give a column, or two classes like {column: rating, below: 0} or {column: rating, above: 3}")
    return value


Label = Annotated[Threshold | str | None, BeforeValidator(_check_label)]


class TableSpec(TextOptions):
    table: str | None = None  # of the graph's database, in place of `file`
    sort: bool = False  # read the file's rows in the order that a database's are
    columns: list[str] | None = None  # names for a file that has no header
    features: str | list[str] | None = None  # a .npy or .npz file, or columns
    split: str | None = None
    encode: Annotated[Encode | None, BeforeValidator(_check_encode)] = None
    time: str | None = None
    missing_label: Text | None = None

    @property
    def encoded_columns(self) -> list[str]:
        """The columns that `encode` names."""
        return list(self.encode) if isinstance(self.encode, dict) else []

    @property
    def id_columns(self) -> list[str]:
        """The columns that `id` names."""
        return []

    @property
    def has_rows(self) -> bool:
        """False for a node type that takes its nodes from edges and keys."""
        return True

    def _check_source(self, file: Any, label: Any) -> None:
        if self.table is not None and (file is not None or self.columns):
            raise ValueError("`table` names a table of the database, so drop `file` and `columns`, or drop `table`")
        if self.sort and not isinstance(file, str):
            raise ValueError("`sort` is for a table in one `file`. A database's tables are always sorted")
        arrays = [name for name in (self.features, label) if isinstance(name, str) and name.endswith((".npy", ".npz"))]
        if self.sort and arrays:
            raise ValueError(f"the rows of {arrays[0]} follow the file's own order, so drop `sort`")


class NodeSpec(TableSpec):
    file: Files | None = None
    id: str | Annotated[list[str], Field(min_length=1)] | None = None  # several columns make a composite key
    label: Label = None  # a column or a .npy file
    label_kind: LabelKind | None = None
    graph: str | None = None  # with many small graphs: the column that says which a node is in
    links: dict[str, str] = Field(default_factory=dict)  # foreign keys: the node type that each column points at

    @property
    def id_columns(self) -> list[str]:
        if self.id in (None, NO_COLUMN):
            return []
        return [self.id] if isinstance(self.id, str) else list(self.id or [])

    @property
    def has_rows(self) -> bool:
        return self.file is not None or self.table is not None

    @model_validator(mode="after")
    def _check(self) -> "NodeSpec":
        self._check_source(self.file, self.label)
        return self


class EdgeSpec(TableSpec):
    file: Files | dict[Literal["train", "val", "valid", "test"], Files] | None = None
    from_type: str | None = Field(None, alias="from")
    to_type: str | None = Field(None, alias="to")
    src: str | None = None
    dst: str | None = None
    relation: str | None = None
    weight: str | None = None
    reverse: bool = False
    undirected: bool = False
    reverse_of: str | dict[str, str] | None = None  # an edge type; with `relation`, one for each relation named
    label: Label = None
    label_kind: LabelKind | None = None

    @model_validator(mode="after")
    def _check(self) -> "EdgeSpec":
        if self.file is None and self.table is None:
            raise ValueError("give the edges' `file`, or their `table` in the database")
        self._check_source(self.file, None)
        if self.undirected and self.reverse:
            raise ValueError("set `undirected` or `reverse`, not both")
        if self.reverse_of and isinstance(self.reverse_of, dict) != bool(self.relation):
            raise ValueError("`reverse_of` is one name or, with a `relation` column, a map like {bought_by: buys}")
        if self.split and isinstance(self.file, dict):
            raise ValueError("give the split as a column or as one file each, not both")
        return self


def _blank_is_empty(value: Any) -> Any:
    return {} if value is None else value


class GraphSpec(Settings):
    database: DatabaseUrl | None = None
    driver: DriverName | None = None  # an ADBC driver, where the URL does not name it
    nodes: dict[str, Annotated[NodeSpec, BeforeValidator(_blank_is_empty)]] = Field(default_factory=dict)
    edges: dict[str, EdgeSpec] = Field(default_factory=dict)
    graphs: NodeSpec | None = None
    val_from: Text | None = None
    test_from: Text | None = None

    @property
    def has_graphs(self) -> bool:
        return self.graphs is not None or any(nodes.graph for nodes in self.nodes.values())

    def entries(self) -> dict[str, NodeSpec | EdgeSpec]:
        """Each table's entry, by its place in graph.yaml."""
        found: dict[str, NodeSpec | EdgeSpec] = {f"nodes.{name}": nodes for name, nodes in self.nodes.items()}
        found |= {f"edges.{name}": edges for name, edges in self.edges.items()}
        return found if self.graphs is None else {**found, "graphs": self.graphs}

    @model_validator(mode="after")
    def _check_database(self) -> "GraphSpec":
        for place, entry in self.entries().items():
            if entry.table is not None and self.database is None:
                raise ValueError(f"{place} names a `table`, so give `database` at the top: a SQLite file, or a URL")
        return self

    @model_validator(mode="after")
    def _check_graphs(self) -> "GraphSpec":
        if not self.has_graphs:
            return self
        for name, nodes in self.node_types().items():
            if not nodes.graph:
                raise ValueError(f"nodes.{name} needs `graph`, the column that says which graph a node is in")
            if name == GRAPH_TYPE:
                raise ValueError(f"with many graphs, no node type may be named {GRAPH_TYPE!r}")
        graphs = self.graph_table()
        if graphs.features or graphs.graph or graphs.encode or graphs.links or graphs.time:
            raise ValueError("`graphs` takes file, id, label, label_kind and split")
        return self

    def graph_table(self) -> NodeSpec:
        return self.graphs or NodeSpec()

    @model_validator(mode="after")
    def _check_ends(self) -> "GraphSpec":
        for name, edges in self.edges.items():
            for key, end in (("from", edges.from_type), ("to", edges.to_type)):
                if end is None and len(self.node_types()) > 1:
                    raise ValueError(f"edges.{name} needs `{key}`, since there are several node types")
                if end is not None and end not in self.node_types():
                    raise ValueError(
                        f"edges.{name}.{key} is {end!r}, but the node types are {', '.join(self.nodes)}. "
                        f"To take its nodes from the edges, add `{end}: {{}}` under `nodes`"
                    )
            if edges.undirected and len(set(self.ends(edges))) > 1:
                raise ValueError(f"edges.{name} joins two node types: use `reverse`, not `undirected`")
        return self

    @model_validator(mode="after")
    def _check_links(self) -> "GraphSpec":
        if not self.edges and not any(nodes.links for nodes in self.nodes.values()):
            raise ValueError("the graph has no edges. Give tables under `edges`, or `links` in a table of `nodes`")
        for name, nodes in self.nodes.items():
            for column, target in nodes.links.items():
                if target not in self.nodes:
                    raise ValueError(
                        f"nodes.{name}.links.{column} is {target!r}, but the node types are {', '.join(self.nodes)}. "
                        f"To take its nodes from the keys, add `{target}: {{}}` under `nodes`"
                    )
                if link_name(name, column) in self.edges:
                    raise ValueError(f"edges.{link_name(name, column)} has the name of a link's edges. Rename it")
        return self

    def node_types(self) -> dict[str, NodeSpec]:
        """Those under `nodes`, or else those that the edges name, or else the one type `node`."""
        named = [end for edges in self.edges.values() for end in (edges.from_type, edges.to_type) if end]
        return self.nodes or {name: NodeSpec() for name in named or ["node"]}

    def ends(self, edges: EdgeSpec) -> tuple[int, int]:
        """The numbers of the node types at which `edges` start and end."""
        names = list(self.node_types())
        return names.index(edges.from_type or names[0]), names.index(edges.to_type or names[0])
