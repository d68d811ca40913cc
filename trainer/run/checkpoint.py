"""Writes and reads checkpoints: tensors and plain values only. See docs/format.md."""

import io
import pickle
import re
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from graphshard.errors import InputError
from graphshard.server.host import HostParts
from graphshard.trainer.run import checkpoint_index as index
from graphshard.trainer.run.events import Notice
from graphshard.trainer.run.store import RunStore
from graphshard.trainer.run.supervisor import Supervisor
from graphshard.trainer.runtime.ranks import Ranks

_STATE = "state.pt"
_KEPT = 2


class Sharded(ABC):
    """State that is divided among the ranks by row, such as learned embeddings."""

    @abstractmethod
    def header(self) -> dict[str, Any]: ...

    @abstractmethod
    def load_header(self, header: dict[str, Any]) -> None: ...

    @abstractmethod
    def own_slots(self) -> range: ...

    @abstractmethod
    def shards(self) -> Iterator[tuple[range, dict[str, Tensor]]]: ...

    @abstractmethod
    def load_shard(self, shard: dict[str, Tensor]) -> None:
        """Load those of the shard's rows that belong to this rank, matched by node key."""


def write_tensors(run: RunStore, name: str, content: Any) -> None:
    buffer = io.BytesIO()
    torch.save(content, buffer)
    run.write(name, buffer.getvalue())


def _read_tensors(run: RunStore, name: str) -> Any:
    try:
        return torch.load(io.BytesIO(run.read(name)), map_location="cpu", weights_only=True)
    except (RuntimeError, pickle.UnpicklingError, EOFError, ValueError):
        raise InputError(
            f"{name} is damaged, or holds more than tensors and plain values. Delete its folder to go on from "
            "the checkpoint before it."
        ) from None


def _bare(item: Any) -> Any:
    return item.module if isinstance(item, DistributedDataParallel) else item


def _require_plain(value: Any, path: str) -> None:
    """Raise on saving if `torch.load(weights_only=True)` would refuse the value on resume."""
    if isinstance(value, Mapping) and type(value).__name__ in ("dict", "OrderedDict", "Counter"):
        for key, item in value.items():
            _require_plain(key, path)
            _require_plain(item, f"{path}[{key!r}]")
    elif type(value) in (list, tuple):
        for position, item in enumerate(value):
            _require_plain(item, f"{path}[{position}]")
    elif not (isinstance(value, Tensor) or type(value) in (int, float, bool, str, type(None))):
        raise InputError(
            f"Cannot save {path}, which is a {type(value).__name__}. A checkpoint holds tensors, Python numbers, "
            "text, lists, dicts, and objects that have a state_dict()."
        )


class Checkpoints:
    """Saves and restores the checkpoints of one run. Every method is a collective."""

    def __init__(self, ranks: Ranks, supervisor: Supervisor, parts: HostParts) -> None:
        self._ranks, self._run, self._report, self._parts = ranks, supervisor.run, supervisor.report, parts
        self._damaged: set[int] = set()

    def save(self, state: Mapping[str, Any], notes: Mapping[str, Any] | None = None) -> None:
        """Write a checkpoint of the state. `notes` go in its manifest, which can be read without torch."""
        run, ranks = self._run, self._ranks
        content: dict[str, dict[str, Any]] = {"objects": {}, "values": {}, "sharded": {}}
        for name, item in state.items():
            if isinstance(item, Sharded):
                group, value = "sharded", item.header()
            else:
                group, value = (
                    ("objects", _bare(item).state_dict()) if hasattr(item, "state_dict") else ("values", item)
                )
            _require_plain(value, name)
            content[group][name] = value

        self._parts.require_not_overwritten()
        older = index.numbers(run) if ranks.rank == 0 else []
        folder = index.folder_of(number := ranks.largest(max(older, default=0) + 1))
        for position, name in enumerate(content["sharded"]):
            for slots, shard in state[name].shards():
                write_tensors(run, f"{folder}/shard-{position}-{slots.start}-{slots.stop}.pt", shard)
        if content["sharded"]:
            ranks.barrier()
        if ranks.rank == 0:
            write_tensors(run, f"{folder}/{_STATE}", content)
            index.finish(run, number, {"graph": self._parts.manifest.fingerprint, **(notes or {})})
            whole = [
                old for old in older if old not in self._damaged and index.MANIFEST in run.sizes(index.folder_of(old))
            ]
            for old in set(older) - set(whole[: _KEPT - 1]):
                run.remove(f"{index.folder_of(old)}/{index.MANIFEST}")  # first, so that the rest never looks whole
                run.remove(index.folder_of(old))
        ranks.barrier()

    def choose(self, *, for_prediction: bool = False) -> index.Saved | None:
        """The newest checkpoint that is not damaged. Rank 0 decides, so that all ranks load the same one."""
        saved = index.latest(self._run) if self._ranks.rank == 0 else None
        if saved and saved.passed_over:
            if for_prediction:
                index.require_same_best(self._run, saved)
            self._damaged |= set(saved.passed_over)
            self._report(Notice(text=saved.warning))
        number = self._ranks.largest(saved.number if saved else 0)
        return saved or (index.opened(self._run, number) if number else None)

    def restore(self, objects: Mapping[str, Any], of_any_graph: index.Saved | None = None) -> dict[str, Any]:
        """Load the newest checkpoint, or else `of_any_graph`, into `objects`. Returns its plain values."""
        if not (saved := of_any_graph or self.choose()):
            return {}
        then, now = saved.manifest["graph"], self._parts.manifest.fingerprint
        if then != now and not of_any_graph:
            raise InputError(
                f"The run's checkpoint is of graph {then[:12]}, and these parts are of graph {now[:12]}. "
                "Use the same parts, or another --out."
            )
        content = _read_tensors(self._run, f"{saved.folder}/{_STATE}")
        for name, item in objects.items():
            held = content["sharded" if isinstance(item, Sharded) else "objects"]
            if name not in held:
                raise InputError(f"The run's checkpoint has no {name!r}; it has {', '.join(held)}. Use another --out.")
            if isinstance(item, Sharded):
                item.load_header(held[name])
                for file in _shard_files(saved, list(held).index(name), item.own_slots() if then == now else None):
                    item.load_shard(_read_tensors(self._run, f"{saved.folder}/{file}"))
            else:
                load_state(name, item, held[name])
        return dict(content["values"])


def load_state(name: str, item: Any, state: Any) -> None:
    try:
        _bare(item).load_state_dict(state)
    except (RuntimeError, ValueError) as error:
        detail = " ".join(str(error).split())[:400]
        raise InputError(f"The run's checkpoint is of another {name}. Use another --out. {detail}") from None


def _shard_files(saved: index.Saved, position: int, wanted: range | None) -> Iterator[str]:
    """The files that hold some of the `wanted` slots; all of them if slots cannot be compared."""
    for name in saved.manifest["files"]:
        match = re.fullmatch(rf"shard-{position}-(\d+)-(\d+)\.pt", name)
        if match and (wanted is None or max(int(match[1]), wanted.start) < min(int(match[2]), wanted.stop)):
            yield name
