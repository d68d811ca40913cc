"""Each of two trainers fetches the other host's rows, over and over. It also runs in the first release."""

import json
import sys
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import psutil
import torch
import torch.distributed as dist

import graphshard as gs
from graphshard.server.tables import Table, features_table

ROWS, FETCHES = 40_000, 100  # about a step's remote rows
FLIGHT_PORT, FLIGHT_ROWS = 7000, 2048


def by_flight(client: Any, table: Table, rank: int) -> Callable[[np.ndarray, np.ndarray], None]:
    """Starts a Flight server in this process. It streams small batches, and uses the same kernels at both ends."""
    import pyarrow as pa
    from pyarrow import flight

    from graphshard.server.kernels.gather import IN_ORDER, copy_rows

    kind, (own,) = pa.binary(table.row_bytes), client.owned

    def batch(ids: np.ndarray) -> pa.RecordBatch:
        client.local.gather_part(
            own, table.name, ids, rows := np.empty((len(ids), *table.row_shape), table.dtype), IN_ORDER
        )
        return pa.record_batch([pa.Array.from_buffers(kind, len(ids), [None, pa.py_buffer(rows)])], ["row"])

    class Server(flight.FlightServerBase):
        def do_get(self, context: Any, ticket: Any) -> Any:
            ids = np.frombuffer(ticket.ticket, np.int32).astype(np.int64)
            batches = map(batch, np.array_split(ids, len(ids) // FLIGHT_ROWS + 1))
            return flight.GeneratorStream(pa.schema([("row", kind)]), batches)

    server = Server(f"grpc://10.77.0.{1 + rank}:{FLIGHT_PORT}")
    dist.barrier()
    peer = flight.connect(f"grpc://10.77.0.{2 - rank}:{FLIGHT_PORT}", generic_options=[("grpc.enable_http_proxy", 0)])

    def fetch(ids: np.ndarray, out: np.ndarray, keep: object = server) -> None:
        ((at, ids),) = client.wanted(table, ids).by_part.values()
        for chunk in peer.do_get(flight.Ticket(ids.astype(np.int32).tobytes())):
            rows = np.frombuffer(chunk.data[0].buffers()[1], table.dtype).reshape(-1, *table.row_shape)
            copy_rows(rows, IN_ORDER, out, at[: len(rows)])
            at = at[len(rows) :]

    return fetch


def host_cpu_seconds() -> float:
    """Of this trainer and its server, which have one parent or, in the first release, one grandparent."""
    agent = next(p for p in psutil.Process().parents() if p.cmdline()[-1].endswith(".agent"))
    return sum(sum(process.cpu_times()[:2]) for process in agent.children(recursive=True))


def main() -> None:
    with gs.connect() as job:
        client = (job._components if hasattr(job, "_components") else job._runtime).client
        table, other = features_table(client.manifest, 0), client.manifest.node_range(1 - job.rank, 0)
        fetch = by_flight(client, table, job.rank) if sys.argv[1] == "flight" else lambda *to: client.fetch(table, *to)
        random, memory = np.random.default_rng(0), torch.empty((ROWS, *table.row_shape))
        wanted = [other.start + random.choice(len(other), ROWS, replace=False) for _ in range(FETCHES)]
        for ids in wanted[:20]:
            fetch(ids, memory.numpy())
        dist.barrier()
        started, before = time.perf_counter(), host_cpu_seconds()
        for ids in wanted:
            fetch(ids, memory.numpy())
        dist.barrier()
        seconds, gb = time.perf_counter() - started, FETCHES * ROWS * table.row_bytes / 1e9
        dist.all_reduce(cpu := torch.tensor(host_cpu_seconds() - before))
        if job.rank == 0:
            print(json.dumps({"cpu_per_gb": cpu.item() / (2 * gb), "gb_per_second": gb / seconds}))


if __name__ == "__main__":
    main()
