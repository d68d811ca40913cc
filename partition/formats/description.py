"""What every format's reader gives: a graph.yaml, over the user's files or over converted copies of them."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from graphshard.errors import InputError
from graphshard.partition.config.spec import GraphSpec


@dataclass(frozen=True)
class Description:
    spec: GraphSpec
    base: Path  # the folder that the spec's paths start from
    originals: dict[str, str] = field(default_factory=dict)  # scratch file -> what it was converted from
    columns: dict[str, list[tuple[str, int]]] = field(default_factory=dict)  # scratch matrix -> the fields in it

    @contextmanager
    def naming_originals(self) -> Iterator[None]:
        """Rewrite errors so that they name the user's files, not our converted copies."""
        try:
            yield
        except InputError as error:
            message = self.with_original_names(str(error))
            if message == str(error):
                raise  # it may be the one that all workers have agreed on
            raise InputError(message) from None

    def with_original_names(self, message: str) -> str:
        for copy, original in self.originals.items():
            message = message.replace(copy, original)
        return message
