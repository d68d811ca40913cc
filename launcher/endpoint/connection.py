"""uvicorn's HTTP connection, with the deadline for a slow client that it lacks."""

import asyncio
import time

from uvicorn.protocols.http.h11_impl import H11Protocol


class Connection(H11Protocol):
    """Is cut off if it neither finishes a request's headers nor takes a reply for twice uvicorn's keep-alive time.

    A request's own deadline is that time once, so it is always answered first. uvicorn's other parser, httptools, saves
    0.1 ms a request. But it takes headers of any size, and drops the body if a client offers HTTP/2, as Java's does.
    """

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._extend_deadline()
        self._check_deadline()

    def connection_lost(self, exc: Exception | None) -> None:
        self._deadline_timer.cancel()
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        last_request = self.cycle
        super().data_received(data)
        if self.cycle is not last_request:
            self._extend_deadline()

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
