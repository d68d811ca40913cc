"""Writes and reads checkpoints: tensors and plain values only. See docs/format.md."""

import hashlib
import io
import pickle
import re
import secrets
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from graphshard.errors import InputError
from graphshard.server.host import HostParts
from graphshard.trainer.run import checkpoint_index as index
from graphshard.trainer.run.events import Notice
from graphshard.trainer.run.store import FileStore
from graphshard.trainer.run.supervisor import Supervisor
from graphshard.trainer.runtime.ranks import Ranks

_STATE, _SHARD = "state.pt", "shard-{}-{}-{}.pt"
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


def write_tensors(run: FileStore, name: str, content: Any) -> tuple[int, str]:
    """Returns the file's size and SHA-256."""
    buffer = io.BytesIO()
    torch.save(content, buffer)
    run.write(name, data := buffer.getvalue())
    return len(data), hashlib.sha256(data).hexdigest()


def _read_tensors(run: FileStore, name: str) -> Any:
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

    def __init__(self, ranks: Ranks, supervisor: Supervisor, parts: HostParts, store: FileStore | None = None) -> None:
        """`store` has the checkpoints of another run than the supervisor's."""
        self._ranks, self._report, self._parts = ranks, supervisor.report, parts
        self._run = store or supervisor.checkpoints
        self._damaged: set[int] = set()

    def require_shared(self) -> None:
        """Raise unless every rank can write to the store, and read what another wrote."""
        ranks = self._ranks
        folder = f".probe-{ranks.largest(secrets.randbits(62))}"
        try:
            self._run.write(f"{folder}/{ranks.rank}", b"")
            ranks.barrier()
            is_apart = ranks.largest(len(self._run.sizes(folder)) < ranks.size)
        finally:
            self._run.remove(f"{folder}/{ranks.rank}")
        ranks.barrier()
        if ranks.placement.local_rank == 0 and (is_apart or ranks.rank == 0):
            self._run.remove(folder)
        if is_apart:
            raise InputError(
                "The hosts do not see each other's files in --checkpoints. Give a shared disk or a URL, or drop it."
            )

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
        files = self._write_shards(folder, [state[name] for name in content["sharded"]]) if content["sharded"] else {}
        if ranks.rank == 0:
            files[_STATE] = write_tensors(run, f"{folder}/{_STATE}", content)
            index.finish(run, number, {"graph": self._parts.manifest.fingerprint, **(notes or {})}, files)
            whole = [
                old for old in older if old not in self._damaged and index.MANIFEST in run.sizes(index.folder_of(old))
            ]
            for old in set(older) - set(whole[: _KEPT - 1]):
                run.remove(f"{index.folder_of(old)}/{index.MANIFEST}")  # first, so that the rest never looks whole
                run.remove(index.folder_of(old))
        ranks.barrier()

    def _write_shards(self, folder: str, tables: list[Sharded]) -> dict[str, tuple[int, str]]:
        """Returns every rank's files, once all are written. Nothing is read back for their checksums."""
        rows = []
        for position, table in enumerate(tables):
            for slots, shard in table.shards():
                place = position, slots.start, slots.stop
                size, digest = write_tensors(self._run, f"{folder}/{_SHARD.format(*place)}", shard)
                rows.append([*place, size, *bytes.fromhex(digest)])
        gathered = self._ranks.concatenate(np.array(rows, np.int64).reshape(-1, 4 + 32)).tolist()
        return {_SHARD.format(*row[:3]): (row[3], bytes(row[4:]).hex()) for row in gathered}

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

    def state(self, saved: index.Saved) -> dict[str, dict[str, Any]]:
        """The content of a checkpoint's state.pt."""
        return dict(_read_tensors(self._run, f"{saved.folder}/{_STATE}"))

    def shards(self, saved: index.Saved, position: int, wanted: range | None) -> Iterator[dict[str, Tensor]]:
        """Those of its table at `position` that hold some of the `wanted` slots; all, if slots cannot be compared."""
        for name in saved.manifest["files"]:
            match = re.fullmatch(rf"shard-{position}-(\d+)-(\d+)\.pt", name)
            if match and (wanted is None or max(int(match[1]), wanted.start) < min(int(match[2]), wanted.stop)):
                yield _read_tensors(self._run, f"{saved.folder}/{name}")

    def restore(self, objects: Mapping[str, Any]) -> dict[str, Any]:
        """Load the newest checkpoint into `objects`. Returns its plain values."""
        if not (saved := self.choose()):
            return {}
        then, now = saved.manifest["graph"], self._parts.manifest.fingerprint
        if then != now:
            raise InputError(
                f"The run's checkpoint is of graph {then[:12]}, and these parts are of graph {now[:12]}. "
                "Use the same parts, or another --out."
            )
        content = self.state(saved)
        for name, item in objects.items():
            held = content["sharded" if isinstance(item, Sharded) else "objects"]
            if name not in held:
                raise InputError(f"The run's checkpoint has no {name!r}; it has {', '.join(held)}. Use another --out.")
            if isinstance(item, Sharded):
                item.load_header(held[name])
                for shard in self.shards(saved, list(held).index(name), item.own_slots()):
                    item.load_shard(shard)
            else:
                load_state(name, item, held[name])
        return dict(content["values"])


def load_state(name: str, item: Any, state: Any) -> None:
    try:
        _bare(item).load_state_dict(state)
    except (RuntimeError, ValueError) as error:
        detail = " ".join(str(error).split())[:400]
        raise InputError(f"The run's checkpoint is of another {name}. Use another --out. {detail}") from None
