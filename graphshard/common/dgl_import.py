"""Makes DGL import beside a current torch.

`import dgl` loads GraphBolt, a library built for one exact torch version, and DGL 2.1 has none for any
torch after 2.2.1. Nothing else in DGL needs it, so where it cannot load, an empty module stands in.
"""

import importlib.metadata
import importlib.util
import os
import sys
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any

from graphshard.errors import InputError

if TYPE_CHECKING:
    import torch


def prepare_dgl() -> bool:
    """Make a later `import dgl` work, without importing it now. Returns whether DGL is installed."""
    if "dgl" in sys.modules:
        return sys.modules["dgl"] is not None
    spec = importlib.util.find_spec("dgl")
    if spec is None or spec.origin is None:
        return False
    os.environ.setdefault("DGLBACKEND", "pytorch")
    torch_version = importlib.metadata.version("torch").split("+")[0]
    if not any((Path(spec.origin).parent / "graphbolt").glob(f"*graphbolt_pytorch_{torch_version}.*")):
        sys.modules.setdefault("dgl.graphbolt", ModuleType("dgl.graphbolt"))
    return True


def import_dgl() -> Any:
    """Import and return `dgl`, which fails by itself beside a current torch. Under `launch`, `import dgl` works.

    Example:
        dgl = gs.import_dgl()
    """
    if not prepare_dgl():
        raise InputError(
            "This needs DGL, which is not installed. DGL has Linux wheels for Python 3.12 and older: use such "
            "a Python and `pip install 'dgl>=2.1'`. The built-in models and batch.to_pyg() work without it."
        )
    try:
        return importlib.import_module("dgl")
    except (ImportError, OSError) as error:
        raise InputError(
            f"DGL is installed but does not load ({error}). Reinstall a build for this machine."
        ) from error


@cache
def dgl_for(device: "torch.device") -> Any:
    dgl = import_dgl()
    if device.type == "cuda":
        try:
            dgl.graph(([0], [0])).to(device)
        except dgl.DGLError:
            raise InputError(
                "This DGL is a CPU-only build, and the trainer is on a GPU. Install the CUDA build for your torch "
                "from https://www.dgl.ai/pages/start.html, or use a built-in model, or pass --device cpu."
            ) from None
    return dgl
