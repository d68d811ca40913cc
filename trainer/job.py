"""`connect` and `Job`: a user's script's way into the graph and the cluster."""

import os
import sys
import tempfile
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from graphshard.errors import STOPPED_EXIT_CODE, InputError
from graphshard.partition.machine import usable_cores
from graphshard.partition.manifest import read_manifest
from graphshard.server.peer import Endpoint
from graphshard.trainer import checkpoint
from graphshard.trainer.placement import Placement
from graphshard.trainer.ranks import Ranks
from graphshard.trainer.run_folder import RunFiles, RunFolder
from graphshard.trainer.runtime import Runtime, Supervisor
from graphshard.trainer.schema import Schema, schema_of
from graphshard.trainer.whole_graph import whole_graph

_launched: list[Runtime] = []  # holds this process's runtime when the launcher started it


class Job:
    """One trainer's view of the job. Get it from `connect`."""

    def __init__(self, runtime: Runtime, scratch: tempfile.TemporaryDirectory | None = None) -> None:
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
        model = model.to(self.device)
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
        checkpoint.save(runtime, state)
        if runtime.ranks.max(np.array([int(runtime.supervisor.stop_requested.is_set())]))[0]:
            sys.exit(STOPPED_EXIT_CODE)

    def restore(self, **objects: Any) -> dict[str, Any]:
        """Load the latest checkpoint into `objects`, and return its plain values; {} if there is none."""
        return checkpoint.restore(self._runtime, objects)

    def close(self) -> None:
        if self._own_scratch:  # the launcher closes a runtime that it made
            self._runtime.close()
            self._own_scratch.cleanup()

    def __enter__(self) -> "Job":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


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
    everything = Endpoint("local", "", tuple(range(len(read_manifest(Path(parts)).parts))))
    scratch = tempfile.TemporaryDirectory(prefix="graphshard-")
    placement = Placement(Path(parts).absolute(), Path(scratch.name), "local", (everything,), cores=usable_cores())
    if out is not None:
        Path(out).mkdir(parents=True, exist_ok=True)
    run = RunFolder(RunFiles(None if out is None else Path(out).absolute()))
    supervisor = Supervisor(run, RunFolder(RunFiles(Path(scratch.name))))
    device = torch.device("cuda", torch.cuda.current_device()) if torch.cuda.is_available() else torch.device("cpu")
    return Job(Runtime(placement, supervisor, device, Ranks(0, 1)), scratch)
