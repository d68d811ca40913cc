"""A trainer's process: joins the job, runs its program, and tells the agent how that ended."""

import gc
import os
import runpy
import socket
import sys
import threading
import traceback
from contextlib import suppress
from dataclasses import replace
from datetime import timedelta
from typing import TYPE_CHECKING, Any

from graphshard.common.dgl_import import prepare_dgl
from graphshard.common.files import is_out_of_room, write_error
from graphshard.common.lifetime import die_with_parent
from graphshard.common.machine import allow_many_files, keep_freed_memory
from graphshard.common.mailbox import Mailbox
from graphshard.common.messages import Message
from graphshard.errors import STOPPED_EXIT_CODE, GraphshardError, InputError
from graphshard.launcher.protocol import messages
from graphshard.launcher.protocol.channel import Channel
from graphshard.launcher.protocol.failures import report_of
from graphshard.launcher.protocol.remote_store import RemoteStore
from graphshard.trainer.run.supervisor import Supervisor

if TYPE_CHECKING:
    from torch.distributed import TCPStore

    from graphshard.trainer.components import Components

# Heartbeats find lost hosts much sooner. This limit only ends ranks that call different collectives.
_COLLECTIVE_LIMIT = timedelta(hours=1)
_REPLY_SECONDS = 3600


class AgentLine:
    def __init__(self, control: int) -> None:
        self._replies: Mailbox[Any] = Mailbox()
        self._one_request = threading.Lock()
        self.stop_requested = threading.Event()
        sys.stdout.reconfigure(line_buffering=True)  # type: ignore[union-attr]
        descriptors = (control, os.dup(control))
        # A forked child, such as a DataLoader's, must not hold the line open after this process dies.
        blank = os.open(os.devnull, os.O_RDWR)
        os.register_at_fork(after_in_child=lambda: [os.dup2(blank, each) for each in descriptors])
        self.channel = Channel(*descriptors, self._receive)
        self.order: messages.Start = self._replies.get(timeout=_REPLY_SECONDS)

    def _receive(self, message: Message) -> None:
        if isinstance(message, messages.Closed):
            os._exit(1)
        if isinstance(message, messages.Stop):
            self.stop_requested.set()
        else:
            self._replies.put(message)

    def ask(self, request: messages.StoreRequest) -> messages.StoreReply:
        with self._one_request:
            self.channel.send(request)
            reply: messages.StoreReply = self._replies.get(timeout=_REPLY_SECONDS)
        return reply


def _open_store(order: messages.Start, listener: int | None = None) -> "TCPStore":
    """torch's store, which rank 0 serves on the socket that the agent bound. By itself torch binds every interface."""
    from torch.distributed import TCPStore

    # Before torch 2.8, the libuv server refuses a socket that is already listening.
    serving: dict[str, Any] = {} if listener is None else {"master_listen_fd": listener, "use_libuv": False}
    return TCPStore(*order.rendezvous, None, bool(serving), _COLLECTIVE_LIMIT, wait_for_workers=False, **serving)


def _join(line: AgentLine) -> "Components":
    import torch
    import torch.distributed as dist

    from graphshard.trainer.components import Components
    from graphshard.trainer.runtime.ranks import Ranks

    keep_freed_memory()
    allow_many_files()
    placement = replace(line.order.placement, local_rank=int(os.environ["LOCAL_RANK"]))
    device = torch.device("cuda", placement.gpus[placement.local_rank]) if placement.gpus else torch.device("cpu")
    if placement.gpus:
        torch.cuda.set_device(device)
    limit = max(_COLLECTIVE_LIMIT, timedelta(seconds=placement.timeout))
    dist.init_process_group("cpu:gloo,cuda:nccl" if placement.gpus else "gloo", timeout=limit)
    line.channel.send(messages.Joined(rank=placement.rank))
    run, exchange = (RemoteStore(placement.rank, name, line.ask) for name in ("run", "exchange"))
    supervisor = Supervisor(run, exchange, line.channel.send, line.stop_requested)
    return Components(Ranks(placement), supervisor, device)


def _leave(store: "TCPStore", rank: int, world_size: int) -> None:
    """Rank 0 leaves last, since the others may still need its store."""
    import torch.distributed as dist

    if dist.is_initialized():
        dist.destroy_process_group()
    with suppress(RuntimeError):  # the program has ended well, whatever happens here
        store.set(f"graphshard/left/{rank}", "")
        if rank == 0:
            store.wait([f"graphshard/left/{other}" for other in range(world_size)])


def _run_program(components: "Components", order: messages.Start) -> None:
    from graphshard.trainer.api.job import LAUNCHED
    from graphshard.trainer.loop import Training
    from graphshard.trainer.self_test import self_test

    gc.freeze()
    gc.enable()
    match program := order.program:
        case messages.RunTraining():
            Training(components, program.config).run()
        case messages.RunPrediction():
            from graphshard.trainer.predict import predict  # loads pyarrow, which training does without

            predict(components, program.config, program.request)
        case messages.RunSelfTest():
            self_test(components, program.cases)
        case messages.RunScript():
            script = order.placement.user_file(program.script)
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


def _describe(error: BaseException, place: str, is_script: bool) -> messages.Failed:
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
    while frames and frames.tb_next and frames.tb_frame.f_code.co_filename in (__file__, "<frozen runpy>"):
        frames = frames.tb_next
    trace = "".join(traceback.format_exception(type(error), error, frames))
    is_collective = type(error).__name__.startswith("Dist") or any(
        word in str(error).lower() for word in ("gloo", "nccl")
    )
    return messages.Failed(text=f"{place} failed:\n{trace.rstrip()}", exit_code=1, may_be_an_effect=is_collective)


def main() -> None:
    agent, control, *listener = map(int, sys.argv[1:])
    die_with_parent(agent)
    gc.disable()  # until torch is imported: that makes many objects, and little garbage
    for descriptor in (control, *listener):
        os.set_inheritable(descriptor, False)
    rank, line = int(os.environ["RANK"]), AgentLine(control)
    code, placement, is_script = 0, line.order.placement, isinstance(line.order.program, messages.RunScript)
    try:
        try:
            store = _open_store(line.order, *listener)  # imports torch, so that a failure there is reported
            components = _join(line)
            _run_program(components, line.order)
        except SystemExit as leaving:
            if leaving.code not in (None, 0, STOPPED_EXIT_CODE):
                raise
            code = int(leaving.code or 0)
    except BaseException as error:
        sys.stdout.flush()
        report = _describe(error, f"Rank {rank} on host {placement.endpoints[placement.host].host}", is_script)
        line.channel.send(report.model_copy(update={"rank": rank}))
        # Stay until the agent ends the job, so that the other ranks raise no errors of their own.
        threading.Event().wait(_REPLY_SECONDS)
        os._exit(1)
    line.channel.send(messages.Exit(rank=rank, code=code)).wait(_REPLY_SECONDS)
    components.client.close()
    _leave(store, rank, placement.world_size)
    if not is_script:  # a script's open files may need a last collection to be flushed
        gc.freeze()  # spares a second of collecting torch's modules


if __name__ == "__main__":
    main()
