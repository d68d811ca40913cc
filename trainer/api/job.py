"""`connect` and `Job`: a user's script's way into the graph and the cluster."""

import os
import socket
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from graphshard.common.machine import usable_cores
from graphshard.errors import STOPPED_EXIT_CODE, InputError
from graphshard.partition.store.manifest import read_manifest
from graphshard.partition.store.verify import check_contents
from graphshard.partition.write.output import locked_folder
from graphshard.server.rpc.peer import Endpoint
from graphshard.trainer.config.schema import Schema, schema_of
from graphshard.trainer.loaders.loader import Loader
from graphshard.trainer.loaders.whole_graph import whole_graph
from graphshard.trainer.models.zero_in_degree import allow_zero_in_degree
from graphshard.trainer.own_nodes import own_share
from graphshard.trainer.run import checkpoint
from graphshard.trainer.run.store import RunFiles, RunFolder
from graphshard.trainer.runtime.placement import Placement
from graphshard.trainer.runtime.ranks import Ranks
from graphshard.trainer.runtime.supervisor import Runtime, Supervisor
from graphshard.trainer.runtime.torch_seeds import TORCH_SEEDS

_GENERATORS = "_torch_generators"
_launched: list[Runtime] = []  # holds this process's runtime when the launcher started it


class Job:
    """One trainer's view of the job. Get it from `connect`."""

    def __init__(self, runtime: Runtime, scratch: ExitStack | None = None) -> None:
        self._runtime = runtime
        self._own_scratch = scratch

    @property
    def rank(self) -> int:
        return self._runtime.ranks.rank

    @property
    def world_size(self) -> int:
        return self._runtime.ranks.size

    @property
    def device(self) -> torch.device:
        return self._runtime.device

    @property
    def schema(self) -> Schema:
        return schema_of(self._runtime.manifest)

    def wrap(self, model: torch.nn.Module) -> torch.nn.Module:
        """Move `model` to this rank's device and, under `launch`, wrap it in DDP."""
        model, runtime = model.to(self.device), self._runtime
        if allow_zero_in_degree(model):
            own = own_share(runtime)
            own = own[runtime.manifest.types_of(own) < len(runtime.manifest.vertex_types)]
            lonely = np.count_nonzero(runtime.client.local.stored_degrees(own) == 0)
            if (total := runtime.ranks.sum(np.array([lonely]))[0]) and self.rank == 0:
                runtime.supervisor.warn(
                    f"{total:,} nodes of the graph have no in-edges, and the model's DGL layers give such a node only "
                    "their bias. Add self loops to the edges, or partition with --undirected."
                )
        if self._own_scratch or not dist.is_initialized():
            return model
        # Looking for unused parameters lets a batch miss a relation. It also keeps DDP from
        # rearranging its buckets after the first step, which would change a resumed run's last bits.
        return DistributedDataParallel(model, find_unused_parameters=True, gradient_as_bucket_view=True)

    def whole_graph(self, *, edges: Literal["all", "train"] = "all") -> Any:
        """All of a small graph as a DGLGraph on this rank's device, with its nodes in input order."""
        return whole_graph(self._runtime, edges)

    def save(self, **state: Any) -> None:
        """Write a checkpoint of models, optimisers, loaders, embeddings and plain values.

        Every rank must call it. If the job was asked to stop, it then exits.
        """
        runtime = self._runtime
        if _has_loader(state):
            generators = runtime.ranks.concatenate(TORCH_SEEDS.own_state().numpy()[None])
            state[_GENERATORS] = torch.from_numpy(generators)
        checkpoint.save(runtime, state)
        if runtime.ranks.max(np.array([int(runtime.supervisor.stop_requested.is_set())]))[0]:
            sys.exit(STOPPED_EXIT_CODE)

    def restore(self, **objects: Any) -> dict[str, Any]:
        """Load the latest checkpoint into `objects`, and return its plain values; {} if there is none."""
        values = checkpoint.restore(self._runtime, checkpoint.choose(self._runtime), objects)
        generators = values.pop(_GENERATORS, ())
        if self.rank < len(generators) and _has_loader(objects):
            torch.set_rng_state(generators[self.rank].clone())
        return values

    def close(self) -> None:
        if self._own_scratch:  # the launcher closes a runtime that it made
            self._runtime.close()
            self._own_scratch.close()

    def __enter__(self) -> "Job":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def _has_loader(objects: dict[str, Any]) -> bool:
    """Then a loop goes on from the checkpoint, and so must its random numbers."""
    return any(isinstance(item, Loader) for item in objects.values())


def set_launched(runtime: Runtime) -> None:
    _launched[:] = [runtime]


def connect(parts: str | os.PathLike[str] | None = None, *, out: str | os.PathLike[str] | None = None) -> Job:
    """Join the job that `graphshard launch` started, or else open `parts` in this process alone.

    Under `launch`, its own parts and --out apply, so that one script can run both ways.
    """
    if _launched:
        return Job(_launched[0])
    if parts is None:
        raise InputError("Run this script with `graphshard launch parts/ -- script.py`, or call connect('parts/').")
    folder = Path(parts).absolute()
    manifest = read_manifest(Path(parts))
    everything = Endpoint("local", "", tuple(range(len(manifest.parts))))
    for part in everything.parts:
        check_contents(folder, manifest, part)
    cleanup = ExitStack()
    scratch = cleanup.enter_context(locked_folder(Path(tempfile.gettempdir()), f"graphshard-{socket.gethostname()}-"))
    placement = Placement(folder, scratch, "local", manifest.fingerprint, (everything,), cores=usable_cores())
    if out is not None:
        Path(out).mkdir(parents=True, exist_ok=True)
    run = RunFolder(RunFiles(None if out is None else Path(out).absolute()))
    supervisor = Supervisor(run, RunFolder(RunFiles(scratch)))
    device = torch.device("cuda", torch.cuda.current_device()) if torch.cuda.is_available() else torch.device("cpu")
    return Job(Runtime(placement, supervisor, device, Ranks(0, 1)), cleanup)
