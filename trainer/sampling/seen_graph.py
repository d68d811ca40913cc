"""The graph that a model sees. Training and evaluation both take their sampling queries from here."""

from dataclasses import dataclass, replace
from typing import Any

from graphshard.common.compiled.hashing import Purpose, stream
from graphshard.partition.store.manifest import Manifest, View
from graphshard.server.kernels.sampling import ALL, Query
from graphshard.trainer.config.choices import choose_fanouts, require_weights


@dataclass(frozen=True)
class SeenGraph:
    """Which edges exist for the model at each hop, and how many of them a training step draws."""

    fanouts: tuple[tuple[int, ...], ...]  # for each hop from the seeds: one count, or one for each edge type
    training_view: View
    evaluation_view: View
    weighted: bool = False

    @classmethod
    def for_nodes(
        cls, manifest: Manifest, fanout: Any, inductive: bool, weighted: bool, trained_on: Manifest | None = None
    ) -> "SeenGraph":
        """The graph for node labels. An inductive model trains among the training nodes, and is evaluated on all."""
        if weighted:
            require_weights(manifest)
        fanouts = tuple(choose_fanouts(manifest, fanout, trained_on))
        training_view = View.INDUCTIVE if inductive else View.ALL
        return cls(fanouts, training_view, View.ALL, weighted)

    @classmethod
    def for_links(
        cls, manifest: Manifest, fanout: Any, weighted: bool, trained_on: Manifest | None = None
    ) -> "SeenGraph":
        """The graph for links and edge labels: training edges only."""
        seen = cls.for_nodes(manifest, fanout, False, weighted, trained_on)
        return replace(seen, training_view=View.TRAIN, evaluation_view=View.TRAIN)

    @classmethod
    def for_small_graphs(cls) -> "SeenGraph":
        """One hop over whole graphs, which every layer reuses."""
        return cls(((ALL,),), View.ALL, View.ALL)

    def degree_query(self, view: View) -> Query:
        """For a model without hops, whose input may still be a degree: the query for every edge of the view."""
        return Query(view=view)

    def training_queries(self) -> list[Query]:
        """Each hop's query in training, from the seeds outward."""
        return [Query(fanout, self.training_view, weighted=self.weighted) for fanout in self.fanouts]

    def evaluation_queries(self) -> list[Query]:
        """Each hop's query in evaluation: all edges that training could draw or, with weights, one fixed sample."""
        state = stream(Purpose.EVALUATION, 0)
        queries = [Query(fanout, self.evaluation_view, state, self.weighted) for fanout in self.fanouts]
        if self.weighted:
            return queries
        return [every_edge(query) for query in queries]


def every_edge(query: Query) -> Query:
    """The query for all edges that `query` could draw: none of a type with fan-out 0, and none of weight 0."""
    fanout = tuple(ALL if count else 0 for count in query.fanout)
    if len(set(fanout)) == 1:
        fanout = fanout[:1]
    return replace(query, fanout=fanout, state=0, details=False)
