"""A trainer's end of its channel to the coordinator, whether an agent or torchrun started it."""

import queue
import threading
from collections.abc import Callable
from dataclasses import replace
from datetime import timedelta
from typing import TYPE_CHECKING, TypeVar

from graphshard.common.machine import allow_many_files, keep_freed_memory
from graphshard.common.mailbox import Mailbox
from graphshard.common.messages import Message
from graphshard.errors import ClusterError, GraphshardError
from graphshard.launcher.protocol import messages
from graphshard.launcher.protocol.remote_store import supervisor_of
from graphshard.trainer.runtime.placement import Placement

if TYPE_CHECKING:
    import torch
    from torch.distributed import Store

    from graphshard.trainer.components import Components
    from graphshard.trainer.runtime.ranks import Ranks

# Heartbeats find lost hosts much sooner. This limit only ends ranks that call different collectives.
COLLECTIVE_LIMIT = timedelta(hours=1)
REPLY_SECONDS = 3600

Reply = TypeVar("Reply", bound=Message)


class TrainerLink:
    """Takes the coordinator's orders and replies, and builds the trainer that uses them.

    Args:
        send: Sends a message to the coordinator.
    """

    def __init__(self, send: Callable[[Message], object]) -> None:
        self.stop_requested = threading.Event()
        self.send = send
        self._replies: Mailbox[Message | GraphshardError] = Mailbox()
        self._one_request = threading.Lock()

    def receive(self, message: Message) -> None:
        """Take a message from the coordinator, in any thread."""
        if isinstance(message, messages.Stop):
            self.stop_requested.set()
        else:
            self._replies.put(message)

    def end(self, error: GraphshardError) -> None:
        """Make every wait for a reply, now or later, raise `error`."""
        self._replies.put(error)

    def await_start(self) -> messages.Start:
        return self._await(messages.Start)

    def join(self, order: messages.Start, local_rank: int, store: "Store | None" = None) -> "Components":
        """Meet the other ranks, in `store` or else as the environment says, and return this trainer's components."""
        from graphshard.trainer.components import Components

        ranks, device = _join_ranks(replace(order.placement, local_rank=local_rank), store)
        self.send(messages.Joined(rank=ranks.rank))
        supervisor = supervisor_of(order, ranks.rank, self.ask, self.send, self.stop_requested)
        return Components(ranks, supervisor, device)

    def ask(self, request: messages.StoreRequest | messages.CutPrepared) -> messages.StoreReply:
        with self._one_request:
            self.send(request)
            return self._await(messages.StoreReply)

    def _await(self, kind: type[Reply]) -> Reply:
        try:
            reply = self._replies.get(timeout=REPLY_SECONDS)
        except queue.Empty:
            raise ClusterError("The launcher, or under torchrun rank 0, gave no answer in an hour.") from None
        if isinstance(reply, GraphshardError):
            self._replies.put(reply)  # for the next caller
            raise reply
        assert isinstance(reply, kind)
        return reply


def _join_ranks(placement: Placement, store: "Store | None") -> tuple["Ranks", "torch.device"]:
    """Choose this rank's device, and make torch's process group unless a script has."""
    import torch
    import torch.distributed as dist

    from graphshard.trainer.runtime.ranks import Ranks

    keep_freed_memory()
    allow_many_files()
    device = torch.device("cpu")
    if placement.gpus:
        device = torch.device("cuda", placement.gpus[placement.local_rank])
        torch.cuda.set_device(device)
    limit = max(COLLECTIVE_LIMIT, timedelta(seconds=placement.timeout))
    if dist.is_initialized():  # perhaps with NCCL alone
        return Ranks(placement, dist.new_group(backend="gloo", timeout=limit)), device
    backend = "cpu:gloo,cuda:nccl" if placement.gpus else "gloo"
    dist.init_process_group(backend, timeout=limit, store=store, rank=placement.rank, world_size=placement.world_size)
    return Ranks(placement), device
