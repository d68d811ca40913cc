"""Every operation in a built-in model's step has a CUDA kernel for its dtype, by the installed torch's own tables."""

import json
import subprocess
import sys

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from graphshard.trainer.loop import Training
from tests.gpu.test_results import CASES, SMALL
from tests.support import SCRIPTS, train_here


class Recording(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = set()

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        tensors = [leaf for leaf in tree_leaves(args) if isinstance(leaf, torch.Tensor)]
        if operation.namespace == "aten":
            self.seen.add((operation.overloadpacket.__name__.rstrip("_"), tensors[0].dtype if tensors else None))
        return operation(*args, **(kwargs or {}))


def lacking_on_cuda(operations):
    """In a process of its own, because importing torch's tables changes its global settings."""
    listed = json.dumps([(name, str(dtype)) for name, dtype in operations])
    return set(subprocess.check_output([sys.executable, SCRIPTS / "cuda_lacks.py", listed], text=True).split())


def test_cuda_has_a_kernel_for_every_operation_of_a_step(simulated, request, monkeypatch, tmp_path):
    recording, train_epoch = Recording(), Training._train_epoch

    def recorded_epoch(training):
        with recording:
            return train_epoch(training)

    monkeypatch.setattr(Training, "_train_epoch", recorded_epoch)
    for name, (graph, settings) in CASES.items():
        parts = request.getfixturevalue(graph).parts(2, edge_split="0.8,0.1,0.1")
        for precision in ("float32", "bf16") if "model" not in name else ():
            train_here(
                parts, tmp_path / f"{name}-{precision}", **{**SMALL, **settings, "epochs": 1}, precision=precision
            )
    assert {("_embedding_bag", torch.bfloat16), ("scatter_reduce", torch.float32)} <= recording.seen
    planted = {("histogram", torch.float32), ("mv", torch.int64)}
    assert lacking_on_cuda(recording.seen | planted) == {"histogram", "mv"}
