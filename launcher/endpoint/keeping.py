"""Keeps the rows of POST /rows in the model, and only once if a client sends them again."""

import hashlib
from collections import OrderedDict
from functools import partial

from fastapi import HTTPException
from pydantic_core import to_json

from graphshard.launcher.endpoint.bodies import Kept, RowsBody, tables_of
from graphshard.launcher.endpoint.config import EndpointConfig
from graphshard.launcher.endpoint.scorer import Scorer

_KEYS = 100_000  # that are remembered


class Keeper:
    """Its work is done in the model's thread, so a batch sees all of a request's rows or none."""

    def __init__(self, scorer: Scorer, config: EndpointConfig) -> None:
        self._scorer = scorer
        self._config = config
        self._digests: OrderedDict[str, bytes] = OrderedDict()  # of the rows that came with each of the latest keys

    async def keep(self, body: RowsBody) -> Kept:
        return await self._scorer.run(partial(self._keep, body))

    async def forget(self) -> Kept:
        return await self._scorer.run(self._forget)

    def _keep(self, body: RowsBody) -> Kept:
        model = self._scorer.loaded.model
        digest = hashlib.sha256(to_json(body.new)).digest()
        if body.key is not None and body.key in self._digests:
            if self._digests[body.key] != digest:
                raise HTTPException(409, "Other rows were kept under this key. Give these a key of their own.")
            return Kept(kept_rows=model.kept_count)
        remarks = model.keep_rows(tables_of(body.new, self._config), unknown=body.unknown or self._config.unknown)
        if body.key is not None:
            self._digests[body.key] = digest
            if len(self._digests) > _KEYS:
                self._digests.popitem(last=False)
        return Kept(kept_rows=model.kept_count, warnings=remarks)

    def _forget(self) -> Kept:
        self._scorer.loaded.model.forget()
        self._digests.clear()
        return Kept(kept_rows=0)
