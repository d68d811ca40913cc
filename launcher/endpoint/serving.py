"""Runs the endpoint's process: its socket, its token and its signals."""

import asyncio
import gc
import ipaddress
import logging
import math
import os
import secrets
import signal
import socket
import ssl
import threading
from collections.abc import Callable
from functools import partial
from pathlib import Path
from types import FrameType

import uvicorn
from starlette.types import ASGIApp

from graphshard.common.machine import allow_many_files
from graphshard.errors import InputError
from graphshard.launcher.endpoint.config import EndpointConfig, NetworkFlags
from graphshard.launcher.endpoint.connection import Connection
from graphshard.launcher.endpoint.loading import Reloader, load_run
from graphshard.launcher.endpoint.metrics import Metrics
from graphshard.launcher.endpoint.routes import application
from graphshard.launcher.endpoint.scorer import Loaded, Scorer
from graphshard.launcher.job.signals import handling_signals
from graphshard.launcher.torchrun.tokens import TOKEN_VARIABLE, given_token

_HEADER_BYTES = 64 << 10
_CLOSING_SECONDS = 5  # for the model and a reload to end, once the last request has
_log = logging.getLogger(__name__)


def serve(run: Path, config: EndpointConfig) -> None:
    """Answer requests until SIGTERM or SIGINT, and then finish those that have begun."""
    token = given_token() or secrets.token_urlsafe(32)
    _load_certificate(config, None)
    wants_reload = threading.Event()

    with _listen(config) as listener, handling_signals():
        signal.signal(signal.SIGHUP, lambda *_: wants_reload.set())
        _prepare_process()
        server = Server(partial(load_run, run, config), config, token, wants_reload)
        if not given_token():
            print(f"{TOKEN_VARIABLE} is not set, so the token is {token}")
        _announce(listener, config, server.scorer.loaded.run)
        asyncio.run(_serve_and_close(server, listener))


def _prepare_process() -> None:
    logging.basicConfig(format="%(asctime)s %(message)s")
    logging.getLogger(__package__).setLevel(logging.INFO)
    allow_many_files()
    gc.freeze()  # the imports' objects, or each full collection would hold requests up while it scans them


class Server(uvicorn.Server):
    """uvicorn's server, which also reloads on request, and takes SIGTERM for a normal end.

    Args:
        load: Loads the model that the paths lead to. It is called now, and for each reload.
        flags: Where it listens, and its limits.
        token: What every request but for health must have.
        wants_reload: Set it to have `load` called again.
    """

    def __init__(
        self, load: Callable[[], Loaded], flags: EndpointConfig, token: str, wants_reload: threading.Event
    ) -> None:
        metrics = Metrics()
        self.scorer = Scorer(load(), flags.max_ids, metrics)
        self._load = load
        self._flags = flags
        self._wants_reload = wants_reload
        self._reloader = Reloader(self._load_anew, self.scorer, metrics)
        self._reloading: asyncio.Task[None] | None = None
        app = application(flags, token, self.scorer, self._reloader, metrics)
        super().__init__(_uvicorn_config(app, flags))

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        self.should_exit = True

    async def on_tick(self, counter: int) -> bool:
        """A SIGHUP that comes during a reload causes one more after it."""
        is_idle = not self._reloading or self._reloading.done()
        if is_idle and self._wants_reload.is_set():
            self._wants_reload.clear()
            self._reloading = asyncio.create_task(self._reloader.reload())
        return await super().on_tick(counter)

    def _load_anew(self) -> Loaded:
        _load_certificate(self._flags, self.config.ssl)
        return self._load()


async def _serve_and_close(server: Server, listener: socket.socket) -> None:
    await server.serve([listener])
    # A thread cannot be interrupted, and Python would wait for ever for one that hangs.
    last_resort = threading.Timer(_CLOSING_SECONDS, os._exit, [0])
    last_resort.daemon = True
    last_resort.start()
    await server.scorer.run(lambda: server.scorer.loaded.model.close())


def _uvicorn_config(app: ASGIApp, flags: EndpointConfig) -> uvicorn.Config:
    seconds = math.ceil(flags.timeout)
    return uvicorn.Config(
        app,
        http=Connection,
        ws="none",
        lifespan="off",
        interface="asgi3",
        ssl_certfile=flags.tls_cert,
        ssl_keyfile=flags.tls_key,
        timeout_keep_alive=seconds,
        timeout_graceful_shutdown=seconds + 1,
        h11_max_incomplete_event_size=_HEADER_BYTES,
        log_config=None,
        log_level="error",  # its warnings are about requests, so any client could fill the log
        access_log=False,
        proxy_headers=False,
        server_header=False,
    )


def _listen(config: NetworkFlags) -> socket.socket:
    """Take the port before the model is loaded, so that a mistake shows at once. Clients wait until then."""
    try:
        family, *_, address = socket.getaddrinfo(config.host, config.port, type=socket.SOCK_STREAM)[0]
        listener = socket.create_server(address, family=family)
    except (OSError, UnicodeError) as error:
        raise InputError(
            f"Cannot listen on {config.host}:{config.port}: {error}. Choose another --port or --host."
        ) from None
    # Connections inherit this. Without it, a reply's body would wait 40 ms for its headers to be acknowledged.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def _load_certificate(config: NetworkFlags, serving: ssl.SSLContext | None) -> None:
    """Check the files of --tls-cert and --tls-key, if there are any. Then `serving` uses them for new connections."""
    if not config.tls_cert:
        return
    trial = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)  # a failure leaves a context with half a pair
    try:
        for context in filter(None, [trial, serving]):
            context.load_cert_chain(config.tls_cert, config.tls_key, password="")
    except OSError as error:
        raise InputError(
            f"Cannot use {config.tls_cert} with the key in {config.tls_key or 'that file'}: {error}. "
            "Give --tls-cert and --tls-key as PEM files that belong together, with no passphrase."
        ) from None


def _announce(listener: socket.socket, config: NetworkFlags, run: Path) -> None:
    host, port, *_ = listener.getsockname()
    if not (config.tls_cert or ipaddress.ip_address(host).is_loopback):
        _log.warning("Without --tls-cert, whoever can read this network's traffic sees the token and the scores.")
    scheme = "https" if config.tls_cert else "http"
    place = f"[{host}]" if ":" in host else host
    print(f"{run} answers on {scheme}://{place}:{port}, as process {os.getpid()}.", flush=True)
