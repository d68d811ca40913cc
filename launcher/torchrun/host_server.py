"""A host's graph server, kept by a thread of that host's first trainer."""

import threading
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

from graphshard.common.files import needing_room, scratch_folder
from graphshard.errors import GraphshardError
from graphshard.launcher.backends.config import JobConfig
from graphshard.launcher.host.server_keeper import HealthWatch, ServerKeeper, check_parts, reserve_port
from graphshard.launcher.job.credentials import new_credentials
from graphshard.launcher.protocol.channel import PATIENCE, Channel
from graphshard.launcher.protocol.failures import report_of
from graphshard.launcher.protocol.messages import Serve, Serving
from graphshard.server.rpc.peer import Endpoint, Peer

_TICK_SECONDS = 0.05


class HostServer:
    """Tells the hub once it listens, or if it fails. The kernel ends the server if this process is killed."""

    def __init__(self, hub: Channel, name: str, order: Serve, token: str, cluster: JobConfig) -> None:
        self._hub, self._name, self._token, self._cluster = hub, name, token, cluster
        self._stopped = threading.Event()
        self._thread = threading.Thread(target=self._run, args=(order,), daemon=True)
        self._thread.start()

    def stop(self, seconds: float) -> None:
        """End the server, and remove the scratch folder."""
        self._stopped.set()
        self._thread.join(seconds)

    def _run(self, order: Serve) -> None:
        with ExitStack() as cleanup:
            try:
                with needing_room("in its --scratch folder"):
                    self._keep(order, cleanup)
            except GraphshardError as error:
                self._hub.send(report_of(error, f"Host {self._name}"))
            except Exception as error:
                self._hub.send(report_of(GraphshardError(f"its server failed: {error!r}"), f"Host {self._name}"))
                raise

    def _keep(self, order: Serve, cleanup: ExitStack) -> None:
        check_parts(order.parts_folder, order)
        timeout, credentials = self._cluster.timeout, replace(new_credentials(self._cluster.tls), token=self._token)
        scratch: Path = cleanup.enter_context(scratch_folder(self._cluster.scratch))
        port = cleanup.enter_context(reserve_port(order.ip)).getsockname()[1]
        order = order.model_copy(update={"scratch": scratch, "port": port, "credentials": credentials})
        endpoint = Endpoint(self._name, f"{order.ip}:{port}", order.parts)
        keeper = ServerKeeper(
            self._hub,
            endpoint,
            order,
            lambda own: HealthWatch(Peer(own, credentials, "", timeout), timeout),
            PATIENCE * timeout / 2,
        )
        cleanup.callback(keeper.stop)
        owed: Serving | None = Serving(
            parts_folder=order.parts_folder,
            scratch=scratch,
            store_port=0,
            address=endpoint.address,
            data=credentials.certificate.encode(),
        )
        while not self._stopped.wait(_TICK_SECONDS):
            keeper.check()
            if owed and keeper.is_listening:
                self._hub.send(owed)
                owed = None
