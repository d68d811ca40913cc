"""What every request passes before anything else looks at it: the check of its token, and the metrics."""

import hmac
import time
from collections.abc import Collection

from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from graphshard.launcher.endpoint.metrics import Metrics

_OPEN = ("GET", "/health")
_UNAUTHORISED = JSONResponse(
    {"detail": "Send the endpoint's token, as the header `Authorization: Bearer TOKEN`."},
    401,
    {"WWW-Authenticate": "Bearer"},
)


class Guard:
    """An ASGI application around another. Without the token, a request's path and body are never looked at."""

    def __init__(self, app: ASGIApp, token: str, paths: Collection[str], metrics: Metrics) -> None:
        """Only `paths` are named in the metrics."""
        self._app = app
        self._token = token.encode()
        self._paths = paths
        self._metrics = metrics

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        started = time.perf_counter()
        path = scope["path"] if scope["path"] in self._paths else "other"

        async def counting(message: Message) -> None:
            if message["type"] == "http.response.start":
                self._metrics.requests.labels(path, message["status"]).inc()
                self._metrics.seconds.labels(path).observe(time.perf_counter() - started)
            await send(message)

        is_allowed = (scope["method"], scope["path"]) == _OPEN or self._has_token(scope)
        app = self._app if is_allowed else _UNAUTHORISED
        await app(scope, receive, counting)

    def _has_token(self, scope: Scope) -> bool:
        header = dict(scope["headers"]).get(b"authorization", b"")
        scheme, _, token = header.partition(b" ")
        return hmac.compare_digest(token.strip(), self._token) and scheme.lower() == b"bearer"
