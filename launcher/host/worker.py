"""A trainer's process: joins the job, runs its program, and tells the agent how that ended."""

import gc
import os
import sys
import threading
from contextlib import suppress
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from graphshard.common.lifetime import die_with_parent
from graphshard.common.mailbox import Mailbox
from graphshard.common.messages import Message
from graphshard.errors import STOPPED_EXIT_CODE
from graphshard.launcher.host.programs import COLLECTIVE_LIMIT, describe_failure, join_ranks, run_program
from graphshard.launcher.protocol import messages
from graphshard.launcher.protocol.channel import Channel
from graphshard.launcher.protocol.remote_store import supervisor_of

if TYPE_CHECKING:
    from torch.distributed import TCPStore

    from graphshard.trainer.components import Components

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
    return TCPStore(*order.rendezvous, None, bool(serving), COLLECTIVE_LIMIT, wait_for_workers=False, **serving)


def _join(line: AgentLine) -> "Components":
    from graphshard.trainer.components import Components

    ranks, device = join_ranks(replace(line.order.placement, local_rank=int(os.environ["LOCAL_RANK"])))
    line.channel.send(messages.Joined(rank=ranks.rank))
    supervisor = supervisor_of(line.order, ranks.rank, line.ask, line.channel.send, line.stop_requested)
    return Components(ranks, supervisor, device)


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
    import graphshard.trainer.api.job
    import graphshard.trainer.self_test  # noqa: F401 - these two import all that a program needs

    gc.freeze()
    gc.enable()
    run_program(components, order.program)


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
        report = describe_failure(error, f"Rank {rank} on host {placement.endpoints[placement.host].host}", is_script)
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
