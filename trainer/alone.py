"""Opens a whole graph in this process, with no servers and no other ranks."""

from contextlib import ExitStack
from pathlib import Path

import torch

from graphshard.common.machine import usable_cores
from graphshard.errors import InputError
from graphshard.partition.store.manifest import read_manifest
from graphshard.partition.store.verify import check_contents
from graphshard.server.rpc.peer import Endpoint
from graphshard.trainer.components import Components
from graphshard.trainer.run.supervisor import Supervisor
from graphshard.trainer.runtime.placement import Placement
from graphshard.trainer.runtime.ranks import Ranks


def open_alone(
    parts: Path, scratch: Path, supervisor: Supervisor, cleanup: ExitStack, device: str, gpu_cache: str = "50%"
) -> Components:
    """`device` is auto, cpu or cuda. `cleanup` closes the components."""
    if device == "cuda" and not torch.cuda.is_available():
        raise InputError("torch finds no GPU here. Use device='cpu', or run `graphshard doctor`.")
    folder, manifest = parts.absolute(), read_manifest(parts)
    everything = Endpoint("local", "", tuple(range(len(manifest.parts))))
    for part in everything.parts:
        check_contents(folder, manifest, part)
    placement = Placement(
        folder, scratch, "local", manifest.fingerprint, (everything,), cores=usable_cores(), gpu_cache=gpu_cache
    )
    on_gpu = device != "cpu" and torch.cuda.is_available()
    chosen = torch.device("cuda", torch.cuda.current_device()) if on_gpu else torch.device("cpu")
    components = Components(Ranks(placement), supervisor, chosen)
    cleanup.callback(components.client.close)
    return components
