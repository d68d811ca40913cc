"""The graph server's processes. Their settings, token included, come from the agent on standard input."""

import os
import sys
import threading

from graphshard.common.lifetime import die_with_parent, module_command
from graphshard.common.machine import allow_many_files, keep_freed_memory
from graphshard.common.mailbox import Mailbox
from graphshard.common.messages import Message
from graphshard.errors import GraphshardError
from graphshard.launcher.protocol.channel import Channel
from graphshard.launcher.protocol.failures import report_of
from graphshard.launcher.protocol.messages import Listening, Output, Serve
from graphshard.launcher.protocol.spawn import parent_channel, spawn
from graphshard.partition.store.manifest import read_manifest
from graphshard.server.host import HostParts
from graphshard.server.rpc.service import start_server


def main() -> None:
    die_with_parent(int(sys.argv[1]))
    keep_freed_memory()
    allow_many_files()
    inbox: Mailbox[Message] = Mailbox()
    parent = parent_channel(inbox.put)
    order, host = inbox.get(), None
    assert isinstance(order, Serve) and order.scratch
    is_first, answers = len(sys.argv) == 2, Mailbox[Message]()
    others = range(order.processes - 1 if is_first else 0)
    for _ in others:
        _start_sibling(order, parent, answers)
    try:
        if folder := order.parts_folder:
            host = HostParts(folder, read_manifest(folder, order.fingerprint), order.parts, order.scratch)
        threads = max(2, min(16, order.cores // order.processes))
        _server, _ = start_server(host, f"{order.ip}:{order.port}", order.credentials, threads, order.processes > 1)
    except GraphshardError as error:
        parent.send(report_of(error))
    else:
        heard = [answers.get() for _ in others]  # the agent has the deadline
        parent.send(next((answer for answer in heard if not isinstance(answer, Listening)), Listening()))
    inbox.get()  # the parent says nothing more, so this is its end
    os._exit(0)


def _start_sibling(order: Serve, agent: Channel, answers: Mailbox[Message]) -> None:
    """Start one more process on the same port. If it dies or is stopped, all end, and the agent starts them anew."""

    def hear(message: Message) -> None:
        agent.send(message) if isinstance(message, Output) else answers.put(message)

    def end_with_it() -> None:
        os.waitid(os.P_PID, child.process.pid, os.WEXITED | os.WSTOPPED)
        os._exit(1)

    child = spawn(module_command("graphshard.launcher.host.server_main", os.getpid(), "sibling"), hear)
    child.channel.send(order)
    threading.Thread(target=end_with_it, daemon=True).start()


if __name__ == "__main__":
    main()
