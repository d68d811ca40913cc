"""The graph server's process. Its settings, token included, come from the agent on standard input."""

import os
import sys
from pathlib import Path

from graphshard.common.lifetime import die_with_parent
from graphshard.common.mailbox import Mailbox
from graphshard.errors import GraphshardError
from graphshard.launcher.protocol.channel import Message
from graphshard.launcher.protocol.failures import failure_fields
from graphshard.launcher.protocol.spawn import parent_channel


def main() -> None:
    die_with_parent(int(sys.argv[1]))
    from graphshard.partition.store.manifest import read_manifest
    from graphshard.server.allocator import keep_freed_memory
    from graphshard.server.host import HostParts
    from graphshard.server.rpc.service import start_server
    from graphshard.server.rpc.wire import Credentials

    keep_freed_memory()
    inbox: Mailbox[Message] = Mailbox()
    agent = parent_channel(inbox.put)
    order = inbox.get()
    try:
        folder = order["parts_folder"] and Path(order["parts_folder"])
        host = None
        if folder:
            manifest = read_manifest(folder, order["fingerprint"])
            host = HostParts(folder, manifest, order["parts"], Path(order["scratch"]))
        _server, port = start_server(host, order["address"], Credentials(**order["credentials"]), order["threads"])
    except GraphshardError as error:
        agent.send("failure", **failure_fields(error))
    else:
        agent.send("listening", port=port)
    inbox.get()  # the agent says nothing more, so this is its end
    os._exit(0)


if __name__ == "__main__":
    main()
