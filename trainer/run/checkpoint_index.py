"""Finds a run's checkpoints. A checkpoint counts only once it has its manifest, which is written last."""

import json
from dataclasses import dataclass, field, replace
from typing import Any

from graphshard.common.files import fingerprint_of
from graphshard.errors import InputError
from graphshard.partition.store.manifest import Manifest
from graphshard.trainer.config.plan import RunPlan
from graphshard.trainer.config.settings import TrainConfig
from graphshard.trainer.run.migration import FORMAT_VERSION, migrated_manifest
from graphshard.trainer.run.store import FileStore, as_json

FOLDER = "checkpoints"
MANIFEST = "manifest.json"


@dataclass(frozen=True)
class Saved:
    """A finished checkpoint: its number, and its manifest in today's form."""

    number: int
    manifest: dict[str, Any]
    passed_over: dict[int, str] = field(default_factory=dict)  # newer checkpoints, each with its damaged file

    @property
    def folder(self) -> str:
        return folder_of(self.number)

    @property
    def is_of_script(self) -> bool:
        """Whether `job.save` wrote it, and not `train`."""
        return "config" not in self.manifest

    @property
    def plan(self) -> RunPlan:
        """The plan of the `train` run that wrote it. Its graph lists no parts."""
        return RunPlan(TrainConfig(**self.manifest["config"]), Manifest.model_validate(self.manifest["trained_on"]))

    @property
    def warning(self) -> str:
        return f"{_describe_damage(self.passed_over)}, so {self.folder}, from before it, is used."


def folder_of(number: int) -> str:
    return f"{FOLDER}/{number:06d}"


def numbers(run: FileStore) -> list[int]:
    """The numbers of all checkpoint folders, finished or not, newest first."""
    return sorted((int(name) for name in run.sizes(FOLDER) if name.isdecimal()), reverse=True)


def finish(run: FileStore, number: int, notes: dict[str, Any], files: dict[str, tuple[int, str]]) -> None:
    """Write the manifest of these files, each with its size and SHA-256."""
    content = {
        "format_version": FORMAT_VERSION,
        **notes,
        "files": {name: size for name, (size, _) in files.items()},
        "sha256": {name: digest for name, (_, digest) in files.items()},
    }
    manifest = json.loads(json.dumps(content))  # the fingerprint is of what a reader will parse
    run.write(f"{folder_of(number)}/{MANIFEST}", as_json({**manifest, "fingerprint": fingerprint_of(manifest)}))


def opened(run: FileStore, number: int) -> Saved | None:
    """A finished checkpoint, or None if its manifest is damaged."""
    name = f"{folder_of(number)}/{MANIFEST}"
    content = run.read(name)
    try:
        manifest = migrated_manifest(json.loads(content), name)
        if manifest and manifest["graph"] and manifest["files"].keys():
            return Saved(number, manifest)
    except (ValueError, KeyError, TypeError, AttributeError):
        pass
    return None


def latest(run: FileStore, *, verify: bool = True) -> Saved | None:
    """The newest checkpoint that is not damaged; None if the run has none at all. `verify` reads all its files."""
    passed_over: dict[int, str] = {}
    for number in numbers(run):
        sizes = run.sizes(folder_of(number))
        if MANIFEST not in sizes:
            continue
        saved = opened(run, number)
        damaged = None
        if saved is None:
            damaged = MANIFEST
        elif verify:
            damaged = _first_damaged(run, saved, sizes)
        if saved and not damaged:
            return replace(saved, passed_over=passed_over)
        passed_over[number] = f"{folder_of(number)}/{damaged}"
    if passed_over:
        raise InputError(
            f"{_describe_damage(passed_over)}, and there is no earlier checkpoint. Copy the run again, or train anew "
            "with another --out."
        )
    return None


def require_same_best(run: FileStore, saved: Saved) -> None:
    """Raise unless the fallback checkpoint has the same best weights as the newer, damaged one."""
    if not saved.passed_over:
        return
    newest = opened(run, max(saved.passed_over))
    best_epoch = saved.manifest.get("best_epoch")
    has_best = best_epoch or saved.manifest.get("keeps_starting_weights")
    if not (newest and has_best and newest.manifest.get("best_epoch") == best_epoch):
        raise InputError(
            f"{_describe_damage(saved.passed_over)}, and {saved.folder} may hold older weights. Run the `train` "
            "command again to redo what was lost, or delete the damaged checkpoint's folder to predict with the "
            "older one."
        )


def _first_damaged(run: FileStore, saved: Saved, sizes: dict[str, int]) -> str | None:
    checksums = saved.manifest["sha256"]
    for name, size in saved.manifest["files"].items():
        path = f"{saved.folder}/{name}"
        if sizes.get(name) != size:
            return str(name)
        # torch's files are zip archives, which have checksums of their own.
        is_whole = run.checksum(path) == checksums[name] if checksums else run.unzips(path)
        if not is_whole:
            return str(name)
    return None


def _describe_damage(passed_over: dict[int, str]) -> str:
    return f"{' and '.join(passed_over.values())} in the run folder is missing or damaged"
