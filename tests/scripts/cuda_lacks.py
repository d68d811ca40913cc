"""Given JSON of (operation, dtype) pairs, prints the operations that torch has for the CPU and not for CUDA."""

import json
import sys
from pathlib import Path

import torch
from torch.testing._internal.common_methods_invocations import op_db

HEADERS = Path(torch.__file__).parent / "include/ATen/ops"
NEED_A_GPU_TO_TELL = {"mm", "bmm", "addmm"}  # bf16 from compute capability 5.3 on

for name, dtype in json.loads(sys.argv[1]):
    known = [info for info in op_db if name in (info.name, info.aten_name) and name not in NEED_A_GPU_TO_TELL]
    on_cpu, on_cuda = ({str(t) for info in known for t in getattr(info, side)} for side in ("dtypes", "dtypesIfCUDA"))
    has_cpu, has_cuda = ((HEADERS / f"{name}_{side}_dispatch.h").exists() for side in ("cpu", "cuda"))
    if has_cpu > has_cuda or dtype in on_cpu - on_cuda:
        print(name)
