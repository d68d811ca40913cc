"""Loads the run, and on SIGHUP loads it again beside the model that is answering."""

import asyncio
import gc
import logging
import warnings
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from graphshard.errors import GraphshardError, InputError
from graphshard.launcher.api.model import load
from graphshard.launcher.endpoint.config import EndpointConfig
from graphshard.launcher.endpoint.metrics import Metrics
from graphshard.launcher.endpoint.scorer import Loaded, Scorer

_LOAD_SECONDS = 3600  # checksums of large parts take minutes
_log = logging.getLogger(__name__)


def load_run(run: Path, config: EndpointConfig) -> Loaded:
    """The model that the paths lead to now, once it has answered a question. A link that moves later is not seen."""
    folder = run.resolve()
    with warnings.catch_warnings(record=True) as remarks, ExitStack() as cleanup:
        warnings.simplefilter("always", UserWarning)
        model = load(
            folder,
            graph=config.graph.resolve() if config.graph else None,
            servers=config.servers.resolve() if config.servers else None,
            model=config.model,
            checkpoints=config.checkpoints,
            device=config.device,
            timeout=config.timeout / 2,  # so that a request hears which server is silent, before its own deadline
            max_kept=config.max_kept,
        )
        cleanup.enter_context(model)
        model.warm_up()
        cleanup.pop_all()
    for remark in remarks:
        _log.warning("%s", remark.message)
    return Loaded(model, folder)


class Reloader:
    """Moves the scorer to a newly loaded model, or else leaves it as it is.

    Attributes:
        count: How many reloads have ended.
        error: Why the last one failed, if it did.
    """

    def __init__(self, load: Callable[[], Loaded], scorer: Scorer, metrics: Metrics) -> None:
        self.count = 0
        self.error: str | None = None
        self._load = load
        self._scorer = scorer
        self._metrics = metrics

    async def reload(self) -> None:
        """Never raises. The outcome is in the log, the metrics and the attributes."""
        old = self._scorer.loaded
        _log.info("Reloading. %s answers meanwhile.", old.run)
        try:
            await self._move_from(old)
            self.error = None
        except Exception as error:
            is_foreseen = isinstance(error, GraphshardError)
            self.error = str(error) if is_foreseen else repr(error)
            _log.error("The reload failed, so %s still answers. %s", old.run, self.error, exc_info=not is_foreseen)
        self.count += 1
        self._metrics.reloads.labels("failed" if self.error else "ok").inc()
        self._metrics.reload_failed.set(bool(self.error))
        await asyncio.to_thread(gc.collect)  # a closed model's weights are in reference cycles

    async def _move_from(self, old: Loaded) -> None:
        try:
            fresh = await asyncio.wait_for(asyncio.to_thread(self._load_beside, old), _LOAD_SECONDS)
        except TimeoutError:
            raise GraphshardError(f"Loading took more than {_LOAD_SECONDS} seconds. Check the run's disk.") from None
        try:
            await self._scorer.run(partial(self._switch, old, fresh))
        except Exception:
            await asyncio.to_thread(fresh.model.close)
            raise
        await asyncio.to_thread(old.model.close)

    def _load_beside(self, old: Loaded) -> Loaded:
        """The new model, with most of the kept rows, so that the switch has few left to encode."""
        fresh = self._load()
        with ExitStack() as cleanup:
            cleanup.enter_context(fresh.model)
            tasks = [loaded.model.settings["task"] for loaded in (old, fresh)]
            if tasks[0] != tasks[1]:
                raise InputError(
                    f"{fresh.run} has --task {tasks[1]}, and the clients expect {tasks[0]}. Start another endpoint."
                )
            _carry_rows(old, fresh)
            fresh.model.warm_up()  # which indexes them
            cleanup.pop_all()
        return fresh

    def _switch(self, old: Loaded, fresh: Loaded) -> None:
        """In the model's thread, so that no batch and no kept row falls between the two models."""
        _carry_rows(old, fresh)
        self._scorer.loaded = fresh
        _log.info(
            "%s now answers. It takes over %d of %d kept row(s): those that its parts lack.",
            fresh.run,
            fresh.model.kept_count,
            old.model.kept_count,
        )


def _carry_rows(old: Loaded, fresh: Loaded) -> None:
    try:
        fresh.model.keep_from(old.model)
    except InputError as error:
        raise InputError(
            f"The kept rows do not fit {fresh.run}. {error} To go on without them, DELETE /rows."
        ) from None
