"""A pretend CUDA device, on which the GPU code runs without a GPU. See CONTRIBUTING.md for what it can show.

In this process, use `device.simulating()`. For a whole job, pass `environment()` to its command.
"""

import os
from pathlib import Path


def environment(gpus=1, base=None):
    """The variables under which every Python process sees this many GPUs. With 0, it sees only their driver."""
    base = os.environ if base is None else base
    search_path = [str(Path(__file__).parent / "site"), *filter(None, [base.get("PYTHONPATH")])]
    return {**base, "PYTHONPATH": os.pathsep.join(search_path), "SIMULATED_GPUS": str(gpus)}
