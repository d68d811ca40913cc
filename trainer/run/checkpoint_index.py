"""Finds a run's checkpoints. A checkpoint counts only once it has its manifest, which is written last."""

import json
from dataclasses import dataclass, field, replace
from typing import Any

from graphshard.common.files import fingerprint_of
from graphshard.errors import InputError
from graphshard.trainer.run.store import FileStore, as_json

FORMAT_VERSION = 3
FIRST_WITH_IDS = 3  # the first version whose embeddings are stored with the user's IDs
FOLDER = "checkpoints"
MANIFEST = "manifest.json"


@dataclass(frozen=True)
class Saved:
    number: int
    manifest: dict[str, Any]
    passed_over: dict[int, str] = field(default_factory=dict)  # newer checkpoints, each with its damaged file

    @property
    def folder(self) -> str:
        return folder_of(self.number)

    @property
    def warning(self) -> str:
        damaged = " and ".join(self.passed_over.values())
        return f"{damaged} in the run folder is missing or damaged, so {self.folder}, from before it, is used."


def folder_of(number: int) -> str:
    return f"{FOLDER}/{number:06d}"


def numbers(run: FileStore) -> list[int]:
    """The numbers of all checkpoint folders, finished or not, newest first."""
    return sorted((int(name) for name in run.sizes(FOLDER) if name.isdecimal()), reverse=True)


def finish(run: FileStore, number: int, notes: dict[str, Any], files: dict[str, tuple[int, str]]) -> None:
    """Write the manifest of these files, each with its size and SHA-256."""
    folder = folder_of(number)
    sizes, checksums = ({name: entry[i] for name, entry in files.items()} for i in (0, 1))
    manifest = json.loads(json.dumps({"format_version": FORMAT_VERSION, **notes, "files": sizes, "sha256": checksums}))
    run.write(f"{folder}/{MANIFEST}", as_json({**manifest, "fingerprint": fingerprint_of(manifest)}))


def opened(run: FileStore, number: int) -> Saved | None:
    """A finished checkpoint, or None if its manifest is damaged."""
    name = f"{folder_of(number)}/{MANIFEST}"
    try:
        manifest = json.loads(run.read(name))
        if (version := manifest["format_version"]) > FORMAT_VERSION:
            raise InputError(
                f"{name} has format version {version}, and this graphshard reads up to {FORMAT_VERSION}. "
                "Upgrade graphshard."
            )
        is_whole = version == 1 or manifest["fingerprint"] == fingerprint_of(manifest)
        return Saved(number, manifest) if is_whole and manifest["graph"] and manifest["files"].keys() else None
    except (ValueError, KeyError, TypeError, AttributeError):
        return None


def latest(run: FileStore, *, verify: bool = True) -> Saved | None:
    """The newest checkpoint that is not damaged; None if the run has none at all. `verify` reads all its files."""
    passed_over: dict[int, str] = {}
    for number in numbers(run):
        if MANIFEST not in (sizes := run.sizes(folder_of(number))):
            continue
        saved = opened(run, number)
        damaged = MANIFEST if saved is None else _first_damaged(run, saved, sizes) if verify else None
        if saved and not damaged:
            return replace(saved, passed_over=passed_over)
        passed_over[number] = f"{folder_of(number)}/{damaged}"
    if passed_over:
        raise InputError(
            f"{' and '.join(passed_over.values())} in the run folder is missing or damaged, and there is no earlier "
            "checkpoint. Copy the run again, or train anew with another --out."
        )
    return None


def _first_damaged(run: FileStore, saved: Saved, sizes: dict[str, int]) -> str | None:
    checksums = saved.manifest.get("sha256")
    for name, size in saved.manifest["files"].items():
        path = f"{saved.folder}/{name}"
        # Version 1 has no checksums of its own, but torch's files are zip archives, which do.
        if sizes.get(name) != size or not (run.checksum(path) == checksums[name] if checksums else run.unzips(path)):
            return str(name)
    return None


def require_same_best(run: FileStore, saved: Saved) -> None:
    """Raise unless the fallback checkpoint has the same best weights as the newer, damaged one."""
    if saved.passed_over:
        newest, best = opened(run, max(saved.passed_over)), saved.manifest.get("best_epoch")
        if not (newest and best and newest.manifest.get("best_epoch") == best):
            raise InputError(
                f"{' and '.join(saved.passed_over.values())} in the run folder is missing or damaged, and "
                f"{saved.folder} may hold older weights. Run the `train` command again to redo what was lost, or "
                "delete the damaged checkpoint's folder to predict with the older one."
            )
