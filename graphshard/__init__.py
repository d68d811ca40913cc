"""Train graph neural networks on graphs too large for one machine.

The names in `__all__` are the public API. Every submodule is internal.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from graphshard.errors import ClusterError, GraphshardError, InputError

if TYPE_CHECKING:
    from graphshard.partition.api import partition_graph
    from graphshard.partition.dgl_import import import_dgl
    from graphshard.trainer.batch import Batch, GraphBatch, LinkBatch
    from graphshard.trainer.embeddings import Embeddings
    from graphshard.trainer.graph_loader import GraphLoader
    from graphshard.trainer.job import Job, connect
    from graphshard.trainer.link_loader import LinkLoader
    from graphshard.trainer.node_loader import NodeLoader
    from graphshard.trainer.schema import Schema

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
    "Batch": "trainer.batch",
    "Embeddings": "trainer.embeddings",
    "GraphBatch": "trainer.batch",
    "GraphLoader": "trainer.graph_loader",
    "Job": "trainer.job",
    "LinkBatch": "trainer.batch",
    "LinkLoader": "trainer.link_loader",
    "NodeLoader": "trainer.node_loader",
    "Schema": "trainer.schema",
    "connect": "trainer.job",
    "import_dgl": "partition.dgl_import",
    "partition_graph": "partition.api",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULE_OF:
        raise AttributeError(f"module 'graphshard' has no attribute {name!r}")
    return getattr(import_module(f"graphshard.{_MODULE_OF[name]}"), name)
