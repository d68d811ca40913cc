"""DistDGL's server or trainer, as DGL_ROLE says. Runs in DistDGL's own environment."""

import json
import os
import sys
from collections.abc import Iterator
from pathlib import Path

import dgl
import torch

sys.path.insert(0, str(Path(__file__).parents[1]))
import workload


def main() -> None:
    settings = json.loads(sys.argv[1])
    dgl.distributed.initialize(os.environ["DGL_IP_CONFIG"], use_graphbolt=settings["graphbolt"])  # servers stay here
    torch.manual_seed(int(os.environ["RANK"]))
    torch.distributed.init_process_group("gloo")
    graph = dgl.distributed.DistGraph("g", part_config=os.environ["DGL_CONF_PATH"])
    seeds = dgl.distributed.node_split(graph.ndata["train"], graph.get_partition_book(), force_even=True)
    neighbours = dgl.dataloading.NeighborSampler(settings["fanout"][::-1])  # DGL lists the outermost hop first
    loader = dgl.dataloading.DistNodeDataLoader(
        graph, seeds, neighbours, batch_size=settings["batch_size"], shuffle=True
    )

    def epoch() -> Iterator[tuple]:
        for inputs, outputs, blocks in loader:
            yield blocks, graph.ndata["x"][inputs], graph.ndata["y"][outputs]

    workload.run(epoch, settings, workload.TORCH_DROPOUTS)


if __name__ == "__main__":
    main()
