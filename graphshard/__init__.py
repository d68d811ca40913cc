"""Train graph neural networks on graphs too large for one machine.

The names in `__all__` are the public API. Every submodule is internal.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from graphshard.errors import ClusterError, GraphshardError, InputError

if TYPE_CHECKING:
    from graphshard.common.dgl_import import import_dgl
    from graphshard.partition.api import partition_graph
    from graphshard.trainer.api.job import Job, connect
    from graphshard.trainer.config.schema import Schema
    from graphshard.trainer.features.embeddings import Embeddings
    from graphshard.trainer.loaders.batch import Batch, GraphBatch, LinkBatch
    from graphshard.trainer.loaders.graphs import GraphLoader
    from graphshard.trainer.loaders.links import LinkLoader
    from graphshard.trainer.loaders.nodes import NodeLoader

__version__ = "0.1.0"
__all__ = [
    "Batch",
    "ClusterError",
    "Embeddings",
    "GraphBatch",
    "GraphLoader",
    "GraphshardError",
    "InputError",
    "Job",
    "LinkBatch",
    "LinkLoader",
    "NodeLoader",
    "Schema",
    "connect",
    "import_dgl",
    "partition_graph",
]

# Imported on first use, so that commands which do not train never load torch.
_MODULE_OF = {
    "Batch": "trainer.loaders.batch",
    "Embeddings": "trainer.features.embeddings",
    "GraphBatch": "trainer.loaders.batch",
    "GraphLoader": "trainer.loaders.graphs",
    "Job": "trainer.api.job",
    "LinkBatch": "trainer.loaders.batch",
    "LinkLoader": "trainer.loaders.links",
    "NodeLoader": "trainer.loaders.nodes",
    "Schema": "trainer.config.schema",
    "connect": "trainer.api.job",
    "import_dgl": "common.dgl_import",
    "partition_graph": "partition.api",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULE_OF:
        raise AttributeError(f"module 'graphshard' has no attribute {name!r}")
    return getattr(import_module(f"graphshard.{_MODULE_OF[name]}"), name)
