"""Train graph neural networks on graphs too large for one machine.

The names in `__all__` are the public API. Every submodule is internal.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from graphshard.errors import ClusterError, GraphshardError, InputError
from graphshard.kernel_cache import ensure_kernel_cache
from graphshard.version import __version__ as __version__

if TYPE_CHECKING:
    from graphshard.common.dgl_import import import_dgl
    from graphshard.launcher.api.commands import Run, evaluate, labels, predict, train, tune
    from graphshard.launcher.api.connection import connect
    from graphshard.launcher.api.explaining import explain
    from graphshard.launcher.api.loaders import GraphLoader, LinkLoader, NodeLoader
    from graphshard.launcher.api.model import Model, load
    from graphshard.launcher.api.partitioning import describe, inspect, partition_graph
    from graphshard.launcher.api.scoring.questions import Answer, Question
    from graphshard.trainer.api.dropout import Dropout
    from graphshard.trainer.api.job import Embeddings, Job
    from graphshard.trainer.config.schema import Schema
    from graphshard.trainer.loaders.batch import Batch, GraphBatch, LinkBatch

__all__ = [
    "Answer",
    "Batch",
    "ClusterError",
    "Dropout",
    "Embeddings",
    "GraphBatch",
    "GraphLoader",
    "GraphshardError",
    "InputError",
    "Job",
    "LinkBatch",
    "LinkLoader",
    "Model",
    "NodeLoader",
    "Question",
    "Run",
    "Schema",
    "connect",
    "describe",
    "evaluate",
    "explain",
    "import_dgl",
    "inspect",
    "labels",
    "load",
    "partition_graph",
    "predict",
    "train",
    "tune",
]

ensure_kernel_cache()

# Imported on first use, so that commands which do not train never load torch.
_NAMES_IN = {
    "common.dgl_import": ["import_dgl"],
    "launcher.api.partitioning": ["describe", "inspect", "partition_graph"],
    "trainer.api.dropout": ["Dropout"],
    "trainer.api.job": ["Embeddings", "Job"],
    "launcher.api.commands": ["Run", "evaluate", "labels", "predict", "train", "tune"],
    "launcher.api.explaining": ["explain"],
    "launcher.api.connection": ["connect"],
    "launcher.api.model": ["Model", "load"],
    "launcher.api.loaders": ["GraphLoader", "LinkLoader", "NodeLoader"],
    "launcher.api.scoring.questions": ["Answer", "Question"],
    "trainer.config.schema": ["Schema"],
    "trainer.loaders.batch": ["Batch", "GraphBatch", "LinkBatch"],
}


def __getattr__(name: str) -> Any:
    for module, names in _NAMES_IN.items():
        if name in names:
            return getattr(import_module(f"graphshard.{module}"), name)
    raise AttributeError(f"module 'graphshard' has no attribute {name!r}")
