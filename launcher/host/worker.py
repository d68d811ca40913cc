"""A trainer's process: joins the job, runs its program, and tells the agent how that ended."""

import gc
import os
import runpy
import socket
import sys
import threading
import traceback
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from graphshard.common.disk import is_out_of_room, write_error
from graphshard.common.lifetime import die_with_parent
from graphshard.common.mailbox import Mailbox
from graphshard.errors import STOPPED_EXIT_CODE, GraphshardError, InputError
from graphshard.launcher.host.trainer_keeper import socket_path
from graphshard.launcher.protocol.channel import CLOSED, Channel, Message
from graphshard.launcher.protocol.failures import failure_fields

if TYPE_CHECKING:
    from graphshard.trainer.runtime.supervisor import Runtime

# Heartbeats find lost hosts long before this. It only ends ranks that disagree on their collectives.
_COLLECTIVE_LIMIT = timedelta(hours=1)
_REPLY_SECONDS = 3600


class AgentLine:
    def __init__(self, folder: Path, rank: int) -> None:
        self._folder, self._rank = folder, rank
        self._replies: Mailbox[Message] = Mailbox()
        self._one_request = threading.Lock()
        self.stop_requested = threading.Event()
        for stream, descriptor in ((sys.stdout, 1), (sys.stderr, 2)):
            connection = self._connect(b"%d" % descriptor)
            os.dup2(connection, descriptor)
            os.close(connection)
            stream.reconfigure(line_buffering=True)  # type: ignore[union-attr]
        control = self._connect(b"c")
        descriptors = (control, os.dup(control))
        # A forked child, such as a DataLoader's, must not hold the line open after this process dies.
        blank = os.open(os.devnull, os.O_RDWR)
        os.register_at_fork(after_in_child=lambda: [os.dup2(blank, each) for each in descriptors])
        self.channel = Channel(*descriptors, self._receive)
        self.channel.send("process", role="trainer", pid=os.getpid())
        self.welcome = self._replies.get(timeout=_REPLY_SECONDS)

    def _connect(self, stream: bytes) -> int:
        connection = socket.socket(socket.AF_UNIX)
        with socket_path(self._folder) as path:
            connection.connect(path)
        connection.sendall(stream + b"%08d" % self._rank)
        return connection.detach()

    def _receive(self, message: Message) -> None:
        if message.kind == CLOSED:
            os._exit(1)
        if message.kind == "stop":
            self.stop_requested.set()
        else:
            self._replies.put(message)

    def request(self, folder: str, operation: str, name: str, offset: int, data: bytes) -> bytes:
        with self._one_request:
            self.channel.send("request", data, folder=folder, operation=operation, name=name, offset=offset)
            reply = self._replies.get(timeout=_REPLY_SECONDS)
        if reply["error"]:
            raise InputError(reply["error"])
        return reply.data


def _join(line: AgentLine) -> "Runtime":
    import torch
    import torch.distributed as dist

    from graphshard.server.allocator import keep_freed_memory
    from graphshard.server.rpc.peer import Endpoint
    from graphshard.server.rpc.wire import Credentials
    from graphshard.trainer.run.store import RunFolder
    from graphshard.trainer.runtime.placement import Placement
    from graphshard.trainer.runtime.ranks import Ranks
    from graphshard.trainer.runtime.supervisor import Runtime, Supervisor

    keep_freed_memory()
    given, local_rank = dict(line.welcome["placement"]), int(os.environ["LOCAL_RANK"])
    first_gpu = given.pop("first_gpu")
    given |= {name: Path(given[name]) for name in ("parts_folder", "scratch", "staged_code") if name in given}
    given["endpoints"] = tuple(Endpoint(host, address, tuple(parts)) for host, address, parts in given["endpoints"])
    given["credentials"] = Credentials(**given["credentials"])
    placement = Placement(**given, local_rank=local_rank)
    assert placement.rank == int(os.environ["RANK"])

    limit = max(_COLLECTIVE_LIMIT, timedelta(seconds=placement.timeout))
    if first_gpu is None:
        device, host_group = torch.device("cpu"), None
        dist.init_process_group("gloo", timeout=limit)
    else:
        device = torch.device("cuda", first_gpu + local_rank)
        torch.cuda.set_device(device)
        dist.init_process_group("nccl", timeout=limit)
        host_group = dist.new_group(backend="gloo", timeout=limit)
    run, exchange = (RunFolder(partial(line.request, folder)) for folder in ("run", "exchange"))

    def report(event: dict[str, Any]) -> None:
        line.channel.send("report", event=event)

    supervisor = Supervisor(
        run, exchange, report, line.stop_requested, lambda text: report({"kind": "warning", "text": text})
    )
    return Runtime(placement, supervisor, device, Ranks(placement.rank, placement.world_size, host_group))


def _run_program(runtime: "Runtime", program: dict[str, Any]) -> None:
    from graphshard.common.dgl_import import prepare_dgl
    from graphshard.trainer.api.job import Job, set_launched
    from graphshard.trainer.config.settings import PredictConfig, TrainConfig

    if program["kind"] == "script":
        script = runtime.placement.user_file(Path(program["script"]))
        if not script.is_file():
            raise InputError(f"Host {socket.gethostname()} has no {script}. Put it on a shared disk, or use --stage.")
        set_launched(runtime)
        prepare_dgl()
        sys.argv = [str(script), *program["arguments"]]
        sys.path.insert(0, str(script.parent))
        runpy.run_path(str(script), run_name="__main__")
    elif program["kind"] == "train":
        from graphshard.trainer.loop import Training

        Training(Job(runtime), TrainConfig(**program["config"])).run()
    else:
        from graphshard.trainer.predict import predict

        predict(Job(runtime), TrainConfig(**program["config"]), PredictConfig(**program["request"]))


def _is_out_of_memory(error: BaseException) -> bool:
    return isinstance(error, MemoryError) or any(
        words in str(error)
        for words in ("can't allocate memory", "CUDA out of memory")
        if isinstance(error, RuntimeError)
    )


def _describe(error: BaseException, place: str, is_script: bool) -> dict[str, Any]:
    """A script's author gets a traceback for these two as well, since the cause may be in the script."""
    if not is_script and isinstance(error, OSError) and is_out_of_room(error):
        return failure_fields(write_error(error, error.filename or "in --scratch"), place)
    if not is_script and _is_out_of_memory(error):
        detail = str(error).rpartition("DefaultCPUAllocator: ")[2].partition(". ")[0]
        remedy = "Lower --hidden, --batch-size, --fanout, --cache or --gpu-cache."
        return failure_fields(InputError(f"{place} ran out of memory ({detail}). {remedy}"))
    if isinstance(error, GraphshardError):
        return failure_fields(error)
    if isinstance(error, SystemExit):
        code = error.code if isinstance(error.code, int) else 1
        detail = "" if isinstance(error.code, int) else f": {error.code}"
        return {"message": f"{place} exited with code {code}{detail}", "exit_code": code % 256 or 1}
    frames = error.__traceback__
    while frames and frames.tb_next and frames.tb_frame.f_code.co_filename in (__file__, "<frozen runpy>"):
        frames = frames.tb_next
    trace = "".join(traceback.format_exception(type(error), error, frames))
    is_collective = type(error).__name__.startswith("Dist") or any(
        word in str(error).lower() for word in ("gloo", "nccl")
    )
    return {"message": f"{place} failed:\n{trace.rstrip()}", "exit_code": 1, "may_be_an_effect": is_collective}


def main() -> None:
    die_with_parent(int(sys.argv[1]))
    rank = int(os.environ["RANK"])
    line = AgentLine(Path(sys.argv[2]), rank)
    code = 0
    try:
        try:
            runtime = _join(line)
            _run_program(runtime, line.welcome["program"])
        except SystemExit as leaving:
            if leaving.code not in (None, 0, STOPPED_EXIT_CODE):
                raise
            code = int(leaving.code or 0)
    except BaseException as error:
        sys.stdout.flush()
        placement = line.welcome["placement"]
        place = f"Rank {rank} on host {placement['endpoints'][placement['host']][0]}"
        line.channel.send("failure", **_describe(error, place, line.welcome["program"]["kind"] == "script"))
        # Stay until the agent ends the job, so that the other ranks raise no errors of their own.
        threading.Event().wait(_REPLY_SECONDS)
        os._exit(1)
    line.channel.send("exit", code=code).wait(_REPLY_SECONDS)
    _leave(runtime)
    if line.welcome["program"]["kind"] != "script":  # whose open files a last collection may have to flush
        gc.freeze()  # spares a second of collecting torch's modules


def _leave(runtime: "Runtime") -> None:
    import torch.distributed as dist

    runtime.close()
    if dist.is_initialized():
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
