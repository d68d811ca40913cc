"""Batches of node seeds."""

import numpy as np

from graphshard.server.host import Selection
from graphshard.trainer.api.job import Job
from graphshard.trainer.config.choices import choose_node_type, choose_split
from graphshard.trainer.config.settings import Shuffle
from graphshard.trainer.loaders.assembler import Needs
from graphshard.trainer.loaders.batch import Batch
from graphshard.trainer.loaders.loader import Loader, Share, UserFanout
from graphshard.trainer.sampling.neighbourhood import sample_neighbourhood
from graphshard.trainer.sampling.seeds import KEY, NODE
from graphshard.trainer.sampling.seen_graph import SeenGraph


class NodeLoader(Loader[Batch]):
    """Samples the neighbourhoods of a split's nodes. `fanout` counts from the seeds outward."""

    def __init__(
        self,
        job: Job,
        split: str = "train",
        *,
        fanout: UserFanout,
        batch_size: int = 1000,
        node_type: str | None = None,
        shuffle: Shuffle = "local",
        seed: int = 0,
        inductive: bool = False,
        weighted: bool = False,
        _needs: Needs | None = None,
    ) -> None:
        self._type = choose_node_type(job._runtime.manifest, node_type)
        selection = Selection((self._type,), choose_split(split))
        seen = SeenGraph.for_nodes(job._runtime.manifest, fanout, inductive, weighted)
        super().__init__(job, selection, seen, batch_size, shuffle, seed, _needs)
        self._warm_up()

    def _make(self, share: Share) -> Batch:
        nodes = np.ascontiguousarray(share.rows[:, NODE])
        with share.cost.timing("sample"):
            sample = sample_neighbourhood(self._runtime.client, nodes, self._queries(share.step))
        with share.cost.timing("fetch"):
            y = self._assembler.labels(self._type, nodes)
        index = self._assembler.mover.move(share.rows[:, KEY] - self._runtime.manifest.key_starts[self._type])
        return Batch(y, index, self._assembler.subgraph(sample, share.cost), share.size, share.scale)
