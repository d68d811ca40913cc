"""Random graphs for the tests of the stored hop, and a short training that shows which path it took."""

from types import SimpleNamespace

import numpy as np
import torch

import graphshard as gs
from graphshard.partition.store.manifest import Split
from graphshard.trainer.config.plan import plan_run
from graphshard.trainer.config.settings import TrainConfig
from graphshard.trainer.tasks.factory import make_task
from tests.graphs import Graph, write_table

NODES = 60  # of each type. The last 5 have no edges


def random_graph(folder, seed, node_types, edge_types):
    """Every edge type has a hub at each end, repeats and weights of 0, and self loops if it joins one node type.

    Columns differ in size and centre. Type n0 has the labels, and edge type e0 joins it to itself.
    """
    random = np.random.default_rng(seed)
    lines = ["nodes:"]
    x = {}
    for index in range(node_types):
        width = 3 + 2 * index
        x[f"n{index}"] = random.normal(random.normal(size=width), random.uniform(0.3, 2, width), (NODES, width))
        np.save(folder / f"x{index}.npy", x[f"n{index}"].astype(np.float32))
        labels = {"label": np.arange(NODES) % 3, "split": random.choice(["train", "train", "val", "test"], NODES)}
        write_table(folder / f"n{index}.parquet", id=np.arange(NODES), **(labels if index == 0 else {}))
        lines.append(f"  n{index}: {{file: n{index}.parquet, features: x{index}.npy}}")
    lines.append("edges:")
    edges = {}
    for index in range(edge_types):
        ends = (index % node_types, index // 2 % node_types)
        src, dst = random.integers(NODES - 5, size=(2, 200))
        dst[:70] = 2
        src[70:100] = 3
        src[100:105] = dst[100:105]
        src[105:110], dst[105:110] = src[110:115], dst[110:115]
        weight = random.uniform(0.1, 2, 200) * (random.random(200) < 0.8)
        write_table(folder / f"e{index}.parquet", src=src, dst=dst, w=weight)
        lines.append(f"  e{index}: {{file: e{index}.parquet, from: n{ends[0]}, to: n{ends[1]}, weight: w}}")
        edges[f"e{index}"] = SimpleNamespace(src=src, dst=dst, weight=weight, ends=[f"n{end}" for end in ends])
    (folder / "graph.yaml").write_text("\n".join(lines) + "\n")
    return Graph(folder=folder, x=x, edges=edges)


def new_task(job, **settings):
    components = job._components
    config = TrainConfig(**{"fanout": [3, "all"], "hidden": 8, "batch_size": 16, **settings})
    task = make_task(plan_run(config, components.manifest), components.features, components.scratch)
    task.fit()
    task.encoder.fit(components.client)
    return task


def short_training(parts, steps=3, **settings):
    """Each seed's loss in a few steps, and then the validation metrics. `stored` says where a stored hop was read."""
    with gs.connect(parts) as job:
        task = new_task(job, **settings)
        network = task.network
        with torch.no_grad():
            for weight in network.parameters():  # some start at 0, and would hide a fault
                weight.add_(torch.randn(weight.shape).to(weight) / 20)
        optimizer = torch.optim.SGD(network.parameters(), 0.003)
        losses = []
        for step, batch in zip(range(steps), task.loader(), strict=False):
            torch.manual_seed(step)
            of_seeds = network(batch, task.inputs(batch))
            optimizer.zero_grad()
            batch.mean(of_seeds).backward()
            optimizer.step()
            losses += of_seeds.flatten().tolist()
        with torch.no_grad():
            network.eval()
            metrics = task.evaluate(Split.VAL)
        stored = (batch._subgraph.stored_hop is not None, task.assembler.stored_hop is not None)
        return SimpleNamespace(losses=losses, metrics=metrics, stored=stored)
