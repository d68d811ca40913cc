"""Every rank holds one small graph whole, and an ordinary torch Dataset of signals on it is shared out.

graphshard launch parts/ --local-hosts 2 -- mpnn_whole_graph.py
"""

import dgl
import torch
import torch.nn.functional as F
from mpnn import Mpnn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

import graphshard as gs


def made_up_signals(graph: dgl.DGLGraph, count: int) -> TensorDataset:
    """Stands for your own data. A node's target is its neighbours' mean signal, signed by their edges."""
    signals = torch.randn(graph.num_nodes(), count, generator=torch.Generator().manual_seed(0))
    targets = dgl.ops.u_mul_e_mean(graph, signals, graph.edata["x"][:, :1].sign())
    return TensorDataset(signals.T, targets.T)


def main() -> None:
    with gs.connect() as job:
        graph = job.whole_graph()  # on job.device, edge features and all
        dataset = made_up_signals(graph.cpu(), 32)
        sampler = DistributedSampler(dataset)
        torch.manual_seed(0)
        model = job.wrap(Mpnn(in_features=1, hidden=8, out_features=1, layers=1, schema=job.schema))
        optimizer = torch.optim.Adam(model.parameters(), 0.02)
        for epoch in range(1, 6):
            sampler.set_epoch(epoch)
            for signals, targets in DataLoader(dataset, batch_size=2, sampler=sampler):
                copies = dgl.batch([graph] * len(signals))
                outputs = model([copies], signals.to(job.device).reshape(-1, 1))
                loss = F.mse_loss(outputs.view_as(targets), targets.to(job.device))
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
            if job.rank == 0:
                print(f"epoch {epoch}: loss {loss.item():.4f}")


if __name__ == "__main__":
    main()
