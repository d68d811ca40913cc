"""The graph that a model sees. Training and evaluation both take their sampling queries from here."""

from dataclasses import dataclass, replace
from typing import Any

from graphshard.common.compiled.hashing import Purpose, stream
from graphshard.partition.store.manifest import Manifest, View
from graphshard.server.kernels.sampling import ALL, Query
from graphshard.trainer.config.choices import choose_fanouts, require_weights, window_ticks


@dataclass(frozen=True)
class SeenGraph:
    """Which edges exist for the model at each hop, and how many of them a training step draws."""

    fanouts: tuple[tuple[int, ...], ...]  # for each hop from the seeds: one count, or one for each edge type
    training_view: View
    evaluation_view: View
    weighted: bool = False
    timed: bool = False  # whether seeds have times, and see only what came before
    window: int = 0
    latest: bool = False

    @classmethod
    def for_nodes(
        cls, manifest: Manifest, fanout: Any, inductive: bool, weighted: bool, trained_on: Manifest | None = None
    ) -> "SeenGraph":
        """An inductive model trains among the training nodes, and is evaluated on the whole graph."""
        if weighted:
            require_weights(manifest)
        fanouts = tuple(choose_fanouts(manifest, fanout, trained_on))
        return cls(fanouts, View.INDUCTIVE if inductive else View.ALL, View.ALL, weighted)

    @classmethod
    def for_links(
        cls, manifest: Manifest, fanout: Any, weighted: bool, trained_on: Manifest | None = None
    ) -> "SeenGraph":
        """The graph for link prediction: training edges only."""
        seen = cls.for_nodes(manifest, fanout, False, weighted, trained_on)
        return replace(seen, training_view=View.TRAIN, evaluation_view=View.TRAIN)

    @classmethod
    def for_small_graphs(cls) -> "SeenGraph":
        """One hop over whole graphs, which every layer reuses."""
        return cls(((ALL,),), View.ALL, View.ALL)

    def in_time(self, manifest: Manifest, timed: bool, sampling: str, window: str | None) -> "SeenGraph":
        """With timed seeds, held-out edges are history for the held-out seeds that come after them."""
        ticks = window_ticks(manifest, timed, sampling, window)
        if not timed:
            return self
        return replace(self, evaluation_view=View.ALL, timed=True, window=ticks, latest=sampling == "latest")

    def training_queries(self) -> list[Query]:
        in_time = {"details": self.timed, "timed": self.timed, "window": self.window, "latest": self.latest}
        whole = Query(view=self.training_view, weighted=self.weighted)
        return [replace(whole, fanout=counts, **in_time) for counts in self.fanouts]  # type: ignore[arg-type]

    def evaluation_queries(self) -> list[Query]:
        """Each hop's query in evaluation: all edges that training could draw or, with weights, one fixed sample."""
        if self.timed:  # sampled for each seed, as in training
            return replace(self, training_view=self.evaluation_view).training_queries()
        state = stream(Purpose.EVALUATION, 0)
        queries = [Query(counts, self.evaluation_view, state, self.weighted) for counts in self.fanouts]
        return queries if self.weighted else list(map(every_edge, queries))


def every_edge(query: Query) -> Query:
    """The query for all edges that `query` could draw: none of a type with fan-out 0, and none of weight 0."""
    fanout = tuple(ALL if count else 0 for count in query.fanout)
    return replace(query, fanout=fanout if len(set(fanout)) > 1 else fanout[:1], state=0, details=False)
