"""The graph server's process. Its settings, token included, come from the agent on standard input."""

import os
import sys

from graphshard.common.lifetime import die_with_parent
from graphshard.common.machine import keep_freed_memory
from graphshard.common.mailbox import Mailbox
from graphshard.common.messages import Message
from graphshard.errors import GraphshardError
from graphshard.launcher.protocol.failures import report_of
from graphshard.launcher.protocol.messages import Listening, Serve
from graphshard.launcher.protocol.spawn import parent_channel
from graphshard.partition.store.manifest import read_manifest
from graphshard.server.host import HostParts
from graphshard.server.rpc.service import start_server


def main() -> None:
    die_with_parent(int(sys.argv[1]))
    keep_freed_memory()
    inbox: Mailbox[Message] = Mailbox()
    agent = parent_channel(inbox.put)
    order, host = inbox.get(), None
    assert isinstance(order, Serve) and order.scratch
    try:
        if folder := order.parts_folder:
            host = HostParts(folder, read_manifest(folder, order.fingerprint), order.parts, order.scratch)
        _server, _ = start_server(host, f"{order.ip}:{order.port}", order.credentials, max(2, min(16, order.cores)))
    except GraphshardError as error:
        agent.send(report_of(error))
    else:
        agent.send(Listening())
    inbox.get()  # the agent says nothing more, so this is its end
    os._exit(0)


if __name__ == "__main__":
    main()
