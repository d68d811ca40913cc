"""What a trainer does, whether an agent or torchrun started it: join the ranks, run a program, describe a failure."""

import runpy
import socket
import sys
import traceback
from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING

from graphshard.common.dgl_import import prepare_dgl
from graphshard.common.files import is_out_of_room, write_error
from graphshard.common.machine import allow_many_files, keep_freed_memory
from graphshard.errors import GraphshardError, InputError
from graphshard.launcher.protocol import messages
from graphshard.launcher.protocol.failures import report_of
from graphshard.trainer.runtime.placement import Placement

if TYPE_CHECKING:
    import torch
    from torch.distributed import Store

    from graphshard.trainer.components import Components
    from graphshard.trainer.runtime.ranks import Ranks

# Heartbeats find lost hosts much sooner. This limit only ends ranks that call different collectives.
COLLECTIVE_LIMIT = timedelta(hours=1)
_OWN_FRAMES = (__file__, str(Path(__file__).with_name("worker.py")), "<frozen runpy>")


def join_ranks(placement: Placement, store: "Store | None" = None) -> tuple["Ranks", "torch.device"]:
    """Make torch's process group, unless a script has: in `store`, or else as the environment says."""
    import torch
    import torch.distributed as dist

    from graphshard.trainer.runtime.ranks import Ranks

    keep_freed_memory()
    allow_many_files()
    device = torch.device("cuda", placement.gpus[placement.local_rank]) if placement.gpus else torch.device("cpu")
    if placement.gpus:
        torch.cuda.set_device(device)
    limit = max(COLLECTIVE_LIMIT, timedelta(seconds=placement.timeout))
    if dist.is_initialized():  # perhaps with NCCL alone
        return Ranks(placement, dist.new_group(backend="gloo", timeout=limit)), device
    backend = "cpu:gloo,cuda:nccl" if placement.gpus else "gloo"
    dist.init_process_group(backend, timeout=limit, store=store, rank=placement.rank, world_size=placement.world_size)
    return Ranks(placement), device


def run_program(components: "Components", program: messages.Run | None) -> None:
    from graphshard.trainer.api.job import LAUNCHED
    from graphshard.trainer.loop import Training
    from graphshard.trainer.self_test import self_test

    match program:
        case messages.RunTraining():
            Training(components, program.config).run()
        case messages.RunPrediction():
            from graphshard.trainer.predict import predict  # loads pyarrow, which training does without

            predict(components, program.config, program.request)
        case messages.RunSelfTest():
            self_test(components, program.cases)
        case messages.RunScript():
            script = components.ranks.placement.user_file(program.script)
            if not script.is_file():
                raise InputError(
                    f"Host {socket.gethostname()} has no {script}. Put it on a shared disk, or use --stage."
                )
            LAUNCHED.append(components)
            prepare_dgl()
            sys.argv = [str(script), *program.arguments]
            sys.path.insert(0, str(script.parent))
            runpy.run_path(str(script), run_name="__main__")


def _is_out_of_memory(error: BaseException) -> bool:
    return isinstance(error, MemoryError) or any(
        words in str(error)
        for words in ("can't allocate memory", "CUDA out of memory")
        if isinstance(error, RuntimeError)
    )


def describe_failure(error: BaseException, place: str, is_script: bool) -> messages.Failed:
    """A full disk or exhausted memory gets a short message, except in a user's script, which may be the cause."""
    if not is_script and isinstance(error, OSError) and is_out_of_room(error):
        return report_of(write_error(error, error.filename or "in --scratch"), place)
    if not is_script and _is_out_of_memory(error):
        detail = str(error).rpartition("DefaultCPUAllocator: ")[2].partition(". ")[0]
        remedy = "Lower --hidden, --batch-size, --fanout, --cache or --gpu-cache."
        return report_of(InputError(f"{place} ran out of memory ({detail}). {remedy}"))
    if isinstance(error, GraphshardError):
        return report_of(error)
    if isinstance(error, SystemExit):
        code = error.code if isinstance(error.code, int) else 1
        detail = "" if isinstance(error.code, int) else f": {error.code}"
        return messages.Failed(text=f"{place} exited with code {code}{detail}", exit_code=code % 256 or 1)
    frames = error.__traceback__
    while frames and frames.tb_next and frames.tb_frame.f_code.co_filename in _OWN_FRAMES:
        frames = frames.tb_next
    trace = "".join(traceback.format_exception(type(error), error, frames))
    is_collective = type(error).__name__.startswith("Dist") or any(
        word in str(error).lower() for word in ("gloo", "nccl")
    )
    return messages.Failed(text=f"{place} failed:\n{trace.rstrip()}", exit_code=1, may_be_an_effect=is_collective)
