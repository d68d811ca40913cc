"""The endpoint's paths, and their OpenAPI description."""

from datetime import UTC, datetime
from functools import partial
from typing import Any
from urllib.parse import quote

import prometheus_client
import pydantic
from fastapi import FastAPI, Request, Response
from fastapi.responses import JSONResponse, PlainTextResponse

from graphshard.errors import GraphshardError, InputError
from graphshard.launcher.api.scoring.kept import KeptRowsFull
from graphshard.launcher.endpoint import bodies
from graphshard.launcher.endpoint.admission import Admission
from graphshard.launcher.endpoint.config import EndpointConfig
from graphshard.launcher.endpoint.guard import Guard
from graphshard.launcher.endpoint.keeping import Keeper
from graphshard.launcher.endpoint.loading import Reloader
from graphshard.launcher.endpoint.metrics import Metrics
from graphshard.launcher.endpoint.scorer import Scorer
from graphshard.version import __version__

_STALLED_AFTER = 2  # times --timeout, at one piece of work
_STATUS_OF_ERROR = {KeptRowsFull: 413, InputError: 422, GraphshardError: 503}
_REFUSALS = {
    400: "The body is not JSON.",
    401: "The token is missing or wrong.",
    408: "The body did not arrive in time.",
    409: "Other rows were kept under this key.",
    413: "The request is past a limit on its size, or on the kept rows.",
    422: "A field, an ID, a time or a row is wrong.",
    429: "The queue is full.",
    503: "The graph's servers or files cannot be read.",
    504: "The model did not answer in time.",
}
_OF_ANY_BODY = (400, 401, 408, 413, 422, 429, 503, 504)


class Routes:
    """A method for each path. Its docstring is its description in /openapi.json."""

    def __init__(self, config: EndpointConfig, scorer: Scorer, reloader: Reloader, metrics: Metrics) -> None:
        self._config = config
        self._scorer = scorer
        self._reloader = reloader
        self._metrics = metrics
        self._admission = Admission(config)
        self._keeper = Keeper(scorer, config)
        self._started = datetime.now(UTC)
        metrics.queue.set_function(lambda: self._admission.count)
        metrics.kept_rows.set_function(lambda: scorer.loaded.model.kept_count)

    async def predict(self, request: Request) -> Response:
        """Score IDs or pairs. The header `Graphshard-Run` names the run that answered."""
        async with self._admission.admitted(request) as body:
            scored = await self._scorer.answer(bodies.read_question(body, self._config))
        headers = {"Graphshard-Run": quote(bytes(scored.run))}
        return Response(scored.json, headers=headers, media_type="application/json")

    async def keep_rows(self, request: Request) -> bodies.Kept:
        """Keep rows that the parts lack, for every later request. Either all of them are kept, or none."""
        async with self._admission.admitted(request) as body:
            return await self._keeper.keep(bodies.parse(bodies.RowsBody, body))

    async def forget_rows(self, request: Request) -> bodies.Kept:
        """Forget all kept rows, and their keys."""
        async with self._admission.admitted(request):
            return await self._keeper.forget()

    async def status(self) -> bodies.Status:
        """Say which run is answering, and how the last reload went."""
        loaded = self._scorer.loaded
        return bodies.Status(
            run=str(loaded.run),
            graph=loaded.model.graph_fingerprint,
            task=loaded.model.settings["task"],
            kept_rows=loaded.model.kept_count,
            started=self._started,
            reloads=self._reloader.count,
            reload_error=self._reloader.error,
        )

    async def health(self, response: Response) -> bodies.Health:
        """Say whether the model is working. This alone needs no token."""
        if self._scorer.busy_seconds > _STALLED_AFTER * self._config.timeout:
            response.status_code = 503
            return bodies.Health(status="stalled")
        return bodies.Health(status="ok")

    async def metrics(self) -> Response:
        """Give the figures in Prometheus's text format."""
        text = prometheus_client.generate_latest(self._metrics.registry)
        return Response(text, media_type="text/plain; version=0.0.4")


def application(config: EndpointConfig, token: str, scorer: Scorer, reloader: Reloader, metrics: Metrics) -> Guard:
    """The whole endpoint, as an ASGI application."""
    routes = Routes(config, scorer, reloader, metrics)
    app = FastAPI(title="graphshard", version=__version__, openapi_url=None, redirect_slashes=False)
    for error, status in _STATUS_OF_ERROR.items():
        app.add_exception_handler(error, partial(_refuse, status))
    app.add_exception_handler(Exception, _admit_failure)

    # The routes read their own bodies, since FastAPI would read one whole before any limit is checked.
    app.post("/predict", response_model=bodies.Predictions, **_taking(bodies.PredictBody))(routes.predict)
    app.post("/rows", response_model_exclude_defaults=True, **_taking(bodies.RowsBody, 409))(routes.keep_rows)
    app.delete("/rows", response_model_exclude_defaults=True, responses=_refusals(401, 429, 504))(routes.forget_rows)
    app.get("/status", responses=_refusals(401))(routes.status)
    app.get("/metrics", response_class=PlainTextResponse, responses=_refusals(401))(routes.metrics)
    stalled = {"model": bodies.Health, "description": "The model has been at one piece of work for too long."}
    app.get("/health", responses={503: stalled}, openapi_extra={"security": []})(routes.health)

    description = app.openapi()
    description["components"]["securitySchemes"] = {"token": {"type": "http", "scheme": "bearer"}}
    description["security"] = [{"token": []}]
    app.add_route("/openapi.json", lambda request: JSONResponse(description))
    return Guard(app, token, {*description["paths"], "/openapi.json"}, metrics)


async def _refuse(status: int, request: Request, error: Exception) -> Response:
    return JSONResponse({"detail": str(error)}, status)


async def _admit_failure(request: Request, error: Exception) -> Response:
    """uvicorn then logs the traceback, and closes the connection."""
    return JSONResponse({"detail": "Scoring failed. The endpoint's log has the cause."}, 500, {"Connection": "close"})


def _taking(body: type[pydantic.BaseModel], *more_statuses: int) -> dict[str, Any]:
    """The arguments that describe a route with this body."""
    content = {"application/json": {"schema": body.model_json_schema()}}
    return {
        "openapi_extra": {"requestBody": {"required": True, "content": content}},
        "responses": _refusals(*_OF_ANY_BODY, *more_statuses),
    }


def _refusals(*statuses: int) -> dict[int | str, dict[str, Any]]:
    content = {"application/json": {"schema": bodies.Refusal.model_json_schema()}}
    return {status: {"description": _REFUSALS[status], "content": content} for status in sorted(statuses)}
