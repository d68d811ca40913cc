"""uvicorn's HTTP connection, with the two limits that it lacks: on a slow client, and on the size of headers."""

import asyncio
import time

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

_HEADER_BYTES = 64 << 10


class Connection(HttpToolsProtocol):
    """Is cut off if it neither sends a request's headers nor takes a reply for twice uvicorn's keep-alive time.

    A request's own deadline is that time once, so it is always answered first.
    """

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._header_bytes = 0
        self._extend_deadline()
        self._check_deadline()

    def connection_lost(self, exc: Exception | None) -> None:
        self._deadline_timer.cancel()
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        self._header_bytes += len(data)  # unless parsing finds the headers' end, or a body
        super().data_received(data)
        if self._header_bytes > _HEADER_BYTES:
            self.transport.abort()

    def on_headers_complete(self) -> None:
        self._header_bytes = 0
        self._extend_deadline()
        super().on_headers_complete()

    def on_body(self, body: bytes) -> None:
        self._header_bytes = 0
        super().on_body(body)

    def on_response_complete(self) -> None:
        self._extend_deadline()
        super().on_response_complete()

    def _extend_deadline(self) -> None:
        self._deadline = time.monotonic() + 2 * self.config.timeout_keep_alive

    def _check_deadline(self) -> None:
        seconds_left = self._deadline - time.monotonic()
        if seconds_left > 0:
            self._deadline_timer = self.loop.call_later(seconds_left, self._check_deadline)
        else:
            self.transport.abort()  # `close` would wait for the client to read
