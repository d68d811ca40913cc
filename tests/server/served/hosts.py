"""Real graph servers in the test's own process, as `graphshard serve` would start them."""

import json
from contextlib import ExitStack, contextmanager
from dataclasses import asdict

from graphshard.launcher.backends.choice import share_parts
from graphshard.launcher.job.credentials import new_credentials
from graphshard.partition.store.manifest import read_manifest
from graphshard.server.host import HostParts
from graphshard.server.rpc.peer import Endpoint
from graphshard.server.rpc.service import start_server
from graphshard.server.served.files import OtherHosts
from graphshard.server.served.service import ScoringService


@contextmanager
def served_here(parts, hosts, folder, tls=False):
    """Yields the file that `gs.load(servers=...)` takes. Each host has a scratch folder of its own in `folder`."""
    manifest = read_manifest(parts)
    credentials = new_credentials(tls)
    with ExitStack() as stack:
        endpoints = []
        for index, own in enumerate(share_parts(len(manifest.parts), hosts)):
            (folder / f"h{index}").mkdir(parents=True, exist_ok=True)
            host = HostParts(parts, manifest, own, folder / f"h{index}")
            calls = ScoringService(host, credentials.token).calls()
            server, port = start_server(host, "127.0.0.1:0", credentials, 2, more_calls=calls)
            stack.callback(server.stop)
            endpoints.append(Endpoint(f"h{index}", f"127.0.0.1:{port}", own))
        for own in endpoints:
            others = [endpoint for endpoint in endpoints if endpoint != own]
            OtherHosts(endpoints=others, certificates=credentials.certificate, timeout=30).write(folder / own.host)
        content = {
            "token": credentials.token,
            "certificate": credentials.certificate,
            "endpoints": [asdict(endpoint) for endpoint in endpoints],
            "manifest": manifest.model_dump(mode="json"),
        }
        (folder / "servers.json").write_text(json.dumps(content))
        yield folder / "servers.json"
