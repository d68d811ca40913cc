"""Writes and reads checkpoints: tensors and plain values only. See docs/format.md."""

import io
import pickle
import re
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from graphshard.errors import InputError
from graphshard.trainer.run import checkpoint_index as index
from graphshard.trainer.run.store import RunFolder
from graphshard.trainer.runtime.supervisor import Runtime

_STATE = "state.pt"
_KEPT = 2


class Sharded(ABC):
    """State of which each rank holds a range of slots."""

    @abstractmethod
    def _header(self) -> dict[str, Any]: ...

    @abstractmethod
    def _load_header(self, header: dict[str, Any]) -> None: ...

    @abstractmethod
    def _own_slots(self) -> range: ...

    @abstractmethod
    def _shards(self) -> Iterator[tuple[range, dict[str, Tensor]]]: ...

    @abstractmethod
    def _load_shard(self, shard: dict[str, Tensor]) -> None:
        """Take the rows that belong here, by key."""


def write_tensors(run: RunFolder, name: str, content: Any) -> None:
    buffer = io.BytesIO()
    torch.save(content, buffer)
    buffer.seek(0)
    run.write(name, buffer)


def _read_tensors(run: RunFolder, name: str) -> Any:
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
    """Refuse now what `weights_only` would refuse on resume."""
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


def save(runtime: Runtime, state: Mapping[str, Any], notes: Mapping[str, Any] | None = None) -> None:
    """A collective. `notes` go in the manifest, which can be read without torch."""
    run, ranks = runtime.run, runtime.ranks
    content: dict[str, dict[str, Any]] = {"objects": {}, "values": {}, "sharded": {}}
    for name, item in state.items():
        if isinstance(item, Sharded):
            content["sharded"][name] = item._header()
        elif hasattr(item, "state_dict"):
            content["objects"][name] = _bare(item).state_dict()
        else:
            content["values"][name] = item
    for group in content.values():
        for name, value in group.items():
            _require_plain(value, name)

    runtime.client.local.require_not_overwritten()
    older = index.numbers(run) if ranks.rank == 0 else []
    number = int(ranks.max(np.array([max(older, default=0) + 1]))[0])
    folder = index.folder_of(number)
    for position, name in enumerate(content["sharded"]):
        for slots, shard in state[name]._shards():
            write_tensors(run, f"{folder}/shard-{position}-{slots.start}-{slots.stop}.pt", shard)
    if content["sharded"]:
        ranks.barrier()
    if ranks.rank == 0:
        write_tensors(run, f"{folder}/{_STATE}", content)
        index.finish(run, number, {"graph": runtime.manifest.fingerprint, **(notes or {})})
        whole = (old for old in older if old not in runtime.damaged_checkpoints)
        finished = [old for old in whole if index.MANIFEST in run.sizes(index.folder_of(old))]
        for old in set(older) - set(finished[: _KEPT - 1]):
            run.remove(f"{index.folder_of(old)}/{index.MANIFEST}")  # first, so that no half is ever taken as whole
            run.remove(index.folder_of(old))
    ranks.barrier()


def choose(runtime: Runtime, *, for_prediction: bool = False) -> index.Saved | None:
    """A collective: the newest checkpoint that is not damaged. Rank 0 decides, so that all ranks load the same."""
    saved = index.latest(runtime.run) if runtime.ranks.rank == 0 else None
    if saved and saved.passed_over:
        if for_prediction:
            index.require_same_best(runtime.run, saved)
        runtime.damaged_checkpoints |= set(saved.passed_over)
        runtime.supervisor.warn(saved.warning)
    number = int(runtime.ranks.max(np.array([saved.number if saved else 0]))[0])
    return saved or (index.opened(runtime.run, number) if number else None)


def restore(
    runtime: Runtime, saved: index.Saved | None, objects: Mapping[str, Any], *, any_graph: bool = False
) -> dict[str, Any]:
    """Load `saved` into `objects`, and return its plain values."""
    if saved is None:
        return {}
    same_parts = saved.manifest["graph"] == runtime.manifest.fingerprint
    if not (same_parts or any_graph):
        raise InputError(
            f"The run's checkpoint is of graph {saved.manifest['graph'][:12]}, and these parts are of graph "
            f"{runtime.manifest.fingerprint[:12]}. Use the same parts, or another --out."
        )
    content = _read_tensors(runtime.run, f"{saved.folder}/{_STATE}")
    for name, item in objects.items():
        held = content["sharded" if isinstance(item, Sharded) else "objects"]
        if name not in held:
            raise InputError(f"The run's checkpoint has no {name!r}; it has {', '.join(held)}. Use another --out.")
        if isinstance(item, Sharded):
            item._load_header(held[name])
            for file in _shard_files(saved, list(held).index(name), item._own_slots() if same_parts else None):
                item._load_shard(_read_tensors(runtime.run, f"{saved.folder}/{file}"))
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
