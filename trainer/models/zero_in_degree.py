"""Lets DGL's stock layers run on samples."""

from torch import nn

_SWITCH = "_allow_zero_in_degree"


def allow_zero_in_degree(model: nn.Module) -> bool:
    """Switch off the layers' check for nodes without in-edges, and return whether any layer had it on.

    A sample always has such nodes, at its edge, even where the graph has none. Their outputs reach no seed.
    """
    guarded = [layer for layer in model.modules() if getattr(layer, _SWITCH, True) is False]
    for layer in guarded:
        setattr(layer, _SWITCH, True)
    return bool(guarded)
