"""What a trainer does, whether an agent or torchrun started it: run a program, and describe a failure."""

import runpy
import socket
import sys
import traceback
from pathlib import Path
from typing import TYPE_CHECKING

from graphshard.common.dgl_import import prepare_dgl
from graphshard.common.files import is_out_of_room, write_error
from graphshard.errors import STOPPED_EXIT_CODE, Crash, GraphshardError, InputError
from graphshard.launcher.protocol import messages
from graphshard.launcher.protocol.failures import report_of

if TYPE_CHECKING:
    from graphshard.trainer.components import Components

_OWN_FRAMES = (__file__, str(Path(__file__).with_name("worker.py")), "<frozen runpy>")
_OUT_OF_MEMORY = ("can't allocate memory", "CUDA out of memory")


def run_program(components: "Components", program: messages.Run | None) -> int:
    """Run `program` on this rank. Returns 0, or STOPPED_EXIT_CODE if it stopped at a checkpoint, on request."""
    try:
        _run(components, program)
    except SystemExit as leaving:
        if leaving.code not in (None, 0, STOPPED_EXIT_CODE):
            raise
        return int(leaving.code or 0)
    return 0


def _run(components: "Components", program: messages.Run | None) -> None:
    from graphshard.trainer.selection import train
    from graphshard.trainer.self_test import self_test

    match program:
        case messages.RunTraining():
            train(components, program.config, program.choices)
        case messages.RunPrediction():
            from graphshard.trainer.predict import predict  # loads pyarrow, which training does without

            predict(components, program.config, program.request)
        case messages.RunEvaluation():
            from graphshard.trainer.evaluate import evaluate  # loads pyarrow too

            evaluate(components, program.config, program.epoch, program.has_label_file)
        case messages.RunExplanation():
            from graphshard.trainer.predict import explain

            explain(components, program.config, program.request)
        case messages.RunSelfTest():
            self_test(components, program.cases)
        case messages.RunScript():
            _run_script(components, program)


def _run_script(components: "Components", program: messages.RunScript) -> None:
    from graphshard.trainer.api.job import LAUNCHED

    script = components.ranks.placement.user_file(program.script)
    if not script.is_file():
        raise InputError(f"Host {socket.gethostname()} has no {script}. Put it on a shared disk, or use --stage.")
    LAUNCHED.append(components)
    prepare_dgl()
    sys.argv = [str(script), *program.arguments]
    sys.path.insert(0, str(script.parent))
    runpy.run_path(str(script), run_name="__main__")


def describe_failure(error: BaseException, rank: int, host: str, is_script: bool) -> messages.Failed:
    """The report of an exception on this rank.

    A full disk or exhausted memory gets a short message, except in a user's script, which may be the cause.
    """
    place = f"Rank {rank} on host {host}"
    if not is_script and isinstance(error, OSError) and is_out_of_room(error):
        report = report_of(write_error(error, error.filename or "in --scratch"), place)
    elif not is_script and _is_out_of_memory(error):
        detail = str(error).rpartition("DefaultCPUAllocator: ")[2].partition(". ")[0]
        remedy = "Lower --hidden, --batch-size, --fanout, --cache or --gpu-cache."
        report = report_of(InputError(f"{place} ran out of memory ({detail}). {remedy}"))
    elif isinstance(error, Crash):
        report = report_of(error, place)
    elif isinstance(error, GraphshardError):
        report = report_of(error)
    elif isinstance(error, SystemExit):
        report = _describe_exit(error, place)
    else:
        text = f"{place} failed:\n{_traceback_of(error)}"
        report = messages.Failed(text=text, exit_code=1, may_be_an_effect=_is_from_a_collective(error))
    return report.model_copy(update={"rank": rank})


def _is_out_of_memory(error: BaseException) -> bool:
    if isinstance(error, RuntimeError):
        return any(words in str(error) for words in _OUT_OF_MEMORY)
    return isinstance(error, MemoryError)


def _is_from_a_collective(error: BaseException) -> bool:
    text = str(error).lower()
    return type(error).__name__.startswith("Dist") or "gloo" in text or "nccl" in text


def _describe_exit(leaving: SystemExit, place: str) -> messages.Failed:
    if not isinstance(leaving.code, int):
        return messages.Failed(text=f"{place} exited with code 1: {leaving.code}", exit_code=1)
    return messages.Failed(text=f"{place} exited with code {leaving.code}", exit_code=leaving.code % 256 or 1)


def _traceback_of(error: BaseException) -> str:
    """The traceback, without the frames that only started the user's code."""
    frames = error.__traceback__
    while frames and frames.tb_next and frames.tb_frame.f_code.co_filename in _OWN_FRAMES:
        frames = frames.tb_next
    return "".join(traceback.format_exception(type(error), error, frames)).rstrip()
