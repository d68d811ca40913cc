"""`Facts`: all that a rule may know. None of it depends on the test period, test labels, the cut or the cluster."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from graphshard.partition.store.manifest import Features, LabelKind, Manifest, Split, View
from graphshard.trainer.config.plan import RunPlan


@dataclass(frozen=True)
class NodeFacts:
    """One node type. `count` leaves out the test period's nodes."""

    count: int
    features: Features | None
    timed: bool

    @property
    def feature_width(self) -> int:
        return self.features.width if self.features else 0


@dataclass(frozen=True)
class EdgeFacts:
    """One edge type. `src` and `dst` are indices of node types, and `count` is of the rows that training sees."""

    name: str
    src: int
    dst: int
    count: int
    feature_width: int
    undirected: bool
    timed: bool
    is_reverse: bool
    relation: int  # its own index, or that of the type whose reverse it is
    ordered: bool  # it has no times, but the order of each source's edges is stored


@dataclass(frozen=True)
class Facts:
    """A run's task and the statistics of its graph.

    Attributes:
        task: What is predicted.
        timed: Whether each seed has a time.
        label_kind: None for links.
        label_width: The number of classes, or of a label's columns. 0 for links.
        train_seeds: The nodes, edges, graphs or rows of --labels in the train split.
        validation_seeds: The same for the validation split.
        node_types: With many small graphs, the last of them has a node for each graph.
        edge_types: With their reverses.
        target_types: Indices of the seeds' edge types for the tasks link and edge, and else of their one node type.
        training_edges: The stored edges that training sees. Both directions count.
        graphs: The number of small graphs, or 0 if this is one graph.
    """

    task: Literal["node", "link", "edge", "graph"]
    timed: bool
    label_kind: LabelKind | None
    label_width: int
    train_seeds: int
    validation_seeds: int
    node_types: tuple[NodeFacts, ...]
    edge_types: tuple[EdgeFacts, ...]
    target_types: tuple[int, ...]
    training_edges: int
    graphs: int

    @property
    def nodes(self) -> int:
        """The number of nodes that edges can join."""
        return sum(kind.count for kind in self.node_types) - self.graphs

    @property
    def mean_degree(self) -> float:
        """In-edges per node, over all edge types."""
        return self.training_edges / max(self.nodes, 1)


def facts_of(plan: RunPlan, listed_sizes: tuple[int, int] | None = None) -> Facts:
    """The facts of a plan's task and graph. With --labels, `listed_sizes` are its train and validation rows."""
    graph = plan.graph
    assert plan.config.task
    node_types = tuple(_node_facts(graph, index) for index in range(len(graph.node_types)))
    train_seeds, validation_seeds = listed_sizes or (_split_size(plan, Split.TRAIN), _split_size(plan, Split.VAL))
    return Facts(
        task=plan.config.task,
        timed=plan.is_timed,
        label_kind=plan.labels.kind if plan.labels else None,
        label_width=len(plan.labels.names) if plan.labels else 0,
        train_seeds=train_seeds,
        validation_seeds=validation_seeds,
        node_types=node_types,
        edge_types=tuple(_edge_facts(graph, index) for index in range(len(graph.edge_types))),
        target_types=plan.edge_types if plan.seeds_are_edges else (plan.node_type,),
        training_edges=graph.view_edges[View.TRAIN],
        graphs=0 if graph.graph_type is None else node_types[graph.graph_type].count,
    )


def _node_facts(graph: Manifest, index: int) -> NodeFacts:
    kind = graph.node_types[index]
    count = kind.count if kind.count_before_test is None else kind.count_before_test
    return NodeFacts(count, kind.features, kind.timed)


def _edge_facts(graph: Manifest, index: int) -> EdgeFacts:
    kind = graph.edge_types[index]
    edge_set = graph.edge_sets[kind.edge_set]
    return EdgeFacts(
        name=kind.name,
        src=kind.src,
        dst=kind.dst,
        count=_training_rows(graph, int(graph.relation_of_type[index])),
        feature_width=edge_set.features.width if edge_set.features else 0,
        undirected=edge_set.undirected,
        timed=edge_set.timed,
        is_reverse=kind.reverse_of is not None,
        relation=int(graph.relation_of_type[index]),
        ordered=edge_set.ordered,
    )


def _split_size(plan: RunPlan, split: Split) -> int:
    graph = plan.graph
    if not plan.seeds_are_edges:
        return graph.split_size(plan.node_type, split)
    if split == Split.TRAIN:
        return sum(_training_rows(graph, index) for index in plan.edge_types)
    # Parts of an earlier format do not count their validation edges, so no rule relies on there being any.
    return sum(graph.split_edges[index][split] for index in plan.edge_types) if graph.split_edges else 0


def _training_rows(graph: Manifest, edge_type: int) -> int:
    """The rows of an edge type in the train split. Where the parts do not count them, an estimate."""
    if graph.split_edges and any(graph.split_edges[edge_type]):
        return graph.split_edges[edge_type][Split.TRAIN]
    kind = graph.edge_types[edge_type]
    edge_set = graph.edge_sets[kind.edge_set]
    if edge_set.timed or graph.node_types[kind.src].timed or graph.node_types[kind.dst].timed:
        return graph.view_edges[View.TRAIN] // len(graph.edge_types)  # its table's rows include the test period's
    is_forward = graph.relation_of_type == np.arange(len(graph.edge_types))
    types_in_set = int(np.count_nonzero(is_forward & (graph.set_of_type == kind.edge_set)))
    return edge_set.rows // types_in_set
