"""The graph server's processes. Their settings, token included, come from their parent on standard input."""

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
from graphshard.server.rpc.service import Server, start_server
from graphshard.server.served.service import ScoringService

_STUCK_SECONDS = 30
_SIBLING = "sibling"  # the argument of every process but the first


def main() -> None:
    die_with_parent(int(sys.argv[1]))
    keep_freed_memory()
    allow_many_files()
    inbox: Mailbox[Message] = Mailbox()
    parent = parent_channel(inbox.put)
    order = inbox.get()
    assert isinstance(order, Serve)
    siblings = 0 if _SIBLING in sys.argv else order.processes - 1
    answers: Mailbox[Message] = Mailbox()
    for _ in range(siblings):
        _start_sibling(order, parent, answers)
    try:
        host = _open_parts(order)
        threads = max(2, min(16, order.cores // order.processes))
        calls = ScoringService(host, order.credentials.token).calls() if host else None
        address = f"{order.ip}:{order.port}"
        server, _ = start_server(host, address, order.credentials, threads, order.processes > 1, calls)
    except GraphshardError as error:
        parent.send(report_of(error))
    else:
        if host:
            threading.Thread(target=_end_if_stuck, args=(server,), daemon=True).start()
        heard = [answers.get() for _ in range(siblings)]  # the parent has the deadline
        failures = [answer for answer in heard if not isinstance(answer, Listening)]
        parent.send(failures[0] if failures else Listening())
    inbox.get()  # the parent says nothing more, so this is its end
    os._exit(0)


def _open_parts(order: Serve) -> HostParts | None:
    if not order.parts_folder:
        return None
    assert order.scratch
    manifest = read_manifest(order.parts_folder, order.fingerprint)
    return HostParts(order.parts_folder, manifest, order.parts, order.scratch)


def _end_if_stuck(server: Server) -> None:
    """End this process, and so have the server restarted, if it cannot serve rows for long."""
    server.wait_until_stuck(_STUCK_SECONDS)
    os._exit(1)


def _start_sibling(order: Serve, parent: Channel, answers: Mailbox[Message]) -> None:
    """Start one more process on the same port. If it dies or is stopped, all end, and are started anew."""

    def hear(message: Message) -> None:
        if isinstance(message, Output):
            parent.send(message)
        else:
            answers.put(message)

    def end_with_it() -> None:
        os.waitid(os.P_PID, child.process.pid, os.WEXITED | os.WSTOPPED)
        os._exit(1)

    child = spawn(module_command("graphshard.launcher.host.server_main", os.getpid(), _SIBLING), hear)
    child.channel.send(order)
    threading.Thread(target=end_with_it, daemon=True).start()


if __name__ == "__main__":
    main()
