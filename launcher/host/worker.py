"""A trainer's or a cut's process under an agent: joins the job, runs its program, and reports how that ended."""

import gc
import os
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, Any

from graphshard.common.lifetime import die_with_parent
from graphshard.common.messages import Message
from graphshard.launcher.host.programs import describe_failure, run_program
from graphshard.launcher.host.trainer_link import COLLECTIVE_LIMIT, REPLY_SECONDS, TrainerLink
from graphshard.launcher.protocol import messages
from graphshard.launcher.protocol.channel import Channel

if TYPE_CHECKING:
    from torch.distributed import TCPStore


def _connect(control: int) -> tuple[Channel, TrainerLink]:
    """Open the channel to the agent on the socket `control`. This process ends when it closes."""

    def receive(message: Message) -> None:
        if isinstance(message, messages.Closed):
            os._exit(1)
        link.receive(message)

    def drop_in_child() -> None:
        os.dup2(blank, control)
        os.dup2(blank, writer)

    # A forked child, such as a DataLoader's, must not hold the socket open after this process dies.
    writer = os.dup(control)
    blank = os.open(os.devnull, os.O_RDWR)
    os.register_at_fork(after_in_child=drop_in_child)
    link = TrainerLink(lambda message: channel.send(message))
    channel: Channel = Channel(control, writer, receive)
    return channel, link


def _open_store(order: messages.Start, listener: int | None = None) -> "TCPStore":
    """torch's store, which rank 0 serves on the socket that the agent bound. By itself torch binds every interface."""
    from torch.distributed import TCPStore

    options: dict[str, Any] = {"wait_for_workers": False}
    if listener is not None:
        # Before torch 2.8, the libuv server refuses a socket that is already listening.
        options |= {"master_listen_fd": listener, "use_libuv": False}
    address, port = order.rendezvous
    return TCPStore(address, port, is_master=listener is not None, timeout=COLLECTIVE_LIMIT, **options)


def _leave(store: "TCPStore", rank: int, world_size: int) -> None:
    """Rank 0 leaves last, since the others may still need its store."""
    import torch.distributed as dist

    if dist.is_initialized():
        dist.destroy_process_group()
    with suppress(RuntimeError):  # the program has ended well, whatever happens here
        store.set(f"graphshard/left/{rank}", "")
        if rank == 0:
            store.wait([f"graphshard/left/{other}" for other in range(world_size)])


@contextmanager
def _reporting_failure(order: messages.Start, channel: Channel) -> Iterator[None]:
    try:
        yield
    except BaseException as error:
        sys.stdout.flush()
        host = order.placement.endpoints[order.placement.host].host
        channel.send(describe_failure(error, int(os.environ["RANK"]), host, order.is_script))
        # Stay until the agent ends the job, so that the other ranks raise no errors of their own.
        threading.Event().wait(REPLY_SECONDS)
        os._exit(1)


def _train(order: messages.Start, channel: Channel, link: TrainerLink, listener: list[int]) -> None:
    rank = int(os.environ["RANK"])
    with _reporting_failure(order, channel):
        store = _open_store(order, *listener)  # imports torch, so that a failure there is reported
        components = link.join(order, int(os.environ["LOCAL_RANK"]))
        gc.freeze()
        gc.enable()
        exit_code = run_program(components, order.program)
    channel.send(messages.Exit(rank=rank, code=exit_code)).wait(REPLY_SECONDS)
    components.client.close()
    _leave(store, rank, order.placement.world_size)


def _cut(order: messages.Start, channel: Channel, link: TrainerLink, listener: list[int]) -> None:
    with _reporting_failure(order, channel):
        from graphshard.launcher.host.cut_worker import cut

        store = _open_store(order, *listener) if order.placement.world_size > 1 else None
        gc.freeze()
        gc.enable()
        cut(order, link, store)
    channel.send(messages.Exit(rank=order.placement.rank, code=0)).wait(REPLY_SECONDS)


def main() -> None:
    agent, control, *listener = map(int, sys.argv[1:])
    die_with_parent(agent)
    gc.disable()  # until torch is imported: that makes many objects, and little garbage
    for descriptor in (control, *listener):
        os.set_inheritable(descriptor, False)
    sys.stdout.reconfigure(line_buffering=True)  # type: ignore[union-attr]
    channel, link = _connect(control)
    order = link.await_start()
    if isinstance(order.program, messages.RunCut):
        _cut(order, channel, link, listener)
    else:
        _train(order, channel, link, listener)
    if not order.is_script:  # a script's open files may need a last collection to be flushed
        gc.freeze()  # spares a second of collecting torch's modules


if __name__ == "__main__":
    main()
