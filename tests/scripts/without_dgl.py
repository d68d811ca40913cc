"""Users' models and a user's loop that need no DGL, whose wheel has no CUDA. The loop writes its losses to a file."""

import json
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn


class Mlp(nn.Module):
    def __init__(self, in_features, out_features):
        super().__init__()
        self.net = nn.Sequential(nn.BatchNorm1d(in_features), nn.Linear(in_features, out_features))

    def forward(self, batch, x):
        return self.net(x)


class Pyg(nn.Module):
    def __init__(self, in_channels, out_channels):
        from torch_geometric.nn import GCNConv

        super().__init__()
        self.conv = GCNConv(in_channels, out_channels)

    def forward(self, x, edge_index):
        return self.conv(x, edge_index)


class Scorer(nn.Module):
    def __init__(self, widths):
        super().__init__()
        self.maps = nn.ModuleDict({name: nn.Linear(width, 4) for name, width in widths.items()})

    def forward(self, batch, inputs):
        src, dst = batch.endpoints({name: self.maps[name](rows) for name, rows in inputs.items()})
        return -(src * dst).sum(2).log_softmax(1)[:, 0]


def own_loop(job, epochs):
    """Trains on links with learned embeddings, from its checkpoint if it has one. Returns the losses."""
    import graphshard as gs

    torch.manual_seed(0)
    model = job.wrap(Scorer({name: job.schema.feature_widths.get(name, 4) for name in job.schema.num_nodes}))
    state = {
        "model": model,
        "optimizer": torch.optim.SGD(model.parameters(), 0.1, momentum=0.9),
        "embeddings": gs.Embeddings(job, 4),
        "loader": gs.LinkLoader(job, fanout=[2], batch_size=200 // job.world_size, shuffle="global"),
    }
    losses = job.restore(**state).get("losses", [])
    while state["loader"].epoch < epochs:
        for batch in state["loader"]:
            loss = batch.mean(model(batch, state["embeddings"](batch)))
            state["optimizer"].zero_grad()
            loss.backward()
            state["optimizer"].step()
            state["embeddings"].step()
            totals = [loss.detach().clone(), torch.tensor(loss.item())]
            for total in totals if job.world_size > 1 else ():  # the default group takes tensors of both devices
                dist.all_reduce(total)
            assert torch.allclose(totals[0].cpu(), totals[1])
            losses.append(totals[1].item() / job.world_size)
        job.save(**state, losses=losses)
    return losses


def watch_the_simulation(folder, rank):
    """Write down each built-in step's waits and CPU collectives, and whether this rank works out the popular nodes."""
    from simulated_gpu.streams import gpu

    from graphshard.trainer.features import stack
    from graphshard.trainer.run.logs import Logs

    add_step, by_popularity = Logs.add_step, stack.by_popularity

    def count_step(logs, *step):
        counts = {"waits": gpu.waits.total(), "host_collectives": gpu.host_collectives}
        logs._supervisor.run.append(f"gpu-{rank}.jsonl", json.dumps(counts).encode() + b"\n")
        gpu.waits.clear()
        gpu.host_collectives = 0
        add_step(logs, *step)

    def note_ranking(hazards):
        (folder / f"ranked-nodes.{rank}").touch()
        return by_popularity(hazards)

    Logs.add_step, stack.by_popularity = count_step, note_ranking


if __name__ == "__main__":
    import trainings

    import graphshard as gs

    with gs.connect() as job:
        watch_the_simulation(Path(sys.argv[1]), job.rank)
        own_loop(job, 1)
        seen = {"losses": own_loop(job, 2), "device": str(job.device)}
        Path(sys.argv[1], f"own-loop-{job.rank}.json").write_text(json.dumps(seen))
        trainings.run(job, Path(sys.argv[1]), json.loads(sys.argv[2]))
