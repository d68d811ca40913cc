"""Finds a run's checkpoints. One exists once its manifest, which is written last, does."""

import json
from dataclasses import dataclass
from typing import Any

from graphshard.errors import InputError
from graphshard.trainer.run_folder import RunFolder

FORMAT_VERSION = 1
FOLDER = "checkpoints"
MANIFEST = "manifest.json"


@dataclass(frozen=True)
class Saved:
    number: int
    manifest: dict[str, Any]

    @property
    def folder(self) -> str:
        return folder_of(self.number)


def folder_of(number: int) -> str:
    return f"{FOLDER}/{number:06d}"


def numbers(run: RunFolder) -> list[int]:
    """Of all checkpoint folders, finished or not, newest first."""
    return sorted((int(name) for name in run.sizes(FOLDER) if name.isdecimal()), reverse=True)


def latest(run: RunFolder) -> Saved | None:
    for number in numbers(run):
        folder = folder_of(number)
        sizes = run.sizes(folder)
        if MANIFEST not in sizes:
            continue
        remedy = f"Delete {folder} from the run folder to go on from the checkpoint before it."
        try:
            manifest = json.loads(run.read(f"{folder}/{MANIFEST}"))
            if manifest["format_version"] > FORMAT_VERSION:
                raise InputError(
                    f"{folder} has format version {manifest['format_version']}, and this graphshard reads up to "
                    f"{FORMAT_VERSION}. Upgrade graphshard."
                )
            damaged = [name for name, size in manifest["files"].items() if sizes.get(name) != size]
        except (ValueError, KeyError, TypeError):
            damaged = [MANIFEST]
        if damaged:
            raise InputError(f"{folder}/{damaged[0]} is missing or damaged. {remedy}")
        return Saved(number, manifest)
    return None
