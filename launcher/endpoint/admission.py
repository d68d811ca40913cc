"""Takes a request in within the limits: a place in the queue, a body of bounded size, and a deadline."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from fastapi import HTTPException, Request
from starlette.requests import ClientDisconnect

from graphshard.launcher.endpoint.config import Limits


class Admission:
    """A request counts from before its body is read, so the limits also bound the memory of all bodies together.

    Attributes:
        count: How many requests are in.
    """

    def __init__(self, limits: Limits) -> None:
        self.count = 0
        self._limits = limits

    @asynccontextmanager
    async def admitted(self, request: Request) -> AsyncIterator[bytes]:
        """Yield the request's body. The context is cancelled at its deadline. Raises an HTTPException past a limit."""
        limits = self._limits
        self._require_size(int(request.headers.get("content-length", 0)))
        if self.count >= limits.max_queue:
            detail = f"{self.count:,} requests are waiting, which is --max-queue. Send this one again later."
            raise HTTPException(429, detail, {"Retry-After": "1"})
        body = None
        self.count += 1
        try:
            async with asyncio.timeout(limits.timeout):
                body = await self._read(request)
                yield body
        except TimeoutError:
            within = f"within --timeout, which is {limits.timeout:g} seconds"
            if body is None:
                raise HTTPException(408, f"The body did not arrive {within}.", {"Connection": "close"}) from None
            raise HTTPException(504, f"The model did not answer {within}.") from None
        finally:
            self.count -= 1

    async def _read(self, request: Request) -> bytes:
        body = bytearray()
        try:
            async for piece in request.stream():
                self._require_size(len(body) + len(piece))  # a chunked body declares no length
                body += piece
        except ClientDisconnect:
            raise HTTPException(400, "The connection was closed before the body's end.") from None
        return bytes(body)

    def _require_size(self, size: int) -> None:
        most = self._limits.body_bytes
        if size > most:
            raise HTTPException(413, f"The body has more than {most:,} bytes, which is --max-body. Send less at once.")
